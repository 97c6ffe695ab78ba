"""The ops that one axis passes through, and the loops that they can run in.

An op of a region runs on one chunk at a time. What it needs whole, such as a finished sum, puts it
in a later loop than the one that makes that. This one rule keeps BatchNorm, a masked mean and a
contrastive loss exact.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import jax.numpy as jnp

from tpumem.fixes.axes import OVER_EXAMPLES, after_reshape
from tpumem.fixes.rewrite.graph import (
    BARRIER,
    MAPPED,
    MOVES,
    SOLVE,
    Graph,
    Node,
    Scan,
    Value,
    barrier,
)


@dataclass(frozen=True)
class Cut:
    """An axis seen as `[outer, units, stride]`. A chunk takes some of the units, and all the rest.

    The shards of an axis lie along `outer`, so each device slices its own part.
    """

    axis: int
    units: int
    stride: int

    def at(self, axis: int) -> "Cut":
        return Cut(axis, self.units, self.stride)

    def suits(self, value: Value) -> bool:
        return value.shape[self.axis] % (value.shards(self.axis) * self.units * self.stride) == 0


# What a trip has of a value: a chunk of it, a term of it, or (None) all of it.
Part = Cut | Literal["term"] | None
TERM: Part = "term"

# Ops whose result is a sum of terms if all their operands are, or if just one is.
_JOINS = frozenset({"concatenate", "split", "slice", "pad"})  # these join or part along an axis
_ADDITIVE = (
    MOVES | _JOINS | {"add", "add_any", "sub", "neg", "reduce_sum", "rev", "stack", "unstack"}
)
_SCALING = frozenset({"mul", "div", "dot_general"})
_CONTROL_FLOW = frozenset({"scan", "while", "cond", SOLVE, MAPPED})


@dataclass(frozen=True)
class Slicing:
    """How a node runs on a chunk. For control flow, `body` says the same of the nodes inside.

    `is_local` says that its whole results may differ from chunk to chunk, as the number of steps
    does that a solver needs for its slowest example. They cannot leave their loop.
    """

    inputs: Sequence[Part]
    outputs: Sequence[Part]
    body: Mapping[Node, "Slicing"] = field(default_factory=dict)
    is_local: bool = False

    @classmethod
    def whole(cls, node: Node) -> "Slicing":
        return cls([None] * len(node.inputs), [None] * len(node.outputs))


@dataclass
class Region:
    """`loops` numbers the loop of each member. Values of over `limit` elements count as large."""

    graph: Graph
    limit: int
    members: dict[Node, Slicing]
    loops: dict[Node, int] = field(default_factory=dict)
    parts: dict[Value, Part] = field(default_factory=dict)  # of what the members make
    cuts: Mapping[Value, Cut] = field(default_factory=dict)  # of the values that were followed

    @property
    def is_one_loop(self) -> bool:
        """Whether, once it is scheduled, no op waits for all the chunks of anything."""
        others = (x for node in self.graph.nodes if node not in self.members for x in node.inputs)
        return not any(self.loops.values()) and not any(map(self.parts.get, others))

    def read_whole(self, nodes: Iterable[Node]) -> list[Value]:
        """The arrays that the members among these nodes read whole."""
        members = (node for node in nodes if node in self.members)
        pairs = (
            pair
            for node in members
            for pair in zip(node.inputs, self.members[node].inputs, strict=True)
        )
        return list({x: None for x, part in pairs if part is None and x.shape and not x.is_zero})


def follow(graph: Graph, seeds: Mapping[Value, Cut], limit: int) -> Region:
    """Follow a cut from value to value, both ways, while they are large. The largest go first."""
    members: dict[Node, Slicing] = {}
    cuts, order = dict(seeds), itertools.count()
    pending = [(-value.size, next(order), value) for value in seeds]
    while pending:
        value = heapq.heappop(pending)[2]
        for node in (graph.producers.get(value), *graph.readers[value]):
            if node is None or (limit and (node.bodies or node.name in OVER_EXAMPLES)):
                continue
            if node.name == BARRIER:  # each operand has an axis of its own
                i = [*node.inputs, *node.outputs].index(value) % len(node.inputs)
                parts = [*members.get(node, Slicing.whole(node)).inputs]
                parts[i] = parts[i] or cuts[value]
                slicing: Slicing | None = Slicing(parts, parts)
            elif node not in members:
                slicing = _through(node, {value: cuts[value]})
            else:  # control flow may hold several values that have the axis and never meet
                known = {x: p for x, p in _with_parts(node, members[node]) if isinstance(p, Cut)}
                is_new = node.bodies and value not in known
                slicing = _through(node, known | {value: cuts[value]}) if is_new else None
            if slicing is None:
                continue
            members[node] = slicing
            for other, part in _with_parts(node, slicing):
                if isinstance(part, Cut) and other.size > limit and other not in cuts:
                    cuts[other] = part
                    heapq.heappush(pending, (-other.size, next(order), other))
    return Region(graph, limit, members, cuts=cuts)


def _with_parts(node: Node, slicing: Slicing) -> Iterable[tuple[Value, Part]]:
    return zip((*node.inputs, *node.outputs), (*slicing.inputs, *slicing.outputs), strict=True)


def _through(node: Node, cuts: Mapping[Value, Cut]) -> Slicing | None:
    """How the node runs when these of its operands or results are cut, or None if it cannot."""
    values, [(value, cut), *_] = (*node.inputs, *node.outputs), cuts.items()
    position = values.index(value)
    if node.name in _CONTROL_FLOW and node.bodies:
        slicing = None if node.has_effects else _through_bodies(node, cuts)
    elif node.factors is None:
        return None
    elif node.name in OVER_EXAMPLES:
        slicing = Slicing([cut], [None], is_local=True)
    elif node.name in _JOINS and _joins_whole_rounds(node, cut):
        parts: list[Part] = [cut if x.shape else None for x in values]
        slicing = Slicing(parts[: len(node.inputs)], parts[len(node.inputs) :])
    elif node.name == "reshape":
        other = values[1 - position]
        if 0 in other.shape:
            return None
        found = after_reshape(value.shape, other.shape, cut.axis, cut.units, cut.stride)
        if found is None or node.params["dimensions"] is not None:
            return None
        pair = [cut, Cut(found[0], cut.units, found[1])][:: 1 - 2 * position]
        slicing = Slicing(pair[:1], pair[1:])
    else:
        slicing = _through_factors(node, position, cut)
    if slicing is None or any(
        isinstance(p, Cut) and not p.suits(x) for x, p in _with_parts(node, slicing)
    ):
        return None
    return slicing


def _joins_whole_rounds(node: Node, cut: Cut) -> bool:
    """Whether the op leaves each element in its unit, as a join of two batches of one size does."""
    params, places = node.params, [x.shape[cut.axis] for x in node.outputs]
    if node.name == "slice":
        places += [params["start_indices"][cut.axis]]
        is_plain = not params["strides"] or params["strides"][cut.axis] == 1
    elif node.name == "pad":
        low, high, between = params["padding_config"][cut.axis]
        places, is_plain = [low, high], not between
    else:
        is_plain = True
    return is_plain and not any(n % (cut.units * cut.stride) for n in places)


def _through_factors(node: Node, position: int, cut: Cut) -> Slicing | None:
    assert node.factors is not None
    values = (*node.inputs, *node.outputs)
    labels = (*node.factors.operands, *node.factors.results)
    factor, length = labels[position][cut.axis], values[position].shape[cut.axis]
    if factor is None:
        return None
    cuts = [cut.at(each.index(factor)) if factor in each else None for each in labels]
    if any(c and x.shape[c.axis] != length for x, c in zip(values, cuts, strict=True)):
        return None
    inputs, outputs = cuts[: len(node.inputs)], cuts[len(node.inputs) :]
    if factor not in node.factors.summed:
        return Slicing(inputs, outputs) if all(outputs) else None
    if node.name.startswith("scatter") and not node.inputs[0].is_zero:
        return None  # each trip would add the array in again
    return Slicing(inputs, [TERM] * len(outputs))


def _through_bodies(node: Node, outer_cuts: Mapping[Value, Cut]) -> Slicing | None:
    """Control flow runs on a chunk if all of its bodies do, in one loop."""
    seeds = {
        inner: cut.at(cut.axis - len(outer.shape) + len(inner.shape))
        for outer, inner in node.namesakes
        if (cut := outer_cuts.get(outer))
    }
    if trips := {cut.at(0) for cut in seeds.values() if cut.axis < 0}:
        scan, cut = Scan.of(node), trips.pop()  # those of a scan with no carry, such as `lax.map`
        operands = [None] * len(scan.consts) + [cut] * len(scan.xs)
        return None if scan.init or len(outer_cuts) > 1 else Slicing(operands, [cut] * len(scan.ys))
    inputs = [x for body in node.bodies for x in body.inputs]
    graph = Graph(inputs, [each for body in node.bodies for each in body.nodes], ())
    sides = [*zip(*(body.inputs for body in node.bodies), strict=True)]
    sides += zip(*(body.outputs for body in node.returning), strict=True)
    alike = [*node.carries, *((first, other) for first, *others in sides for other in others)]
    while True:  # a value is cut in the same way in each body, and a carry at both ends
        region = follow(graph, seeds, 0)
        found = (pair for item in region.members.items() for pair in _with_parts(*item))
        cuts = {value: part for value, part in found if isinstance(part, Cut)} | seeds
        pairs = (pair for x, y in alike for pair in ((x, y), (y, x)))
        more = {b: cuts[a] for a, b in pairs if a in cuts and b not in cuts}
        if not more:
            break
        seeds = cuts | more
    given: dict[Value, Part] = {x: cuts[x] for x in inputs if x in cuts}
    # A scan's carry that starts at zero and is not cut may be a sum. Those that are not drop out.
    starts = Scan.of(node).init if node.name == "scan" else ()
    sums = {x for first, x in starts if first.is_zero and x not in cuts}
    while True:
        scheduled = schedule(region, given | dict.fromkeys(sums, TERM))
        wrong = {x for x, y in node.carries if x in sums and scheduled.parts.get(y) != TERM}
        if not wrong:
            break
        sums -= wrong
    parts = scheduled.parts
    if not scheduled.is_one_loop or any(parts.get(x) != parts.get(y) for x, y in alike):
        return None

    def outside(outers: Sequence[Value], inners: Sequence[Value]) -> list[Part]:
        pairs = zip(outers, inners, strict=True)
        found = [(parts.get(inner), len(outer.shape) - len(inner.shape)) for outer, inner in pairs]
        return [p.at(p.axis + extra) if isinstance(p, Cut) else p for p, extra in found]

    taken = [None if p == TERM else p for p in outside(node.inputs, node.bodies[0].inputs)]
    results = outside(node.outputs, node.bodies[0].outputs)
    if TERM in results and node.name != "scan":
        return None
    is_local = any(each.is_local for each in scheduled.members.values())
    return Slicing(taken, results, scheduled.members, is_local)


def schedule(region: Region, given: Mapping[Value, Part] | None = None) -> Region:
    """Put each member in the first loop that it can run in, and add the small ops between them.

    For a body, `given` holds the parts that a trip has of its inputs.
    """
    graph, members, is_body = region.graph, dict(region.members), given is not None
    if not is_body:
        graph = _with_barriers_split(graph, members)
    parts, loops = dict(given or {}), dict[Node, int]()
    made_in = dict.fromkeys(parts, 0)
    whole_from = defaultdict(int, dict.fromkeys(parts, 1))  # the first loop that can read it whole
    # Small sums of the data, such as a mask's, get loops of their own before the real work starts.
    first_of_work, last_effect = 0 if is_body else len(graph.nodes), 0

    def first_loop(node: Node, slicing: Slicing) -> int:
        needs = zip(node.inputs, slicing.inputs, strict=True)
        ready = (made_in[x] if x in parts and parts[x] == p else whole_from[x] for x, p in needs)
        return max(first_of_work if node.is_work else 0, *ready, 0)

    for node in graph.nodes:
        slicing = members.get(node)
        if slicing is None and not node.has_effects and whole_from.keys().isdisjoint(node.inputs):
            continue
        if slicing is None and (sources := [x for x in node.inputs if x in parts]):
            source = next(filter(parts.get, sources), sources[0])
            slicing = _between(node, source, parts, may_scale=is_body)
            if slicing is not None:  # a term exists only in the loop that makes it
                terms = (x for x, p in zip(node.inputs, slicing.inputs, strict=True) if p == TERM)
                if {first_loop(node, slicing), *map(made_in.get, terms)} != {made_in[source]}:
                    slicing = None
        if slicing is None:
            ready = max(map(whole_from.__getitem__, node.inputs), default=0)
            if node.has_effects:
                ready = last_effect = max(ready, last_effect)
            whole_from.update(dict.fromkeys(node.outputs, ready))
            continue
        members[node], loops[node] = slicing, first_loop(node, slicing)
        for value, part in zip(node.outputs, slicing.outputs, strict=True):
            whole_from[value] = loops[node] + 1
            if part is not None or not is_body:
                parts[value], made_in[value] = part, loops[node]
            else:
                whole_from[value] = loops[node]
    scheduled = Region(graph, region.limit, members, loops, parts)
    if not is_body:
        _drop_loose_ends(scheduled, region.members)
    return scheduled


def _with_barriers_split(graph: Graph, members: dict[Node, Slicing]) -> Graph:
    """Only the operands of a barrier that are cut go into a loop."""

    def half(node: Node, chosen: list[bool]) -> Node:
        inputs, outputs = ([*itertools.compress(x, chosen)] for x in (node.inputs, node.outputs))
        return barrier(inputs, outputs, node.origin)

    halves = {}
    for node in [node for node in members if node.name == BARRIER]:
        parts = members.pop(node).inputs
        whole, cut = half(node, [not p for p in parts]), half(node, [bool(p) for p in parts])
        halves[node] = [whole, cut] if whole.inputs else [cut]
        cuts = [part for part in parts if part]
        members[cut] = Slicing(cuts, cuts)
    return graph.replacing(halves) if halves else graph


def _between(
    node: Node, source: Value, parts: Mapping[Value, Part], may_scale: bool
) -> Slicing | None:
    """How a node that no large value led to could run on the part of `source` that a trip has.

    To scale each term is not exact where the factor is infinite, so only a body may.
    """
    if (part := parts[source]) is None:
        return None if node.has_effects else Slicing.whole(node)
    if isinstance(part, Cut):
        return (
            None if node.is_work or node.name in OVER_EXAMPLES else _through(node, {source: part})
        )
    inputs = [TERM if parts.get(x) == TERM else None for x in node.inputs]
    if node.name in _ADDITIVE:
        is_linear = all(part or x.is_zero for x, part in zip(node.inputs, inputs, strict=True))
    else:
        is_linear = may_scale and node.name in _SCALING and inputs.count(TERM) == 1
        is_linear &= node.name != "div" or inputs[0] == TERM
    dtypes = {x.aval.dtype for x in (source, *node.outputs)} if is_linear else set()
    is_exact = all(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes) or (
        len(dtypes) == 1 and node.name != "div"
    )
    return Slicing(inputs, [TERM] * len(node.outputs)) if is_linear and is_exact else None


def _drop_loose_ends(region: Region, followed: Mapping[Node, Slicing]) -> None:
    """A small op stays if it leads on to a member of its loop, or adds two sums into one."""
    members, loops = region.members, region.loops
    for node in reversed(list(loops)):
        if node in followed or node.name == BARRIER or members[node].inputs.count(TERM) > 1:
            continue
        if not any(
            loops.get(reader) == loops[node]
            and (value, region.parts[value])
            in zip(reader.inputs, members[reader].inputs, strict=True)
            for value in node.outputs
            for reader in region.graph.readers[value]
        ):
            del members[node], loops[node]
            for value in node.outputs:
                del region.parts[value]
