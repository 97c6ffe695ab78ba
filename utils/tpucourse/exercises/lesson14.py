"""Exercises of lesson 14, Shard the state."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from tpucourse.exercises.definition import Question, Sizes, Task, seeded_rng
from tpucourse.exercises.llama_tasks import adam, for_adam, loss_and_gradients
from tpucourse.exercises.tasks import brief, temporaries_at_peak, through_a_loss
from tpucourse.models.meshes import sharded
from tpumem.cost.collectives import collectives
from tpumem.model import GiB, Profile

LESSON = "14_shard_the_state"

_BYTES = {"data parallel": (16, 0), "zero-1": (8, 8), "fsdp": (0, 16)}  # copied, and split


def _cluster(variant: str) -> dict[str, int]:
    roll = seeded_rng(variant, "bytes-by-strategy")
    return {"parameters": roll.randrange(10, 700) * 10**8, "devices": roll.choice([4, 16, 32])}


def _held(job: Sizes, each: dict[str, tuple[int, int]] = _BYTES) -> dict[str, float]:
    count, devices = job["parameters"], job["devices"]
    return {name: count * (copied + split / devices) for name, (copied, split) in each.items()}


def _links(variant: str) -> dict[str, int]:
    roll = seeded_rng(variant, "hide-the-traffic")
    return {
        "flops_a_second": roll.randrange(150, 700, 10) * 10**12,
        "link_bytes_a_second": roll.randrange(40, 400, 5) * 10**9,
        "devices": roll.choice([4, 8]),
    }


def _break_even(rates: Sizes, sent: float = 2 + 2 + 4) -> float:
    share = (rates["devices"] - 1) / rates["devices"]
    return sent * share / rates["link_bytes_a_second"] * rates["flops_a_second"] / 6


def whole_update(weights: Any, mean: Any, square: Any, grads: Any) -> tuple[Any, ...]:
    rows = len(mean)
    mean, square = (jax.lax.all_gather(x, "data", tiled=True) for x in (mean, square))
    weights, *moments = adam(weights, mean, square, jax.lax.psum(grads, "data"))
    start = rows * jax.lax.axis_index("data")
    return weights, *(jax.lax.dynamic_slice_in_dim(x, start, rows) for x in moments)


def _update_arguments(mesh: Any, rows: int, columns: int) -> tuple[Any, ...]:
    moment = sharded(mesh, (rows, columns), P("data"))
    grads = sharded(mesh, (8 * rows, columns), P("data"))  # a whole one from each device
    return sharded(mesh, (rows, columns), P()), moment, moment, grads


def _on_each_device(update: Callable[..., Any]) -> Callable[..., Any]:
    """Every device's copy of the new weights comes back, so each is compared."""
    specs = (P(), P("data"), P("data"), P("data"))
    return jax.shard_map(update, in_specs=specs, out_specs=P("data"), check_vma=False)


def _explain_update(compiled: Profile, sizes: Sizes) -> str | None:
    if any(each.kind == "all-reduce" for each in collectives(compiled)):
        return "An all-reduce gives every device all of a sum. Does each need all of it?"
    return None


