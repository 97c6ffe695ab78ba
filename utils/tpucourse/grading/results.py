"""The folder that grading writes: gradebooks for programs, and pages for people.

A regrade replaces only what an earlier run wrote there.
"""

import hashlib
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
from filelock import FileLock, Timeout
from markupsafe import Markup

from tpucourse.build import stored
from tpucourse.build.assignments import Assignment
from tpucourse.build.roster import Student
from tpucourse.build.spreadsheets import csv_text
from tpucourse.exercises.definition import STATUSES, Task, Verdict
from tpucourse.grading.marks import OVERRIDES_TEMPLATE, WHOLE_LESSON, Mark
from tpucourse.grading.runner import Finding
from tpucourse.notebook.verdicts import verdict_html, with_code
from tpumem.model import TpumemError

STATE = ".state"
OVERRIDES = "overrides.csv"

_COLUMNS = (*STATUSES, "overridden")
_FIGURE = re.compile(r"(-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?)")

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["points"] = "{:g}".format
_TEMPLATES.filters["code"] = lambda text: Markup(with_code(text))


def _row(mark: Mark) -> dict[str, Any] | None:
    """What could not be graded has none, unless an earlier run gave it one."""
    if mark.ungraded:
        return mark.earlier
    return {
        "student": mark.student.id,
        **{name: getattr(mark, name) for name in ("lesson", "score", "max_score", "status")},
        **{name: getattr(mark, name) for name in ("file", "late", "remarks", "doubts", "digest")},
        "exercises": {
            name: {"score": mark.earned(name), "status": found.status, "message": found.message}
            | ({} if found.cost is None else {"cost": found.cost})
            for name, found in mark.findings.items()
            if found.status != "not graded"  # and overridden
        },
    }


def earlier_rows(out: Path) -> dict[tuple[str, str], dict[str, Any]]:
    """The marks that an earlier run wrote into `out`, by student and lesson."""
    path = out / "grades.json"
    with suppress(OSError, TpumemError, LookupError, TypeError):  # an edited file is kept aside
        rows = stored.read(path, "grades")["rows"]
        marked = (row for row in rows if row["status"] not in ("duplicate", "missing"))
        return {(row["student"], row["lesson"]): row for row in marked}
    return {}


def grades_csv(marks: list[Mark]) -> str:
    columns = ("student", "lesson", "score", "max_score", "status")
    rows = [
        [row[name] for name in columns]
        if (row := _row(m))
        else (m.student.id, m.lesson, "", m.max_score, m.status)
        for m in marks
    ]
    return csv_text([columns, *rows])


def grades_json(marks: list[Mark]) -> str:
    rows = list(filter(None, map(_row, marks)))
    ungraded = [
        {
            "student": m.student.id,
            "lesson": m.lesson,
            "file": m.file,
            "cause": m.ungraded[0].message,
        }
        for m in marks
        if m.ungraded
    ]
    return stored.dumps("grades", {"rows": rows, "not_graded": ungraded})


def _canvas_csv(columns: list[Assignment], students: list[dict[str, Mark]]) -> str:
    """Canvas knows a student by the first of these that it can match: ID, SIS ids, name."""
    heading = ["Student", "ID", "SIS User ID", "SIS Login ID", "Section"]
    rows: list[list[str | float]] = [[*heading, *(lesson.canvas for lesson in columns)]]
    for own in students:
        s = own[columns[0].name].student
        login = s.sis_login_id or ("" if s.canvas_id or s.sis_user_id else s.id)
        scores = [own[lesson.name].score for lesson in columns]
        rows.append([s.name or s.id, s.canvas_id, s.sis_user_id, login, s.section, *scores])
    return csv_text(rows)


def canvas_files(marks: list[Mark]) -> dict[str, str]:
    """Canvas imports even a blank over an existing grade, so every cell here holds a real mark.

    A student with marks for only some of the lessons goes in a file for each of those. No row
    gives the points possible, since Canvas would change the assignment to match it.
    """
    by_student: dict[str, dict[str, Mark]] = defaultdict(dict)
    lessons = {}
    for mark in marks:
        if mark.assignment and mark.counts and mark.status not in ("missing", "not graded"):
            by_student[mark.student.id][mark.lesson] = mark
            lessons[mark.lesson] = mark.assignment
    columns = [lessons[name] for name in sorted(lessons)]
    whole = [own for own in by_student.values() if len(own) == len(columns)]
    files = {"canvas.csv": _canvas_csv(columns, whole)}
    for lesson in columns:
        rest = [
            own for own in by_student.values() if lesson.name in own and len(own) < len(columns)
        ]
        if rest:
            files[f"canvas-{lesson.name}.csv"] = _canvas_csv([lesson], rest)
    return files


def feedback_path(student: Student) -> str:
    return f"feedback/{stored.file_name(student.id)}.html"


def feedback_page(marks: list[Mark]) -> str:
    """For one student. It holds nothing about any other, and needs no other file."""

    def verdict(title: str, finding: Finding | None) -> Markup:
        finding = finding or Finding("not attempted", "")
        return Markup(verdict_html(title, Verdict(finding.status, finding.message)))

    page = _TEMPLATES.get_template("feedback.html")
    return page.render(marks=marks, verdict=verdict, whole_lesson=WHOLE_LESSON)


