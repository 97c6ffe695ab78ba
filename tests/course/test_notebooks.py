"""Every notebook, run as a student runs it: in a fresh kernel, outside the checkout."""

import os
import subprocess
import sys

import papermill
import pytest

from tests.course.saved import LESSONS, ROOT, printed
from tpucourse import exercises

pytestmark = [pytest.mark.pinned, pytest.mark.notebooks]


def run(folder, lesson, scratch, **parameters):
    path = ROOT / folder / f"{lesson}.ipynb"
    notebook = papermill.execute_notebook(path, None, parameters, cwd=scratch, progress_bar=False)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [o.text for o in outputs if o.get("name") == "stderr"] == []
    return printed(notebook)


@pytest.mark.parametrize("lesson", LESSONS)
def test_lesson_runs(lesson, tmp_path, monkeypatch):
    run_every_way(lesson, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("lesson", LESSONS[10:])
def test_a_lesson_of_part_two_takes_the_name_of_a_gpu(lesson, tmp_path):
    solved = run("solutions", lesson, tmp_path, device="h100-8")
    assert " h100-8:" in solved and " cpu-8:" not in solved
    assert solved.count(": correct.") == len(exercises.by_lesson()[lesson])


def run_every_way(lesson, tmp_path, monkeypatch):
    monkeypatch.setenv("TPUMEM_CACHE", str(tmp_path / "cache"))  # cold for the first run
    for name in ("JAX_PLATFORMS", "JAX_NUM_CPU_DEVICES", "MPLBACKEND"):
        monkeypatch.delenv(name)
    titles = [exercise.title for exercise in exercises.by_lesson()[lesson]]

    solved = run("solutions", lesson, tmp_path)
    assert [title for title in titles if f"{title}: correct." not in solved] == []

    nbval = subprocess.run(
        [
            *(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--nbval"),
            *("--nbval-current-env", "-p", "scripts.run_notebooks"),
            ROOT / "solutions" / f"{lesson}.ipynb",
        ],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST")},
        capture_output=True,
        text=True,
    )
    assert nbval.returncode == 0, nbval.stdout

    unanswered = run("lessons", lesson, tmp_path)
    assert [title for title in titles if f"{title}: not attempted." not in unanswered] == []
