"""Exercises of lesson 2, Reading a TensorBoard profile."""

from functools import cache
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp

from tpucourse.exercises.definition import Question, seeded_rng
from tpucourse.exercises.tasks import temporaries_at_peak
from tpumem.compiler.profiling import profile
from tpumem.model import Buffer, GiB, MiB, Profile

LESSON = "02_tensorboard"


def _array(*dims: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(dims, "float32")


def _predict(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def train_step(weights: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    grads = jax.grad(lambda weights: (_predict(weights, x) ** 2).mean())(weights)
    return [w - 0.01 * g for w, g in zip(weights, grads, strict=True)]


def evaluate(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    return (_predict(weights, x) ** 2).mean()


@cache
def _model(variant: str) -> tuple[list[jax.ShapeDtypeStruct], int]:
    """The weights of a network with one layer much wider than the rest, and its batch size."""
    roll = seeded_rng(variant, LESSON)
    widths = [roll.randrange(512, 2049, 128) for _ in range(roll.randrange(6, 13))]
    widths[roll.randrange(1, len(widths) - 2)] = roll.randrange(6144, 12289, 128)
    weights = [_array(*pair) for pair in pairwise(widths)]
    return weights, roll.randrange(16_384, 32_769, 1024)


@cache
def _step(variant: str) -> Profile:
    weights, batch = _model(variant)
    x = _array(batch, weights[0].shape[0])
    return profile(train_step, weights, x, device="v3-8", cycles=False)


@cache
def _job(variant: str) -> tuple[Profile, Profile]:
    weights, batch = _model(variant)
    x = _array(batch * seeded_rng(variant, "evaluate").randrange(7, 11), weights[0].shape[0])
    return profile(evaluate, weights, x, device="v3-8", cycles=False), _step(variant)


def _peaks(job: Any) -> list[int]:
    return sorted(module.peak_bytes for module in job)


def _bar(buffer: Buffer, unit: int = 1) -> dict[str, float]:
    return {"left": buffer.start, "right": buffer.end, "height": buffer.bytes / unit}


def _bar_mistakes(step: Any) -> list[tuple[Any, str]]:
    tallest, second = temporaries_at_peak(step)[:2]
    right = _bar(tallest)
    return [
        (_bar(tallest, MiB), "The right bar, but its height is in MiB. Give bytes."),
        (
            right | {"height": step.peak_bytes},
            "That is the height of the whole curve. The bar is as tall as one buffer.",
        ),
        (
            right | {"left": 0, "right": len(step.curve) - 1},
            "That is the whole program. A temporary is live for only a part of it.",
        ),
        (right | {"right": tallest.end + 1}, "`right` is the last position at which it is live."),
        (_bar(second), "That is the second largest temporary at the peak."),
    ]


def _resident(variant: str) -> dict[str, int]:
    weights, batch = _model(variant)
    weight_bytes, batch_bytes = sum(4 * w.size for w in weights), 4 * batch * weights[0].shape[0]
    return {
        "peak of train_step": _step(variant).peak_bytes or 0,
        "weights, passed to the step": weight_bytes,
        "batch, passed to the step": batch_bytes,
        "best weights so far": weight_bytes,
        "batches loaded ahead": batch_bytes * seeded_rng(variant, "ahead").randrange(2, 9),
    }


def _on_device(held: Any) -> int:
    return sum(n for name, n in held.items() if "passed" not in name)


EXERCISES = [
    Question(
        id="highest-module",
        title="Which module?",
        answer="highest_mib",
        given=_job,
        expected=lambda job: _peaks(job)[-1] / MiB,
        mistakes=lambda job: [
            (_peaks(job)[0] / MiB, "That is one module's peak, and the other's is higher."),
            (
                max(module.needed_bytes for module in job) / MiB,
                "The right module, but that figure includes fragmentation. Give the one without.",
            ),
            (sum(_peaks(job)) / MiB, "The modules take turns, so their peaks do not add up."),
            (_peaks(job)[-1], "That is in bytes. The page shows MiB."),
            (_peaks(job)[-1] / GiB, "That is in GiB. The page shows MiB."),
            (_peaks(job)[-1] / 1e6, "A MiB is 1024 × 1024 bytes, not a million."),
        ],
        tolerance=5e-4,
        form="the highest peak of any module in `job`, in MiB",
        why="The module that runs out of memory need not be the one that trains.",
        hints=[
            "In XProf, pick each of the two newest sessions and read Peak memory allocation.",
            "In Python, each profile in `job` has `peak_bytes`. A MiB is `2**20` bytes.",
        ],
    ),
    Question(
        id="lifetime-bar",
        title="Draw the bar",
        answer="bar",
        given=_step,
        expected=lambda step: _bar(temporaries_at_peak(step)[0]),
        mistakes=_bar_mistakes,
        form='a dict of two positions and a size in bytes, with keys "left", "right" and "height"',
        why="The forward pass writes it, and it waits there until the backward pass has read it.",
        hints=[
            '`their_step.peak_buffers` is sorted by size. Take the first of `kind` "temporary".',
            "A buffer has `start`, `end` and `bytes`.",
        ],
    ),
    Question(
        id="beside-the-module",
        title="What the viewer leaves out",
        answer="device_bytes",
        given=_resident,
        expected=_on_device,
        mistakes=lambda held: [
            (
                held["peak of train_step"],
                "That is what the memory viewer shows. The device also holds arrays that the "
                "step never sees.",
            ),
            (sum(held.values()), "That counts the arguments twice: they are in the step's peak."),
            (
                _on_device(held) - held["best weights so far"],
                "The best weights so far are a second copy, in buffers of their own.",
            ),
            (
                _on_device(held) - held["batches loaded ahead"],
                "The batches loaded ahead are on the device too, and are no arguments yet.",
            ),
        ],
        form="a number of bytes: the sum of some of the entries of `held`",
        why="This is how a step that fits in the memory viewer can still run out of memory.",
        hints=[
            "A module's peak includes its arguments, and nothing else that is on the device.",
            "Add to the peak only those arrays that are not passed to the step.",
        ],
    ),
]
