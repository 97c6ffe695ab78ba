"""A notebook of version 0.1.0 is graded on the exercises that still exist."""

import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.grading.classroom import COURSE, hand_in, known, rows
from tpucourse import exercises
from tpucourse.build.assignments import assignments
from tpucourse.grading.grade_class import grade
from tpucourse.grading.submissions import code_cells, recognize
from tpumem.model import TpumemError

LESSON = "07_is_it_slower"
CLASS = zipfile.Path(Path(__file__).with_name("data") / "class.zip")
QUESTION = exercises.find("paper-time")
OLD = [
    "from tpumem import teaching\nteaching.start()",
    "from tpumem.teaching import check\nfrom tpumem.views.explorers import chunk_explorer",
    f"check('paper-time', {QUESTION.expected(QUESTION.given('public'))})",
    "check('choose-chunk', (1, 2))",
]


def graded(folder, *lines, **notebooks):
    hand_in(folder / "in", {f"{name}.ipynb": cells for name, cells in notebooks.items()})
    files = {
        "roster.csv": "id\ns01\ns02\n",
        "out/overrides.csv": "\n".join(["student,lesson,exercise,score", *lines]),
    }
    hand_in(folder, files)
    options = {"roster": folder / "roster.csv", "sandbox": False}
    return grade(COURSE, folder / "in", folder / "out", **options)


@pytest.mark.parametrize("lesson", [path.stem for path in (CLASS / "in/s01").iterdir()])
def test_its_lesson_is_known_by_its_code_and_its_imports_are_migrated(lesson):
    cells = code_cells((CLASS / f"in/s01/{lesson}.ipynb").read_bytes())
    assert recognize(cells, known().values()).name == lesson
    imports = [line for cell in cells for line in cell.splitlines() if line.startswith("from tpu")]
    assert imports and not any("teaching" in line for line in imports)
    exec("\n".join(imports), {})


def test_a_retired_exercise_is_not_graded_and_names_the_release_that_can(tmp_path):
    old, new = graded(tmp_path, s01=OLD, s02=known()[LESSON].cells)
    assert (old.status, new.status) == ("not graded", "graded")
    assert old.findings["paper-time"].status == "correct"
    assert "The wheel of tpumem 0.1.0" in old.findings["choose-chunk"].message
    assert "choose-chunk: not graded" in (tmp_path / "out/feedback/s01.html").read_text()
    assert [row["Student"] for row in rows(tmp_path / "out/canvas.csv")] == ["s02"]


def test_an_old_class_keeps_its_overrides_and_the_rows_of_the_absent(tmp_path):
    graded(tmp_path, "s01,7,choose-chunk,1", "s02,7,choose-chunk,0.5", s01=OLD)
    found = [(row["score"], row["max_score"]) for row in rows(tmp_path / "out/grades.csv")]
    assert found == [("2", "8"), ("0.5", "8")]


@pytest.mark.parametrize(
    ("line", "says"),
    [("s01,7,choose-chunk,1", "has no 'choose-chunk'"), ("s01,7,,9", "from 0 to 8")],
)
def test_an_override_must_suit_the_students_notebook(tmp_path, line, says):
    with pytest.raises(TpumemError, match=says):
        graded(tmp_path, line, s01=known()[LESSON].cells)


def test_points_may_still_be_set_for_a_retired_exercise():
    points = {"choose-chunk": 5, "paper-time": 3}
    course = replace(COURSE, settings={"lessons": {LESSON: {"points": points}}})
    lesson = assignments(course, [LESSON])[LESSON]
    assert (lesson.max_score, lesson.as_set(["choose-chunk"]).max_score) == (10, 14)
