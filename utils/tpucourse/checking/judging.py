"""From a hand-over to a verdict.

A program's budgets are judged at the exercise's sizes, by each compiler that is here until one
passes it. Its values are judged on CPU devices, at sizes that they can run.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tpucourse.checking import programs, two_sizes
from tpucourse.checking.budgets import hold_to_budgets
from tpucourse.checking.handover import FORMAT, READ_THE_SHAPES, Handover, size_written_in
from tpucourse.checking.programs import Program
from tpucourse.checking.values import judge_value
from tpucourse.exercises.definition import Exercise, Question, Task, Verdict, spelled
from tpucourse.models import meshes
from tpumem.model import CompilerError, counted

_SKIPS_WORK = (
    "Your answer gives the right values when small, but leaves out much of that work when large. "
    "It must compute the same thing at every size."
)
_LOOKS_DIFFERENT = (
    "may be another program at the exercise's sizes than where its values were checked; "
    "see that it does not switch on a size"
)


def judge(exercise: Exercise, handover: Handover, variant: str, seed: int = 0) -> Verdict:
    """A grader passes a `seed`, for inputs that the student has not seen."""
    kind = handover.get("kind") if handover.get("format") == FORMAT else None
    if kind == "missing":
        return Verdict("not attempted", f"Fill in `{exercise.answer}`, then run this cell again.")
    if kind == "error":
        return Verdict("error", f"Your answer could not be used: {handover.get('message')}")
    if kind == "wrong":
        return Verdict("wrong", str(handover.get("message")))
    if kind == "value" and isinstance(exercise, Question):
        return _or_failure(partial(judge_value, exercise, handover.get("value"), variant))
    if kind == "program" and isinstance(exercise, Task):
        return _or_failure(partial(_judge_program, exercise, handover, seed))
    return Verdict("error", "What the notebook handed over is not an answer to this exercise.")


def _or_failure(judging: Callable[[], Verdict]) -> Verdict:
    try:
        return judging()
    except programs.AnswerError as error:
        return Verdict("error", str(error))
    except (CompilerError, OSError, MemoryError) as error:
        cause = str(error).strip().split("\n")[0][:400] or type(error).__name__
        return Verdict("not graded", f"The check could not be finished: {cause}")


def _wrong_value(task: Task, small: Program, seed: int) -> str | None:
    """Luck with the inputs must not decide, so near the tolerance the self-check's inputs do."""
    if (n := len(small.exported.out_avals)) != len(task.outputs):
        return f"It returns {counted(n, 'array')}, and should return: {', '.join(task.outputs)}."
    results = programs.run_program(task, small, seed)

    def first_difference(tolerance: float) -> str | None:
        """Of the first output that is off by more than `tolerance`."""
        for name, pair in zip(task.outputs, results, strict=True):
            if programs.difference(name, *pair, tolerance):
                return programs.difference(name, *pair, min(tolerance, task.tolerance))
        return None

    if (
        seed
        and first_difference(task.tolerance / 100)
        and not first_difference(10 * task.tolerance)
    ):
        return _wrong_value(task, small, 0)
    # An output that is far off tells more than an earlier one that is only just.
    difference = first_difference(100 * task.tolerance) or first_difference(task.tolerance)
    said = f"On random inputs ({spelled(small.sizes)}), {difference} {task.usual_fault}"
    return difference and said.rstrip()


def _judge_program(task: Task, handover: Handover, seed: int) -> Verdict:
    large, small, *others = programs.open_programs(task, handover)
    for run in (small, *others):
        if fault := _wrong_value(task, run, seed):
            if n := size_written_in(task, large.exported, run.exported, run.sizes):
                fault += f" Your answer holds the number {n} at every size. {READ_THE_SHAPES}"
            return Verdict("wrong", fault)
    verdicts = []
    for machine in [task.ranked_on] if task.ranked_on else meshes.machines():
        verdicts.append(_or_failure(partial(_judge_on, machine, task, large, small)))
        if verdicts[-1].status == "correct":
            return verdicts[-1]
    return next((verdict for verdict in verdicts if verdict.status == "not graded"), verdicts[0])


def _judge_on(machine: str, task: Task, large: Program, small: Program) -> Verdict:
    compiled = programs.compile_program(task, large, machine)
    work = two_sizes.share_of_work(task, large, small, compiled, machine)
    if round(work, 1) <= 0.5:
        return Verdict("wrong", _SKIPS_WORK, doubt=_LOOKS_DIFFERENT)
    verdict = hold_to_budgets(task, large, compiled, machine)
    if work < two_sizes.NEARLY_ALL or two_sizes.looks_different(large, small, compiled):
        return replace(verdict, doubt=_LOOKS_DIFFERENT)
    return verdict
