"""Compute again in the backward pass what the forward pass would save for it.

`keeps` says which values are saved all the same. The results of kernels always are.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp

from tpumem.fixes.rewrite.graph import MATMULS, Graph, Node, Scan, Value, barrier, call, leaves_of

Keeps = Callable[[Graph, Value], bool]
_SCOPE = "rematted_computation"  # as `jax.checkpoint` names it
_SLACK = 1.03  # over the lowest peak, which would bend the cuts to save a mask or two


def _again(nodes: Sequence[Node], renamed: dict[Value, Value], within: Any = None) -> list[Node]:
    """Copies of forward nodes, with a scope that places them in the backward pass."""
    copies = [node.copy(renamed) for node in nodes]
    for node in copies:
        scope = node.origin.scope
        outer = scope[:0] if within is None else scope[:0].transform(within)
        node.origin = replace(node.origin, scope=outer.extend(_SCOPE) + scope, is_repeat=True)
    return copies


def _saving_scans(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each scan that stacks values for just one later scan to go over, and that later scan."""
    for reader in graph.nodes:
        if reader.name == "scan":
            sources = dict.fromkeys(graph.producers.get(x) for x, _ in Scan.of(reader).xs)
            for source in sources:
                if source and source.name == "scan" and _passed(graph, source, reader):
                    yield source, reader


def _passed(graph: Graph, forward: Node, backward: Node) -> dict[Value, Value]:
    """The values that are stacked only for `backward`, and their names in the forward body."""
    later = Scan.of(backward)
    scanned = (
        {x for x, _ in later.xs} - {x for x, _ in later.consts + later.init} - {*graph.outputs}
    )
    return {
        y: inner
        for y, inner in Scan.of(forward).ys
        if y in scanned and graph.readers[y] == [backward]
    }


def passed_between_scans(graph: Graph) -> dict[Value, Value]:
    return {y: x for pair in _saving_scans(graph) for y, x in _passed(graph, *pair).items()}


def _each_pair(
    graph: Graph, change: Callable[[Graph, Node, Node], tuple[list[Node], list[Node]]]
) -> Graph:
    """Replace the two scans of each pair with the nodes that `change` gives."""
    for marks in [(a.outputs[0], b.outputs[0]) for a, b in _saving_scans(graph) if b.outputs]:
        pair = [n for n in map(graph.producers.get, marks) if n is not None and n.name == "scan"]
        if len(pair) == 2:  # an earlier change may have taken one apart
            graph = graph.replacing(dict(zip(pair, change(graph, *pair), strict=True)))
    return graph.pruned()


def recompute_scans(graph: Graph, keeps: Keeps) -> Graph:
    """The backward scan runs one trip of the forward scan again, from that trip's carry."""
    graph = graph.with_bodies(partial(recompute_scans, keeps=keeps))
    return _each_pair(graph, partial(_move_to_backward, keeps=keeps))


def _move_to_backward(
    graph: Graph, first: Node, second: Node, keeps: Keeps
) -> tuple[list[Node], list[Node]]:
    forward, backward = Scan.of(first), Scan.of(second)
    body, passed = forward.body(), _passed(graph, first, second)
    stacks = {inner: y for y, inner in forward.ys if y not in passed and graph.readers[y]}

    def is_given(value: Value) -> bool:
        node = body.producers[value]
        return value in stacks or not node.is_pure or keeps(body, value)

    needed = body.needed_for(passed.values(), is_given)
    if not needed:
        return [first], [second]
    made = {value for node in needed for value in node.outputs if not is_given(value)}
    read = dict.fromkeys((*(x for node in needed for x in node.inputs), *passed.values()))
    renamed = {x: x.copy() for x in read if x not in made and x.constant is None}
    consts, xs = ({inner: outer for outer, inner in side} for side in (forward.consts, forward.xs))
    stacks |= {inner: y for y, inner in passed.items()}
    for value, inner in renamed.items():
        if value in consts:
            backward.consts.append((consts[value], inner))
            continue
        if value not in xs and value not in stacks:
            stacks[value] = value.stacked(forward.length)
            forward.ys.append((stacks[value], value))
        backward.xs.append((xs.get(value) or stacks[value], inner))
    new_inputs = set(renamed.values())
    # Without the barrier XLA moves ops across the slices, and may then gather weights twice.
    behind = {x: x.copy() for _, x in forward.init + forward.xs if x in renamed and x.shape}
    wait = barrier([renamed[x] for x in behind], [*behind.values()], needed[0].origin)
    renamed |= behind
    copies = [wait, *_again(needed, renamed)]
    old = {
        x: renamed.get(passed[y], passed[y])
        for y, x in backward.xs
        if y in passed and x not in new_inputs
    }
    backward.nodes = [*copies, *(node.reading(old) for node in backward.nodes)]
    backward.final, backward.ys = (
        [(y, old.get(x, x)) for y, x in side] for side in (backward.final, backward.ys)
    )
    return [forward.node()], [backward.node()]


