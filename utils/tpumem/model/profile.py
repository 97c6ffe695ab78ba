"""What one program keeps in one device's memory, at each point in program order."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import cached_property
from typing import Any

from tpumem.model.buffer import HBM, Buffer
from tpumem.model.device import Device, find_device
from tpumem.model.errors import TpumemError
from tpumem.model.op import Op
from tpumem.model.record import record
from tpumem.model.units import size


@record
class Profile:
    """The memory of one device. Sizes are HBM bytes; `None` means that the source does not say.

    A position is an index into `ops` and `curve`. An error message has neither, only the
    buffers that it lists; `notes` says in sentences what a source lacks.
    """

    module: str
    buffers: tuple[Buffer, ...] = ()
    ops: tuple[Op, ...] = ()
    curve: tuple[int, ...] = ()  # live bytes at each position
    peak_bytes: int | None = None  # the most that is live at once
    temp_bytes: int | None = None  # the block that holds all temporaries, gaps included
    fragmentation_bytes: int | None = None  # those gaps, at the peak
    device: Device | None = None
    mesh: tuple[tuple[str, int], ...] = ()  # axis names and sizes
    out_of_memory: bool = False  # the compiler or the runtime said so
    origin: str = "compiled"  # or the kind of file that it was read from
    notes: tuple[str, ...] = ()
    hlo_proto: bytes | None = None

    @property
    def capacity_bytes(self) -> int | None:
        return self.device.capacity_bytes if self.device else None

    @property
    def needed_bytes(self) -> int | None:
        """The peak plus fragmentation: what has to fit."""
        if self.peak_bytes is None:
            return None
        return self.peak_bytes + (self.fragmentation_bytes or 0)

    @property
    def fits(self) -> bool | None:
        if self.out_of_memory:
            return False
        if self.needed_bytes is None or self.capacity_bytes is None:
            return None
        return self.needed_bytes <= self.capacity_bytes

    @cached_property
    def peak_position(self) -> int | None:
        """The first position at which the curve is highest."""
        return self.curve.index(max(self.curve)) if self.curve else None

    @property
    def peak_buffers(self) -> list[Buffer]:
        """The buffers live at the peak (of an error message, all it lists), largest first."""
        if self.peak_position is None:
            return _largest_first(list(self.buffers))
        return self.live_at(self.peak_position)

    def live_at(self, position: int | None, memory_space: int = HBM) -> list[Buffer]:
        """The buffers live at `position`, largest first. `None` stands for the peak."""
        if position is None:
            return [b for b in self.peak_buffers if b.memory_space == memory_space]
        if not 0 <= operator.index(position) < len(self.curve):
            span = f"runs from 0 to {len(self.curve) - 1}" if self.curve else "has no curve"
            raise TpumemError(f"no position {position}: this profile {span}")
        return _largest_first(
            [
                buffer
                for buffer in self.buffers
                if buffer.start <= position <= buffer.end and buffer.memory_space == memory_space
            ]
        )

    def on(self, device: str | Device) -> Profile:
        """The same buffers, held against the capacity of `device`. Nothing is compiled again."""
        return replace(self, device=find_device(device))

    def __repr__(self) -> str:
        peak = "unknown" if self.peak_bytes is None else size(self.peak_bytes)
        limit = f" of {size(self.capacity_bytes)}" if self.capacity_bytes else ""
        where = f" for {self.device.name}" if self.device else ""
        verdict = {True: ", fits", False: ", does not fit", None: ""}[self.fits]
        return f"<Profile {self.module} ({self.origin}){where}: peak {peak}{limit}{verdict}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from tpumem.views.notebook import mimebundle

        return mimebundle(self)


def _largest_first(buffers: list[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: -buffer.bytes)
