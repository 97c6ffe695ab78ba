"""A step and its arguments to a program for a machine, ready to compile.

A lowered program names no device. So one that was written for a mesh of other devices is lowered
on those, for the machine's platform, and compiled for as many of the machine's devices.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from tpumem.compiler import backends, jax_internals
from tpumem.compiler.steps import ARRAY_TYPES, BACKWARD, takes_gradient, trace_step
from tpumem.model import CompilerError, Device, TpumemError, an, find_device, size

_ALIAS = re.compile(r"#loc\d*")
_DEFINITION = re.compile(r"^(#loc\d*) = (.*)\n?", re.MULTILINE)
_CALL_SITE = re.compile(r"loc\(callsite\((#loc\d*) at (#loc\d*)\)\)")
_ABOUT_DEVICES = re.compile("mesh|device", re.IGNORECASE)
_ON_NO_DEVICES = "the program is sharded over an AbstractMesh; lower it on a tpumem.mesh"
_MOST_UNREAD = 0.25  # of the arguments' bytes, before that is worth a warning


@dataclass(frozen=True)
class Lowered:
    """`places` says which of the machine's devices the program runs on, counting in order of id."""

    program: Any  # a jax.stages.Lowered
    device: Device
    places: tuple[int, ...]
    mesh: tuple[tuple[str, int], ...]
    notes: tuple[str, ...] = ()  # ways in which the figures may not be what the user meant
    paths: tuple[tuple[str, str], ...] = ()  # as in a Step

    def fingerprint(self) -> str:
        """Changes with the program and its source lines, but not with who asked for it."""
        text = re.sub(r"ipykernel_\d+", "ipykernel", _text_with_locations(self.program))
        locations = dict(_DEFINITION.findall(text))

        @cache
        def spelled(alias: str) -> str:
            if call := _CALL_SITE.fullmatch(locations[alias]):
                inner = spelled(call[1])  # frames from this file outward are the caller's
                return "" if __file__ in inner else inner + spelled(call[2])
            return _ALIAS.sub(lambda found: spelled(found[0]), locations[alias])

        body = _ALIAS.sub(lambda found: spelled(found[0]), _DEFINITION.sub("", text))
        digest = hashlib.sha256(f"{body}{self.places}".encode())
        digest.update(jax_internals.without_locations(self.program.compiler_ir()))  # with constants
        return digest.hexdigest()


def _text_with_locations(program: Any) -> str:
    """Large constants are left out, since printing them is slow."""
    return program.compiler_ir().operation.get_asm(enable_debug_info=True, large_elements_limit=16)


def lower(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: str | None) -> Lowered:
    """Trace a step on shapes alone. `fn` may also be one of JAX's `Traced` or `Lowered`."""
    machine = None if device is None else find_device(device)
    stage = getattr(fn, "lowered", getattr(fn, "traced", fn))  # Flax and Equinox wrap JAX's
    if isinstance(stage, jax.stages.Traced | jax.stages.Lowered):
        if args or kwargs:
            raise TpumemError(f"a {type(stage).__name__} has its arguments already; pass no others")
        return _lower_stage(stage, machine)
    if isinstance(getattr(fn, "compiled", fn), jax.stages.Compiled):
        raise TpumemError("this program is compiled already; read it with tpumem.load")

    errors: list[Exception] = []
    for arguments, mesh in _placements((args, kwargs), machine):
        try:
            # The mesh gives bare PartitionSpecs a meaning.
            with jax.set_mesh(mesh) if mesh else nullcontext():
                step = trace_step(fn, *arguments)
                lowered = _lower_stage(step.traced, machine, mesh)
            return replace(lowered, notes=(*step.notes, *lowered.notes), paths=step.paths)
        except Exception as error:
            if why := backends.explain(str(error)):
                raise CompilerError(f"{error}{why}") from error
            if isinstance(error, TpumemError) or not _ABOUT_DEVICES.search(str(error)):
                raise
            errors.append(error)
    raise errors[:2][-1]  # the one that speaks of the user's own devices


