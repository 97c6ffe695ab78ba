import io
import zipfile

import pytest

from tests.grading.classroom import LESSON, ROOT, answered, hand_in, known, notebook
from tpucourse.build.roster import Roster, Student
from tpucourse.grading.submissions import read_submissions
from tpumem.model import TpumemError


def read(source, *students):
    return read_submissions(source, known(), Roster(students))


def zipped(target, members):
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return target


@pytest.mark.parametrize("folder", ["lessons", "solutions"])
def test_a_folder_of_lessons_is_one_student_and_every_lesson_is_told_apart(folder):
    found = read(ROOT / folder)
    assert {f.student.id for f in found} == {folder}
    assert [f"{f.lesson}.ipynb" for f in found] == [f.file for f in found]


@pytest.mark.parametrize(
    ("name", "student"),
    [
        ("s01/01_first_spike.ipynb", "s01"),
        ("s01/deep/down/work.txt", "s01"),
        ("s01.ipynb", "s01"),
        (f"s01_{LESSON} (1).ipynb", "s01"),
        (f"s_12_{LESSON}.ipynb", "s_12"),
        ("Lesson 6 - s01.ipynb", "s01"),
        (f"Copy of {LESSON}.ipynb", "class"),
        ("submissions/s01/a.ipynb", "s01"),
    ],
)
def test_the_student_is_told_by_name_and_the_lesson_by_content(tmp_path, name, student):
    (found,) = read(hand_in(tmp_path / "class", {name: answered()[::-1]}))
    assert (found.student.id, found.lesson) == (student, LESSON)


def test_a_canvas_download(tmp_path):
    work = notebook(answered())
    members = {
        f"aone_101_5001_{LESSON}.ipynb": work,
        "btwo_LATE_102_5002_my_2_3_work-1.ipynb": work,
        "cthree_103_5003_work.zip": zipped(io.BytesIO(), {"a/b.ipynb": work}).getvalue(),
        "dfour_104_link.html": "<html>",
        "LATE_anon_a1B2c_5005_work.ipynb": work,
        "__MACOSX/._aone_101_5001_x.ipynb": "",
    }
    found = read(zipped(tmp_path / "download.zip", members), Student("s01", canvas_id="101"))
    assert sorted((f.student.id, f.student.canvas_id, f.late, f.lesson) for f in found) == [
        ("anon_a1B2c", "", True, LESSON),
        ("btwo_102", "102", True, LESSON),
        ("cthree_103", "103", False, LESSON),
        ("dfour_104", "104", False, None),
        ("s01", "101", False, LESSON),
    ]
    assert [f.student.id for f in found if f.enrolled] == ["s01"]


def test_whatever_a_student_hands_in_is_accounted_for(tmp_path):
    files = {
        "empty/a.ipynb": "",
        "cut/a.ipynb": notebook(answered())[:99],
        "list/a.ipynb": "[1]",
        "deep/a.ipynb": "[" * 100_000,
        "pdf/a.pdf": "%PDF",
        "good/a.ipynb": answered(),
        "good/notes.txt": "notes",
        "good/.ipynb_checkpoints/a-checkpoint.ipynb": answered(),
        "README.md": "not a student",
    }
    hand_in(tmp_path, files)
    (tmp_path / "nothing").mkdir()
    (tmp_path / "link").mkdir()
    (tmp_path / "link/a.ipynb").symlink_to(ROOT / "solutions" / f"{LESSON}.ipynb")
    found = read(tmp_path)
    assert sorted(f.student.id for f in found if f.problem and f.cells is None) == [
        *("cut", "deep", "empty", "link", "list", "nothing", "pdf")
    ]
    assert [f.file for f in found if f.cells] == ["good/a.ipynb"]


@pytest.mark.parametrize(
    ("name", "says"), [("absent", "no such"), ("a.zip", "whole zip"), (".", "no notebooks")]
)
def test_a_source_with_no_submissions_is_refused(tmp_path, name, says):
    with pytest.raises(TpumemError, match=says):
        read(hand_in(tmp_path, {"a.zip": "PK"}) / name)
