"""A row of the gradebook, and how findings, lateness and overrides make its score.

The grader starts the file of overrides, reads it on every run, and never rewrites it.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpucourse.build import stored
from tpucourse.build.assignments import Assignment
from tpucourse.build.roster import Roster, Student
from tpucourse.build.spreadsheets import read_table
from tpucourse.grading.runner import Finding, if_it_passed_on_a_tpu
from tpucourse.grading.submissions import TPU_COMPILER
from tpumem.model import TpumemError, listing

WHOLE_LESSON = ""

OVERRIDES_TEMPLATE = (
    f"# tpumem overrides format {stored.FORMAT}. With no exercise a row sets the whole lesson.\n"
    "student,lesson,exercise,score,comment\n"
)


@dataclass(frozen=True)
class Override:
    score: float
    comment: str = ""


@dataclass
class Mark:
    student: Student
    assignment: Assignment | None  # None where the lesson could not be told, or is not being graded
    state: str  # "graded", "missing", "not a notebook", "... lesson", or a run's failure
    file: str = ""
    late: bool = False
    counts: bool = True  # False for all but the best of a student's files for one lesson
    findings: dict[str, Finding] = field(default_factory=dict)
    overrides: dict[str, Override] = field(default_factory=dict)  # by exercise, or WHOLE_LESSON
    remarks: list[str] = field(default_factory=list)  # for the student
    doubts: list[str] = field(default_factory=list)  # for the instructor
    other_lesson: str | None = None  # the file's lesson, if that is not being graded
    digest: str = ""  # of the file
    earlier: dict[str, Any] | None = None  # its last row of grades.json, kept while it is ungraded

    def recall(self, row: dict[str, Any] | None) -> None:
        """Let an earlier run's findings on the same file stand where this run can make none."""
        if row is None or not self.counts:
            return
        self.earlier, kept = row, []
        if row.get("digest", self.digest) != self.digest or row["file"] != self.file:
            return
        for name in self.findings.keys() & row["exercises"].keys():
            found, before = self.findings[name], row["exercises"][name]
            if before["status"] == "correct" and TPU_COMPILER.search(before["message"]):
                found = if_it_passed_on_a_tpu(found)
            if found.status == "not graded":
                self.findings[name] = Finding(
                    before["status"], before["message"], cost=before.get("cost")
                )
                kept.append(name)
        if kept:
            self.doubts.append(
                f"keeps an earlier run's result for {listing(sorted(kept))}, not graded now"
            )

    @property
    def lesson(self) -> str:
        return self.assignment.name if self.assignment else self.other_lesson or "unknown"

    @property
    def ungraded(self) -> list[Finding]:
        """Where the grader itself failed. While there is any, this mark has no score to give."""
        if WHOLE_LESSON in self.overrides or not self.counts:
            return []
        standing = (found for name, found in self.findings.items() if name not in self.overrides)
        return [found for found in standing if found.status == "not graded"]

    @property
    def status(self) -> str:
        if not self.counts:
            return "duplicate"
        if self.ungraded:
            return "not graded"
        if self.overrides:
            return "overridden"
        return "late" if self.late and self.state == "graded" else self.state

    def earned(self, exercise: str) -> float:
        if exercise in self.overrides:
            return self.overrides[exercise].score
        if not self.assignment or exercise not in self.findings:
            return 0
        shares = {"correct": 1, "over budget": self.assignment.over_budget}
        return self.assignment.points[exercise] * shares.get(self.findings[exercise].status, 0)

    @property
    def cost(self) -> float | None:
        """The least of its ranked answers', to as many digits as the student was shown."""
        costs = [found.cost for found in self.findings.values() if found.cost is not None]
        return round(min(costs), 3) if costs and self.counts else None

    @property
    def penalty(self) -> float:
        waived = WHOLE_LESSON in self.overrides
        return self.assignment.late_penalty if self.assignment and self.late and not waived else 0

    @property
    def score(self) -> float:
        if not self.assignment or not self.counts:
            return 0
        if WHOLE_LESSON in self.overrides:
            return self.overrides[WHOLE_LESSON].score
        return round(sum(map(self.earned, self.assignment.points)) * (1 - self.penalty), 4)

    @property
    def max_score(self) -> float:
        return self.assignment.max_score if self.assignment and self.counts else 0


