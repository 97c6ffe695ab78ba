"""What users stored with version 0.1.0 opens whole, and their notebooks earn the same marks."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import papermill
import pytest

import tpumem
from tests.course.saved import printed
from tests.grading.classroom import COURSE
from tpucourse.build.assignments import assignments
from tpucourse.exercises.retired import RETIRED
from tpucourse.grading.cells import migrated
from tpumem.cli import main

DATA = Path(__file__).with_name("data")
LESSON_6 = "06_unstacking.ipynb"
SETTINGS = "[grading]\nover_budget = 0.5\n"  # the class's own, as 0.1.0 shipped them


@pytest.fixture
def classroom(tmp_path, monkeypatch):
    with zipfile.ZipFile(DATA / "class.zip") as archive:
        archive.extractall(tmp_path)
    shutil.copytree(COURSE.root / "course", tmp_path / "course")
    (tmp_path / "course/course.toml").write_text(SETTINGS)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tpumem_command(line):
    assert main([*line.split(), "--secret", "secret.json", "--roster", "roster.csv"]) == 0


def marks(classroom):
    rows = json.loads((classroom / "grades/grades.json").read_text())["rows"]
    return {
        (row["student"], row["lesson"]): (
            *(row[key] for key in ("score", "max_score", "status")),
            {name: (found["score"], found["status"]) for name, found in row["exercises"].items()},
        )
        for row in rows
    }


def variant(notebook):
    return re.search(r"start\('(\w+)'\)", notebook.read_text(encoding="utf-8"))[1]


def test_a_saved_profile_opens_whole(tmp_path):
    profile = tpumem.load(DATA / "head.tpumem")
    with zipfile.ZipFile(DATA / "head.tpumem") as old:
        tables = json.loads(old.read("tpumem.json"))["tables"]
        assert profile.hlo_proto == old.read("hlo.pb")
    with zipfile.ZipFile(tpumem.save(profile, tmp_path / "again")) as new:
        again = json.loads(new.read("tpumem.json"))["tables"]
    assert {name: {key: again[name][key] for key in tables[name]} for name in tables} == tables


def test_a_report_keeps_its_json_keys_and_figures(capsys):
    assert main(["report", str(DATA / "head.tpumem"), "--json"]) == 0
    old, new = json.loads((DATA / "report.json").read_text()), json.loads(capsys.readouterr().out)
    assert old.pop("diagnosis").keys() <= new["diagnosis"].keys()
    for old_buffer, new_buffer in zip(old.pop("buffers"), new["buffers"], strict=True):
        assert old_buffer.items() <= new_buffer.items()
    assert old.items() <= new.items()


def test_a_secret_releases_the_same_variants_again(classroom):
    def keys():
        return json.loads((classroom / "secret.json").read_bytes())["lessons"].items()

    before = keys()
    tpumem_command("release --out again")
    assert before <= keys()  # a new lesson gains one
    for student in ("s01", "s02", "s03"):
        again = classroom / "again/students" / student / LESSON_6
        assert variant(again) == variant(classroom / "in" / student / LESSON_6)
    old, new = (json.loads(Path(folder, "release.json").read_text()) for folder in (".", "again"))
    assert old.keys() <= new.keys() and set(old["notebooks"]) <= set(new["notebooks"])


def test_every_exercise_id_is_still_set_or_known_to_be_retired(classroom):
    lessons = json.loads((classroom / "release.json").read_text())["lessons"]
    for name, lesson in assignments(COURSE, list(lessons)).items():
        assert lesson.as_set(lessons[name]["points"]).points == lessons[name]["points"]


@pytest.mark.pinned
def test_a_notebook_runs_and_its_checks_pass_once_its_imports_are_migrated(classroom):
    path = classroom / "in/s01" / LESSON_6
    path.write_text(migrated(path.read_text(encoding="utf-8")), encoding="utf-8")
    notebook = papermill.execute_notebook(path, None, progress_bar=False)
    assert "Lesson 6: 4 of 4 done" in printed(notebook)


@pytest.mark.pinned
def test_a_regrade_into_the_old_folder_keeps_marks_and_overrides(classroom, bubblewrap):
    old, overrides = marks(classroom), (classroom / "grades/overrides.csv").read_bytes()
    for notebook in classroom.glob("in/s01/*"):  # the slow tests below grade these
        if notebook.name != "01_first_spike.ipynb":
            notebook.unlink()
    tpumem_command("grade in --out grades")
    new = marks(classroom)
    for student in ("s01", "s03"):
        assert new[student, "01_first_spike"] == old[student, "01_first_spike"]
    for student in ("s02", "s03"):
        assert new[student, "06_unstacking"] == old[student, "06_unstacking"]
    assert (classroom / "grades/overrides.csv").read_bytes() == overrides
    assert list(classroom.glob("grades/**/*.edited-*")) == []


@pytest.mark.pinned
@pytest.mark.slow
def test_every_lesson_keeps_its_marks_and_earns_again_all_that_is_not_retired(
    classroom, bubblewrap
):
    old = marks(classroom)
    tpumem_command("grade in --out grades")
    assert marks(classroom) == old
    rows = json.loads((classroom / "grades/grades.json").read_text())["rows"]
    kept = {name for row in rows for name in re.findall(r"[\w-]+", " ".join(row["doubts"]))}
    ids = {name for row in rows for name in row["exercises"]}
    assert kept & ids == RETIRED.keys()
