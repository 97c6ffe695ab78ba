"""What the exercises of part two share: the Llama at any sizes, and its sums on paper."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpucourse.exercises.definition import Sizes, seeded_rng
from tpucourse.models import training
from tpucourse.models.llama import Config

ATTENTION = ("key", "norm", "out", "query", "value")
MLP = ("down", "gate", "norm", "up")
# In the order of the model's leaves. A model that is not tied has `unembed` after these.
WEIGHTS = (
    *(f"attention.{name}" for name in ATTENTION),
    *(f"mlp.{name}" for name in MLP),
    "embed",
    "norm",
)
SAVED_MARK = "tensor<0xui16>"


def loss_and_gradients(*names: str) -> list[str]:
    return ["the loss", *(f"the gradient for `{name}`" for name in names)]


def config_of(sizes: Sizes, **others: Any) -> Config:
    others |= {field.name: sizes[field.name] for field in fields(Config) if field.name in sizes}
    return Config(**others)


def sizes_of(config: Config, **others: int) -> dict[str, int]:
    names = ("layers", "hidden", "heads", "kv_heads", "mlp", "vocab")
    return others | {name: getattr(config, name) for name in names}


def planned_llama(variant: str, purpose: str) -> dict[str, int]:
    """The sizes of a model that nobody has trained. Its heads are 128 wide."""
    roll = seeded_rng(variant, purpose)
    kv_heads = roll.choice([4, 8])
    heads = kv_heads * roll.randrange(3, 6)
    return {
        "layers": roll.randrange(18, 41, 2),
        "hidden": 128 * heads,
        "heads": heads,
        "kv_heads": kv_heads,
        "mlp": 512 * roll.randrange(heads * 2 // 3, heads + 1),
        "vocab": 1024 * roll.randrange(32, 129),
    }


def narrow(sizes: Sizes) -> int:
    """The width of a token's keys, and of its values."""
    return sizes["hidden"] // sizes["heads"] * sizes["kv_heads"]


def parameters(sizes: Sizes) -> int:
    """Of a model whose head has weights of its own."""
    hidden = sizes["hidden"]
    block = hidden * (2 * hidden + 2 * narrow(sizes) + 3 * sizes["mlp"] + 2)
    return sizes["layers"] * block + hidden * (2 * sizes["vocab"] + 1)


def marking_what_is_saved(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A loss on the result of `fn(weights, inputs)`, and its gradient for the weights.

    What JAX saves passes through one barrier, so the judge can read it off the program as it was
    written. A compiler's plan would not do, since the CPU's widens bfloat16.
    """

    def program(weights: Any, inputs: Any) -> Any:
        result, backward = jax.vjp(lambda weights: fn(weights, inputs), weights)
        kept = training.residuals(backward, (weights, inputs))
        mark = jnp.zeros(0, "uint16")  # SAVED_MARK, which follows what is saved
        behind, _, result = jax.lax.optimization_barrier((kept, mark, result))
        passed = dict(zip(map(id, kept), behind, strict=True))
        backward = jax.tree.map(lambda x: passed.get(id(x), x), backward)
        value, slope = jax.value_and_grad(lambda y: jnp.square(y.astype("float32") + 1).sum())(
            result
        )
        return value, backward(slope)

    return program


def adam(weights: Any, mean: Any, square: Any, grads: Any) -> tuple[Any, Any, Any]:
    """Without its correction for the first steps."""
    mean = 0.9 * mean + 0.1 * grads
    square = 0.999 * square + 0.001 * grads**2
    return weights - 1e-3 * mean / (jnp.sqrt(square) + 1e-8), mean, square


def for_adam(weights: Any, mean: Any, square: Any, grads: Any) -> tuple[Any, ...]:
    """A mean square is positive, and each update must be large enough to be seen."""
    return weights / 100, mean, 1e-4 * (np.abs(square) + 0.1), grads
