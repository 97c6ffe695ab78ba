"""One notebook to a finding for each exercise. All that a worker reports is checked here."""

import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tpucourse.build.assignments import Assignment
from tpucourse.checking.handover import FORMAT, Handover
from tpucourse.exercises.definition import STATUSES, Exercise, Question, Status
from tpucourse.exercises.retired import RETIRED, why_retired
from tpucourse.grading.cells import Cells, own_cells, without
from tpucourse.grading.result_cache import ResultCache
from tpucourse.grading.sandbox import DEADLINE, Event, Limits, Outcome, Supervisor
from tpucourse.grading.worker_protocol import GRADER_FAILED
from tpucourse.models.meshes import TPU, machines
from tpumem.model import size

ATTEMPTS = 5  # runs of one notebook, each without the statement that ended the one before
MANY_TRIES = 10  # different answers to one exercise, beyond which it looks like a search

Script = list[tuple[int, str]]  # cells with their numbers, in the order to run them

_MACHINE_FAULT = re.compile(
    "No space left on device|Disk quota exceeded|compiler could not write|compiler crashed"
)
_NO_COMPILER = re.compile("Cannot compile")  # for a TPU that the notebook names


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    picture: str = ""  # the answer's memory curve, a PNG in base64
    doubt: str = ""  # for the instructor
    cost: float | None = None  # as in a Verdict


def best(findings: Sequence[Finding]) -> Finding:
    """Of equally good ones, the first."""
    return min(findings, key=lambda finding: STATUSES.index(finding.status))


def if_it_passed_on_a_tpu(finding: Finding) -> Finding:
    """An answer that the TPU's compiler is shown to have passed is not failed without that."""
    if finding.status in ("correct", "not graded") or TPU in machines():
        return finding
    advice = "Install the `tpu` extra and grade again, or set an override."
    return Finding(
        "not graded",
        f"This passed with the TPU's compiler, which the grader lacks. {advice} With the CPU's it "
        f"is {finding.status}: {finding.message}",
    )


@dataclass
class Run:
    handovers: list[Handover] = field(default_factory=list)  # in the order of the checks
    errors: list[list[Any]] = field(default_factory=list)  # a cell's number, and what it raised
    stopped: list[list[Any]] = field(default_factory=list)  # a cell's number, and why it ended
    failure: str | None = None  # the first limit that was reached, or "kernel died"
    fault: str = ""  # what went wrong on the grader's side


@dataclass(frozen=True)
class Result:
    findings: dict[str, Finding]
    run: Run

    @property
    def lost(self) -> set[str]:
        graded = (name for name in self.findings if name not in RETIRED)
        return {name for name in graded if self.findings[name].status != "correct"}

    @property
    def remarks(self) -> list[str]:
        """For the student."""
        stopped = [
            f"A statement of code cell {n} {why}, and was left out." for n, why in self.run.stopped
        ]
        raised = [f"Code cell {n} raised {error}" for n, error in self.run.errors[:20]]
        return list(dict.fromkeys(stopped + raised))  # a cell may have run twice

    def or_better(self, other: "Result") -> "Result":
        findings = {name: best([other.findings[name], f]) for name, f in self.findings.items()}
        return Result(findings, other.run)


class GraderError(Exception):
    """The grader failed, and the student did not."""


def _finding(event: Event) -> Finding | None:
    texts = [event.get(name) for name in ("message", "picture", "doubt")]
    if event.get("status") not in STATUSES or not all(isinstance(t, str) for t in texts):
        return None
    picture = event["picture"] if re.fullmatch(r"[A-Za-z0-9+/=]*", event["picture"]) else ""
    cost = event["cost"] if isinstance(event.get("cost"), float) else None
    return Finding(event["status"], event["message"][:2000], picture, event["doubt"][:500], cost)


def _errors(outcome: Outcome) -> list[list[Any]]:
    """An unfilled stub is not worth a remark."""
    return [
        [event["cell"], error[:400]]
        for event in outcome.events
        if type(event.get("cell")) is int and isinstance(error := event.get("error"), str)
        if not error.startswith("NotImplementedError")
    ]


def _ids(assignment: Assignment) -> list[str]:
    return [exercise.id for exercise in assignment.exercises]


def _handovers(outcome: Outcome, assignment: Assignment) -> list[Handover]:
    return [
        event["handover"] | {"exercise": event["exercise"]}
        for event in outcome.events
        if event.get("exercise") in _ids(assignment) and isinstance(event.get("handover"), dict)
    ]


def _stopped(failure: str | None, limits: Limits) -> str:
    return {
        "time limit": f"was stopped at the limit of {limits.seconds:g} s of CPU time",
        "memory limit": f"was stopped at the limit of {size(limits.memory)} of memory",
        DEADLINE: "was still running when the time for the whole notebook was up",
        "output limit": "was stopped for giving too much output",
    }.get(failure or "", "ended the process that ran it")


