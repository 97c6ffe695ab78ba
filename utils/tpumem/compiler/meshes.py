"""Meshes of TPU devices that can be compiled for, and are not there."""

from __future__ import annotations

import math
import numbers
import threading
from typing import TYPE_CHECKING, Any

from tpumem.compiler import runtime
from tpumem.model import CompilerError, Device, TpumemError, find_device
from tpumem.model.device import GENERATIONS

if TYPE_CHECKING:
    from jax.sharding import Mesh


# libtpu's devices are equal only within one description of a topology, so each is made once.
_described: dict[Device, list[Any]] = {}
_describing = threading.Lock()


def topology_options(device: Device) -> dict[str, Any]:
    options: dict[str, Any] = {"topology_name": device.topology}
    if GENERATIONS[device.generation].core_gib:
        options["chip_config_name"] = "legacy" if device.splits_megacore else "megacore"
    if math.prod(device.grid) == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    if device.slices > 1:
        options["num_slices"] = device.slices
    return options


def tpu_devices(device: Device) -> list[Any]:
    with _describing:
        if device not in _described:
            runtime.prepare()
            from jax.experimental import topologies

            try:
                topology = topologies.get_topology_desc(platform="tpu", **topology_options(device))
            except RuntimeError as error:
                raise CompilerError(
                    f"this libtpu cannot describe a {device.name}: {error}"
                ) from None
            _described[device] = sorted(topology.devices, key=lambda d: d.id)
        return _described[device]


def mesh(device: str, /, *, axis_types: Any = None, **axes: int) -> Mesh:
    """A mesh over all of a TPU's devices, to compile for. The TPU need not be attached.

    Axes are in keyword order, and one size may be -1. With none, the mesh has the single axis
    "devices". They are Auto, unless `axis_types` gives an `AxisType` for all or for each.

        >>> mesh("v3-8", hidden=2, vocab=4).devices.shape
        (2, 4)
    """
    target = find_device(device)
    members = tpu_devices(target)
    axes = axes or {"devices": -1}
    for name, n in axes.items():
        if not isinstance(n, numbers.Integral) or (n < 1 and n != -1):
            raise TpumemError(f"axis {name}={n!r}: a size is a positive whole number, or -1")
    given = math.prod(n for n in axes.values() if n > 0)
    sizes = [n if n > 0 else len(members) // given for n in axes.values()]
    if math.prod(sizes) != len(members) or list(axes.values()).count(-1) > 1:
        asked = " × ".join(f"{name}={n}" for name, n in axes.items())
        raise TpumemError(
            f"a {target.name} has {len(members)} devices, and the axes {asked} must make as many"
        )

    import numpy as np
    from jax.sharding import AxisType, Mesh

    grid = np.array(members).reshape(sizes)
    if not isinstance(axis_types, tuple | list):
        axis_types = (axis_types or AxisType.Auto,) * len(axes)
    if len(axis_types) != len(axes) or not all(isinstance(kind, AxisType) for kind in axis_types):
        raise TpumemError("axis_types must be a jax.sharding.AxisType, or one for each axis")
    return Mesh(grid, tuple(axes), axis_types=tuple(axis_types))
