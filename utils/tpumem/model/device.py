"""The TPUs that tpumem can compile for."""

from dataclasses import dataclass

from tpumem.model.errors import TpumemError
from tpumem.model.formatting import GiB


@dataclass(frozen=True)
class Device:
    """A machine of `count` like devices. `capacity_bytes` is the HBM a program may use on one."""

    name: str
    generation: str = ""  # "v3", "v5e" and so on; empty for what is not a TPU
    count: int | None = None
    capacity_bytes: int | None = None
    topology: str = ""  # libtpu's name for it


# The limit that the compiler prints when it refuses a program; the lower, where that varies.
USABLE_HBM = {
    generation: round(gib * GiB)
    for generation, gib in {
        "v2": 7.48,
        "v3": 15.48,
        "v4": 30.75,
        "v5e": 15.75,
        "v5p": 95.73,
        "v6e": 31.24,
    }.items()
}

_GRIDS = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_MACHINES = [
    ("v2", 8, 8, "2x2"),
    ("v3", 8, 8, "2x2"),
    ("v3", 32, 32, "4x4"),
    ("v4", 8, 4, "2x2x1"),  # named by cores, and two cores make one device
    *(("v5e", chips, chips, grid) for chips, grid in _GRIDS.items()),
    ("v5p", 8, 4, "2x2x1"),
    *(("v6e", chips, chips, grid) for chips, grid in _GRIDS.items()),
]
DEVICES = {
    f"{gen}-{n}": Device(f"{gen}-{n}", gen, count, USABLE_HBM[gen], f"{gen}:{grid}")
    for gen, n, count, grid in _MACHINES
}


def find_device(device: str | Device) -> Device:
    """The device that goes by a name such as "v3-8", "TPU v5e-1" or "v5litepod-8"."""
    if isinstance(device, Device):
        return device
    name = str(device).lower().removeprefix("tpu").strip(" -_").replace("v5litepod", "v5e")
    if name not in DEVICES:
        raise TpumemError(f"unknown device {device!r}; choose from {', '.join(DEVICES)}")
    return DEVICES[name]
