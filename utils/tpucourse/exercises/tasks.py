"""What the lessons' tasks share: those that replace the GPT's head, and those on one core."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from tpucourse.exercises.definition import UNSHARDED, Sizes, Task
from tpucourse.models import head
from tpucourse.models.meshes import sharded
from tpumem.cost.collectives import Collective, collectives
from tpumem.model import Buffer, GiB, Op, Profile, counted, size

HEAD_SIZES = {"batch": 32, "sequence": 2048, "hidden": 1024, "vocab": head.VOCAB}
HEAD_SMALL = (
    {"hidden": 8, "vocab": 64},
    {"sequence": 4, "hidden": 8},  # for an answer that slices the words
    {"sequence": 512, "vocab": 16},  # for those that have the hidden size written in
    {"batch": 8, "vocab": 16},
)


def logits_bytes(sizes: Sizes) -> int:
    """The whole batch's logits on one core."""
    return sizes["batch"] * sizes["sequence"] * sizes["vocab"] // 4 * 4


def each_example(h: jax.Array, w: jax.Array, targets: jax.Array) -> jax.Array:
    """The head's loss for each example of the batch."""
    return jax.vmap(lambda one, wanted: head.loss(one[None], w, wanted[None]))(h, targets)


def with_gradient(loss: Callable[..., Any]) -> Callable[..., Any]:
    """The loss is scaled, as a training step scales it, so a gradient rule must use its input."""

    def scaled(*args: Any) -> Any:
        value = loss(*args)
        return value.sum() / 2, value

    def program(*args: Any) -> Any:
        grads, value = jax.grad(scaled, argnums=(0, 1), has_aux=True)(*args)
        return value, grads

    return program


def through_a_loss(layers: Callable[..., Any]) -> Callable[..., Any]:
    """A loss on the result of `layers(weights, x)`, and its gradient for the weights."""
    return jax.value_and_grad(lambda weights, x: jnp.square(layers(weights, x)).sum())


def temporaries_at_peak(profile: Profile) -> list[Buffer]:
    return [buffer for buffer in profile.peak_buffers if buffer.kind == "temporary"]


def brief(buffer: Buffer) -> str:
    return f"{buffer.shape.brief if buffer.shape else buffer.name} ({size(buffer.bytes)})"


def logits_at_peak(profile: Profile, sizes: Sizes) -> list[tuple[Buffer, int]]:
    """The temporaries at the peak that hold the logits of whole examples, and of how many."""
    words = sizes["vocab"] // 4
    found = [
        (buffer, math.prod(buffer.shape.dims) / (sizes["sequence"] * words))
        for buffer in temporaries_at_peak(profile)
        if buffer.shape and words in buffer.shape.dims
    ]
    return [(buffer, int(examples)) for buffer, examples in found if examples.is_integer()]


def _stacking(profile: Profile, buffer: Buffer) -> Op | None:
    """The op that writes a slice of `buffer` on each trip of a loop, if there is one."""
    writers = (b.op for b in profile.buffers if b.storage == buffer.storage)
    return next((op for op in writers if op.inside and "dynamic-update-slice" in op.name), None)


def where_the_checkpoint_is(profile: Profile, writer: Op, part: str) -> str:
    """Why the gradient holds on to what `writer` makes for each `part`, such as a block."""
    if "rematted_computation" in writer.scope:
        return (
            "Your checkpoint is around all of them, and computes all of its function again in one "
            f"go. Put one around each {part}."
        )
    if b"/checkpoint/" in (profile.hlo_proto or b""):  # its scope may be on an op inside a fusion
        return "They are outside your checkpoint, or are its inputs, so the gradient keeps them."
    return "Nothing is under a `jax.checkpoint`, so the gradient keeps them."


def explain_stacking(profile: Profile, part: str) -> str | None:
    """Speak if the largest temporary has a slice from each trip of a loop over `part`s."""
    for largest in temporaries_at_peak(profile)[:1]:
        if writer := _stacking(profile, largest):
            found = f"Your loop stacks values from all its trips in {brief(largest)}."
            if "jvp(" not in writer.scope:
                return found
            return f"{found} {where_the_checkpoint_is(profile, writer, part)}"
    return None


def explain_unrolling(profile: Profile) -> str | None:
    """Speak if the largest temporary has more of its size beside it than any one trip makes."""
    live = temporaries_at_peak(profile)
    if (alike := sum(buffer.bytes == live[0].bytes for buffer in live)) <= 6:
        return None
    return (
        f"{alike} arrays as large as {brief(live[0])} are live at once. A Python loop is unrolled, "
        "and the compiler may then hold every trip's values."
    )


def explain_donation(profile: Profile) -> str | None:
    if any(buffer.donated for buffer in profile.buffers):
        return None
    return "Nothing is donated, so the old state and the new each have their own memory."


def explain_logits(profile: Profile, sizes: Sizes) -> str | None:
    """Say in which of the usual ways too many logits are live."""
    logits = logits_at_peak(profile, sizes)
    if stacked := explain_stacking(profile, "trip of the loop"):
        return stacked
    if sum(buffer.bytes for buffer, _ in logits) <= (profile.temp_bytes or 0) / 3:
        return None
    first, examples = logits[0]
    if (slices := sum(buffer.shape == first.shape for buffer, _ in logits)) > 3:
        return (
            f"The logits are made in slices, but {slices} such as {brief(first)} are live at once."
        )
    whose = "the whole batch" if examples >= sizes["batch"] else counted(examples, "whole example")
    return f"The logits of {whose} are live at once, in {brief(first)}."


def explain_gathers(profile: Profile, sizes: Sizes) -> str | None:
    gathers = [c for c in collectives(profile) if c.kind == "all-gather" and c.executions > 1]
    if sum(c.total_bytes for c in gathers) >= busiest(profile).total_bytes / 2:
        return "Your loop gathers a whole array from the other cores on every trip."
    return None


def busiest(profile: Profile) -> Collective:
    return max(collectives(profile), key=lambda c: c.total_bytes)


def head_task(**fields: Any) -> Task:
    """A Task on the head and its gradient, with a sixth of the logits as its budget."""
    defaults: dict[str, Any] = {
        "arguments": head.shapes,
        "large": HEAD_SIZES,
        "small": HEAD_SMALL,
        "reference": head.loss,
        "wrap": with_gradient,
        "outputs": ("the loss", "the gradient for `h`", "the gradient for `w`"),
        "memory": lambda sizes: logits_bytes(sizes) // 6,
        "on_cpu": {"temporaries": GiB},  # its compiler holds the logits several times over
        "explain_memory": explain_logits,
    }
    return Task(**defaults | fields)


def one_core_task(dims: Callable[..., Sequence[tuple[Any, ...]]], **fields: Any) -> Task:
    """A Task with no sharding: every core holds whole arrays and runs the same program.

    `dims` takes the sizes by name, and gives the axes of each f32 argument.
    """

    def arguments(mesh: Any, **sizes: Any) -> tuple[Any, ...]:
        return tuple(sharded(mesh, each, P()) for each in dims(**sizes))

    return Task(arguments=arguments, axes=UNSHARDED, **fields)
