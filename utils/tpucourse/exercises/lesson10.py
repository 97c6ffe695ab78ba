"""Exercises of lesson 10, Many ideas, quickly."""

import math
from typing import Any

import jax

from tpucourse.exercises.definition import Question, Sizes, Task, seeded_rng
from tpucourse.exercises.tasks import (
    brief,
    explain_gathers,
    explain_stacking,
    temporaries_at_peak,
    through_a_loss,
)
from tpucourse.models import listener
from tpumem.model import Buffer, GiB, MiB, Profile

LESSON = "10_many_ideas"

_WEIGHTS = ("`down`", "`up`", "`out`")
# A TPU's compiler sums a gradient over the cores after its loop, and the CPU's on every trip.
_GATHERS = {"all-gathers": 256 * MiB}


def stacked_residuals(compiled: Profile) -> list[Buffer]:
    """The temporaries at the peak with the axes depth, example, time and one more."""
    return [b for b in temporaries_at_peak(compiled) if b.shape and len(b.shape.dims) == 4]


def total_bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _weights(sizes: Sizes) -> int:
    return 4 * sizes["width"] * (8 * sizes["depth"] * sizes["width"] + sizes["vocab"])


def _frames(sizes: Sizes) -> int:
    """One core's share of the input, and so of any layer's output."""
    return 4 * sizes["batch"] // 8 * sizes["time"] * sizes["width"]


def example_scores(sizes: Sizes) -> int:
    """Of one example."""
    return 4 * sizes["time"] * sizes["vocab"]


