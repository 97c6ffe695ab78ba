"""What is known about a profile's peak, and the phrases that findings and remedies use for it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tpumem.cost.collectives import Collective, collectives
from tpumem.diagnosis.lifetimes import Lifetime, Lifetimes, Region, regions
from tpumem.diagnosis.spike import Spike, Tower, find_spike, towers
from tpumem.model import Buffer, Op, Profile, Shape, listing

Chain = tuple[Buffer, ...]

_WORDS = {
    "arguments": "arguments",
    "outputs": "outputs",
    "constants": "constants",
    "saved_activations": "activations saved for the backward pass",
    "temporaries": "temporaries",
    "padding": "padding",
    "unlisted": "buffers that the source does not list",
}


@dataclass(frozen=True)
class Evidence:
    """The findings that sentences, remedies and pictures draw on."""

    profile: Profile
    regions: tuple[Region, ...]
    collectives: tuple[Collective, ...]
    chains: list[Chain]
    at_peak: list[Lifetime]
    towers: tuple[Tower, ...]
    spike: Spike | None

    @classmethod
    def of(cls, profile: Profile) -> "Evidence":
        spans, traffic = regions(profile), collectives(profile)
        lifetimes = Lifetimes(profile, spans)
        tops = towers(profile, lifetimes)
        spike = find_spike(profile, tops[0], traffic) if tops else None
        at_peak = lifetimes.at(profile.peak_position)
        return cls(profile, spans, traffic, lifetimes.chains, at_peak, tops, spike)

    @cached_property
    def total_bytes(self) -> int:
        """The peak, or where the source gives none, the buffers that it lists."""
        return self.profile.peak_bytes or sum(lifetime.bytes for lifetime in self.at_peak)

    @property
    def over_bytes(self) -> int | None:
        needed, capacity = self.profile.needed_bytes, self.profile.capacity_bytes
        return None if needed is None or capacity is None else max(0, needed - capacity)

    @property
    def culprit(self) -> Lifetime | None:
        """The spike's buffer; else the largest temporary at the peak, unless it is dwarfed."""
        if self.spike or not self.at_peak:
            return self.spike.lifetime if self.spike else None
        largest = self.at_peak[0]
        temporary = next((life for life in self.at_peak if life.is_temporary), largest)
        return temporary if 4 * temporary.bytes >= largest.bytes else largest

    def peak_without(self, buffers: Iterable[Buffer]) -> int:
        gone = set(map(id, buffers))
        return self.peak_after(
            lambda chain: chain[0].bytes if any(id(b) in gone for b in chain) else 0
        )

    def peak_after(self, freed: Callable[[Chain], float]) -> int:
        """`total_bytes` if each chain took `freed(chain)` bytes less, in the same schedule."""
        curve = self.profile.curve
        if not curve:
            return max(0, self.total_bytes - sum(round(freed(chain)) for chain in self.chains))
        steps = [0] * (len(curve) + 1)
        for chain in self.chains:
            if n_bytes := round(freed(chain)):
                steps[chain[0].start] += n_bytes
                steps[chain[-1].end + 1] -= n_bytes
        return max(n - less for n, less in zip(curve, accumulate(steps), strict=False))


@dataclass(frozen=True)
class Composition:
    """Bytes at the peak. The parts add up to it, and `fragmentation` comes on top.

    Padding is counted apart from the buffers that it pads. A donated argument counts once.
    """

    arguments: int = 0
    outputs: int = 0
    constants: int = 0
    saved_activations: int = 0
    temporaries: int = 0
    padding: int = 0
    unlisted: int = 0
    fragmentation: int = 0

    @property
    def parts(self) -> dict[str, int]:
        """The parts that are not empty, in words, largest first."""
        words = _WORDS | ({"temporaries": "other temporaries"} if self.saved_activations else {})
        sizes = {said: getattr(self, name) for name, said in words.items() if getattr(self, name)}
        return dict(sorted(sizes.items(), key=lambda part: -part[1]))


def composition(profile: Profile, at_peak: Sequence[Lifetime]) -> Composition:
    held: Counter[str] = Counter()
    for lifetime in at_peak:
        held[lifetime.reason] += lifetime.buffer.unpadded_bytes
    listed = sum(lifetime.bytes for lifetime in at_peak)
    return Composition(
        arguments=held["argument"],
        outputs=held["output"],
        constants=held["constant"],
        saved_activations=held["saved"],
        temporaries=held["loop"] + held["waiting"],
        padding=listed - held.total(),
        unlisted=max(0, (profile.peak_bytes or 0) - listed),
        fragmentation=profile.fragmentation_bytes or 0,
    )


def named(buffer: Buffer) -> str:
    """A buffer by its shape, which a reader knows better than the compiler's name for it."""
    if buffer.shape is None or buffer.shape.elements:
        return buffer.label
    is_argument = buffer.kind == "argument"
    return f"{buffer.label} ({buffer.shape.brief})" if is_argument else buffer.shape.brief


def spelled(shape: Shape) -> str:
    """A shape in full, but for a tuple, which can run to pages."""
    return f"a tuple of {len(shape.elements)}" if shape.dtype == "tuple" else str(shape)


def where(made: Buffer | Op, lead: str = "") -> str:
    """`lead` and the source line, or nothing if the line is not known."""
    return f"{lead}{made.source.brief}" if made.source else ""


def mesh_axes(names: Sequence[str]) -> str:
    quoted = listing([f'"{name}"' for name in names])
    return quoted and f"mesh {'axis' if len(names) == 1 else 'axes'} {quoted}"
