"""What is known about a profile's peak, and what the peak would be with smaller buffers."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate

from tpumem.analysis.collectives import Collective, collectives
from tpumem.analysis.lifetimes import Lifetime, Lifetimes
from tpumem.analysis.regions import Region, has_program, regions
from tpumem.analysis.towers import Spike, Tower, find_spike, towers
from tpumem.model import Buffer, Profile
from tpumem.model.record import record

Chain = tuple[Buffer, ...]


@record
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
    def has_program(self) -> bool:
        return has_program(self.profile)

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
        return self.peak_after(lambda chain: chain[0].bytes * any(id(b) in gone for b in chain))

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
