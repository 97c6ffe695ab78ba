"""Exercises of lesson 7, Is it slower?"""

from collections.abc import Mapping

import jax

from tpucourse.exercises.definition import Question, Sizes, seeded_rng
from tpucourse.exercises.tasks import head_task, logits_bytes
from tpucourse.models import head
from tpucourse.models.recordings import recorded
from tpumem.cost.collectives import collectives
from tpumem.model import MiB, Profile

LESSON = "07_is_it_slower"


def _plan(variant: str) -> dict[str, float]:
    roll = seeded_rng(variant, "paper-time")
    return {
        "tokens": roll.randrange(16, 129) * 2048,
        "hidden": roll.randrange(1024, 8193, 256),
        "vocab": roll.randrange(30_000, 130_000, 32),
        "cores": 8,
        "flops_per_second": 61.5e12,
    }


def _seconds(plan: Mapping[str, float]) -> float:
    flops = 6 * plan["tokens"] * plan["hidden"] * plan["vocab"]
    return flops / plan["cores"] / plan["flops_per_second"]


def _chunk_budget(variant: str) -> int:
    return seeded_rng(variant, "choose-chunk").randrange(130, 1500) * MiB


def _spare(budget: int) -> dict[int, int]:
    chunks = (1, 2, 4, 8, 16)
    return {n: budget - (recorded(f"head_chunk_{n}").temp_bytes or 0) for n in chunks}


def _choice(budget: int, steps_up: int = 0) -> tuple[int, int]:
    spare = _spare(budget)
    chunk = max(n for n, left in spare.items() if left >= 0) * 2**steps_up
    return chunk, spare[chunk]


def _summed_once(sizes: Sizes) -> int:
    return logits_bytes(sizes) * 3 // 2


def _summed_twice(compiled: Profile, sizes: Sizes) -> str | None:
    sums = [c for c in collectives(compiled) if c.kind == "all-reduce"]
    if sum(c.total_bytes >= logits_bytes(sizes) for c in sums) > 1:
        return "The logits are made and summed across cores twice."
    return None


EXERCISES = [
    Question(
        id="paper-time",
        title="The least time, on paper",
        answer="least_seconds",
        given=_plan,
        expected=_seconds,
        mistakes=lambda plan: [
            (_seconds(plan) / 3, "That is the forward product. The gradient needs two more."),
            (_seconds(plan) / 2, "A multiply and an add are two FLOPs."),
            (_seconds(plan) * plan["cores"], "That is one core doing all the work."),
            (_seconds(plan) * 1000, "That is in milliseconds. Give seconds."),
        ],
        tolerance=2e-3,
        form="the seconds for the head's three matrix products, at the peak rate of all cores",
        why="No version of the head can beat this, so it is the yardstick for all of them.",
        hints=[
            "One product takes 2 × tokens × hidden × vocab FLOPs, and there are three.",
            "Divide by the number of cores, and by what a core does in a second.",
        ],
    ),
    head_task(
        id="gradient-in-the-loop",
        title="The gradient inside the loop",
        answer="loss_and_gradients",
        reference=jax.value_and_grad(head.loss, (0, 1)),
        wrap=lambda fn: fn,
        traffic=_summed_once,
        explain_traffic=_summed_twice,
        hints=[
            "Call `jax.value_and_grad(head.loss, argnums=(0, 1))` on one example, in the body.",
            "Every example adds to the loss and to the gradient for `w`, so those are the carry. "
            "Each has its own gradient for `h`, so that is the body's output.",
            "Start the carry at `(0.0, jnp.zeros_like(w))`, and return `dh[0]` from the body.",
        ],
    ),
    head_task(
        id="custom-gradient",
        title="A loss with its own gradient",
        answer="fast_loss",
        traffic=_summed_once,
        explain_traffic=_summed_twice,
        hints=[
            "`loss_and_gradients` already returns a value and something to save.",
            "The backward rule gets the saved `(dh, dw)` and a number `g`. It returns one entry "
            "for each of the three arguments, and `None` for `targets`.",
            "`return g * dh, g * dw, None`",
        ],
    ),
    Question(
        id="choose-chunk",
        title="Choose a chunk",
        answer="chunk_and_spare",
        given=_chunk_budget,
        expected=_choice,
        mistakes=lambda budget: [
            (_choice(budget, 1), "That chunk is over the budget."),
            (_choice(budget)[0], "That is the chunk. Also give the bytes that it leaves."),
            (
                (_choice(budget)[0], _choice(budget)[1] / MiB),
                "The chunk is right. Give what it leaves in bytes, not MiB.",
            ),
        ],
        form="a pair: the largest chunk within the budget, and the budget less its `temp_bytes`",
        why="Memory doubles with the chunk and time hardly moves, so a smaller one costs little.",
        hints=[
            "`by_chunk` maps each chunk to its profile.",
            "Keep the chunks whose `temp_bytes` is at most `budget`, and take the largest.",
        ],
    ),
    head_task(
        id="token-tiles",
        title="Smaller than an example",
        answer="tiled_loss",
        memory=lambda sizes: logits_bytes(sizes) // sizes["batch"],
        traffic=_summed_once,
        explain_traffic=_summed_twice,
        hints=[
            "To the loss, 4 examples of 512 tokens are the same as 1 of 2048.",
            "Reshape `h` to `(-1, 512, hidden)` and `targets` to `(-1, 512)`, then use "
            "`tpumem.unstack`.",
        ],
    ),
]
