"""An array's type, sizes and arrangement in memory."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache


def _joined(numbers: tuple[int, ...]) -> str:
    return ",".join(map(str, numbers))


@lru_cache(maxsize=128)
def _bits(dtype: str) -> int:
    if width := re.search(r"\d+", dtype):
        return int(width[0])
    return 8 if dtype == "pred" else 0


@dataclass(frozen=True)
class Shape:
    """What `f32[32,2048,1,12608]{1,3,0,2:T(8,128)}` says. `str(shape)` spells it that way."""

    dtype: str
    dims: tuple[int, ...] = ()
    layout: tuple[int, ...] | None = None  # axes, from the fastest-varying to the slowest
    tiles: tuple[tuple[int, ...], ...] = ()
    element_bits: int = 0  # E(n); 0 means the dtype's own width
    memory_space: int = 0  # S(n)
    elements: tuple[Shape, ...] = ()  # where dtype is "tuple"

    @property
    def dtype_bits(self) -> int:
        """The width of one value: 32 for f32, 4 for s4, 8 for pred and for f8e5m2."""
        return _bits(self.dtype)

    @property
    def unpadded_bytes(self) -> int:
        """What the values alone take."""
        if self.dtype == "tuple":
            return sum(element.unpadded_bytes for element in self.elements)
        width = self.dtype_bits
        bits = min(self.element_bits or 8, 8) if 0 < width < 8 else width
        return -(-math.prod(self.dims) * bits // 8)

    @property
    def padded_dims(self) -> tuple[int, ...]:
        """`dims`, with the fastest-varying axes rounded up to whole tiles."""
        padded = list(self.dims)
        if self.tiles:
            for axis, step in zip(self._minor_to_major, reversed(self.tiles[0]), strict=False):
                padded[axis] = -(-padded[axis] // step) * step
        return tuple(padded)

    @property
    def bytes(self) -> int:
        """What the array takes in memory, with the padding that its tiles add."""
        if self.dtype == "tuple":
            return sum(element.bytes for element in self.elements)
        grid = [self.dims[axis] for axis in reversed(self._minor_to_major)]
        for tile in self.tiles:  # a later tile divides the inside of the one before
            grid = [1] * (len(tile) - len(grid)) + grid
            counts = [-(-n // step) for n, step in zip(grid[-len(tile) :], tile, strict=True)]
            grid = [*grid[: -len(tile)], *counts, *tile]
        bits = self.element_bits or -(-self.dtype_bits // 8) * 8
        return -(-math.prod(grid) * bits // 8)

    @property
    def brief(self) -> str:
        """The spelling without layout: `f32[32,2048,1,12608]`."""
        if self.dtype == "tuple":
            return f"({', '.join(element.brief for element in self.elements)})"
        return f"{self.dtype}[{_joined(self.dims)}]"

    @property
    def _minor_to_major(self) -> tuple[int, ...]:
        return tuple(reversed(range(len(self.dims)))) if self.layout is None else self.layout

    def __str__(self) -> str:
        if self.dtype == "tuple":
            return f"({', '.join(map(str, self.elements))})"
        marks = "T" + "".join(f"({_joined(tile)})" for tile in self.tiles) if self.tiles else ""
        marks += f"E({self.element_bits})" if self.element_bits else ""
        marks += f"S({self.memory_space})" if self.memory_space else ""
        if not self.layout and not marks:
            return self.brief
        return f"{self.brief}{{{_joined(self._minor_to_major)}{':' if marks else ''}{marks}}}"

    __repr__ = __str__
