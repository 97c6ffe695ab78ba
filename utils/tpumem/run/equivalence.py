"""Run programs on CPU devices, and compare their results. Sweeps and exercises both use this."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpumem.compiler import backends
from tpumem.compiler.lowering import mesh_of
from tpumem.compiler.steps import as_pure
from tpumem.model import TpumemError
from tpumem.model.device import cpus

Axes = tuple[tuple[str, int], ...]

_NOISE = 1e-7  # a gradient that is zero on paper comes out as rounding error


class Mismatch(NamedTuple):
    share: float  # the error, as a share of the reference's largest value
    text: str


class Checker:
    """Runs programs on the same small arguments, and holds each against the reference."""

    def __init__(self, small: Any, tolerance: float | None) -> None:
        if not isinstance(small, tuple | list):
            raise TpumemError("check is a tuple of small arrays, one for each argument")
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(small)):
            raise TpumemError("check is run, so it needs arrays, not ShapeDtypeStructs")
        self._small, self._tolerance = tuple(small), tolerance
        self._reference: list[Any] = []

    def difference(
        self, fn: Callable[..., Any], args: tuple[Any, ...], axes: Axes, *, is_reference: bool
    ) -> Mismatch | None:
        if not (is_reference or self._reference):
            raise TpumemError("the reference did not run")
        result, state = run_on_cpu(fn, args, self._small, axes)
        if is_reference:
            self._reference = [result, state]
        return mismatch(result, self._reference[0], self._tolerance) or mismatch(
            state, self._reference[1], self._tolerance, "after the call, the arguments' array"
        )


def run(fn: Callable[..., Any], args: Sequence[Any], timeout: float = math.inf) -> Any:
    """`fn(*args)` as NumPy arrays. After a `TimeoutError` the program may still be running."""
    quickly = {"xla_backend_optimization_level": 0}  # compiling takes longer than running
    result = jax.jit(lambda *args: fn(*args), compiler_options=quickly)(*args)
    deadline = time.monotonic() + timeout
    arrays = [leaf for leaf in jax.tree.leaves(result) if not _is_key(leaf)]
    while not all(array.is_ready() for array in arrays):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.005)
    return jax.tree.map(_plain, result)


def largest_error(got: np.ndarray, wanted: np.ndarray) -> tuple[float, float]:
    """The largest difference, and the largest finite value of `wanted` to hold it against.

    The difference is infinite if the arrays differ where one of them is not finite.
    """
    got, wanted = (x.astype(complex if np.iscomplexobj(x) else float) for x in (got, wanted))
    differ = got != wanted
    gaps = np.abs(got[differ] - wanted[differ])
    gap = gaps.max(initial=0) if np.isfinite(gaps).all() else math.inf
    return gap, np.abs(wanted[np.isfinite(wanted)]).max(initial=0)


def run_on_cpu(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    small: tuple[Any, ...],
    axes: Axes,
) -> Any:
    """`fn(*small)`, and the arrays of `small` after that call, which may change a module.

    `small` is sharded as `args` are, over CPU devices in a mesh of `axes`.
    """
    tree: Any = jax.tree.structure(args)
    if tree != jax.tree.structure(small):
        raise TpumemError("check must have the same structure as the arguments")
    function, keep_traced = as_pure(fn, small, {}, all_state=True)
    given, large = (keep_traced((each, {}))[0] for each in (small, args))
    shapes = jax.tree.map(_sharded_like, given, large)
    # An export forgets its devices, so this works even if `fn` names a `tpumem.mesh`.
    mesh = next(filter(None, map(mesh_of, jax.tree.leaves(large))), None)
    with jax.set_mesh(mesh) if mesh else nullcontext():
        exported = export.export(jax.jit(function), platforms=["cpu"])(*shapes)
    sizes = dict(axes) or {"devices": exported.nr_devices}
    devices = backends.devices_of(cpus(math.prod(sizes.values())))
    grid = np.array(devices).reshape(*sizes.values())
    on_cpus = Mesh(grid, tuple(sizes), axis_types=mesh.axis_types if mesh else None)
    arrays = jax.tree.map(partial(_put, on_cpus), given, shapes)
    with jax.set_mesh(on_cpus):
        return run(exported.call, arrays)


def _sharded_like(leaf: Any, large: Any) -> jax.ShapeDtypeStruct:
    aval, sharding = jax.typeof(leaf), large.sharding if mesh_of(large) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _put(mesh: Mesh, leaf: Any, shape: jax.ShapeDtypeStruct) -> Any:
    sharding = NamedSharding(mesh, getattr(shape.sharding, "spec", PartitionSpec()))
    array = jax.device_put(_plain(leaf), sharding)  # through the host: the clients differ
    return (
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array
    )


def mismatch(
    result: Any, reference: Any, tolerance: float | None, what: str = "result"
) -> Mismatch | None:
    """The worst way in which `result` is not `reference`; `None` if there is none."""
    structure: Any = jax.tree.structure(result)
    if structure != jax.tree.structure(reference):
        return Mismatch(math.inf, "it returns a different structure")
    found = []
    pairs = zip(jax.tree.leaves_with_path(result), jax.tree.leaves(reference), strict=True)
    for (path, got), wanted in pairs:
        name = f"{what}{jax.tree_util.keystr(path)}"
        if got.shape != wanted.shape:
            return Mismatch(math.inf, f"{name} has shape {got.shape}, not {wanted.shape}")
        allowed = max(_rounding(got), _rounding(wanted)) if tolerance is None else tolerance
        gap, scale = largest_error(got, wanted)
        if math.isinf(gap):
            return Mismatch(math.inf, f"{name} is not finite, here or in the reference")
        if gap > allowed * scale + _NOISE:
            text = f"{name} is off by {gap:.2g}, where the reference reaches {scale:.2g}"
            found.append(Mismatch(gap / scale if scale else math.inf, text))
    return max(found, default=None)


def _rounding(array: np.ndarray) -> float:
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return 0
    return 1e-4 if array.dtype.itemsize >= 4 else 2e-2