def _grader_error(doing: str, outcome: Outcome) -> GraderError:
    last = (outcome.log.strip().splitlines() or ["no message"])[-1][:300].rstrip(".")
    cause = outcome.machine_fault or last
    advice = " Raise --memory." if outcome.failure == "memory limit" else ""
    return GraderError(f"The grader could not {doing} ({outcome.failure}): {cause}.{advice}")


def _absent(exercise: Exercise, run: Run, own: Cells) -> Finding:
    """An answer whose cell failed was attempted all the same."""
    sets_it = re.compile(rf"^\s*(def {exercise.answer}\b|{exercise.answer}\s*=)", re.MULTILINE)
    for number, what in [*run.stopped, *([n, f"raised {error}"] for n, error in run.errors)]:
        if sets_it.search(own.get(number, "")):
            return Finding("error", f"The cell that sets `{exercise.answer}` {what}")
    return Finding("not attempted", f"The notebook gave no `{exercise.answer}`.")


def _failures(run: Run) -> list[str]:
    """All that went wrong in a cell or in an answer."""
    return [error for _, error in run.errors] + [str(h.get("message")) for h in run.handovers]


def _lacks_a_name(failure: str, skipped: str) -> bool:
    """Whether it is for want of a name that the skipped code may set."""
    missing = re.search(r"NameError: name '(\w+)' is not defined", failure)
    return bool(missing and re.search(rf"\b{missing[1]}\b", skipped))


