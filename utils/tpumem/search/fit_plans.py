"""Which plan `fit` compiles next.

Each compiled peak says what a stronger plan could take out of it, and the graph says what work
that would add. These guesses only put the plans in order. The compiler judges each, and every
figure that `fit` reports is the compiler's.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tpumem.diagnosis.lifetimes import phase
from tpumem.diagnosis.roles import long_dims
from tpumem.fixes.rewrite.chunking import chunk_regions, chunk_step
from tpumem.fixes.rewrite.graph import MATMULS, Graph
from tpumem.fixes.rewrite.loops import chunkings
from tpumem.fixes.rewrite.plan import Plan, with_less_saved
from tpumem.fixes.rewrite.recompute import passed_between_scans, saved_values
from tpumem.model import Profile
from tpumem.search.fit_times import TimeModel, Work

_WORTH_A_COMPILE = 0.97  # of the best time so far, or of the least memory
_WORTH_A_LOOK = 1.15  # of the best time, for the best plan of a kind that has not been tried
_AS_QUICK = 1.04  # times as close as this are not told apart before a compile
_NEARLY_FITS = 1.1  # of the budget, for a quicker plan once one fits
_CAUTION = 0.75  # of the room for temporaries, for each further miss
_HOPE = 0.85  # of a guess, for microbatches alone, since a near miss is worth a try
_PATIENCE = 12_000  # ops compiled, in all tries, after which a plan that fits is good enough
_CLASSES = 4  # sizes of value, from the largest down, that a plan may chunk
_SMALLEST_CHUNK = 2**18  # elements; below this a loop's own cost shows


@dataclass(frozen=True)
class Trial:
    """A plan, the graph that it made, and what the compiler made of that."""

    plan: Plan
    graph: Graph
    profile: Profile
    cpu_options: str | None = None  # as in a plan

    @property
    def bytes(self) -> float:
        """Infinite where the compiler gave up before it assigned buffers."""
        if not self.profile.hlo_proto:
            return math.inf
        refused = (self.profile.capacity_bytes or 0) + 1 if self.profile.out_of_memory else 0
        return max(self.profile.needed_bytes or 0, refused)  # its refusal has the last word

    @cached_property
    def seconds(self) -> float:
        """An estimate, which errs more the more that a plan does. So it favours the simple."""
        seconds = TimeModel(self.profile.device).compiled_seconds(self.graph, self.profile)
        return seconds * _AS_QUICK ** _changes(self.plan)


class _Kind(NamedTuple):
    """What decides how a rewrite changes a buffer."""

    elements: int  # in one trip of any scan that stacked it
    is_saved: bool = False  # for the backward pass
    is_chunk: bool = False


@dataclass(frozen=True)
class _Peak:
    """A compiled peak, as the bytes that no rewrite lowers and those that one may."""

    plan: Plan
    activations: dict[_Kind, float]
    like_weights: float = 0  # gradients, and copies of weights
    held: int = 0  # arguments, outputs and constants


def _read_peak(trial: Trial, weights: set[tuple[int, ...]]) -> _Peak:
    plan, profile, nodes = trial.plan, trial.profile, list(trial.graph.walk())
    graphs = trial.graph.and_bodies()
    stacked = {y: x for graph in graphs for y, x in passed_between_scans(graph).items()}
    if trial.bytes == math.inf:  # all that is known is that the largest value is too large
        largest = max((v for node in nodes for v in node.outputs), key=lambda value: value.bytes)
        kind = _Kind(stacked.get(largest, largest).size, is_saved=largest in stacked)
        return _Peak(plan, {kind: max(largest.bytes, profile.capacity_bytes or 0)})

    per_trip = {(y.shape[:1], y.size): x.size for y, x in stacked.items()}
    ops = {op.name: op for op in profile.ops}
    trips = {
        each.cut.units // each.chunk for each in chunkings(trial.graph) if not each.is_whole_step
    }
    temporaries = [buffer for buffer in profile.peak_buffers if buffer.kind == "temporary"]
    total = sum(buffer.bytes for buffer in temporaries)
    with_gaps = 1 + (profile.fragmentation_bytes or 0) / max(total, 1)
    activations, like_weights = defaultdict[_Kind, float](float), 0.0
    for buffer in temporaries:
        dims = buffer.shape.dims if buffer.shape else (buffer.bytes // 4,)
        elements, reader = math.prod(dims), ops.get(buffer.last_user or "")
        in_chunks = any(ops[name].trips in trips for name in buffer.op.inside if name in ops)
        is_saved = phase(buffer.op) == "forward" and reader and phase(reader) != "forward"
        # The CPU's compiler also puts off ops of the backward pass, until a checkpoint orders them.
        waits = not buffer.op.inside and buffer.end - buffer.start > len(ops) / 8
        if (
            in_chunks
            and long_dims(dims) not in weights
            and plan.chunk_to / 4 < elements <= 2 * plan.chunk_to
        ):
            kind = _Kind(elements, is_chunk=True)
        elif long_dims(dims) in weights and not is_saved:
            like_weights += buffer.bytes * with_gaps
            continue
        elif (dims[:1], elements) in per_trip:
            kind = _Kind(per_trip[dims[:1], elements], is_saved=True)
        else:
            kind = _Kind(elements, bool(is_saved or waits))
        activations[kind] += buffer.bytes * with_gaps
    return _Peak(plan, activations, like_weights, (profile.peak_bytes or 0) - total)


def _saved_bytes(graph: Graph, limit: float) -> int:
    """What waits for the backward pass, apart from values of over `limit` elements."""
    sizes = {value: value.size for value in saved_values(graph)}
    sizes |= {y: x.size for y, x in passed_between_scans(graph).items()}
    inside = (_saved_bytes(body, limit) for node in graph.nodes for body in node.bodies)
    return sum(value.bytes for value, n in sizes.items() if n <= limit) + max(inside, default=0)


def _kind(plan: Plan) -> Plan:
    """The plans of a kind differ in their amounts, and not in what they do."""
    return replace(plan, microbatches=min(plan.microbatches, 2), share=1.0, chunk_to=0)


def _changes(plan: Plan) -> int:
    return (plan.microbatches > 1) + (plan.keep != "all") + plan.nest + bool(plan.chunk_above)


def _is_microbatches(plan: Plan) -> bool:
    return plan.microbatches > 1 and _changes(plan) == 1


class Plans:
    """The plans on offer for one step. `plain` is its trial with no rewrite."""

    def __init__(self, plain: Trial, budget: float) -> None:
        self._plain, self._graph, self._budget = plain, plain.graph, budget
        self._model = TimeModel(plain.profile.device)
        self._halved = chunk_step(self._graph, 2)  # stands for any number of microbatches
        self._savings: dict[Plan, tuple[int, Work]] = {}
        self._regions: dict[int, tuple[Work, dict[int, float]]] = {}
        self._peaks: dict[Plan, _Peak] = {}
        self._times: dict[Plan, float] = {}
        self._plans = list(dict.fromkeys(self._all()))

    def next(self, trials: Sequence[Trial]) -> Plan | None:
        """The quickest plan that may fit, or else the leanest, if that promises to be better."""
        fitting = [trial for trial in trials if trial.bytes <= self._budget]
        if fitting and len(trials) * sum(1 for _ in self._graph.walk()) > _PATIENCE:
            return None
        guesses = self._guesses(trials)
        if fitting:
            plans = [p for p in guesses if guesses[p] <= _NEARLY_FITS * self._budget]
            plans = [plan for plan in plans if self._may_be_quicker(plan, fitting)]
            return self._quickest(plans, guesses)
        # Microbatches alone repeat no work, and their memory is the easiest to guess.
        simple = [p for p in guesses if _is_microbatches(p) and guesses[p] <= self._budget]
        if simple and len(trials) <= 2:
            return self._quickest(simple, guesses)
        # Each miss after the first asks for more room, so that the compiles do not run out.
        spare = max(self._budget - self._peak(trials[0]).held, 0)
        room = self._budget - spare * (1 - _CAUTION ** max(len(trials) - 2, 0))
        if not (plans := [plan for plan in guesses if guesses[plan] <= room]):
            enough = min(_WORTH_A_COMPILE * trial.bytes for trial in trials)
            least = min(guesses.values(), default=0) / _WORTH_A_COMPILE
            plans = [p for p in guesses if guesses[p] <= least and guesses[p] < enough]
        if not plans and spare:  # a peak does not show all that a plan would change
            best = min(trials, key=lambda trial: trial.bytes).plan
            new = (p for p in guesses if all(_kind(p) != _kind(t.plan) for t in trials))
            plans = [p for p in new if p.share == 1 and self._is_within(best, p)]
        return self._quickest(plans, guesses)

    def _guesses(self, trials: Sequence[Trial]) -> dict[Plan, float]:
        """The bytes of each plan that is still open."""
        failed = [trial for trial in trials if trial.bytes > self._budget]

        def guess(plan: Plan) -> float:
            alike = (t for t in trials if replace(plan, microbatches=t.plan.microbatches) == t.plan)
            known = [t for t in alike if min(t.plan.microbatches, plan.microbatches) > 1][-1:]
            weaker = known or [t for t in failed if self._is_within(t.plan, plan)]
            hope = _HOPE if _is_microbatches(plan) and not known else 1
            return hope * max(self._guess(self._peak(trial), plan) for trial in weaker)

        return {
            plan: guess(plan)
            for plan in self._plans
            if all(plan != trial.plan for trial in trials)
            and not any(self._is_ruled_out(plan, trial.plan) for trial in failed)
            and self._time(plan) < math.inf
        }

    def _quickest(self, plans: Sequence[Plan], guesses: Mapping[Plan, float]) -> Plan | None:
        """Of the plans that are about as quick, a simple one, and then one with some room."""

        def preference(plan: Plan) -> tuple[int, float, float]:
            return _changes(plan), max(guesses[plan], 0.8 * self._budget), self._time(plan)

        quickest = min(map(self._time, plans), default=0)
        close = (plan for plan in plans if self._time(plan) <= _AS_QUICK * quickest)
        return min(close, key=preference, default=None)

    def _peak(self, trial: Trial) -> _Peak:
        if trial.plan not in self._peaks:
            self._peaks[trial.plan] = _read_peak(trial, self._weights)
        return self._peaks[trial.plan]

    def drop(self, plan: Plan) -> None:
        self._times[plan] = math.inf

    def _may_be_quicker(self, plan: Plan, fitting: Sequence[Trial]) -> bool:
        """Times are guessed well enough to compare related plans, but not two kinds."""
        related = [
            trial
            for trial in fitting
            if _kind(trial.plan) == _kind(plan) or self._is_within(trial.plan, plan)
        ]
        best = min(self._time(trial.plan) for trial in fitting)
        to_beat = min((self._time(trial.plan) for trial in related), default=math.inf)
        return self._time(plan) < min(_WORTH_A_COMPILE * to_beat, _WORTH_A_LOOK * best)

    def _all(self) -> Iterator[Plan]:
        plain, names = self._plain.plan, {node.name for node in self._graph.walk()}
        savings = [replace(plain, keep="inputs")]
        savings += [replace(plain, keep="matmuls")] if names & MATMULS else []
        savings += [replace(plain, keep=keep, nest=True) for keep in ("all", "inputs")]
        if names & MATMULS and "scan" not in names:
            savings += [replace(plain, keep="inputs", share=share) for share in (0.25, 0.5, 0.75)]
        savings = [plain, *(plan for plan in savings if self._has_effect(plan))]
        for n, plan, (above, to) in itertools.product(
            self._microbatches(), savings, self._chunks()
        ):
            if to <= above // n or above // n >= _SMALLEST_CHUNK:
                yield replace(plan, microbatches=n, chunk_above=above, chunk_to=min(to, above // n))

    def _has_effect(self, plan: Plan) -> bool:
        without = replace(plan, nest=False) if plan.nest else self._plain.plan
        return self._saved(plan, 0) != self._saved(without, 0)

    def _microbatches(self) -> list[int]:
        """Numbers that divide the axis, and others only where none is near."""
        cuts = (each.cut for each in chunkings(self._halved))
        length = max((cut.units * cut.stride for cut in cuts), default=1)
        wanted = {min(length, n * 2**k) for n in (2, 3) for k in range(length.bit_length())}
        even = {1, *(n for n in wanted if length % n == 0)}
        return sorted(even | {n for n in wanted if all(not n / 1.5 <= m <= 1.5 * n for m in even)})

    def _chunks(self) -> list[tuple[int, int]]:
        """Limits that fall in the gaps between the sizes of the values, each with chunk sizes."""
        results = {long_dims(value.shape) for value in self._graph.outputs}
        made = (v for node in self._graph.walk() if node.factors for v in node.outputs)
        sizes = sorted(
            {v.size for v in made if long_dims(v.shape) not in results} | {0}, reverse=True
        )
        held = sum(b.bytes for b in self._plain.profile.buffers if b.kind != "temporary")
        room = max(self._budget - held, self._budget / 8) / 4  # in float32 elements
        gaps = [a for a, b in itertools.pairwise(sizes) if a > 1.5 * b and a > room / 16]
        found = [(0, 0)]
        for smallest in gaps[:_CLASSES]:
            first = min(room / 4, smallest / 2)
            targets = {max(first / 4**k, min(first, _SMALLEST_CHUNK), 1) for k in range(3)}
            found += ((int(smallest / 1.5), int(target)) for target in sorted(targets))
        return found

    @cached_property
    def _weights(self) -> set[tuple[int, ...]]:
        """The shapes of the arguments that a microbatch reads whole."""
        members = (item for each in chunkings(self._halved) for item in each.region.members.items())
        inputs = set(self._graph.inputs)
        cut = {
            value.size
            for node, slicing in members
            for value, part in zip(node.inputs, slicing.inputs, strict=True)
            if part and value in inputs
        }
        shapes = (b.shape for b in self._plain.profile.buffers if b.kind == "argument")
        return {
            long_dims(shape.dims) for shape in shapes if shape and math.prod(shape.dims) not in cut
        }

    def _saving(self, plan: Plan, above: int) -> tuple[int, Work]:
        """The bytes that wait for the backward pass, and the work, before any loops are made."""
        key = Plan(keep=plan.keep, share=plan.share, nest=plan.nest, chunk_above=above)
        if key not in self._savings:
            graph = with_less_saved(key, self._graph)
            self._savings[key] = _saved_bytes(graph, above or math.inf), self._model.work(graph)
        return self._savings[key]

    def _saved(self, plan: Plan, above: int) -> int:
        return self._saving(plan, above)[0]

    def _time(self, plan: Plan) -> float:
        """Each rewrite's cost is found alone, and they are added."""
        if plan not in self._times:
            n, (_, work) = plan.microbatches, self._saving(plan, plan.chunk_above)
            seconds = self._model.seconds(work, n)
            if n > 1:
                seconds += (n - 1) * self._microbatch_seconds + self._repeated_seconds
            self._times[plan] = seconds + (self._chunk_seconds(plan) if plan.chunk_above else 0)
        return self._times[plan]

    def _chunk_seconds(self, plan: Plan) -> float:
        """Infinite if there is nothing of that size to chunk."""
        above, n = plan.chunk_above, plan.microbatches
        if above not in self._regions:
            coarsest = max(each.chunk_to for each in self._plans if each.chunk_above == above)
            graph = with_less_saved(Plan(chunk_above=above), self._graph)
            graph = chunk_regions(graph, above, coarsest)
            self._regions[above] = self._model.work(graph), self._model.trips(graph)
        (work, trips), (_, unchunked) = self._regions[above], self._saving(Plan(), above)
        finer = sum(s * max(chunk / plan.chunk_to - 1, 0) for chunk, s in trips.items())
        added = self._model.seconds(work, n) - self._model.seconds(unchunked, n) + finer
        return added if trips else math.inf

    @cached_property
    def _microbatch_seconds(self) -> float:
        return sum(self._model.trips(self._halved).values()) / 2

    @cached_property
    def _repeated_seconds(self) -> float:
        """What microbatches do twice, where a later loop needs a sum that an earlier one makes."""
        halved = self._model.seconds(self._model.work(self._halved))
        plain = self._model.seconds(self._model.work(self._graph), 2)
        return max(halved - plain - 2 * self._microbatch_seconds, 0)

    def _is_within(self, first: Plan, second: Plan) -> bool:
        """Whether `second` does all that `first` does to save memory, or more."""
        above = second.chunk_above
        has_its_chunks = 0 < above <= first.chunk_above and second.chunk_to <= first.chunk_to
        saves_all = first.keep == "all" and not first.nest
        return (
            (has_its_chunks or not first.chunk_above)
            and first.microbatches <= second.microbatches
            and (saves_all or self._saved(second, above) <= 1.001 * self._saved(first, above))
        )

    def _is_ruled_out(self, plan: Plan, failed: Plan) -> bool:
        """Microbatches need room for their sums, so a plan may fit without them and not with."""
        return self._is_within(plan, failed) and not plan.microbatches == 1 < failed.microbatches

    def _guess(self, peak: _Peak, plan: Plan) -> float:
        """What would be left of a compiled peak. The plan may have a higher one elsewhere."""
        before, above = peak.plan, plan.chunk_above
        thinner = before.microbatches / plan.microbatches
        kept = min((self._saved(plan, above) + 1) / (self._saved(before, above) + 1), 1)
        sums = self._sums if before.microbatches == 1 < plan.microbatches else 0
        total, new_chunks = peak.held + max(peak.like_weights, sums), 0
        for kind, n_bytes in peak.activations.items():
            elements = kind.elements * before.microbatches
            if kind.is_chunk:
                total += n_bytes * plan.chunk_to / before.chunk_to
            elif 0 < above < elements <= (before.chunk_above or math.inf):
                new_chunks = 2 * 4 * plan.chunk_to  # two at a time, in float32
            else:
                total += n_bytes * thinner * (kept if kind.is_saved else 1)
        return total + new_chunks

    @cached_property
    def _sums(self) -> int:
        """The bytes of the float32 totals that microbatches add their gradients to."""
        found = chunkings(self._halved)
        return sum(4 * v.size for each in found for loop in each.loops for v in each.sums(loop))
