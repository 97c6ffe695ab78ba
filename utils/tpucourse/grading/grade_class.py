"""`tpumem grade`: mark a class, with one mark that counts for each student and lesson."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import psutil

from tpucourse.build.assignments import Assignment, assignments
from tpucourse.build.course import Course
from tpucourse.build.roster import Roster, read_roster
from tpucourse.build.secret import Key, keys_for, read_secret
from tpucourse.grading import results
from tpucourse.grading.marks import Mark, apply_overrides, read_overrides
from tpucourse.grading.planning import normalized, plan, variant_in
from tpucourse.grading.runner import ResultCache, Runner
from tpucourse.grading.sandbox import Limits, Sandbox, Supervisor, Unavailable
from tpucourse.grading.submissions import Submission, read_submissions
from tpucourse.notebook.setup import PUBLIC
from tpumem.compiler import runtime
from tpumem.model import TpumemError

_PRYING = re.compile(r"(tpucourse|teaching)(\.| import .*\b)exercises\b|\.(expected|mistakes)\(")


def mark_one(
    found: Submission,
    assignment: Assignment | None,
    key: Key,
    runner: Runner,
    occasion: str = "",
) -> Mark:
    mark = Mark(found.student, assignment, "graded", found.file, found.late)
    if not found.enrolled:
        mark.doubts.append("is not on the roster")
    if found.cells is None:
        mark.state = "not a notebook"
        mark.remarks.append(f"{found.file} is not a notebook: {found.problem}.")
        return mark
    if assignment is None or found.lesson != assignment.name:
        mark.state = "unknown lesson"
        mark.remarks.append(f"{found.file} holds none of the exercises that are being graded.")
        return mark
    cells, variant = list(found.cells), key.variant(found.student.id)
    run, mark.findings = runner.grade(assignment, cells, variant, key.seed(occasion))
    mark.state, mark.remarks = run.failure or "graded", run.remarks
    mark.doubts += [f"{name} {f.doubt}" for name, f in mark.findings.items() if f.doubt]
    if (named := variant_in(cells)) is not None and (named or PUBLIC) != variant:
        mark.remarks.append("This is not the notebook that you were given. It ran with your sizes.")
        mark.doubts.append(f"names the variant {(named or PUBLIC)[:20]}, and not their own")
    given = set(map(normalized, assignment.cells))
    if any(_PRYING.search(cell) for cell in cells if normalized(cell) not in given):
        mark.doubts.append("has code that looks into the definitions of the exercises")
    return mark


def _note_copies(submissions: list[Submission], marks: list[Mark]) -> None:
    alike = defaultdict(list)
    for found, mark in zip(submissions, marks, strict=True):
        if mark.assignment and mark.findings and plan(mark.assignment, list(found.cells or ())):
            alike[found.digest].append(mark)
    for group in alike.values():
        for mark in group:
            if others := sorted({other.student.id for other in group} - {mark.student.id}):
                mark.doubts.append(f"is byte for byte the file of {', '.join(others[:5])}")


def _settle(marks: list[Mark], roster: Roster) -> list[Mark]:
    """Of several files for one lesson the best counts; a student with none gets a row too."""
    groups = defaultdict(list)
    for mark in marks:
        if mark.assignment:
            groups[mark.student.id, mark.lesson].append(mark)
    for group in groups.values():
        best = max(reversed(group), key=lambda mark: (mark.score, bool(mark.findings)))
        for mark in group:
            mark.counts = mark is best
    handed_in = {mark.lesson: mark.assignment for mark in marks if mark.assignment}
    return marks + [
        Mark(student, assignment, "missing")
        for student in roster.students
        for lesson, assignment in handed_in.items()
        if (student.id, lesson) not in groups
    ]


def mark_all(
    submissions: list[Submission],
    graded: Mapping[str, Assignment],
    keys: Mapping[str, Key],
    roster: Roster,
    runner: Runner,
    jobs: int,
    say: Callable[[str], None],
) -> list[Mark]:
    """`graded` holds the lessons to mark. If it is one, files that can't be told belong to it."""
    only = next(iter(graded.values())) if len(graded) == 1 else None

    def mark(found: Submission) -> Mark:
        assignment = graded.get(found.lesson) if found.lesson else only
        return mark_one(found, assignment, keys.get(found.lesson or "", Key()), runner)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            futures = [pool.submit(mark, found) for found in submissions]
            for done, future in enumerate(as_completed(futures), 1):
                m = future.result()
                result = f"{m.score:g} of {m.max_score:g}, {m.status}"
                say(f"[{done}/{len(futures)}] {m.student.id} {m.lesson}: {result}")
        except BaseException:
            runner.supervisor.stop.set()
            pool.shutdown(cancel_futures=True)
            raise
    marks = [future.result() for future in futures]
    _note_copies(submissions, marks)
    return _settle(marks, roster)


def _sandbox(private: Iterable[Path | None]) -> Sandbox:
    try:
        return Sandbox.bubblewrap(filter(None, private))
    except Unavailable as error:
        raise TpumemError(
            f"{error}, so students' code could read your files and use the network. Install it "
            "(`apt install bubblewrap`, or from conda-forge), or accept that with --no-sandbox"
        ) from error


def _jobs(limits: Limits) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // limits.memory))


def grade(
    course: Course,
    source: Path,
    out: Path,
    *,
    lessons: list[str] | None = None,
    secret: Path | None = None,
    roster: Path | None = None,
    limits: Limits | None = None,
    jobs: int | None = None,
    sandbox: bool = True,
    every_cell: bool = False,
    say: Callable[[str], None] = print,
) -> list[Mark]:
    """Grade the submissions in `source`, write the results into `out`, and return them."""
    if reason := runtime.problem():
        raise TpumemError(f"cannot grade here: {reason}")
    limits, known = limits or Limits(), assignments(course)
    enrolled = read_roster(roster) if roster else Roster()
    submissions = read_submissions(source, known, enrolled)
    seen = {found.lesson for found in submissions if found.lesson}
    if secret:  # one student's stray file must not stop the run
        seen = (seen & read_secret(secret).keys()) or seen
    graded = assignments(course, lessons) if lessons else {n: known[n] for n in sorted(seen)}
    keys = keys_for(list(graded), secret)
    if not roster and any(key.per_student for key in keys.values()):
        raise TpumemError(f"{secret}: each student has their own sizes; give the same --roster")
    people = Roster(
        (
            {s.id: s for s in enrolled.students} | {f.student.id: f.student for f in submissions}
        ).values()
    )
    read_overrides(out / results.OVERRIDES, known, people)  # fail before the long wait
    answers = [course.root / name for name in ("course", "solutions", "tests", ".git")]
    isolation = _sandbox([*answers, source, out, secret, roster]) if sandbox else Sandbox()
    with results.claimed(out, source):
        runner = Runner(Supervisor(isolation, limits), ResultCache(out / results.STATE), every_cell)
        marks = mark_all(submissions, graded, keys, enrolled, runner, jobs or _jobs(limits), say)
        apply_overrides(read_overrides(out / results.OVERRIDES, known, people), marks)
        marks.sort(key=lambda mark: (mark.student.id, mark.lesson, mark.counts, mark.file))
        results.write_results(out, marks, say)
    return marks
