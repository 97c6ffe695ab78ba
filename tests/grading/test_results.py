"""The gradebook, overrides and pages, from notebooks that need no run or findings made here."""

from dataclasses import replace

import pytest

from tests.grading.classroom import COURSE, LESSON, answered, hand_in, known, rows
from tpucourse.build.roster import Student
from tpucourse.grading import grade_class, results
from tpucourse.grading.marks import Mark
from tpucourse.grading.runner import Finding
from tpumem.cli import main
from tpumem.model import TpumemError

ROSTER = 'Student,ID,SIS User ID,SIS Login ID,Section\n=1+1,101,,s01,A\n"B, 2",102,,s02,A\n'


@pytest.fixture
def grade(tmp_path):
    files = {"in/s01/a.ipynb": answered(), "in/s01/b.ipynb": "{", "roster.csv": ROSTER}
    hand_in(tmp_path, files)
    options = {"roster": tmp_path / "roster.csv", "sandbox": False}
    return lambda: grade_class.grade(COURSE, tmp_path / "in", tmp_path / "out", **options)


def override(tmp_path, *lines):
    with (tmp_path / "out/overrides.csv").open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def test_every_file_and_every_student_has_a_row(grade, tmp_path):
    grade()
    assert [list(row.values()) for row in rows(tmp_path / "out/grades.csv")] == [
        ["s01", LESSON, "0", "0", "duplicate"],
        ["s01", LESSON, "0", "7", "graded"],
        ["s02", LESSON, "0", "7", "missing"],
    ]


def test_overrides_survive_a_regrade_and_reach_canvas(grade, tmp_path):
    grade()
    override(tmp_path, 'S01,6,map-forward,"1,5",Nearly', f"102,{LESSON},,7,Oral exam")
    written = (tmp_path / "out/overrides.csv").read_bytes()
    for _ in range(2):
        grade()
        assert (tmp_path / "out/canvas.csv").read_text().splitlines() == [
            f"Student,ID,SIS User ID,SIS Login ID,Section,{known()[LESSON].title}",
            "Points Possible,,,,,7",
            "'=1+1,101,,s01,A,1.5",
            '"B, 2",102,,s02,A,7',
        ]
    assert (tmp_path / "out/overrides.csv").read_bytes() == written
    assert "Oral exam" in (tmp_path / "out/feedback/s02.html").read_text()


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        (["s09,6,,1"], "line 3: 's09' is not one student"),
        (["s01,66,,1"], "no lesson '66'"),
        (["s01,6,mapp,1"], "no exercise 'mapp'"),
        (["s01,6,map-forward,3"], "from 0 to 2"),
        (["s01,6,,50%"], "from 0 to 7"),
        (["s01,6,,1", "s01,06,,2"], "lines 3 and 4"),
    ],
)
def test_a_bad_override_is_named(grade, tmp_path, lines, says):
    grade()
    override(tmp_path, *lines)
    with pytest.raises(TpumemError, match=says):
        grade()


def test_a_gradebook_edited_by_hand_is_kept(grade, tmp_path):
    grade()
    (tmp_path / "out/grades.csv").write_text("mine")
    grade()
    assert (tmp_path / "out/grades.edited-1.csv").read_text() == "mine"
    assert len(rows(tmp_path / "out/grades.csv")) == 3


def test_partial_credit_and_the_late_penalty():
    findings = {"map-forward": Finding("correct", ""), "map-gradient": Finding("over budget", "")}
    mark = Mark(
        Student("s01"), replace(known()[LESSON], late_penalty=0.1), "graded", findings=findings
    )
    assert (mark.score, mark.status) == (3, "graded")
    mark.late = True
    assert (mark.score, mark.status) == (2.7, "late")


def test_results_are_never_written_among_the_submissions(tmp_path, capsys):
    hand_in(tmp_path, {"s01/a.ipynb": answered()})
    assert main(["grade", str(tmp_path), "--out", str(tmp_path / "out"), "--no-sandbox"]) == 2
    assert "among the submissions" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_without_bubblewrap_the_command_asks_for_a_flag(tmp_path, capsys, monkeypatch):
    hand_in(tmp_path, {"in/s01/a.ipynb": answered()})
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["grade", str(tmp_path / "in"), "--out", str(tmp_path / "out")]) == 2
    assert "--no-sandbox" in capsys.readouterr().err


def test_text_from_a_submission_stays_text_in_a_browser(tmp_path, page):
    text = "<img src=x><script>alert(1)</script>"
    findings = dict.fromkeys(known()[LESSON].points, Finding("wrong", text))
    mark = Mark(Student(f"../{text}", text), known()[LESSON], "graded", text, findings=findings)
    mark.remarks, mark.doubts = [text], [text]
    results.write_results(tmp_path, [mark], print)
    page.goto((tmp_path / "summary.html").as_uri())
    assert f"1 × {text}" in page.inner_text("body") and not page.locator("img, script").count()
    page.locator("a").first.click()
    page.wait_for_url("**/feedback/*")
    assert page.inner_text("h1") == f"Feedback for {text}"
    assert not page.locator("img, script").count() and not page.errors and not page.blocked
