"""Which device a file is about, from the ways in which files say it."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tpumem.model import Device, GiB, TpumemError, find_device
from tpumem.model.device import CARDS, GENERATIONS, USABLE_HBM, generation_of, gpus, machine

CPU, GPU, TPU = Device("CPU"), Device("GPU"), Device("TPU")

_CODE_NAMES = {
    "JELLYFISH": "v2",
    "DRAGONFISH": "v3",
    "PUFFERFISH": "v4",
    "VIPERFISH": "v5",
    "GHOSTLITE": "v6 lite",
    "ba16c7433": "v2",  # libtpu 0.0.23 scrambles the names
    "6bf72d463e": "v3",
    "e0897fcce0": "v4",
    "2093c6a02": "v5",
    "cc8675309": "v6 lite",
}


def _title(generation: str) -> str:
    return "TPU7x" if generation == "tpu7x" else f"TPU {generation}"


def named_tpu(kind: str) -> Device:
    """From a name such as "TPU v6 Lite"."""
    generation = generation_of(kind)
    if generation is None:
        return Device(kind or "TPU", platform="tpu")
    return Device(_title(generation), generation, None, USABLE_HBM[generation])


def tpu_with(capacity_bytes: int) -> Device:
    """The generations differ in usable HBM, so an error's limit tells which it was."""
    for generation, usable in USABLE_HBM.items():
        if abs(usable - capacity_bytes) < 0.015 * GiB:
            return Device(_title(generation), generation, None, capacity_bytes)
    return replace(TPU, capacity_bytes=capacity_bytes)


def dump_target(arguments: str) -> Device:
    """From the `target_arguments.txt` of a TPU dump."""
    version = re.search(r"version: TPU_VERSION_(\w+)", arguments)
    if not version or version[1] not in _CODE_NAMES:
        return TPU
    lite = " lite" if 'variant: "lite"' in arguments else ""
    device = named_tpu(f"TPU {_CODE_NAMES[version[1]]}{lite}")
    if device.generation in ("v4", "v5p") and "megacore" not in arguments:
        return replace(device, capacity_bytes=None)  # two devices share a chip's HBM
    chips = 1
    for bounds in re.findall(r"(?:per_host|host)_bounds \{([^}]*)\}", arguments):
        for length in re.findall(r"\d{1,4}", bounds):
            chips *= int(length)
    with suppress(TpumemError, KeyError):
        return find_device(f"{device.generation}-{chips * GENERATIONS[device.generation].cores}")
    return device


def dump_gpu(config: str) -> Device:
    """From the `gpu_target_config.pbtxt` of a GPU dump. The capacity is the card's whole memory."""
    name = re.search(r'device_description_str: "([^"]+)"', config)
    memory = re.search(r"device_memory_size: ([1-9]\d{0,18})", config)
    capacity = int(memory[1]) if memory else None
    return Device(name[1] if name else "GPU", capacity_bytes=capacity, platform="gpu")


def _gpus_of(jax_device: Any) -> Device:
    """A card that the table lacks has no speeds, and the topology of the nearest that it has."""
    found = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(jax_device, "compute_capability", "")))
    if not found:  # it is not NVIDIA's
        return GPU
    kind, major, minor = jax_device.device_kind, int(found[1]), int(found[2])

    def distance(name: str) -> tuple[int, ...]:
        card = CARDS[name]
        return card.kind != kind, abs(card.capability[0] - major), abs(card.capability[1] - minor)

    device = gpus(min(CARDS, key=distance), len(jax_device.client.devices()))
    if CARDS[device.generation].kind != kind:
        device = replace(device, name=kind, generation="", capacity_bytes=None)
    with suppress(RuntimeError, TypeError, KeyError):  # only an attached card has a pool
        device = replace(device, capacity_bytes=jax_device.memory_stats()["bytes_limit"])
    return device


def identify(jax_device: Any) -> Device:
    """The machine that a JAX device, attached or described, is part of."""
    if jax_device.platform != "tpu":
        return CPU if jax_device.platform == "cpu" else _gpus_of(jax_device)
    generation = generation_of(jax_device.device_kind)
    if generation is None:
        return Device(jax_device.device_kind, platform="tpu")
    members = jax_device.client.devices()
    places = {tuple(member.coords[: GENERATIONS[generation].axes]) for member in members}
    grid = tuple(len(set(axis)) for axis in zip(*places, strict=True))
    slices = len({getattr(member, "slice_index", 0) for member in members})
    return machine(generation, grid, slices, len(members) == 2 * len(places) * slices)