def nest_scans(graph: Graph) -> Graph:
    """Save one carry for each block of trips, and run a block again just before its gradient."""
    return _each_pair(graph.with_bodies(nest_scans), _in_blocks)


def _in_blocks(graph: Graph, first: Node, second: Node) -> tuple[list[Node], list[Node]]:
    scan = Scan.of(first)
    saved = sum(inner.bytes for inner in _passed(graph, first, second).values())
    carried = sum(inner.bytes for _, inner in scan.init)
    # This length makes the blocks' carries and one block's residuals equal, and their sum least.
    best = math.sqrt(scan.length * carried / max(saved, 1))
    if not 1.5 < best < scan.length / 2 or not first.is_pure:
        return [first], [second]
    even = [n for n in range(math.ceil(best / 1.5), int(best * 1.5) + 1) if scan.length % n == 0]
    block = min(even, key=lambda n: abs(math.log(n / best)), default=round(best))
    pieces: dict[Value, list[Value]] = {}
    (forward, outer), (backward, outer_back) = (_nested(n, block, pieces) for n in (first, second))
    unread = set(_passed(graph, first, second))
    nodes = [node for node in (*forward, *backward) if unread.isdisjoint(node.outputs)]
    moved = _move_to_backward(Graph((), nodes, ()), outer, outer_back, lambda *_: False)
    new = dict(zip((outer, outer_back), moved, strict=True))
    before, after = (
        [n for node in side for n in new.get(node, [node])] for side in (forward, backward)
    )
    return before, after


