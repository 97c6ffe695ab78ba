"""What an exercise is. The check in the notebook and the grader both work from this."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tpumem.model import Profile

Sizes = Mapping[str, Any]
Status = Literal["correct", "over budget", "wrong", "error", "not attempted"]


@dataclass(frozen=True)
class Verdict:
    """`message` is written for the student. "over budget" means that the values were right."""

    status: Status
    message: str
    profile: Profile | None = None
    budget: int | None = None  # bytes of temporaries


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
    form: str  # completes "The answer should be ..."
    why: str  # shown with a correct answer


@dataclass(frozen=True, kw_only=True)
class Task(Exercise):
    """Answered with a function, which is compiled for a TPU and run on CPU devices.

    It is exported once with `symbolic` sizes, then compiled `large` and run `small`. If it needs
    real sizes to be traced, as a Python loop does, the sizes in `pinnable` are set to their large
    values one after another, and stay so when it is run. As a last resort, and for any
    `shard_map`, it is exported, compiled and run at the one size `fixed`.
    Budgets must make sense at all of these.
    """

    arguments: Callable[..., tuple[Any, ...]]  # (mesh, **sizes) to sharded ShapeDtypeStructs
    symbolic: Mapping[str, str]  # as in {"batch": "8*b"}
    pinnable: Sequence[str] = ()
    large: Sizes
    small: Sizes
    fixed: Sizes
    reference: Callable[..., Any]  # a plain version, which gives the right values
    # Makes the program to judge from the answer or the reference, as `jax.value_and_grad` does.
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn
    outputs: Sequence[str]  # what to call each leaf of the program's result
    integers_below: Callable[[Sizes], int] = lambda sizes: sizes["vocab"]  # for integer inputs
    memory: Callable[[Sizes], int] | None = None  # the budget for temporaries, in bytes
    peak: Callable[[Sizes], int] | None = None  # for the whole peak, arguments included
    traffic: Callable[[Sizes], int] | None = None  # for bytes in collectives
    # Names the usual reason for a program to be over budget, or gives None.
    explain: Callable[[Profile, Sizes], str | None] = lambda profile, sizes: None
    tolerance: float = 1e-3  # relative to the largest value of each output
    device: str = "v3-8"
    axes: Mapping[str, int] = field(default_factory=lambda: {"hidden": 2, "vocab": 4})

    def at(self, sizes: Sizes, pinned: int | None) -> Sizes:
        """`sizes` with the first `pinned` of `pinnable` set; `None` stands for `fixed`."""
        if pinned is None:
            return self.fixed
        return {
            **self.large,
            **sizes,
            **{name: self.large[name] for name in self.pinnable[:pinned]},
        }


def seeded_rng(variant: str, purpose: str) -> random.Random:
    """Random numbers that are the same wherever and whenever a variant is asked for."""
    return random.Random(f"{variant}/{purpose}")
