"""What a value's type says about devices, across the JAX versions in which the names moved."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

Axes = frozenset[Any]


def varying(*values: Any) -> Axes:
    """The `shard_map` axes along which any of these arrays or abstract values may differ."""
    axes: set[Any] = set()
    for value in values:
        aval: Any = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
        manual = getattr(aval, "manual_axis_type", None)
        axes |= aval.vma if manual is None else manual.varying
    return frozenset(axes)


def vary(x: jax.Array, axes: Iterable[Any]) -> jax.Array:
    """Mark `x` as differing along `axes`. Free, but its gradient is summed over them here."""
    missing = tuple(sorted(set(axes) - varying(x), key=str))
    if not missing:
        return x
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(x, missing, to="varying")
    return jax.lax.pvary(x, missing)  # type: ignore[attr-defined,unused-ignore]


def zeros(aval: Any, dtype: Any) -> jax.Array:
    """Zeros with the shape and sharding of `aval`, as a loop's carry must have."""
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return vary(jnp.zeros(aval.shape, dtype, out_sharding=sharding), varying(aval))


def explicit_shards(x: jax.Array, axis: int) -> int:
    """How many ways `x` is split along `axis`. Only Explicit mesh axes show in a type."""
    sharding = jax.typeof(x).sharding
    names = sharding.spec[axis] or ()
    return math.prod(sharding.mesh.shape[n] for n in (names if type(names) is tuple else [names]))


def communicates_over(jaxpr: Any) -> Axes:
    """The named axes that the collectives of a jaxpr use."""
    # JAX records each as an effect, whose class it does not export.
    return frozenset(e.name for e in jaxpr.effects if type(e).__name__ == "NamedAxisEffect")
