"""Training the Llama: its steps, the shapes of their arguments, and what a gradient saves."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec as P

from tpucourse.models import llama
from tpucourse.models.llama import Config, Llama
from tpucourse.models.meshes import sharded

Loss = Callable[[Llama, Array, Array], Array]

OPTIMIZER = optax.adam(1e-2)  # a rate for toy sizes; it changes no shape


def step_with(loss: Loss) -> Any:
    def step(model: Llama, opt_state: Any, tokens: Array, targets: Array) -> Any:
        value, grads = jax.value_and_grad(loss)(model, tokens, targets)
        updates, opt_state = OPTIMIZER.update(grads, opt_state)
        return optax.apply_updates(model, updates), opt_state, value

    return jax.jit(step, donate_argnums=(0, 1))


def shapes(config: Config, batch: int, sequence: int) -> tuple[Any, ...]:
    """The arguments of a step, for one device."""
    model, tokens = llama.described(config), jax.ShapeDtypeStruct((batch, sequence), "int32")
    return model, jax.eval_shape(OPTIMIZER.init, model), tokens, tokens


def copied(tree: Any, mesh: Any) -> Any:
    """Every device holds all of each array."""
    return jax.tree.map(lambda x: sharded(mesh, x.shape, P(), x.dtype), tree)


def split(tree: Any, mesh: Any, length: int) -> Any:
    """Each array is split over the mesh axis `data`, along its first axis of that `length`."""

    def one(x: Any) -> Any:
        spec = P(*[None] * x.shape.index(length), "data") if length in x.shape else P()
        return sharded(mesh, x.shape, spec, x.dtype)

    return jax.tree.map(one, tree)


def fsdp_shapes(mesh: Any, config: Config, batch: int, sequence: int) -> tuple[Any, ...]:
    """The arguments of a step, with the state split along its hidden axes, and the batch split."""
    arguments = shapes(config, batch, sequence)
    return split(arguments[:2], mesh, config.hidden) + split(arguments[2:], mesh, batch)


def pinned(layer: Callable[..., Array]) -> Callable[..., Array]:
    """A `wrap` for the Llama that keeps each example's activations on one device."""
    return lambda x, block: layer(jax.lax.with_sharding_constraint(x, P("data")), block)


def fsdp_loss(model: Llama, tokens: Array, targets: Array) -> Array:
    return llama.loss(model, tokens, targets, wrap=pinned)


def lora_gradient(model: Llama, tokens: Array, targets: Array, loss: Loss = llama.loss) -> Any:
    """The loss, and its gradient for the adapters alone."""
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)  # type: ignore[misc]

    def of_adapters(adapters: nnx.State) -> Array:
        return loss(nnx.merge(graph, adapters, frozen), tokens, targets)

    return jax.value_and_grad(of_adapters)(adapters)


def residuals(backward: Any, args: Any) -> list[Any]:
    """The arrays that the `backward` of `jax.vjp` holds, other than the function's arguments."""
    given = {id(x) for x in jax.tree.leaves(args)}
    return [x for x in jax.tree.leaves(backward) if id(x) not in given]


def saved(fn: Callable[..., Any], *args: Any) -> list[Any]:
    """The types of what JAX would save to differentiate `fn(*args)`. Nothing is compiled."""
    return jax.make_jaxpr(lambda *a: residuals(jax.vjp(fn, *a)[1], a))(*args).out_avals


def total_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
