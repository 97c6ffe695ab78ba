"""The class summary ranks the project by the cost of each student's step."""

import json

import pytest
from bs4 import BeautifulSoup

from tests.grading.classroom import COURSE, hand_in, known
from tpucourse.build.notebooks import make_notebook
from tpucourse.build.roster import Student
from tpucourse.grading import results
from tpucourse.grading.grade_class import grade
from tpucourse.grading.marks import Mark
from tpucourse.grading.runner import Finding

PROJECT = "15_fit_a_llama"


def mark(student, *costs, **fields):
    named = zip(["llama-8b", "beat-fit"], costs, strict=True)
    findings = {e.id: Finding("not attempted", "") for e in known()[PROJECT].exercises}
    findings |= {name: Finding("correct", "", cost=cost) for name, cost in named if cost}
    return Mark(Student(student), known()[PROJECT], "graded", findings=findings, **fields)


def ranking(page):
    heading = BeautifulSoup(page, "html.parser").find("h3", string="Ranking")
    rows = heading.find_next("table")("tr")[1:] if heading else []
    return [" ".join(row.get_text().split()) for row in rows]


def test_the_cheaper_step_counts_and_equal_costs_share_a_place():
    marks = [
        mark("s01", 1.316, None),
        mark("s02", 1.2, 0.9001, late=True),
        mark("s03", None, None),
        mark("s04", 0.9003, 1.1, doubts=["is not on the roster"]),
        mark("s01", 0.5, None, counts=False),
    ]
    page = results.summary_page(marks)
    assert ranking(page) == ["1 s02 0.900× late", "1 s04 0.900× worth a look", "3 s01 1.316×"]
    assert "The mark to beat is 1.08×" in page
    assert ranking(results.summary_page(marks[2:3])) == []


def test_a_cost_outlasts_a_run_that_could_not_grade():
    (row,) = json.loads(results.grades_json([mark("s01", 1.2, None)]))["rows"]
    again = mark("s01", None, None)
    again.findings["llama-8b"] = Finding("not graded", "The disk is full.")
    again.recall(row)
    assert again.cost == 1.2


@pytest.mark.slow
@pytest.mark.pinned
def test_the_solution_is_ranked_by_the_cost_that_its_check_shows(tmp_path):
    cells = make_notebook(COURSE, *COURSE.sources([PROJECT]), answers=True).cells
    hand_in(tmp_path, {"in/s01.ipynb": [c.source for c in cells if c.cell_type == "code"]})
    (graded,) = grade(COURSE, tmp_path / "in", tmp_path / "out", sandbox=False)
    assert graded.cost < 1 and f"cost {graded.cost:.3f}×" in graded.findings["beat-fit"].message
    assert ranking((tmp_path / "out/summary.html").read_text()) == [f"1 s01 {graded.cost:.3f}×"]
