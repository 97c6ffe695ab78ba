"""What one program keeps in one device's memory: its ops, their buffers, and the curve."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from tpumem.model.device import Device, find_device, platforms_in
from tpumem.model.display import Displayable
from tpumem.model.errors import TpumemError
from tpumem.model.formatting import an, printable, size
from tpumem.model.shape import Shape

_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+|ipython-input|^<cell")
# The course's models are installed too, but they are what a student is meant to read.
_LIBRARY = re.compile(
    r"(site|dist)-packages/(?!tpucourse/)|tpumem/(fixes|compiler|run|search)/"
    r"|lib/python[\d.]+/(?!(site|dist)-packages/)|jax/_src/"
)

HBM = 0  # the memory space that runs out; 1 is on chip and 5 is the host

BufferKind = Literal["argument", "output", "constant", "temporary"]


@dataclass(frozen=True)
class Source:
    """A line of Python. `text` is the line itself, if it could be read when compiling."""

    file: str
    line: int
    function: str = ""
    text: str = ""

    @property
    def is_library(self) -> bool:
        """Whether the line is in an installed package, and so not the reader's to change."""
        return bool(_LIBRARY.search(self.file.replace("\\", "/")))

    @property
    def brief(self) -> str:
        """`gpt.py:71`, or `notebook cell, line 3`."""
        if _NOTEBOOK_CELL.search(self.file):
            return f"notebook cell, line {self.line}"
        return f"{self.file.replace(chr(92), '/').rpartition('/')[2]}:{self.line}"

    def __str__(self) -> str:
        return self.brief if _NOTEBOOK_CELL.search(self.file) else f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Op:
    """An HLO instruction.

    In program order a loop's condition and body come first and the `while` op follows them,
    so a loop covers the positions from `first` to `position`. The same goes for a conditional.
    """

    name: str
    opcode: str = ""
    shape: Shape | None = None
    position: int | None = None
    operands: tuple[str, ...] = ()
    scope: str = ""  # JAX's name stack; for an argument, its name in the function
    stack: tuple[Source, ...] = ()  # innermost call first
    computation: str = ""
    inside: tuple[str, ...] = ()  # enclosing loops, conditionals and calls, outermost first
    first: int | None = None
    trips: int | None = None  # of a loop, where the program fixes them
    collective: str | None = None  # "all-reduce" and so on, also when fused or asynchronous
    replica_groups: tuple[tuple[int, ...], ...] | None = None
    cycles: int | None = None  # the compiler's estimate for one execution

    @property
    def source(self) -> Source | None:
        """The innermost line of the user's own code, or else the innermost line."""
        own = (frame for frame in self.stack if not frame.is_library)
        return next(own, self.stack[0] if self.stack else None)


@dataclass(frozen=True)
class Buffer:
    """A buffer is live from position `start` to position `end`, both included.

    An op that works in place ends its operand's buffer and starts its own in the same bytes.
    The buffers of such a chain have the same `storage` and are never live together.
    Arguments, outputs and constants are live throughout.
    """

    name: str
    shape: Shape | None
    bytes: int
    unpadded_bytes: int
    op: Op  # its producer
    start: int = 0
    end: int = 0
    kind: BufferKind = "temporary"
    memory_space: int = HBM
    storage: int = 0
    last_user: str | None = None  # the name of the last op that reads it
    donated: bool = False  # an argument whose bytes an output takes over

    @property
    def padding_bytes(self) -> int:
        return self.bytes - self.unpadded_bytes

    @property
    def label(self) -> str:
        """The name to show: an argument goes by its name in the function."""
        return self.op.scope if self.kind == "argument" and self.op.scope else self.name

    @property
    def opcode(self) -> str:
        return self.op.opcode

    @property
    def scope(self) -> str:
        return self.op.scope

    @property
    def source(self) -> Source | None:
        return self.op.source

    @property
    def replica_groups(self) -> tuple[tuple[int, ...], ...] | None:
        return self.op.replica_groups

    def __repr__(self) -> str:
        return f"<Buffer {self.label}: {self.shape}, {size(self.bytes)}, {self.kind}>"


