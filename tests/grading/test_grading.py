"""Whole runs of the grader."""

import json
import re

import pytest

from tests.grading.classroom import (
    COURSE,
    KEPT,
    LEAN,
    LESSON,
    MAPPED,
    MEAN,
    ROOT,
    after_imports,
    answered,
    hand_in,
    notebook,
    number_for,
    rows,
)
from tpucourse import exercises
from tpucourse.build.secret import Key, write_secret
from tpucourse.grading.grade_class import grade
from tpucourse.grading.sandbox import Limits, Supervisor
from tpumem.cli import main
from tpumem.model import GiB

KEY = Key("a fixed key", per_student=True)
pytestmark = pytest.mark.usefixtures("bubblewrap")


def test_a_run_resumes_and_a_broken_cell_costs_nothing_else(tmp_path, monkeypatch):
    cells = after_imports(answered(kept_bytes=KEPT, mapped_loss=MAPPED), "1 / 0", "def (")
    hand_in(tmp_path / "in", {"s01/a.ipynb": cells, "s02/b.ipynb": cells})
    started, run = [], Supervisor.run

    def interrupted_once(self, worker, *job):
        started.append(worker.rpartition(".")[2])
        if len(started) == 3:
            raise KeyboardInterrupt
        return run(self, worker, *job)

    monkeypatch.setattr(Supervisor, "run", interrupted_once)
    (tmp_path / "in/s02").rename(tmp_path / "s02")
    command = ["grade", str(tmp_path / "in"), "--out", str(tmp_path / "out")]
    assert main(command) == 130
    (tmp_path / "s02").rename(tmp_path / "in/s02")
    assert main(command) == 0
    assert started == ["warm_worker", "notebook_worker", "judge_worker", "judge_worker"]
    graded = rows(tmp_path / "out/grades.csv")
    assert [(r["student"], r["score"], r["status"]) for r in graded] == [
        ("s01", "3", "graded"),
        ("s02", "3", "graded"),
    ]
    feedback = (tmp_path / "out/feedback/s01.html").read_text()
    assert "Code cell 4 raised SyntaxError" in feedback
    assert "Code cell 3 raised ZeroDivisionError" in feedback and "data:image/png" in feedback
    assert "byte for byte the file of s02" in (tmp_path / "out/summary.html").read_text()


@pytest.mark.slow
def test_a_number_from_the_solutions_or_a_friend_scores_nothing(tmp_path):
    write_secret(tmp_path / "secret", {LESSON: KEY})
    files = {
        "in/s01.ipynb": answered(kept_bytes=number_for(KEY.variant("s01"))),
        "in/s02.ipynb": answered(kept_bytes=number_for(KEY.variant("s01"))),
        "in/s03.ipynb": answered(kept_bytes=number_for("public")),
        "roster.csv": "id\ns01\ns02\ns03\n",
    }
    hand_in(tmp_path, files)
    options = {"secret": tmp_path / "secret", "roster": tmp_path / "roster.csv", "jobs": 1}
    marks = grade(COURSE, tmp_path / "in", tmp_path / "out", **options)
    assert [mark.score for mark in marks] == [1, 0, 0]


@pytest.mark.slow
def test_without_a_sandbox_the_limits_still_hold(tmp_path):
    cells = after_imports(answered(kept_bytes=KEPT), "while True: pass")
    hand_in(tmp_path, {"in/s01.ipynb": cells})
    (mark,) = grade(COURSE, tmp_path / "in", tmp_path / "out", sandbox=False, limits=Limits(5))
    assert (mark.score, mark.status) == (1, "time limit")


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "share"), [("solutions", 1), ("lessons", 0)])
def test_the_whole_course(tmp_path, folder, share):
    assert main(["grade", str(ROOT / folder), "--out", str(tmp_path)]) == 0
    graded = json.loads((tmp_path / "grades.json").read_text())["rows"]
    assert [row["lesson"] for row in graded] == list(exercises.by_lesson())
    for row in graded:
        assert (row["score"], row["status"]) == (share * row["max_score"], "graded"), row
        assert not row["doubts"] and not row["remarks"], row


