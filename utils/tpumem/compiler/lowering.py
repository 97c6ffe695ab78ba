"""A function and its arguments to a program for a TPU, ready to compile."""

import hashlib
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from tpumem.compiler import jax_internals
from tpumem.compiler.meshes import identify, tpu_devices
from tpumem.model import Device, TpumemError, find_device

ARRAY_TYPES = (jax.Array, jax.ShapeDtypeStruct, np.ndarray)
_ALIAS = re.compile(r"#loc\d*")
_DEFINITION = re.compile(r"^(#loc\d*) = (.*)\n?", re.MULTILINE)
_CALL_SITE = re.compile(r"loc\(callsite\((#loc\d*) at (#loc\d*)\)\)")
# jax 0.7 has only the class, which 0.12 deprecates.
_on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)


@dataclass(frozen=True)
class Lowered:
    program: Any  # a jax.stages.Lowered
    device: Device
    mesh: tuple[tuple[str, int], ...]

    def fingerprint(self) -> str:
        """Changes with the program and its source lines, but not with who asked for it."""
        text = re.sub(r"ipykernel_\d+", "ipykernel", self.program.as_text(debug_info=True))
        locations = dict(_DEFINITION.findall(text))

        @cache
        def spelled(alias: str) -> str:
            if call := _CALL_SITE.fullmatch(locations[alias]):
                inner = spelled(call[1])  # frames from this file outward are the caller's
                return "" if __file__ in inner else inner + spelled(call[2])
            return _ALIAS.sub(lambda found: spelled(found[0]), locations[alias])

        body = _ALIAS.sub(lambda found: spelled(found[0]), _DEFINITION.sub("", text))
        order = [device.id for device in jax_internals.devices(self.program)]
        return hashlib.sha256(f"{body}{order}".encode()).hexdigest()


def mesh_of(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None) if isinstance(leaf, ARRAY_TYPES) else None
    is_placed = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
    return sharding.mesh if is_placed else None  # type: ignore[union-attr]


def _moved(mesh: Mesh, device: Device) -> Mesh:
    """A mesh of the same shape on `device`."""
    members = tpu_devices(device)
    if mesh.size > len(members):
        raise TpumemError(
            f"the arguments are sharded over {mesh.size} devices, "
            f"and device={device.name!r} has {len(members)}"
        )
    grid = np.array(members[: mesh.size]).reshape(mesh.devices.shape)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def _lower(jitted: Any, arguments: Any, place: Callable[[Any], Any], mesh: Mesh | None) -> Any:
    def abstract(leaf: Any) -> Any:
        if not isinstance(leaf, ARRAY_TYPES):
            return leaf  # it may be a static argument
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        weak_type = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=place(leaf), weak_type=weak_type)

    args, kwargs = jax.tree.map(abstract, arguments)
    with jax.set_mesh(mesh) if mesh else nullcontext():  # gives bare PartitionSpecs a meaning
        return jitted.trace(*args, **kwargs).lower(lowering_platforms=("tpu",))


def _lower_sharded(jitted: Any, arguments: Any, mesh: Mesh, device: Device | None) -> Lowered:
    first = mesh.devices.flat[0]
    if first.platform == "tpu" and device in (None, identify(first)):
        device, move = identify(first), False
    elif device is None:
        raise TpumemError(
            f"the arguments are on {first.platform} devices. Shard them over a tpumem.mesh, "
            "or name the TPU to move them to, as in device='v3-8'"
        )
    else:
        move = True

    def place(leaf: Any) -> Any:
        if mesh_of(leaf) is None:
            return None
        if move:
            return NamedSharding(_moved(leaf.sharding.mesh, device), leaf.sharding.spec)
        return getattr(leaf, "format", None) if _has_layout(leaf) else leaf.sharding

    target = _moved(mesh, device) if move else mesh
    return Lowered(_lower(jitted, arguments, place, target), device, tuple(mesh.shape.items()))


def _has_layout(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct) and leaf.format.layout is not None


def _lower_unsharded(jitted: Any, arguments: Any, device: Device | None) -> Lowered:
    program = _lower(jitted, arguments, lambda leaf: None, None)
    first = next(iter(jax_internals.devices(program)), None)
    if first is not None and first.platform == "tpu":  # the jit's own shardings, or a real TPU
        own = identify(first)
        if device in (None, own):
            return Lowered(program, own, _jit_mesh(program))
        if len(jax_internals.devices(program)) > 1:
            raise TpumemError(f"device={device.name!r}, but the function is sharded for {own.name}")
    if device is None:
        raise TpumemError(
            "which TPU is this for? Name it, as in device='v5e-1', "
            "or shard the arguments over a tpumem.mesh"
        )
    single = _on_one_device(tpu_devices(device)[0])
    if not any(isinstance(leaf, ARRAY_TYPES) for leaf in jax.tree.leaves(arguments)):
        args, kwargs = arguments
        jitted = jax.jit(lambda fn=jitted: fn(*args, **kwargs), out_shardings=single)
        arguments = (), {}
    return Lowered(_lower(jitted, arguments, lambda leaf: single, None), device, ())


def _jit_mesh(program: Any) -> tuple[tuple[str, int], ...]:
    for sharding in jax_internals.shardings(program):
        if isinstance(sharding, NamedSharding):
            return tuple(sharding.mesh.shape.items())
    return ()


def lower(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], device: str | None
) -> Lowered:
    """Trace `fn` on shapes alone. A `jax.jit` is used as it is, with its donation and shardings."""
    if not callable(fn):
        raise TpumemError(f"the first argument must be a function, not a {type(fn).__name__}")
    jitted = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    machine = None if device is None else find_device(device)
    for leaf in jax.tree.leaves((args, kwargs)):
        if (mesh := mesh_of(leaf)) is not None:
            return _lower_sharded(jitted, (args, kwargs), mesh, machine)
    return _lower_unsharded(jitted, (args, kwargs), machine)
