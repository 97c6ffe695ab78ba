"""What is known about a profile's peak, and the phrases that findings and remedies use for it."""

import heapq
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

from tpumem.cost.collectives import collectives
from tpumem.diagnosis.coupling import Coupling, find_coupling
from tpumem.diagnosis.flow import Flow, dims_of
from tpumem.diagnosis.lifetimes import Lifetime, Lifetimes, regions
from tpumem.diagnosis.module_paths import ModulePaths
from tpumem.diagnosis.roles import Role, Roles
from tpumem.diagnosis.spike import find_spike, towers
from tpumem.hlo.proto import live_bytes
from tpumem.model import Buffer, Op, Profile, Shape, listing

_MOST_LIFETIMES = 5000
_TIGHT = 0.85  # of the capacity, or of a budget


class Evidence:
    """The findings that sentences, remedies and pictures draw on. Each is worked out when asked."""

    def __init__(self, profile: Profile, budget: int | None = None) -> None:
        self.profile = profile
        self.limit_bytes = min(profile.capacity_bytes or math.inf, budget or math.inf)
        self.regions = regions(profile)
        self.collectives = collectives(profile)
        self._lifetimes = Lifetimes(profile, self.regions)
        self.chains = self._lifetimes.chains
        self.towers = towers(profile, self._lifetimes)
        self.spike = find_spike(profile, self.towers[0], self.collectives) if self.towers else None
        self.at_peak = self._lifetimes.at(profile.peak_position)

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        """Those at the peak, and the others; of a very large program, only its largest others."""
        at_peak = {id(life.chain) for life in self.at_peak}
        others = (chain for chain in self.chains if id(chain) not in at_peak)
        largest = heapq.nlargest(_MOST_LIFETIMES, others, key=lambda chain: chain[0].bytes)
        return [*self.at_peak, *map(self._lifetimes.describe, largest)]

    def at_peak_of(self, space: int) -> list[Lifetime]:
        """What another memory space than HBM holds when it is fullest."""
        curve = live_bytes(self.profile.buffers, len(self.profile.curve) or 1, space)
        fullest = curve.index(max(curve)) if self.profile.curve else None
        return [self._lifetimes.describe((b,)) for b in self.profile.live_at(fullest, space)]

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.profile)

    @cached_property
    def roles(self) -> Roles:
        return Roles(self.profile, self.flow, self.lifetimes)

    @cached_property
    def module_paths(self) -> ModulePaths:
        return ModulePaths(self.flow, self.roles)

    @cached_property
    def activations(self) -> list[Lifetime]:
        return list(filter(self.roles.is_activation, self.lifetimes))

    def with_role(self, role: Role) -> list[Lifetime]:
        """Those at the peak."""
        return [life for life in self.at_peak if self.roles.of(life) == role]

    @cached_property
    def reasoned(self) -> list[Lifetime]:
        """`at_peak`, where a copy of a weight that the backward pass reads is no activation."""
        return [
            replace(life, reason="loop" if life.loop else "waiting")
            if life.reason == "saved" and self.roles.of(life) != "saved activations"
            else life
            for life in self.at_peak
        ]

    @cached_property
    def trained(self) -> list[Buffer]:
        """The parameters that the program updates, or whose gradient it seems to take."""
        updated = {id(old) for old, _ in self.flow.replacements}
        gradients = {x.dims for x in self.lifetimes if self.roles.of(x) == "gradients"}
        return [
            buffer
            for buffer in self.roles.arguments("parameters")
            if buffer.donated or id(buffer) in updated or dims_of(buffer) in gradients
        ]

    @cached_property
    def coupling(self) -> Coupling | None:
        return find_coupling(self.flow, self.roles)

    @property
    def devices(self) -> int:
        """How many the program runs on; 1 where the source does not say."""
        return math.prod(n for _, n in self.profile.mesh)

    def trips_meaning(self, loop: Op) -> str:
        """What a loop runs over, as a clause, if just one thing has that length."""
        roles = self.roles
        stacked = (dims_of(b) for b in roles.arguments("parameters") if len(dims_of(b)) > 2)
        is_layers = any(loop.trips in dims[:2] for dims in stacked)
        if loop.trips is None or is_layers == (loop.trips == roles.sequence):
            return ""
        return ", which are layers" if is_layers else ", which are positions in the sequence"

    def place(self, made: Lifetime | Op, folded: bool = False) -> str:
        """` in h_0/attn at model.py:12`: as much as is known of the module and the user's line."""
        paths = self.module_paths
        if isinstance(made, Op):
            path = paths.of_op(made)
        else:
            path = () if self.roles.original(made) else paths.of(made)
        module = "/".join(name for name in path if not name.endswith("()"))
        module = re.sub(r"\d+", "*", module) if folded else module
        line = where(made if isinstance(made, Op) else made.buffer, " at ")
        return f"{module and ' in '}{module}{line}"

    @cached_property
    def is_tight(self) -> bool:
        """Whether memory is short enough for changes that cost much time or alter results."""
        return self.profile.fits is False or self.total_bytes > _TIGHT * self.limit_bytes

    @cached_property
    def resident_bytes(self) -> int:
        """The arguments, outputs and constants, which are there throughout."""
        return sum(life.bytes for life in self.at_peak if not life.is_temporary)

    @cached_property
    def total_bytes(self) -> int:
        """The peak, or where the source gives none, the buffers that it lists."""
        return self.profile.peak_bytes or sum(lifetime.bytes for lifetime in self.at_peak)

    @cached_property
    def unlisted_bytes(self) -> int:
        """What the peak counts beyond the buffers that the source lists."""
        return max(0, self.total_bytes - sum(life.bytes for life in self.at_peak))

    @property
    def culprit(self) -> Lifetime | None:
        """The spike's buffer; else the largest temporary at the peak, unless it is dwarfed."""
        if self.spike or not self.at_peak:
            return self.spike.lifetime if self.spike else None
        largest = self.at_peak[0]
        temporary = next((life for life in self.at_peak if life.is_temporary), largest)
        return temporary if 4 * temporary.bytes >= largest.bytes else largest

    def peak_after(self, shares: Mapping[int, float]) -> int:
        """`total_bytes`, in the same schedule, if each chain kept only its share, by its id."""
        curve = self.profile.curve
        steps = [0] * (len(curve) + 1)
        for life in self.lifetimes:
            n_bytes = round(life.bytes * (1 - shares.get(id(life.chain), 1)))
            steps[life.start] += n_bytes
            steps[life.end + 1] -= n_bytes
        return max(map(operator.sub, curve, accumulate(steps)))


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
    """`lead` and the source line, or nothing if no line of the user's own is known."""
    return f"{lead}{made.source.brief}" if made.source and not made.source.is_library else ""


def mesh_axes(names: Sequence[str]) -> str:
    quoted = listing([f'"{name}"' for name in names])
    return quoted and f"mesh {'axis' if len(names) == 1 else 'axes'} {quoted}"
