"""One notebook to a finding for each exercise. All that a worker reports is checked here."""

import hashlib
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, get_args

from tpucourse import PACKAGES
from tpucourse.build import stored
from tpucourse.build.assignments import Assignment
from tpucourse.checking.handover import Handover
from tpucourse.exercises.definition import Exercise, Question, Status
from tpucourse.grading.planning import Step, plan
from tpucourse.grading.sandbox import Event, Limits, Outcome, Supervisor
from tpumem.compiler import runtime
from tpumem.model import TpumemError, size

ATTEMPTS = 5  # runs of one notebook, each without the cell that ended the one before
# How a cell fails when it needs something other than a name, such as a file, from a skipped one.
_MAY_NEED_MORE = ("FileNotFoundError", "FormatError", "TpumemError", "StopIteration")


@cache
def _software() -> str:
    """A change to an exercise, the library or the compiler makes earlier results void."""
    files = (path for package in PACKAGES for path in package.rglob("*"))
    sources = sorted(path for path in files if path.suffix in (".py", ".tpumem"))
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sources]
    return stored.fingerprint(digests, [runtime.installed(name) for name in ("jax", "libtpu")])


class ResultCache:
    """Finished work, kept on disk under a fingerprint of all that went into it.

    This is what resumes an interrupted run, and what lets identical work be done once.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._software = folder, _software()
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._guard = threading.Lock()

    def key(self, *parts: Any) -> str:
        return stored.fingerprint(self._software, *parts)

    def get(self, key: str) -> dict[str, Any] | None:
        try:
            return stored.read(self.folder / f"{key}.json", "result")
        except (OSError, TpumemError):  # absent, damaged or of another format: work it out again
            return None

    def put(self, key: str, result: dict[str, Any]) -> None:
        stored.write(self.folder / f"{key}.json", "result", result)

    @contextmanager
    def claim(self, keys: Iterable[str]) -> Iterator[None]:
        """Wait for any other thread that is at work on one of these."""
        with self._guard:
            locks = [self._locks[key] for key in sorted(set(keys))]
        with ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            yield


@dataclass(frozen=True)
class Finding:
    status: Status
    message: str
    picture: str = ""  # the answer's memory curve, a PNG in base64
    doubt: str = ""  # for the instructor


@dataclass
class Run:
    handovers: dict[str, Handover] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)  # for the student
    failure: str | None = None  # the first limit that was reached, or "kernel died"


def _finding(event: Event) -> Finding | None:
    texts = [event.get(name) for name in ("message", "picture", "doubt")]
    if event.get("status") not in get_args(Status) or not all(isinstance(t, str) for t in texts):
        return None
    picture = event["picture"] if re.fullmatch(r"[A-Za-z0-9+/=]*", event["picture"]) else ""
    return Finding(event["status"], event["message"][:2000], picture, event["doubt"][:500])


def _is_answer(handover: Handover) -> bool:
    return handover.get("kind") in ("value", "program", "wrong")


def _errors(outcome: Outcome) -> dict[int, tuple[str, str]]:
    """What each cell raised when it last ran. An unfilled stub is not worth a remark."""
    last = {e["cell"]: e.get("error") for e in outcome.events if type(e.get("cell")) is int}
    return {
        number: (str(error[0])[:100], str(error[1])[:300])
        for number, error in last.items()
        if isinstance(error, list) and len(error) == 2 and error[0] != "NotImplementedError"
    }


def _handovers(outcome: Outcome, assignment: Assignment) -> dict[str, Handover]:
    return {
        event["exercise"]: event["handover"]
        for event in outcome.events
        if event.get("exercise") in list(assignment.points)
        and isinstance(event.get("handover"), dict)
    }


def _stopped(failure: str | None, limits: Limits) -> str:
    return {
        "time limit": f"was stopped at the limit of {limits.seconds:g} s of CPU time",
        "memory limit": f"was stopped at the limit of {size(limits.memory)} of memory",
        "output limit": "was stopped for giving too much output",
    }.get(failure or "", "ended the process that ran it")


def _grader_error(worker: str, outcome: Outcome) -> TpumemError:
    """No student's code had run, so this must not become anybody's zero."""
    last = (outcome.log.strip().splitlines() or ["no message"])[-1]
    advice = " Raise --memory." if outcome.failure == "memory limit" else ""
    return TpumemError(f"the grader could not {worker} ({outcome.failure}): {last}.{advice}")


@dataclass(frozen=True)
class Runner:
    supervisor: Supervisor
    results: ResultCache
    every_cell: bool = False

    def grade(
        self, assignment: Assignment, cells: list[str], variant: str, seed: int
    ) -> tuple[Run, dict[str, Finding]]:
        steps, run = plan(assignment, cells, self.every_cell), Run()
        if steps:
            key = self._key("run", assignment.name, cells, steps, variant)
            with self.results.claim([key]):
                if (saved := self.results.get(key)) is None:
                    everything = plan(assignment, cells, every_cell=True)
                    saved = asdict(self._run(assignment, steps, everything, variant))
                    self.results.put(key, saved)
            run = Run(**saved)
        findings = self._judge(assignment, run.handovers, variant, seed)
        return run, {e.id: findings.get(e.id) or self._absent(e, run) for e in assignment.exercises}

    @property
    def _own_supervisor(self) -> Supervisor:
        return replace(self.supervisor, limits=self.supervisor.limits.at_least_usual())

    def _key(self, *parts: Any) -> str:
        return self.results.key(asdict(self.supervisor.limits), *parts)

    def _absent(self, exercise: Exercise, run: Run) -> Finding:
        message = f"The notebook gave no `{exercise.answer}`."
        if run.remarks:
            message += " If you wrote one, see the remarks on the run."
        return Finding("not attempted", message)

    def _compile_cache(self, assignment: Assignment, variant: str) -> Path:
        """Compiles that only the grader's own code has made. Every other worker gets a copy."""
        key = self.results.key("cache", assignment.name, variant)
        folder = self.results.folder / key
        with self.results.claim([key]):
            if self.results.get(key) is None:
                job = {"lesson": assignment.name, "variant": variant}
                outcome = self._own_supervisor.run(f"{__package__}.warm_worker", job, folder, True)
                if outcome.failure:
                    raise _grader_error(f"prepare {assignment.name}", outcome)
                self.results.put(key, {})
        return folder

    def _run(
        self, assignment: Assignment, steps: list[Step], everything: list[Step], variant: str
    ) -> Run:
        run, cache = Run(), self._compile_cache(assignment, variant)
        left_out: list[Any] = []  # numbers of cells, and ids of exercises
        for _ in range(ATTEMPTS):
            settled = left_out + [name for name, h in run.handovers.items() if _is_answer(h)]
            todo = [step for step in steps if step.get("cell", step.get("exercise")) not in settled]
            if not any("exercise" in step for step in todo):
                break
            job = {"lesson": assignment.name, "variant": variant, "steps": todo}
            outcome = self.supervisor.run(f"{__package__}.notebook_worker", job, cache)
            if not outcome.began:
                raise _grader_error("start a kernel", outcome)
            run.handovers |= _handovers(outcome, assignment)
            errors = _errors(outcome)
            if outcome.failure:
                left_out.append(outcome.step)
                self._record_failure(run, outcome, assignment)
            elif (
                steps != everything
                and any(name in _MAY_NEED_MORE for name, _ in errors.values())
                and sum(map(_is_answer, run.handovers.values())) < len(assignment.points)
            ):
                steps = everything
            else:
                break
        raised = [f"Code cell {n} raised {name}: {text}" for n, (name, text) in errors.items()]
        run.remarks += raised[:20]
        return run

    def _record_failure(self, run: Run, outcome: Outcome, assignment: Assignment) -> None:
        run.failure = run.failure or (outcome.failure or "").replace("crashed", "kernel died")
        what = _stopped(outcome.failure, self.supervisor.limits)
        if outcome.step in list(assignment.points):
            failed = {"format": 1, "kind": "error", "message": f"it {what}."}
            run.handovers[outcome.step] = failed
        else:
            run.remarks.append(f"Code cell {str(outcome.step)[:9]} {what}, and was left out.")

    def _judge(
        self, assignment: Assignment, handovers: dict[str, Handover], variant: str, seed: int
    ) -> dict[str, Finding]:
        keys = {
            e.id: self._key("finding", e.id, handover, variant if isinstance(e, Question) else seed)
            for e in assignment.exercises
            if (handover := handovers.get(e.id)) and handover.get("kind") != "missing"
        }
        with self.results.claim(keys.values()):
            found = {name: self.results.get(key) for name, key in keys.items()}
            while todo := {name: handovers[name] for name in keys if found[name] is None}:
                for name, finding in self._run_judge(assignment, todo, variant, seed).items():
                    found[name] = asdict(finding)
                    self.results.put(keys[name], asdict(finding))
        return {name: Finding(**saved) for name, saved in found.items() if saved}

    def _run_judge(
        self, assignment: Assignment, todo: dict[str, Handover], variant: str, seed: int
    ) -> dict[str, Finding]:
        """Gives at least one finding. A program that crashes the judge gets an error."""
        job = {"handovers": todo, "variant": variant, "seed": seed}
        cache = self._compile_cache(assignment, variant)
        outcome = self._own_supervisor.run(f"{__package__}.judge_worker", job, cache)
        if not outcome.began:
            raise _grader_error("start a judge", outcome)
        findings = {
            event["exercise"]: finding
            for event in outcome.events
            if event.get("exercise") in list(todo) and (finding := _finding(event))
        }
        if (last := next((name for name in todo if name not in findings), None)) is not None:
            what = _stopped(outcome.failure, self._own_supervisor.limits)
            log = outcome.log.strip().rpartition("\n")[2][:300]
            doubt = f"was not judged to the end ({outcome.failure}) {log}"
            findings[last] = Finding(
                "error", f"While it was judged, your answer {what}.", "", doubt
            )
        return findings
