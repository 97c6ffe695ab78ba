"""The high points of the curve, and whether the highest is a spike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tpumem.cost.collectives import Collective
from tpumem.diagnosis.lifetimes import Lifetime, Lifetimes
from tpumem.model import Buffer, Profile

# A spike's rise above the typical level, as a share of the peak.
_SPIKE, _SPIKE_OF_ONE_BUFFER = 0.4, 0.3
_FEW_OPS = 40
_MOST_TOWERS = 4
_LEAST_RISE = 0.05  # above the typical level, as a share of the peak
_RIPPLE = 0.15  # a bump on a tower's side that is no tower itself, as a share of its height


@dataclass(frozen=True)
class Tower:
    """A high point of `bytes` at `position`, and the temporaries piled there, largest first.

    From `start` to `end` the curve is at least halfway up from its typical level.
    """

    position: int
    start: int
    end: int
    bytes: int
    lifetimes: tuple[Lifetime, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(lifetime.buffer for lifetime in self.lifetimes)


@dataclass(frozen=True)
class Spike:
    """The curve rises from `typical_bytes` to `bytes` between positions `start` and `end`.

    `buffer` adds the most to that rise, and `collective` is the op that writes it, if it is one.
    The next peak is the highest point elsewhere, to which the same buffer may add.
    """

    buffer: Buffer
    start: int
    end: int
    bytes: int
    typical_bytes: int
    next_peak_bytes: int
    next_peak_position: int
    collective: Collective | None
    lifetime: Lifetime


def typical_bytes(curve: Sequence[int]) -> int:
    """The median of the curve. A high stretch of a few ops is left out of it, because in a
    short program that can be most of the ops."""
    high = max(curve) - (max(curve) - min(curve)) / 3
    low = [n for n in curve if n < high]
    levels = sorted(low if low and len(curve) - len(low) <= _FEW_OPS else curve)
    return levels[(len(levels) - 1) // 2]


def towers(profile: Profile, lifetimes: Lifetimes) -> tuple[Tower, ...]:
    """The peak, and the next few high points that stand apart from it, highest first."""
    if not profile.curve:
        return ()
    typical, left = typical_bytes(profile.curve), list(profile.curve)
    found: list[Tower] = []
    while len(found) < _MOST_TOWERS:
        top = max(left)
        if found and top - typical <= _LEAST_RISE * found[0].bytes:
            break
        position = left.index(top)
        start, end = (_walk(left, position, step, (top + typical) / 2) for step in (-1, 1))
        piled = tuple(lifetime for lifetime in lifetimes.at(position) if lifetime.is_temporary)
        found.append(Tower(position, start, end, top, piled))
        first, last = _feet(left, found[-1], typical)
        left[first : last + 1] = [-1] * (last + 1 - first)
    return tuple(found)


def returns_to_peak(curve: Sequence[int], tower: Tower) -> Iterator[int]:
    """The other places in a tower that are as high as its top, each beyond a dip."""
    has_dipped = False
    for at in range(tower.position, tower.end + 1):
        if has_dipped and curve[at] >= 0.99 * tower.bytes:
            has_dipped = False
            yield at
        has_dipped |= curve[at] < (1 - _RIPPLE) * tower.bytes


def _walk(curve: Sequence[int], at: int, step: int, level: float) -> int:
    while 0 <= at + step < len(curve) and curve[at + step] >= level:
        at += step
    return at


def _feet(curve: Sequence[int], tower: Tower, typical: int) -> list[int]:
    """Where a tower's sides come down to the typical level, or meet the next tower."""
    feet = []
    for at, step in ((tower.start, -1), (tower.end, 1)):
        foot = at
        while 0 <= (at := at + step) < len(curve) and curve[at] > typical:
            if curve[at] > curve[foot] + _RIPPLE * tower.bytes:
                break
            foot = at if curve[at] <= curve[foot] else foot
        feet.append(foot)
    return feet


def find_spike(
    profile: Profile, tower: Tower, collectives: Sequence[Collective] = ()
) -> Spike | None:
    """The highest tower as a spike, or None if it does not stand out enough to be one."""
    curve, typical = profile.curve, typical_bytes(profile.curve)
    first, last = _feet(curve, tower, typical)
    outside = [*range(first), *range(last + 1, len(curve))]
    if not outside or not tower.lifetimes:
        return None

    def rise(lifetime: Lifetime) -> float:
        elsewhere = max(0, first - lifetime.start) + max(0, lifetime.end - last)
        return lifetime.bytes * (1 - elsewhere / len(outside))

    lifetime, behind = max(tower.lifetimes, key=rise), max(outside, key=curve.__getitem__)
    share = _SPIKE_OF_ONE_BUFFER if rise(lifetime) >= _SPIKE_OF_ONE_BUFFER * tower.bytes else _SPIKE
    if tower.bytes - typical < share * tower.bytes:
        return None
    return Spike(
        buffer=lifetime.buffer,
        start=tower.start,
        end=tower.end,
        bytes=tower.bytes,
        typical_bytes=typical,
        next_peak_bytes=curve[behind],
        next_peak_position=behind,
        collective=writer(lifetime.buffer, collectives),
        lifetime=lifetime,
    )


def writer(buffer: Buffer, collectives: Sequence[Collective]) -> Collective | None:
    """The collective whose result `buffer` is, if any."""
    return next((c for c in collectives if c.op.name == buffer.op.name), None)