@dataclass(frozen=True)
class Runner:
    supervisor: Supervisor
    results: ResultCache
    every_cell: bool = False
    notebook_deadline: float = math.inf  # before the supervisor's, to leave time for judging

    def grade(
        self,
        assignment: Assignment,
        cells: Sequence[str],
        variant: str,
        seed: int,
        claimed: Collection[str] = (),
    ) -> Result:
        """`claimed` holds the exercises that the notebook's saved output calls correct.

        While a claim is unmet, its check is run again after the last cell, as if the student had
        gone back up to it. The lesson's demonstrations are skipped, unless that may cost a mark.
        """
        own, everything = own_cells(assignment, cells), without(cells)
        chosen = everything if self.every_cell else without(cells, assignment.demonstrations)
        skipped = "\n".join(cell for number, cell in everything.items() if number not in chosen)

        def attempt(some: Cells, again: Collection[str] = ()) -> Result:
            checks = [(n, cell) for n, cell in chosen.items() if any(e in cell for e in again)]
            return self._grade(assignment, [*some.items(), *checks], own, variant, seed)

        result = attempt(chosen)
        if (unmet := result.lost.intersection(claimed)) and not self.is_late:
            result = result.or_better(attempt(chosen, unmet))
        lacks_a_name = any(_lacks_a_name(failure, skipped) for failure in _failures(result.run))
        if skipped and result.lost and not self.is_late and (lacks_a_name or result.lost & unmet):
            return result.or_better(attempt(everything, unmet))
        result.run.errors = [e for e in result.run.errors if not _lacks_a_name(e[1], skipped)]
        return result

    def _grade(
        self, assignment: Assignment, cells: Script, own: Cells, variant: str, seed: int
    ) -> Result:
        run, findings = Run(), {}
        try:
            if own:  # an untouched notebook is not run
                run = self._saved_run(assignment, cells, variant)
            findings = self._judge(assignment, run.handovers, variant, seed)
        except (GraderError, OSError) as error:
            run.fault = str(error)
        found = {e.id: findings.get(e.id) or _absent(e, run, own) for e in assignment.exercises}
        if run.fault:
            found = {name: best([f, Finding("not graded", run.fault)]) for name, f in found.items()}
        elif cause := next(filter(_NO_COMPILER.search, _failures(run)), None):
            unjudged = Finding(
                "not graded", f"The notebook needs a compiler that is not here. {cause}"
            )
            found = {name: unjudged if f.status == "error" else f for name, f in found.items()}
        retired = (name for name in assignment.points if name not in found)
        found |= {name: Finding("not graded", why_retired(name)) for name in retired}
        return Result({name: found[name] for name in assignment.points}, run)

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.notebook_deadline

    @property
    def _own_supervisor(self) -> Supervisor:
        return replace(self.supervisor, limits=self.supervisor.limits.at_least_usual())

    def _key(self, *parts: Any) -> str:
        return self.results.key(asdict(self.supervisor.limits), *parts)

    def compile_cache(self, assignment: Assignment, variant: str) -> Path:
        """Compiles that only the grader's own code has made. Every other worker gets a copy."""
        key = self.results.key("cache", _ids(assignment), variant)
        folder = self.results.folder / key
        with self.results.claim([key]):
            if self.results.get(key) is None:
                job = {"exercises": _ids(assignment), "variant": variant}
                outcome = self._own_supervisor.run(f"{__package__}.warm_worker", job, folder, True)
                if outcome.failure:
                    raise _grader_error(f"prepare {assignment.name}", outcome)
                self.results.put(key, {})
        return folder

    def _saved_run(self, assignment: Assignment, cells: Script, variant: str) -> Run:
        """A run that was cut short is not saved, since the machine may have been the cause."""
        key = self._key("run", _ids(assignment), cells, variant)
        with self.results.claim([key]):
            if saved := self.results.get(key):
                return Run(**saved)
            run = self._run(assignment, cells, variant)
            if not run.failure and not run.fault:
                self.results.put(key, asdict(run))
            return run

    def _run(self, assignment: Assignment, cells: Script, variant: str) -> Run:
        run, cache = Run(), self.compile_cache(assignment, variant)
        left_out: list[Any] = []  # a statement as [cell, line], or an exercise by its id
        job = {"exercises": _ids(assignment), "variant": variant, "cells": cells}
        supervisor = replace(self.supervisor, deadline=self.notebook_deadline)
        for _ in range(ATTEMPTS):
            worker = f"{__package__}.notebook_worker"
            outcome = supervisor.run(worker, job | {"left_out": left_out}, cache)
            disk_is_full = outcome.failure and _MACHINE_FAULT.search(outcome.log)
            if outcome.failure == DEADLINE and not outcome.began and left_out:
                break
            if not outcome.began or outcome.failure == GRADER_FAILED or disk_is_full:
                raise _grader_error("run the notebook", outcome)
            run.handovers += _handovers(outcome, assignment)
            run.errors = _errors(outcome)
            if not outcome.failure:
                break
            left_out.append(step := outcome.step)
            run.failure = run.failure or outcome.failure.replace("crashed", "kernel died")
            why = _stopped(outcome.failure, self.supervisor.limits)
            if step in _ids(assignment):
                failed = {"format": FORMAT, "kind": "error", "message": f"it {why}."}
                run.handovers.append(failed | {"exercise": step})
            elif isinstance(step, list) and step and type(step[0]) is int:
                run.stopped.append([step[0], why])
            if self.is_late:
                break
        if cause := next(filter(_MACHINE_FAULT.search, _failures(run)), None):
            run.fault = f"The grader could not run the notebook: {cause[:400]}"
        return run

    def _judge(
        self, assignment: Assignment, handovers: list[Handover], variant: str, seed: int
    ) -> dict[str, Finding]:
        """The best finding for each exercise. Its last answer is tried first."""
        drawn = {e.id: variant if isinstance(e, Question) else seed for e in assignment.exercises}
        keyed = {self._key("finding", h, drawn[h["exercise"]]): h for h in reversed(handovers)}
        with self.results.claim(keyed):
            found = {key: Finding(**saved) for key in keyed if (saved := self.results.get(key))}
            while True:
                passed = {keyed[k]["exercise"] for k, f in found.items() if f.status == "correct"}
                todo = {
                    k: h for k, h in keyed.items() if k not in found and h["exercise"] not in passed
                }
                if not todo:
                    break
                found |= self._run_judge(assignment, todo, variant, seed)
        findings = {}
        for name in _ids(assignment):
            tries = [key for key, handover in keyed.items() if handover["exercise"] == name]
            if tries:
                findings[name] = best([found[key] for key in tries if key in found])
            if len(tries) > MANY_TRIES:
                doubt = f"was checked with {len(tries)} different answers {findings[name].doubt}"
                findings[name] = replace(findings[name], doubt=doubt.strip())
        return findings

    def _run_judge(
        self, assignment: Assignment, todo: dict[str, Handover], variant: str, seed: int
    ) -> dict[str, Finding]:
        """Gives at least one finding, and saves those that a judge saw to the end."""
        job = {"handovers": todo, "variant": variant, "seed": seed}
        cache = self.compile_cache(assignment, variant)
        outcome = self._own_supervisor.run(f"{__package__}.judge_worker", job, cache)
        findings = {
            event["key"]: finding
            for event in outcome.events
            if event.get("key") in list(todo) and (finding := _finding(event))
        }
        for key, finding in findings.items():
            if finding.status != "not graded":
                self.results.put(key, asdict(finding))
        if outcome.step in list(todo.keys() - findings.keys()):
            if outcome.failure == "time limit":  # as an endless loop does
                why = _stopped(outcome.failure, self._own_supervisor.limits)
                message = f"While it was judged, your answer {why}."
                findings[outcome.step] = Finding("error", message, doubt="ran out of time")
            else:
                cause = _grader_error("judge this answer", outcome)
                findings[outcome.step] = Finding("not graded", str(cause))
        if not findings:
            raise _grader_error("start a judge", outcome)
        return findings