@dataclass(frozen=True)
class Profile(Displayable):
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
    compiled_for: str = ""  # the generation, where `on` has put another in `device`
    figures: tuple[tuple[str, int], ...] = ()  # the sizes that a message prints, by name
    framework: str = ""  # what a message came from, in a file that version 0.1.0 saved
    message_kind: str = ""  # "compilation", "allocation" and so on; see docs/formats.md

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
    def over_bytes(self) -> int | None:
        """How far over capacity it is. A message's own figure is finer than the difference."""
        figures = dict(self.figures)
        if "over" in figures and figures.get("limit") == self.capacity_bytes:
            return figures["over"]
        if self.needed_bytes is None or self.capacity_bytes is None:
            return None
        return max(0, self.needed_bytes - self.capacity_bytes)

    @property
    def fits(self) -> bool | None:
        if self.out_of_memory:
            return False
        if self.needed_bytes is None or self.capacity_bytes is None:
            return None
        return self.needed_bytes <= self.capacity_bytes

    @cached_property
    def is_tiled(self) -> bool:
        """Only a TPU's compiler tiles its arrays."""
        return any(buffer.shape and buffer.shape.tiles for buffer in self.buffers)

    @property
    def platforms(self) -> set[str]:
        """Those whose compiler may have made this plan. There is one, if the source tells."""
        if self.device and self.device.platform:
            return {self.device.platform}
        if self.is_tiled:
            return {"tpu"}
        return platforms_in(self.device.name if self.device else "") or {"cpu", "gpu", "tpu"}

    @property
    def compiler(self) -> str:
        """In words, as in "the CPU's compiler"."""
        return f"the {' or '.join(sorted(self.platforms)).upper()}'s compiler"

    @cached_property
    def has_program(self) -> bool:
        """Whether the source holds every op. Memory viewer JSON names only those at the peak."""
        return any(op.operands for op in self.ops)

    @cached_property
    def rematerialized(self) -> tuple[Op, ...]:
        """The ops that XLA added by itself to lower the peak, apart from any `jax.checkpoint`."""
        ops = self.ops or {buffer.op.name: buffer.op for buffer in self.buffers}.values()
        return tuple(op for op in ops if ".remat" in op.name)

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
        position = self.peak_position if position is None else position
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
        """The same buffers, held against the capacity of `device`. Nothing is compiled again.

        One platform's plan says nothing of another's, so it gets no verdict there.
        """
        target, before = find_device(device), self.compiled_for
        if target.platform and target.platform not in self.platforms:
            note = f"This is from {self.compiler}, so it cannot be held against {an(target.name)}."
            return replace(self, notes=(*self.notes, note))
        if self.device and not before:
            before = self.device.generation
        compiled_for = "" if before == target.generation else before
        # The compiler's refusal was about its own capacity. An error message has nothing else.
        refused = self.out_of_memory and (
            not self.curve or target.capacity_bytes == self.capacity_bytes
        )
        return replace(self, device=target, compiled_for=compiled_for, out_of_memory=refused)

    def __repr__(self) -> str:
        peak = "unknown" if self.peak_bytes is None else size(self.peak_bytes)
        limit = f" of {size(self.capacity_bytes)}" if self.capacity_bytes else ""
        where = f" for {self.device.name}" if self.device else ""
        verdict = {True: ", fits", False: ", does not fit", None: ""}[self.fits]
        title = printable(f"{self.module} ({self.origin}){where}")
        return f"<Profile {title}: peak {peak}{limit}{verdict}>"


def _largest_first(buffers: list[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: -buffer.bytes)


def require_profile(caller: str, *values: Any) -> None:
    if wrong := [value for value in values if not isinstance(value, Profile)]:
        raise TpumemError(
            f"{caller} takes a Profile, not a {type(wrong[0]).__name__}; "
            "make one with tpumem.profile or tpumem.load"
        )