def _step_budget(sizes: Sizes) -> int:
    return (
        6 * _weights(sizes) + (sizes["depth"] // 2 + 4) * _frames(sizes) + 2 * example_scores(sizes)
    )


def _explain(compiled: Profile, sizes: Sizes) -> str | None:
    """One cause at a time, as a student would meet them."""
    for buffer in temporaries_at_peak(compiled):
        dims = buffer.shape.dims if buffer.shape else ()
        is_scores = sizes["vocab"] in dims and math.prod(dims) % (example_scores(sizes) // 4) == 0
        if is_scores and buffer.bytes > 2 * max(example_scores(sizes), _weights(sizes) / 2):
            stacked = explain_stacking(compiled, "trip of the loop")
            return stacked or f"The scores of many examples are live at once: {brief(buffer)}."
    if total_bytes(stacked_residuals(compiled)) > 1.5 * sizes["depth"] * _frames(sizes):
        return explain_stacking(compiled, "trip of the loop")
    if total_bytes([b for b in compiled.peak_buffers if b.kind == "output"]) > 2 * _weights(sizes):
        return "The old state and the new state each have their own memory."
    return None


def _takes_whole_examples(compiled: Profile, sizes: Sizes) -> str | None:
    """An example's scores have the shape of `out`, so it is the trips that tell."""
    trips = {op.name: op.trips or 1 for op in compiled.ops if op.opcode == "while"}
    slices = max(math.prod(trips.get(loop, 1) for loop in op.inside) for op in compiled.ops)
    if slices > sizes["batch"] // 8:
        return None
    return "But a slice is as large as a whole example, and must be less."


def listener_task(**fields: Any) -> Task:
    return Task(
        large=listener.SIZES,
        small=[
            {"time": 64, "width": 8, "vocab": 32},
            {"batch": 16, "width": 8, "vocab": 32},
            {"batch": 16, "time": 4, "width": 8},
        ],
        axes=listener.AXES,
        traffic=lambda sizes: 2 * _weights(sizes),
        explain_memory=_explain,
        explain_traffic=explain_gathers,
        **fields,
    )


def _encoder_arguments(on: Any, **sizes: Any) -> tuple[Any, ...]:
    state, frames, _ = listener.shapes(on, **sizes)
    return state["params"]["layers"], frames


def output_arguments(on: Any, **sizes: Any) -> tuple[Any, ...]:
    state, frames, words = listener.shapes(on, **sizes)
    return state["params"]["out"], frames, words


def _planned_sizes(variant: str) -> dict[str, int]:
    roll = seeded_rng(variant, "stacked-on-paper")
    return listener.SIZES | {
        "batch": roll.randrange(72, 121, 8),
        "time": roll.randrange(1152, 2049, 128),
        "width": roll.randrange(512, 897, 128),
        "depth": roll.randrange(19, 29),
    }


def _stacked_bytes(sizes: Sizes, bytes_per_unit: int = 4 * 2 + 4 * 1 + 2) -> int:
    """A layer keeps its wide value in bf16, a mask as wide, and its narrow input in bf16."""
    return sizes["depth"] * _frames(sizes) // 4 * bytes_per_unit


EXERCISES = [
    Question(
        id="stacked-on-paper",
        title="Size up a cause",
        answer="stacked_bytes",
        given=_planned_sizes,
        expected=_stacked_bytes,
        mistakes=lambda sizes: [
            (
                _stacked_bytes(sizes) * 8,
                "That is all eight cores. Each has an eighth of the batch.",
            ),
            (_stacked_bytes(sizes, 8), "That is the largest of them. The loop keeps three."),
            (
                _stacked_bytes(sizes, 10),
                "The `pred` mask is stacked too, at a byte for each value.",
            ),
            *(
                (_stacked_bytes(sizes, n), "Mind the recorded types: none of the three is `f32`.")
                for n in (36, 24)
            ),
            (_stacked_bytes(sizes) // sizes["depth"], "That is one layer's slice."),
        ],
        form="the bytes on one core of the three buffers that have a slice for each layer",
        why="Now you know the most that a checkpoint could save, before you write one.",
        hints=[
            "Name every axis of the three recorded buffers above. One length is a share of a size, "
            "and one is a multiple of a size.",
            "Each has its own type. Try your rule on `listener.SIZES` first, and compare it with "
            "their sizes above.",
        ],
    ),
    listener_task(
        id="lean-encoder",
        title="A lean encoder",
        answer="lean_encode",
        arguments=_encoder_arguments,
        reference=listener.encode,
        wrap=through_a_loss,
        outputs=["a loss on the result", *(f"the gradient for {w}" for w in _WEIGHTS[:2])],
        memory=lambda sizes: (sizes["depth"] + 16) * _frames(sizes),
        on_cpu={"temporaries": 3 * GiB, **_GATHERS},
        hints=[
            "The loop over layers stacks its residuals, as the loop over examples did in lesson 6.",
            "Of the three stacked buffers, which can be made again from another?",
        ],
    ),
    listener_task(
        id="lean-scores",
        title="A lean output layer",
        answer="lean_transcript_loss",
        arguments=output_arguments,
        reference=listener.transcript_loss,
        wrap=lambda fn: jax.value_and_grad(fn, (0, 1)),
        outputs=["the loss", "the gradient for `out`", "the gradient for `heard`"],
        memory=lambda sizes: example_scores(sizes) * 5 // 4,
        on_cpu={"temporaries": 3 * GiB // 2, **_GATHERS},
        over_on_cpu=_takes_whole_examples,
        hints=[
            "These are logits by another name. How large are those of one example, and what else "
            "must be live beside them?",
            "A slice has to be less than an example, and it has to stay on its own core. Which "
            "axis is split over the cores, and which is not?",
        ],
    ),
    listener_task(
        id="under-budget",
        title="The whole step, under budget",
        answer="lean_step",
        arguments=listener.shapes,
        reference=listener.step,
        outputs=[
            *(
                f"the new `{part}` of {weight}"
                for part in ("average", "mean", "params", "rms")
                for weight in _WEIGHTS
            ),
            "the loss",
        ],
        peak=_step_budget,
        on_cpu={"peak": 7 * GiB, **_GATHERS},
        hints=[
            "Write `listener.step` again, with a loss made of your two lean functions.",
            "One cause is left, and it is not a temporary. What is live at position 0, and why "
            "twice?",
        ],
    ),
]
