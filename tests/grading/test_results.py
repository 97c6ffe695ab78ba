"""The gradebook, overrides and pages, from notebooks that need no run or findings made here."""

from dataclasses import replace

import pytest

from tests.grading.classroom import COURSE, LESSON, answered, hand_in, known, rows
from tpucourse.build.assignments import assignments
from tpucourse.build.roster import Student
from tpucourse.grading import grade_class, results
from tpucourse.grading.marks import Mark, Override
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


def test_a_class_with_its_own_settings_keeps_partial_credit_and_the_late_penalty():
    findings = {"map-forward": Finding("correct", ""), "map-gradient": Finding("over budget", "")}
    assert Mark(Student("s01"), known()[LESSON], "graded", findings=findings).score == 2
    own = assignments(replace(COURSE, settings={"grading": {"late_penalty": 0.1}}))[LESSON]
    mark = Mark(Student("s01"), own, "graded", findings=findings)
    assert (mark.score, mark.status) == (3, "graded")
    mark.late = True
    assert (mark.score, mark.status) == (2.7, "late")


def test_canvas_gets_no_cell_for_work_that_was_not_handed_in():
    first, sixth = known()["01_first_spike"], known()[LESSON]
    marks = [
        Mark(Student(name), lesson, state)
        for name, states in [
            ("a", "graded graded"),
            ("b", "missing graded"),
            ("c", "missing missing"),
        ]
        for lesson, state in zip((first, sixth), states.split(), strict=True)
    ]
    files = {name: text.splitlines()[1:] for name, text in results.canvas_files(marks).items()}
    assert files == {"canvas.csv": ["a,,,a,,0,0"], f"canvas-{LESSON}.csv": ["b,,,b,,0"]}


@pytest.mark.parametrize("roster", ["id\ns01\ns02\n", None])
def test_a_file_of_another_kind_or_lesson_is_called_what_it_is(tmp_path, roster):
    files = {
        "s01.ipynb": answered(),
        "s01_towers.ipynb": known()["04_towers"].cells,
        "s02.pdf": "%",
    }
    hand_in(tmp_path / "in", files)
    path = roster and hand_in(tmp_path, {"roster.csv": roster}) / "roster.csv"
    marks = grade_class.grade(
        COURSE, tmp_path / "in", tmp_path / "out", lessons=["6"], roster=path, sandbox=False
    )
    assert sorted((mark.file, mark.lesson, mark.status) for mark in marks) == [
        ("s01.ipynb", LESSON, "graded"),
        ("s01_towers.ipynb", "04_towers", "other lesson"),
        ("s02.pdf", LESSON, "not a notebook"),
    ]
    assert "s02.pdf is not a notebook" in (tmp_path / "out/feedback/s02.html").read_text()


def test_the_summary_quotes_only_what_answers_share_and_leaves_out_the_overridden():
    def mark(name, message):
        findings = dict.fromkeys(known()[LESSON].points, Finding("correct", ""))
        findings["map-forward"] = Finding("wrong", message)
        return Mark(Student(name), known()[LESSON], "graded", findings=findings)

    marks = [mark("a", "`x` is 1.5, not 4."), mark("b", "`x` is 30, not 4."), mark("c", "Excused")]
    marks[2].overrides["map-forward"] = Override(2)
    page = " ".join(results.summary_page(marks).split())
    assert "2 × <code>x</code> is …, not 4." in page and "Excused" not in page
    assert "<th>Correct</th><th>Wrong</th><th>Overridden</th>" in page
    assert "stays a loop</td> <td>0</td><td>2</td><td>1</td>" in page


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