def gather_first(weights: Any, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        up, down = w
        return x + jax.nn.silu(x @ up) @ down, None

    whole = [jax.lax.all_gather(w, "data", axis=1, tiled=True) for w in weights]
    return jax.lax.scan(layer, x, whole)[0]


def _stack_arguments(mesh: Any, tokens: int, layers: int, hidden: int, mlp: int) -> Any:
    up, down = (
        sharded(mesh, (layers, *d), P(None, "data")) for d in [(hidden, mlp), (mlp, hidden)]
    )
    return (up, down), sharded(mesh, (tokens, hidden), P("data"))


def _stack_on_each_device(stack: Callable[..., Any]) -> Callable[..., Any]:
    specs = P(None, "data"), P("data")
    return through_a_loss(jax.shard_map(stack, in_specs=specs, out_specs=P("data")))


def _explain_gathered(compiled: Profile, sizes: Sizes) -> str | None:
    whole = 4 * sizes["layers"] * sizes["hidden"] * sizes["mlp"]
    if not (found := [b for b in temporaries_at_peak(compiled) if b.bytes >= whole / 2]):
        return None
    if all(each.executions > 1 for each in collectives(compiled) if each.kind == "all-gather"):
        return f"You gather a layer at a time, but the gradient saves them all: {brief(found[0])}."
    return f"Every layer's whole weights are live at once, in {brief(found[0])}."


EXERCISES = [
    Question(
        id="bytes-by-strategy",
        title="Three ways, on paper",
        answer="held",
        given=_cluster,
        expected=_held,
        mistakes=lambda job: [
            (
                _held(job, {"data parallel": (12, 0), "zero-1": (4, 8), "fsdp": (0, 12)}),
                "That is the state alone. Count the gradients too.",
            ),
            (
                _held(job, _BYTES | {"zero-1": (4, 12)}),
                "Under ZeRO-1 each device's backward pass still makes a whole gradient. Splitting "
                "that too is ZeRO-2.",
            ),
        ],
        tolerance=1e-3,
        form='a dict of bytes on one device, for "data parallel", "zero-1" and "fsdp"',
        why="More devices shrink only the part that is split, so ZeRO-1 can at best halve the sum.",
        hints=[
            "Each row of the diagram has four arrays of the model's size. Which are whole?",
            "For each way, write the bytes a parameter as `copied + split / devices`.",
        ],
    ),
    Task(
        id="zero-one",
        title="ZeRO-1 by hand",
        answer="zero_one",
        arguments=_update_arguments,
        axes={"data": 8},
        large={"rows": 16_384, "columns": 16_384},
        small=[{"columns": 8}, {"rows": 16}],
        prepare=for_adam,
        reference=whole_update,
        wrap=_on_each_device,
        outputs=["the new `weights`", "the new `mean`", "the new `square`"],
        traffic=lambda sizes: 5 * GiB // 4,
        explain_traffic=_explain_update,
        hints=[
            "Adam treats each parameter alone. Which rows can this device update without asking "
            "another for its moments?",
            "Those rows need their part of the summed gradient, and of the weights. Afterwards "
            "one array, and only one, has to be made whole again.",
        ],
    ),
    Task(
        id="fsdp-by-hand",
        title="FSDP by hand",
        answer="fsdp_stack",
        arguments=_stack_arguments,
        axes={"data": 8},
        large={"tokens": 4096, "layers": 32, "hidden": 4096, "mlp": 8192},
        small=[{"tokens": 64, "layers": 4, "hidden": 16, "mlp": 32}, {"hidden": 16, "mlp": 32}],
        prepare=lambda weights, x: (tuple(w / 4 for w in weights), x),
        reference=gather_first,
        wrap=_stack_on_each_device,
        outputs=loss_and_gradients("up", "down"),
        memory=lambda sizes: 3 * GiB,
        traffic=lambda sizes: 18 * GiB,
        explain_memory=_explain_gathered,
        hints=[
            "Inside the scan the layers' axis is gone, so the axis to gather along has moved.",
            "The backward pass needs the whole weights as well. It can have them saved, or it can "
            "gather them again. Which tool of lesson 12 decides that?",
        ],
    ),
    Question(
        id="hide-the-traffic",
        title="Enough work to hide the traffic",
        answer="least_tokens",
        given=_links,
        expected=_break_even,
        mistakes=lambda rates: [
            (_break_even(rates, 6), "Count two gathers at 2 bytes, and the gradient at 4."),
            (_break_even(rates, 12), "The gathers are in bfloat16, and the gradient is scattered."),
            (
                _break_even(rates) * rates["devices"] / (rates["devices"] - 1),
                "A device has its own part already, and sends or receives only the rest.",
            ),
            (_break_even(rates) * rates["devices"], "That is the whole batch, on all devices."),
        ],
        tolerance=0.01,
        form="the tokens on one device, to within 1%",
        why="The model's size cancels out. FSDP needs a large batch on each device, for any model.",
        hints=[
            "Work out both times for one parameter: that of its FLOPs, and that of its bytes.",
            "FSDP runs three collectives on each parameter. The table above gives what each sends.",
        ],
    ),
]