def _placements(arguments: Any, machine: Device | None) -> Iterator[tuple[Any, Mesh | None]]:
    """Shapes for the arguments and a mesh to trace under, in the order in which to try them.

    The first is on the machine, so that a kernel which asks about its chip is told the truth.
    A step that names devices of its own refuses that, and is traced on those. `pmap` also refuses
    every mesh but its own.
    """
    shardings = [
        getattr(leaf, "sharding", None)
        for leaf in jax.tree.leaves(arguments)
        if isinstance(leaf, ARRAY_TYPES)
    ]
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]
    meshes = [
        mesh
        for mesh in (*meshes, jax_internals.Global.CURRENT_MESH.get()())
        if mesh and not mesh.empty
    ]
    own = next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)
    if machine is None and meshes and own is None:
        raise TpumemError(
            "the arguments are sharded over an AbstractMesh. "
            f"Name the machine, as in {backends.examples()}"
        )

    def concrete(mesh: Mesh | AbstractMesh) -> Mesh:
        if isinstance(mesh, Mesh):
            return mesh
        if own is None or own.size != mesh.size:
            return on_machine(mesh)
        return _with_devices(mesh, own.devices)

    def on_machine(mesh: Mesh | AbstractMesh) -> Mesh:
        target = machine or _machine_of(own.devices.flat[0] if own else None)
        _require_devices(target, mesh.size)
        return _with_devices(mesh, backends.devices_of(target)[: mesh.size])

    must_stay = machine and any(map(_is_on_host, shardings)) and not _has_host_memory(machine)
    if machine and not must_stay and not (own and _is_part_of(own.devices.flat[0], machine)):
        if meshes:
            yield _abstract(arguments, on_machine), on_machine(own or meshes[0])
        else:
            yield _abstract(arguments, on_machine, _on_first_device(machine)), None
    yield _abstract(arguments, concrete), own
    if own is not None:
        yield _abstract(arguments, concrete), None


def _on_first_device(machine: Device) -> Any:
    """jax 0.7 has only the class, which 0.12 deprecates."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(backends.devices_of(machine)[0])


def _is_on_host(sharding: Any) -> bool:
    return getattr(sharding, "memory_kind", None) == "pinned_host"


def _has_host_memory(machine: Device) -> bool:
    """JAX silently drops a memory kind on devices that list no memories, as the GPU's do not."""
    return _is_on_host(_on_first_device(machine).with_memory_kind("pinned_host"))


def _with_devices(mesh: Mesh | AbstractMesh, devices: Any) -> Mesh:
    grid = np.array(devices).reshape(mesh.axis_sizes)
    return Mesh(grid, mesh.axis_names, axis_types=mesh.axis_types)


def _abstract(arguments: Any, place: Callable[[Any], Mesh], unsharded: Any = None) -> Any:
    """Each array as a ShapeDtypeStruct, with `place(mesh)` for the mesh that it is sharded over."""

    def abstract(leaf: Any) -> Any:
        if not isinstance(leaf, ARRAY_TYPES) or isinstance(leaf, np.generic):
            return leaf  # it may be a static argument
        given: Any = getattr(leaf, "sharding", None)
        sharding = unsharded
        if isinstance(given, NamedSharding) and not given.mesh.empty:
            sharding = NamedSharding(place(given.mesh), given.spec)
        elif (
            given is not None and not isinstance(given, NamedSharding) and len(given.device_set) > 1
        ):
            sharding = given  # it has no mesh to move
        if _is_on_host(given):
            sharding = (sharding or given).with_memory_kind("pinned_host")
            if not _is_on_host(sharding):
                raise TpumemError("shard an argument on the host over a tpumem.mesh of CPU devices")
        if isinstance(leaf, jax.ShapeDtypeStruct) and sharding and leaf.format.layout is not None:
            sharding = Format(leaf.format.layout, sharding)
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        weak_type = getattr(leaf, "weak_type", False)
        return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding, weak_type=weak_type)

    return jax.tree.map(abstract, arguments)


def mesh_of(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None) if isinstance(leaf, ARRAY_TYPES) else None
    mesh = getattr(sharding, "mesh", None)
    return mesh if isinstance(mesh, Mesh) else None