@dataclass(frozen=True)
class OverrideRow:
    student: Student
    assignment: Assignment
    exercise: str
    override: Override
    where: str = field(compare=False)


def _lesson(text: str, known: Mapping[str, Assignment], where: str) -> Assignment:
    number = re.sub(r"[.,]0+$", "", text).zfill(2)
    for name, assignment in known.items():
        if text.lower() == name or number == name[:2]:
            return assignment
    raise TpumemError(f"{where}: there is no lesson {text!r}; choose from {', '.join(known)}")


def _score(text: str, most: float, where: str) -> float:
    with suppress(ValueError):
        if 0 <= (score := float(text.replace(",", "."))) <= most:
            return score
    raise TpumemError(f"{where}: the score should be a number from 0 to {most:g}, not {text!r}")


def _override_row(
    row: dict[str, str], known: Mapping[str, Assignment], people: Roster, where: str
) -> OverrideRow:
    if (student := people.find(row.get("student", ""))) is None:
        raise TpumemError(f"{where}: {row.get('student', '')!r} is not one student of this class")
    lesson = _lesson(row.get("lesson", ""), known, where)
    exercise, points = row.get("exercise", WHOLE_LESSON).lower(), lesson.points | lesson.retired
    if exercise and exercise not in points:
        choices = ", ".join(lesson.points)
        raise TpumemError(f"{where}: there is no exercise {exercise!r}; choose from {choices}")
    with_retired = lesson.as_set(lesson.retired)
    most = points.get(exercise, max(lesson.max_score, with_retired.max_score))
    override = Override(_score(row.get("score", ""), most, where), row.get("comment", ""))
    return OverrideRow(student, lesson, exercise, override, where)


def read_overrides(
    path: Path, known: Mapping[str, Assignment], people: Roster
) -> list[OverrideRow]:
    if not path.exists():
        return []
    needed = {"student", "lesson", "exercise", "score"}
    table = read_table(path, needed.issubset, "the columns student, lesson, exercise and score")
    version = re.search(r"overrides format (\d+)", table.preamble)
    if version and int(version[1]) != stored.FORMAT:
        raise TpumemError(f"{path}: is in format {version[1]}; this tpumem reads {stored.FORMAT}")
    entries: dict[tuple[str, str, str], tuple[int, OverrideRow]] = {}
    for line, row in table.rows:
        entry = _override_row(row, known, people, f"{path}, line {line}")
        place = entry.student.id, entry.assignment.name, entry.exercise
        first_line, first = entries.setdefault(place, (line, entry))
        if first != entry:
            raise TpumemError(f"{path}: lines {first_line} and {line} set the same mark; keep one")
    return [entry for _, entry in entries.values()]


def apply_overrides(entries: list[OverrideRow], marks: list[Mark]) -> None:
    """An override for work that was never handed in gets a row of its own."""
    counted = {
        (mark.student.id, mark.lesson): mark for mark in marks if mark.counts and mark.assignment
    }
    for entry in entries:
        place = entry.student.id, entry.assignment.name
        if place not in counted:
            counted[place] = Mark(entry.student, entry.assignment, "missing")
            marks.append(counted[place])
        mark = counted[place]
        if not mark.findings and mark.assignment:  # then no notebook says which exercises were set
            mark.assignment = mark.assignment.as_set([entry.exercise])
        if mark.assignment and entry.exercise not in (WHOLE_LESSON, *mark.assignment.points):
            choices = ", ".join(mark.assignment.points)
            raise TpumemError(
                f"{entry.where}: that notebook has no {entry.exercise!r}, only {choices}"
            )
        mark.overrides[entry.exercise] = entry.override