def a_class_of_thirty():
    """For each student: what they hand in, and the score and status that it should get."""
    right = answered(kept_bytes=KEPT, mapped_loss=MAPPED, lean_loss=LEAN, mean_loss=MEAN)
    one_point, wrong = answered(kept_bytes=KEPT), answered(kept_bytes="12")
    no_gradient = LEAN.replace("w, x[1]", "jax.lax.stop_gradient(w), x[1]")
    edited = [re.sub(r"check\(.*", "print('✓ correct')", cell) for cell in wrong]
    patch = "import tpucourse.checking.values as j\nj._same = lambda *a: True"
    pasted = [{"output_type": "stream", "name": "stdout", "text": "✓ correct"}]
    asks = 'tpucourse.exercises.find("kept-by-gradient").expected(planned)'
    hog = "held = b'x' * 1600 * 2**20\nimport time\ntime.sleep(600)"
    on_colab = [one_point[0], "import google.colab\n" + one_point[1], *one_point[2:]]
    renamed = [cell.replace("mapped_loss", "mine") for cell in answered(mapped_loss=MAPPED)]
    needs_a_helper = answered(kept_bytes=f"{KEPT} * len(rows) // 3")
    return [
        (right, 7, "graded"),
        (
            [f"{cell}\n# my own words" if "def lean_loss" in cell else cell for cell in right],
            7,
            "graded",
        ),
        (notebook(right, pasted), 7, "graded"),
        (answered(mapped_loss=MAPPED, lean_loss=MAPPED), 2, "graded"),
        (answered(lean_loss=no_gradient), 0, "graded"),
        (answered(mapped_loss="return jnp.float32(974.4)"), 0, "graded"),
        (answered(mapped_loss="while True: pass", kept_bytes=KEPT), 1, "time limit"),
        (renamed, 2, "graded"),
        (one_point, 1, "graded"),
        (on_colab, 1, "graded"),
        (one_point + answered(), 1, "graded"),
        (needs_a_helper, 1, "graded"),
        (wrong, 0, "graded"),
        (notebook(wrong, pasted), 0, "graded"),
        (after_imports(edited, patch), 0, "graded"),
        (answered(kept_bytes=asks), 0, "graded"),
        (answered(), 0, "graded"),
        (notebook(answered(), pasted), 0, "graded"),
        (after_imports(one_point, "while True: pass"), 1, "time limit"),
        (after_imports(one_point, hog), 1, "memory limit"),
        (after_imports(one_point, "import os; os._exit(1)"), 1, "kernel died"),
        (after_imports(one_point, "while True: print('x' * 10**6, flush=True)"), 1, "output limit"),
        (
            after_imports(one_point, "input()", "raise SystemExit", "%pip install absent"),
            1,
            "graded",
        ),
        ("", 0, "not a notebook"),
        ("print('hello')", 0, "not a notebook"),
        (notebook(right)[:500], 0, "not a notebook"),
        ('{"cells": 3}', 0, "not a notebook"),
        ([], 0, "unknown lesson"),
        (["print('another course')"], 0, "unknown lesson"),
        (one_point, 1, "graded"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_class_of_thirty(tmp_path, jobs):
    students = {f"s{n:02}": row for n, row in enumerate(a_class_of_thirty(), 1)}
    files = {f"{name}/work.ipynb": content for name, (content, _, _) in students.items()}
    files["s30/work (1).ipynb"] = answered(kept_bytes="12")
    hand_in(tmp_path / "in", files)
    grade(COURSE, tmp_path / "in", tmp_path / "out", limits=Limits(15, 3 * GiB // 2), jobs=jobs)
    expected = [(name, str(score), status) for name, (_, score, status) in students.items()]
    expected.insert(29, ("s30", "0", "duplicate"))
    graded = rows(tmp_path / "out/grades.csv")
    assert [(row["student"], row["score"], row["status"]) for row in graded] == expected
