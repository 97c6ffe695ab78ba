"""What an exercise is. The check in the notebook and the grader both work from this."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from tpumem.model import Profile, size

Sizes = Mapping[str, int]
Explanation = Callable[[Profile, Sizes], str | None]
# From the best to the worst. "not graded" is a failure of ours, and may hide a right answer.
Status = Literal["correct", "not graded", "over budget", "wrong", "error", "not attempted"]
STATUSES: tuple[Status, ...] = get_args(Status)
UNSHARDED = {"devices": 8}  # the axes of a task in which every core does the same


@dataclass(frozen=True)
class Spending:
    """How much a program takes of one of its budgets."""

    # In bytes: "temporaries", "peak", "saved", "traffic", or the "all-gathers" among that.
    # As a multiple of the reference's: "FLOPs" or "cost".
    what: str
    taken: float
    budget: float

    @property
    def is_over(self) -> bool:
        return self.taken > self.budget

    def __str__(self) -> str:
        if self.what in ("FLOPs", "cost"):
            return f"{self.what} {self.taken:.3f}× the original's, budget {self.budget:.2f}×"
        if self.is_over and size(self.taken) == size(self.budget):
            return f"{self.what} just over the budget of {size(self.budget)}"
        return f"{self.what} {size(self.taken)}, budget {size(self.budget)}"


@dataclass(frozen=True)
class Verdict:
    """`message` is written for the student. "over budget" means that the values were right."""

    status: Status
    message: str
    profile: Profile | None = None
    memory: Spending | None = None  # for the picture of `profile`
    doubt: str = ""  # for the instructor
    cost: float | None = None  # of a correct answer to a task that ranks the class


@dataclass(frozen=True, kw_only=True)
class Exercise:
    id: str  # stored in notebooks and grade files, so never changed or reused
    title: str
    answer: str  # the notebook's name for the answer
    hints: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Question(Exercise):
    """Answered with a plain value: a number, a string, or lists and dicts of them."""

    given: Callable[[str], Any]  # from a variant to what the student works on
    expected: Callable[[Any], Any]  # from what was given
    # Plausible wrong answers, each with what to tell the student who gives it.
    mistakes: Callable[[Any], Sequence[tuple[Any, str]]] = lambda given: ()
    tolerance: float = 0  # relative, for numbers
    normalize: Callable[[Any], Any] = lambda value: value  # applied to both before comparing
    form: str  # completes "The question asks for ..."
    why: str  # shown with a correct answer


class Run(NamedTuple):
    axes: Mapping[str, int]  # of a mesh of CPU devices
    sizes: list[Sizes]  # of which an answer takes the first that suits it


@dataclass(frozen=True, kw_only=True)
class Task(Exercise):
    """Answered with a function, which is compiled to find its memory and run on CPU devices.

    The budgets are judged at the sizes `large`, and may be met on a TPU's compiler or on the CPU's.
    A CPU cannot run those sizes, so values are compared at the first of `small` that suits the
    answer. Each of `small` names the axes that it shortens, to a divisor of their length. Let the
    first keep the axes that students will slice.
    """

    arguments: Callable[..., tuple[Any, ...]]  # (mesh, **sizes) to sharded ShapeDtypeStructs
    large: Sizes
    small: Sequence[Sizes]
    # Likewise for a second comparison, on one device. It keeps an axis whose slices must be tested,
    # where `small` cannot afford to.
    long: Sequence[Sizes] = ()
    reference: Callable[..., Any]  # a plain version, which gives the right values
    # Makes the program to judge from the answer or the reference, as `jax.value_and_grad` does.
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn
    outputs: Sequence[str]  # what to call each leaf of the program's result
    integers_below: Callable[[Sizes], int] = lambda sizes: sizes["vocab"]  # for integer inputs
    prepare: Callable[..., tuple[Any, ...]] = lambda *inputs: inputs  # where not any values will do
    memory: Callable[[Sizes], int] | None = None  # the budget for temporaries, in bytes
    peak: Callable[[Sizes], int] | None = None  # for the whole peak, arguments included
    traffic: Callable[[Sizes], int] | None = None  # for bytes in collectives
    # For what JAX saves for the backward pass, before any compiler. See `marking_what_is_saved`.
    saved: Callable[[Sizes], int] | None = None
    saved_as: str = ""  # the type that most of those bytes must have
    flops: float | None = None  # for matrix FLOPs, as a multiple of the reference's
    cost: float | None = None  # for `Cost.roofline`, likewise
    ranked_on: str = ""  # the one machine that judges it, so that answers' costs can be compared
    on_cpu: Mapping[str, int] | None = None  # its budgets in their place, named as in a `Spending`
    # The CPU's compiler pads nothing. So there, what these ops make is held to the budget for
    # temporaries as a TPU would store it, in tiles and with its last axis fastest.
    padded_ops: Sequence[str] = ()
    # Each gives a sentence on the compiled answer, or None where it has nothing certain to say:
    explain_memory: Explanation = lambda profile, sizes: None  # why it takes too much memory
    explain_traffic: Explanation = lambda profile, sizes: None  # why it sends too much
    over_on_cpu: Explanation = lambda profile, sizes: None  # what the CPU's looser budget lets by
    objection: Explanation = lambda profile, sizes: None  # why it is wrong, though within budget
    usual_fault: str = ""  # a sentence for an answer whose values are wrong
    needs_products: bool = True  # False if a right answer may drop the reference's matrix products
    tolerance: float = 1e-3  # relative to the largest value of each output
    axes: Mapping[str, int] = field(default_factory=lambda: {"hidden": 2, "vocab": 4})

    @property
    def runs(self) -> dict[str, Run]:
        """The comparisons of values, by their names in a hand-over."""
        one_device = dict.fromkeys(self.axes, 1)
        small = one_device if self.axes == UNSHARDED else self.axes
        choices = {"small": (small, self.small), "long": (one_device, self.long)}
        return {
            name: Run(axes, [{**self.large, **shortened} for shortened in sizes])
            for name, (axes, sizes) in choices.items()
            if sizes
        }

    def budgets(self, platform: str) -> dict[str, float]:
        if platform == "cpu" and self.on_cpu:
            return dict(self.on_cpu)
        rules = {
            "temporaries": self.memory,
            "peak": self.peak,
            "saved": self.saved,
            "traffic": self.traffic,
        }
        in_bytes = {what: rule(self.large) for what, rule in rules.items() if rule}
        ratios = {"FLOPs": self.flops, "cost": self.cost}
        return {**in_bytes, **{what: most for what, most in ratios.items() if most}}


def spelled(sizes: Sizes) -> str:
    """As in `batch 32, sequence 2048`."""
    return ", ".join(f"{axis} {n}" for axis, n in sizes.items())


def seeded_rng(variant: str, purpose: str) -> random.Random:
    """Random numbers that are the same wherever and whenever a variant is asked for."""
    return random.Random(f"{variant}/{purpose}")