def _in_common(messages: list[str]) -> str:
    """Messages that differ only in their figures, with a figure kept where all agree on it."""
    pieces = zip(*map(_FIGURE.split, messages), strict=True)
    return "".join(piece[0] if len(set(piece)) == 1 else "…" for piece in pieces)


def _reasons(findings: list[Finding]) -> list[tuple[int, str]]:
    """The commonest messages, and how many got each."""
    alike = defaultdict(list)
    for finding in findings:
        if finding.status not in ("correct", "not attempted", "not graded"):
            alike[tuple(_FIGURE.split(finding.message)[::2])].append(finding.message)
    commonest = sorted(alike.values(), key=len, reverse=True)[:4]
    return [(len(messages), _in_common(messages)) for messages in commonest]


def _is_overridden(mark: Mark, exercise: str) -> bool:
    has_passed = exercise in mark.findings and mark.findings[exercise].status == "correct"
    return exercise in mark.overrides or (WHOLE_LESSON in mark.overrides and not has_passed)


def _ranking(marks: list[Mark]) -> list[tuple[int, Mark]]:
    """Each mark that has a cost, with its place. Equal costs share one."""
    costs = sorted((mark.cost, i) for i, mark in enumerate(marks) if mark.cost is not None)
    return [(1 + sum(other < cost for other, _ in costs), marks[i]) for cost, i in costs]


def _lesson_summary(assignment: Assignment, marks: list[Mark]) -> dict[str, Any]:
    marks = [mark for mark in marks if mark.assignment == assignment]
    counted = [mark for mark in marks if mark.counts]
    scores = [m.score for m in counted if m.status not in ("missing", "not graded")] or [0]
    exercises, columns = [], set[str]()
    for name, title in assignment.titles.items():
        standing = [mark for mark in counted if not _is_overridden(mark, name)]
        findings = [mark.findings[name] for mark in standing if mark.findings]
        counts: Counter[str] = Counter(finding.status for finding in findings)
        counts["overridden"] = len(counted) - len(standing)
        columns.update(+counts)
        exercises.append({"title": title, "counts": counts, "reasons": _reasons(findings)})
    return {
        "assignment": assignment,
        "mean": statistics.mean(scores),
        "median": statistics.median(scores),
        "states": Counter(mark.status for mark in marks).most_common(),
        "columns": [name for name in _COLUMNS if name in columns],
        "exercises": exercises,
        "ranking": _ranking(marks),
        "to_beat": next((e for e in assignment.exercises if isinstance(e, Task) and e.cost), None),
    }


def summary_page(marks: list[Mark]) -> str:
    graded = {(a.name, *a.points): a for mark in marks if (a := mark.assignment)}
    return _TEMPLATES.get_template("summary.html").render(
        marks=marks,
        lessons=[_lesson_summary(graded[key], marks) for key in sorted(graded)],
        feedback_path=feedback_path,
    )


@contextmanager
def claimed(out: Path, submissions: Path) -> Iterator[None]:
    read, written = submissions.resolve(), out.resolve()
    if written.is_relative_to(read) or any(
        read.is_relative_to(written / n) for n in (STATE, "feedback")
    ):
        raise TpumemError(f"{out}: grading would write among the submissions; name another folder")
    (out / STATE).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / STATE / "lock", timeout=0):
            yield
    except Timeout as error:
        raise TpumemError(f"{out}: another `tpumem grade` is writing there") from error


def _texts(marks: list[Mark]) -> Iterator[tuple[str, str]]:
    yield "grades.csv", grades_csv(marks)
    yield "grades.json", grades_json(marks)
    yield from canvas_files(marks).items()
    yield "summary.html", summary_page(marks)
    own = defaultdict(list)
    for mark in marks:
        own[feedback_path(mark.student)].append(mark)
    for path, theirs in own.items():
        yield path, feedback_page(theirs)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write_results(out: Path, marks: list[Mark], say: Callable[[str], None]) -> None:
    ledger = out / STATE / "written.json"
    before = stored.read(ledger, "ledger")["files"] if ledger.exists() else {}
    ours = {
        name
        for name, was in before.items()
        if (out / name).is_file() and _digest(out / name) == was
    }
    written = {}
    for name, text in _texts(marks):
        path = out / name
        if (
            path.exists()
            and name not in ours
            and path.read_bytes() != text.encode(errors="replace")
        ):
            spare = (path.with_stem(f"{path.stem}.edited-{n}") for n in count(1))
            kept = path.rename(next(p for p in spare if not p.exists()))
            say(f"{path} had been edited, and is now {kept.name}. Put changes in {OVERRIDES}.")
        stored.write_text(path, text)
        written[name] = _digest(path)
    for name in ours - written.keys():
        (out / name).unlink()
    stored.write(ledger, "ledger", {"files": written})
    if not (out / OVERRIDES).exists():
        stored.write_text(out / OVERRIDES, OVERRIDES_TEMPLATE)