def _machine_of(jax_device: Any, count: int = 1) -> Device:
    if jax_device is not None and (machine := backends.machine_of(jax_device)):
        return machine
    if count > 1:
        raise TpumemError(
            f"the arguments are on {jax_device.platform} devices. Shard them over a tpumem.mesh, "
            f"or name the machine to compile for, as in {backends.examples()}"
        )
    raise TpumemError(
        f"which machine is this for? Name it, as in {backends.examples()}, "
        "or shard the arguments over a tpumem.mesh"
    )


def _is_part_of(jax_device: Any, machine: Device) -> bool:
    with suppress(TpumemError):  # a chip that tpumem does not know
        return backends.machine_of(jax_device) == machine
    return False


def _require_devices(machine: Device, count: int) -> None:
    if count > (machine.count or 0):
        has = f"{an(machine.name)} has {machine.count}"
        raise TpumemError(f"the program is sharded over {count} devices, and {has}")


def _lower_stage(stage: Any, machine: Device | None, mesh: Mesh | None = None) -> Lowered:
    """With no `machine`, the program is lowered for the devices that it is on."""
    program, is_traced = stage, isinstance(stage, jax.stages.Traced)
    if is_traced and machine:
        client = backends.devices_of(machine)[0].client
        program = jax_internals.lower_for(stage, backends.backend_of(machine).LOWERS_FOR, client)
    elif is_traced:
        try:
            program = stage.lower()
        except (ValueError, RuntimeError) as error:
            if "AbstractMesh" in str(error):
                raise TpumemError(_ON_NO_DEVICES) from error
            raise
    devices = jax_internals.devices(program)
    if not devices:
        raise TpumemError(_ON_NO_DEVICES)
    machine = machine or _machine_of(devices[0], len(devices))
    _require_devices(machine, len(devices))
    if len(devices) > 1 and "@CustomSPMDPartitioning" in _text_with_locations(program):
        raise CompilerError(
            "the program uses custom_partitioning, whose Python rule the compiler's own process "
            "cannot call, so the op would be planned unsharded. Put that call in a jax.shard_map"
        )
    among = devices[0].client.devices() if _is_part_of(devices[0], machine) else devices
    places = {id_: place for place, id_ in enumerate(sorted(device.id for device in among))}
    meshes = (getattr(s, "mesh", None) for s in jax_internals.shardings(program))
    mesh = mesh or next(filter(None, meshes), None)
    return Lowered(
        program,
        machine,
        tuple(places[device.id] for device in devices),
        tuple(mesh.shape.items()) if mesh else (),
        tuple(_warnings_for(program, machine, stage.jaxpr.jaxpr if is_traced else None)),
    )


def _has_backward_pass(program: Any) -> bool:
    return (
        re.search(rf'loc\("[^"]*{re.escape(BACKWARD)}', _text_with_locations(program)) is not None
    )


def _warnings_for(program: Any, machine: Device, jaxpr: Any) -> Iterator[str]:
    platforms = tuple(jax_internals.OfLowered.PLATFORMS.get(program))
    if platforms != (backends.backend_of(machine).LOWERS_FOR,):
        yield (
            f"The program was lowered for {' and '.join(platforms)}, and JAX lowers some "
            f"operations in another way for a {machine.platform.upper()}. For exact figures, pass "
            "the function itself."
        )
    arguments = jax.tree.leaves(program.args_info)
    sizes = [math.prod(argument.shape) * argument.dtype.itemsize for argument in arguments]
    kept = jax_internals.kept_arguments(program)
    unread = sum(n_bytes for i, n_bytes in enumerate(sizes) if i not in kept)
    if unread > _MOST_UNREAD * sum(sizes):
        yield (
            f"Nothing that the function returns depends on {size(unread)} of its "
            f"{size(sum(sizes))} of arguments, so those and the work on them are left out of this "
            "profile. If it is a training step, see that it returns the new state."
        )
    elif jaxpr and takes_gradient(jaxpr) and not _has_backward_pass(program):
        yield (
            "The function takes a gradient, but nothing that it returns depends on that, so the "
            "backward pass is left out of this profile. See that it returns the new state."
        )