def _nested(node: Node, block: int, pieces: dict[Value, list[Value]]) -> tuple[list[Node], Node]:
    """A scan as a scan over blocks, and one over the trips left. Returns all nodes, and the first.

    `pieces` holds the blocks and the rest of each stacked value that has been split so far.
    """
    scan, nodes = Scan.of(node), []
    blocks, rest = divmod(scan.length, block)

    def declare(x: Value) -> list[Value]:
        pieces[x] = [x.resized(0, block).stacked(blocks), *([x.resized(0, rest)] if rest else [])]
        return pieces[x]

    for x in dict.fromkeys(x for x, _ in scan.xs if x not in pieces):
        nodes.append(Node("split", partial(_split, block), [x], declare(x), node.origin))
    joins = [call("join", _join, declare(y), y, node.origin) for y, _ in scan.ys]

    def over(
        piece: int, init: Sequence[Value], final: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        inputs = [*(x for x, _ in scan.consts), *init, *(pieces[x][piece] for x, _ in scan.xs)]
        return inputs, [*final, *(pieces[y][piece] for y, _ in scan.ys)]

    inner = replace(
        node,
        inputs=[
            *(x.copy() for _, x in scan.consts + scan.init),
            *(x.resized(0, block) for x, _ in scan.xs),
        ],
        outputs=[*(y.copy() for y, _ in scan.final), *(y.resized(0, block) for y, _ in scan.ys)],
        params={**node.params, "length": block},
        origin=replace(node.origin, scope=node.origin.scope[:0]),
    )
    templates = [
        replace(
            node,
            bodies=[Graph(inner.inputs, [inner], inner.outputs)],
            params={**node.params, "length": blocks, "unroll": 1},
        ),
        replace(node, params={**node.params, "length": rest}),
    ]
    order = [0, 1][:: -1 if node.params["reverse"] else 1] if rest else [0]
    carry, final = ([x for x, _ in side] for side in (scan.init, scan.final))
    for piece in order:
        after = final if piece == order[-1] else [x.copy() for x in final]
        templates[piece].inputs, templates[piece].outputs = over(piece, carry, after)
        nodes.append(templates[piece])
        carry = after
    return nodes + joins, templates[0]


def _split(block: int, node: Node, x: Any) -> list[Any]:
    whole = len(x) // block * block
    return [x[:whole].reshape(len(x) // block, block, *x.shape[1:]), x[whole:]][: len(node.outputs)]


def _join(blocks: Any, *rest: Any) -> Any:
    return jnp.concatenate([blocks.reshape(math.prod(blocks.shape[:2]), *blocks.shape[2:]), *rest])


def saved_values(graph: Graph) -> dict[Value, Node]:
    """What the forward pass makes and the backward pass reads, and the first node that does."""
    found: dict[Value, Node] = {}
    for node in graph.nodes:
        for value in node.inputs if node.origin.is_backward else ():
            if value in graph.producers and not graph.producers[value].origin.is_backward:
                found.setdefault(value, node)
    return found


def recompute_layers(graph: Graph, keeps: Keeps, limit: float, share: float) -> Graph:
    """Cut the forward pass where little crosses, and run each segment again before its gradient.

    Values of over `limit` elements will be chunked, so they do not count towards a segment's size.
    Only the first `share` of the segments are run again.
    """
    graph = graph.with_bodies(partial(recompute_layers, keeps=keeps, limit=limit, share=share))
    saved = {v: v.bytes for v in saved_values(graph) if v.size <= limit and not v.is_zero}
    segments = []
    for is_backward, run in itertools.groupby(graph.nodes, lambda node: node.origin.is_backward):
        if not is_backward:
            found = _segments(graph, list(run), saved)
            # The gradient starts with the last of them, so to drop its values saves nothing.
            last = max(
                (i for i, s in enumerate(found) if any(n.name in MATMULS for n in s)),
                default=len(found) - 1,
            )
            segments += found[: math.ceil(share * last)]
    for segment in segments:
        graph = _run_again(graph, segment, keeps)
    return graph.pruned()


def _segments(graph: Graph, nodes: list[Node], saved: dict[Value, int]) -> list[list[Node]]:
    """The cuts with the lowest peak: what one segment saves, and what crosses the cuts before."""
    position = {node: i for i, node in enumerate(nodes)}
    change, added = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for i, node in enumerate(nodes):
        for value in node.outputs:
            last = max((position.get(reader, i) for reader in graph.readers[value]), default=i)
            # What a product reads is held in any case, so a cut there costs less.
            is_held = any(reader.is_work for reader in graph.readers[value])
            change[i + 1] += (n_bytes := value.bytes * (4 if is_held else 5) // 4)
            change[last + 1] -= n_bytes
            added[last + 1] += saved.get(value, 0)  # it belongs to the last segment that reads it
    crossing, before = list(itertools.accumulate(change)), list(itertools.accumulate(added))

    def cuts(peak: float) -> list[int]:
        """Those that keep the least and stay under `peak`, or none if there are none."""
        previous, heap = [0], [(0, 0)]  # the bytes kept up to a cut, and its position, negated
        for i in range(1, len(nodes) + 1):
            while heap and heap[0][0] + before[i] - before[-heap[0][1]] > peak:
                heapq.heappop(heap)
            if not heap:
                return []
            previous.append(-heap[0][1])
            heapq.heappush(heap, (heap[0][0] + crossing[i] + 1, -i))
        found = [len(nodes)]
        while found[-1]:
            found.append(previous[found[-1]])
        return found[::-1]

    low, high = 0.0, float(before[-1])
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if cuts(middle) else (middle, high)
    return [nodes[a:b] for a, b in itertools.pairwise(cuts(_SLACK * high) or [0, len(nodes)])]


def _run_again(graph: Graph, segment: list[Node], keeps: Keeps) -> Graph:
    inside, outputs = {value for node in segment for value in node.outputs}, set(graph.outputs)

    def is_given(value: Value) -> bool:
        node = graph.producers[value]
        if value not in inside or value in outputs or node.bodies or not node.is_pure:
            return True
        later = (r for r in graph.readers[value] if not r.origin.is_backward)
        return keeps(graph, value) or any(inside.isdisjoint(reader.outputs) for reader in later)

    dropped = {v: node for v, node in saved_values(graph).items() if not is_given(v)}
    if not dropped:
        return graph
    needed = graph.needed_for(dropped, is_given)
    start = min(graph.positions[reader] for reader in dropped.values())
    earlier, later = graph.nodes[:start], graph.nodes[start:]
    kept = {x: x.copy() for x in leaves_of(needed) if x.shape}
    # The copies wait for the gradients that come from the segment after, and XLA cannot undo that.
    gradients = {
        x: x.copy()
        for node in earlier
        if node.origin.is_backward
        for x in node.outputs
        if x.shape
        and x not in kept
        and any(graph.positions[r] >= start and r.origin.is_backward for r in graph.readers[x])
    }
    both = kept | gradients
    origin = graph.nodes[start].origin
    wait = [barrier([*both], [*both.values()], origin)] if both else []
    copies = _again(needed, kept, "transpose")
    renamed = both | {value: kept[value] for value in dropped}
    later = [node.reading(renamed) if node.origin.is_backward else node for node in later]
    return replace(graph, nodes=[*earlier, *wait, *copies, *later])
