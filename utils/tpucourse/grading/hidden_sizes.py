"""Judge a program at sizes that the student has not seen, and test that it is the same at both.

Values can be checked only at a size that a CPU can run, so a program could be the wasteful original
there and lean nonsense when large. It is therefore compiled at the size that it ran at as well.
"""

import math
import random
import re
from dataclasses import replace

from tpucourse.checking.handover import Handover
from tpucourse.checking.judging import budgets, compile_answer, compile_reference, judge
from tpucourse.exercises.definition import Exercise, Sizes, Task, Verdict, seeded_rng
from tpumem.cost.estimate import cost
from tpumem.model import Profile

LANES = 128  # a change by whole tiles leaves the padding as it was
LONG = 1024  # halving an axis this long halves the time of a run, and changes little else
QUICK = 2**25  # the product of all sizes at which a loss and its gradient take about a second

_SKIPS_WORK = (
    "Your answer gives the right values when small, but leaves out much of that work when large. "
    "It must compute the same thing at every size."
)
_LEAN_ONLY_WHEN_LARGE = (
    "saves nothing at the size where its values were checked; see that it does not switch on a size"
)


def _free_axes(task: Task, pinned: int) -> dict[str, int]:
    """The axes that can vary alone, each with the number that it must be a multiple of."""
    variables = re.findall(r"[A-Za-z_]\w*", " ".join(task.symbolic.values()))
    axes = {}
    for axis, spec in task.symbolic.items():
        simple = re.fullmatch(r"(?:(\d+)\*)?([A-Za-z_]\w*)", spec.replace(" ", ""))
        if simple and variables.count(simple[2]) == 1 and axis not in task.pinnable[:pinned]:
            # An answer may rely on whatever divides all the sizes that the student has seen.
            seen = [sizes[axis] for sizes in (task.small, task.fixed, task.large) if axis in sizes]
            axes[axis] = math.lcm(int(simple[1] or 1), math.gcd(*seen))
    return axes


def _one_shortened(sizes: Sizes, axes: dict[str, int], rng: random.Random) -> Sizes:
    choices = [
        {axis: sizes[axis] - cut}
        for axis, multiple in axes.items()
        for step in [math.lcm(multiple, LANES)]
        for cut in range(step, sizes[axis] // 8 + 1, step)
    ]
    return {**sizes, **(rng.choice(choices) if choices else {})}


def sizes_to_compile(task: Task, pinned: int, seed: int) -> Sizes:
    """The lesson's sizes, with one axis up to an eighth shorter."""
    return _one_shortened(task.large, _free_axes(task, pinned), seeded_rng(str(seed), "compile"))


def _volume(task: Task, sizes: Sizes) -> int:
    return math.prod(sizes.get(axis, task.large[axis]) for axis in task.symbolic)


def _quick(task: Task) -> Sizes:
    """`fixed`, where budgets still make sense, with its long axes halved until it runs quickly."""
    sizes = {**task.large, **task.fixed}
    while _volume(task, sizes) > QUICK:
        axes = _free_axes(task, 0)
        long = [axis for axis in axes if sizes[axis] >= max(LONG, 2 * task.small.get(axis, 0))]
        if not long:
            break
        sizes[max(long, key=sizes.__getitem__)] //= 2
    return sizes


def sizes_to_run(task: Task, pinned: int, seed: int) -> Sizes:
    """A little above a middle size; above `small` if pinned axes would make that too slow."""
    axes, rng = _free_axes(task, pinned), seeded_rng(str(seed), "run")

    def grown(base: Sizes) -> Sizes:
        sizes = dict(task.small)
        for axis, multiple in axes.items():
            n = -(-base.get(axis, task.large[axis]) // multiple)
            sizes[axis] = multiple * (n + rng.randint(0, max(1, n // 8) if n > 4 else 0))
        return task.at(sizes, pinned)

    base = _quick(task)
    middle = grown(base)
    return middle if _volume(task, middle) <= 3 * _volume(task, base) else grown(task.small)


def _is_lean(task: Task, answer: Profile, sizes: Sizes) -> bool:
    """Within budget, or well below the original: a fixed slice is a larger share of a small run."""
    taken = list(budgets(task, answer, sizes))
    if all(n <= limit for _, n, limit in taken):
        return True
    original = budgets(task, compile_reference(task, sizes), sizes)
    pairs = zip(taken, original, strict=True)
    return any(n < 0.75 * whole for (_, n, _), (_, whole, _) in pairs)


def _share_of_work(task: Task, answer: Profile, sizes: Sizes) -> float:
    """Matrix FLOPs, as a share of the original's."""
    ours, theirs = (cost(p).flops for p in (answer, compile_reference(task, sizes)))
    return ours / theirs if theirs else 1


def judge_at_hidden_sizes(
    exercise: Exercise, handover: Handover, variant: str, seed: int
) -> tuple[Verdict, str]:
    """The verdict, and what a person should look at, if anything."""
    pinned = handover.get("pinned")
    if not isinstance(exercise, Task) or not isinstance(pinned, int):  # one size for everything
        return judge(exercise, handover, variant, seed), ""
    small, large = sizes_to_run(exercise, pinned, seed), sizes_to_compile(exercise, pinned, seed)
    task = replace(exercise, small=small)
    verdict = judge(task, handover, variant, seed, large)
    if verdict.status == "over budget" and verdict.profile and large != task.large:
        if any(n > 2 * limit for _, n, limit in budgets(task, verdict.profile, large)):
            return verdict, ""
        # A near miss may be the compiler's whim, so what passed the self-check passes here.
        if (again := judge(task, handover, variant, seed)).status == "correct":
            verdict, large = again, task.large
    if verdict.status != "correct" or verdict.profile is None:
        return verdict, ""
    when_run = compile_answer(task, handover, small)
    if _is_lean(task, when_run, small):
        return verdict, ""
    if _share_of_work(task, verdict.profile, large) < _share_of_work(task, when_run, small) / 2:
        return Verdict("wrong", _SKIPS_WORK), ""
    return verdict, _LEAN_ONLY_WHEN_LARGE
