"""What a value's type says about devices, across the JAX versions in which the names moved."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

Axes = frozenset[Any]
Names = tuple[str, ...]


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


def as_names(entry: Any) -> Names:
    """The mesh axes in one entry of a PartitionSpec."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def explicit_axes(x: jax.Array) -> list[Names]:
    """The mesh axes that split each axis of `x`. Only Explicit ones show in a type."""
    return [as_names(entry) for entry in jax.typeof(x).sharding.spec]


def explicit_shards(x: jax.Array, axis: int) -> int:
    """How many ways Explicit mesh axes split `x` along `axis`."""
    return math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in explicit_axes(x)[axis])


def reshard(x: jax.Array, mesh: Any, spec: PartitionSpec) -> jax.Array:
    """Move `x` over Explicit mesh axes."""
    move = getattr(jax, "reshard", None) or jax.sharding.reshard
    return move(x, NamedSharding(mesh, spec))


def position(names: Names) -> jax.Array | int:
    """This device's index along some `shard_map` axes, and 0 along none."""
    return jax.lax.axis_index(names) if names else 0


def communicates_over(jaxpr: Any) -> Axes:
    """The named axes that the collectives of a jaxpr may use.

    JAX records each use as an effect, whose class it does not export. So a `shard_map` axis counts
    as used unless a known use of it has an effect that the jaxpr lacks.
    """
    used = {effect.name for effect in jaxpr.effects if hasattr(effect, "name")}
    for name in jax.sharding.get_abstract_mesh().manual_axes:
        if jax.make_jaxpr(partial(jax.lax.axis_index, name))().effects <= jaxpr.effects:
            used.add(name)
    return frozenset(used)
