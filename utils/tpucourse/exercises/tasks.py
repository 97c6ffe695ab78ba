"""What the lessons' tasks share: those that replace the GPT's head, and those on one core."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from tpucourse.exercises.definition import Sizes, Task
from tpucourse.models import head
from tpucourse.models.meshes import sharded
from tpumem.cost.collectives import Collective, collectives
from tpumem.model import Buffer, Profile, size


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


def logits_at_peak(profile: Profile, sizes: Sizes) -> list[Buffer]:
    """The temporaries at the peak that have a value for each token and each word."""
    words, tokens = sizes["vocab"] // 4, sizes["sequence"]
    return [
        buffer
        for buffer in profile.peak_buffers
        if buffer.kind == "temporary"
        and buffer.shape
        and words in buffer.shape.dims
        and buffer.bytes >= 2 * words * tokens
    ]


def explain_logits(profile: Profile, sizes: Sizes) -> str | None:
    """Say in which of the usual ways the whole batch's logits are still there."""
    logits = logits_at_peak(profile, sizes)
    if sum(buffer.bytes for buffer in logits) < logits_bytes(sizes) / 8:
        return None
    first, batch = logits[0], sizes["batch"]
    shape = first.shape.brief if first.shape else first.name
    if len(logits) >= batch / 2 and first.bytes < logits_bytes(sizes) / 2:
        return (
            f"Your loop makes the logits one slice at a time, but {len(logits)} slices such as "
            f"{shape} are live at once: they are all kept until something later has used them."
        )
    if first.bytes < logits_bytes(sizes) / 2:
        return f"Your slices are too thick: one of them is {shape}, {size(first.bytes)}."
    if any(op.opcode == "while" for op in profile.ops) and not first.op.collective:
        return (
            f"Your loop saves memory going forward, but the gradient keeps all {batch} slices, "
            f"stacked up in {shape}. A checkpoint helps only on the loop's body: around the whole "
            "loop, it runs the loop again and stacks them again."
        )
    return f"The logits of the whole batch are still made at once: {shape}."


def busiest(profile: Profile) -> tuple[Collective, str]:
    """The collective that moves the most, and words for it: `all-reduce of f32[8,128]`."""
    most = max(collectives(profile), key=lambda c: c.total_bytes)
    return most, f"{most.kind} of {most.shape.brief if most.shape else most.op.name}"


def gathers_in_a_loop(profile: Profile) -> bool:
    return any(c.kind == "all-gather" and c.executions > 1 for c in collectives(profile))


def head_task(**fields: Any) -> Task:
    """A Task on the head and its gradient, with a sixth of the logits as its budget."""
    defaults: dict[str, Any] = {
        "arguments": head.shapes,
        "symbolic": {"batch": "8*b", "sequence": "8*s", "hidden": "2*d", "vocab": "4*v"},
        "pinnable": ("batch", "sequence"),
        "large": {"batch": 32, "sequence": 2048, "hidden": 1024, "vocab": head.VOCAB},
        "small": {"batch": 8, "sequence": 24, "hidden": 32, "vocab": 160},
        "fixed": {"batch": 16, "sequence": 2048, "hidden": 8, "vocab": 2048},
        "reference": head.loss,
        "wrap": with_gradient,
        "outputs": ("the loss", "the gradient for `h`", "the gradient for `w`"),
        "memory": lambda sizes: logits_bytes(sizes) // 6,
        "explain": explain_logits,
    }
    return Task(**defaults | fields)


def one_core_task(dims: Callable[..., Sequence[tuple[Any, ...]]], **fields: Any) -> Task:
    """A Task with no sharding: every core holds whole arrays and runs the same program.

    `dims` takes the sizes by name, and gives the axes of each f32 argument.
    """

    def arguments(mesh: Any, **sizes: Any) -> tuple[Any, ...]:
        return tuple(sharded(mesh, each, P()) for each in dims(**sizes))

    return Task(arguments=arguments, axes={"devices": 8}, **fields)


def temporaries_at_peak(profile: Profile) -> list[Buffer]:
    return [buffer for buffer in profile.peak_buffers if buffer.kind == "temporary"]
