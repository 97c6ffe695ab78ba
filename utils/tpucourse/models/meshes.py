"""The course's 2 × 4 mesh, twice: of devices to compile for, and of CPU devices to run on."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tpucourse import CPU_ONLY
from tpumem.compiler import meshes, tpu
from tpumem.model import TpumemError

AXES = {"hidden": 2, "vocab": 4}
TPU, STAND_IN = "v3-8", "cpu-8"


def machines() -> list[str]:
    """The course's machines that are compiled for here: the TPU first, if it can be."""
    return [STAND_IN] if os.environ.get(CPU_ONLY) or tpu.problem() else [TPU, STAND_IN]


def machine() -> str:
    """What the lessons compile for: a v3-8 with the TPU's compiler, and a cpu-8 without."""
    return machines()[0]


def large_machine() -> str:
    """Likewise for part two, whose steps a v3's compiler would rematerialize to no avail."""
    return "v5p-16" if machine() == TPU else STAND_IN


def tpu_mesh(device: str = TPU) -> Mesh:
    """The mesh of the course's `machine()`, or of another that is named."""
    return meshes.mesh(machine() if device == TPU else device, **AXES)


def cpu_mesh(**axes: int) -> Mesh:
    """CPU devices that stand in for TPU cores. They give the same values, but no TPU figures."""
    axes = axes or AXES
    sizes = tuple(axes.values())
    devices, needed = jax.devices("cpu"), int(np.prod(sizes))
    if len(devices) < needed:
        raise TpumemError(
            f"this needs {needed} CPU devices and JAX started with {len(devices)}. "
            "Restart the kernel, and call tpucourse.start() before any JAX operation."
        )
    grid = np.array(devices[:needed]).reshape(sizes)
    return Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))


def sharded(
    mesh: Any, dims: tuple[Any, ...], spec: PartitionSpec, dtype: Any = "float32"
) -> jax.ShapeDtypeStruct:
    """The description of an array, which takes no memory however large it is."""
    return jax.ShapeDtypeStruct(dims, dtype, sharding=NamedSharding(mesh, spec))
