"""Exercises of lesson 10, Many ideas, quickly."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp

from tpucourse.exercises.definition import Question, Sizes, Task, seeded_rng
from tpucourse.exercises.tasks import (
    brief,
    explain_gathers,
    explain_stacking,
    temporaries_at_peak,
)
from tpucourse.models import listener
from tpumem.compiler.meshes import mesh
from tpumem.compiler.profiling import profile
from tpumem.model import Buffer, Profile

LESSON = "10_many_ideas"

_WEIGHTS = ("`down`", "`up`", "`out`")


@cache
def _another_size(variant: str) -> Profile:
    roll = seeded_rng(variant, LESSON)
    arguments = listener.shapes(
        mesh("v3-8", **listener.AXES),
        batch=roll.randrange(72, 121, 8),
        time=roll.randrange(640, 1025, 128),
        depth=roll.randrange(17, 29),
    )
    return profile(listener.step, *arguments, cycles=False)


def _stacked(compiled: Profile) -> list[Buffer]:
    """The temporaries at the peak with the axes depth, example, time and one more."""
    return [b for b in temporaries_at_peak(compiled) if b.shape and len(b.shape.dims) == 4]


def _total(buffers: list[Buffer]) -> int:
    return sum(buffer.bytes for buffer in buffers)


def _weights(sizes: Sizes) -> int:
    return 4 * sizes["width"] * (8 * sizes["depth"] * sizes["width"] + sizes["vocab"])


def _frames(sizes: Sizes) -> int:
    """One core's share of the input, and so of any layer's output."""
    return 4 * sizes["batch"] // 8 * sizes["time"] * sizes["width"]


def _scores(sizes: Sizes) -> int:
    """Of one example."""
    return 4 * sizes["time"] * sizes["vocab"]


def _step_budget(sizes: Sizes) -> int:
    return 6 * _weights(sizes) + (sizes["depth"] // 2 + 4) * _frames(sizes) + 2 * _scores(sizes)


def _explain(compiled: Profile, sizes: Sizes) -> str | None:
    """One cause at a time, as a student would meet them."""
    for buffer in temporaries_at_peak(compiled):
        dims = buffer.shape.dims if buffer.shape else ()
        is_scores = sizes["vocab"] in dims and math.prod(dims) % (_scores(sizes) // 4) == 0
        if is_scores and buffer.bytes > 2 * max(_scores(sizes), _weights(sizes) / 2):
            stacked = explain_stacking(compiled, "trip of the loop")
            return stacked or f"The scores of many examples are live at once: {brief(buffer)}."
    if _total(_stacked(compiled)) > 1.5 * sizes["depth"] * _frames(sizes):
        return explain_stacking(compiled, "trip of the loop")
    if _total([b for b in compiled.peak_buffers if b.kind == "output"]) > 2 * _weights(sizes):
        return "The old state and the new state each have their own memory."
    return None


def _task(**fields: Any) -> Task:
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


def _output_arguments(on: Any, **sizes: Any) -> tuple[Any, ...]:
    state, frames, words = listener.shapes(on, **sizes)
    return state["params"]["out"], frames, words


def _through_a_loss(encode: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda layers, frames: jnp.square(encode(layers, frames)).sum())


EXERCISES = [
    Question(
        id="saved-by-layers",
        title="Size up a cause",
        answer="stacked_bytes",
        given=_another_size,
        expected=lambda run: _total(_stacked(run)),
        mistakes=lambda run: [
            (_stacked(run)[0].bytes, "That is the largest of them. The loop keeps several."),
            (_total(_stacked(run)[:2]), "There is more: look further down the list."),
            (run.temp_bytes, "That is every temporary, the scores too."),
        ],
        tolerance=1e-4,
        form="the bytes of the temporaries at the peak of `run` that have a slice for each layer",
        why="Now you know the most that a checkpoint could save, before you write one.",
        hints=[
            "List `run.peak_buffers`. The weights have a depth axis too, but they are arguments.",
            'Add up those whose `kind` is "temporary" and whose shape has four axes.',
        ],
    ),
    _task(
        id="lean-encoder",
        title="A lean encoder",
        answer="lean_encode",
        arguments=_encoder_arguments,
        reference=listener.encode,
        wrap=_through_a_loss,
        outputs=["a loss on the result", *(f"the gradient for {w}" for w in _WEIGHTS[:2])],
        memory=lambda sizes: (sizes["depth"] + 16) * _frames(sizes),
        hints=[
            "The loop over layers stacks its residuals, as the loop over examples did in lesson 6.",
            "Scan over `jax.checkpoint(listener.block)`.",
        ],
    ),
    _task(
        id="lean-transcript",
        title="A lean output layer",
        answer="lean_transcript_loss",
        arguments=_output_arguments,
        reference=listener.transcript_loss,
        wrap=lambda fn: jax.value_and_grad(fn, (0, 1)),
        outputs=["the loss", "the gradient for `out`", "the gradient for `heard`"],
        memory=lambda sizes: 5 * _scores(sizes),
        hints=[
            "These are logits by another name. Mind the order of the arguments in `in_axes`.",
            "The batch is split over all 8 cores, so `unstack` needs `batch_shards`.",
        ],
    ),
    _task(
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
        hints=[
            "Write `listener.step` again, with a loss made of your two lean functions.",
            "One cause is left, and it is not a temporary. What is live at position 0?",
            "`jax.jit(step, donate_argnums=0)`",
        ],
    ),
]
