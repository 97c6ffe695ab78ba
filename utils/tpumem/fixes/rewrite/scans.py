"""Move ops across the edge of a scan, so that no large value has to be whole to cross it."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpumem.fixes.axes import Factors
from tpumem.fixes.rewrite.graph import Graph, Node, Scan, Value, call, evaluate, leaves_of
from tpumem.fixes.rewrite.loops import INDEX, Body
from tpumem.fixes.rewrite.regions import Cut, follow


def open_scans(graph: Graph, limit: int) -> Graph:
    """A value is large if it has over `limit` elements, once any scan has stacked it."""
    graph = graph.with_bodies(partial(open_scans, limit=limit))
    for change in (_with_results_made_after, _with_operands_made_inside):
        graph = graph.replacing(
            {n: change(graph, n, limit) for n in graph.nodes if n.name == "scan"}
        )
    return graph.pruned()


def _with_results_made_after(graph: Graph, node: Node, limit: int) -> list[Node]:
    """Stack what a large result is made from, such as the states that give an RNN's logits.

    One op after the scan then makes the result, and can be chunked with the ops that read it.
    """
    scan, after = Scan.of(node), []
    body = scan.body()
    consts, xs = ({inner: outer for outer, inner in side} for side in (scan.consts, scan.xs))

    saved = {y for other in graph.nodes if other.name == "scan" for y in other.outputs}
    free = {*consts, *(inner for inner, outer in xs.items() if outer not in saved)}

    def is_given(value: Value) -> bool:
        return value.size * scan.length <= limit or body.producers[value].factors is None

    for y, inner in list(scan.ys):
        needed = body.needed_for([inner], is_given)
        leaves = leaves_of(needed)
        # What it reads of another scan's results would have to stay stacked too.
        is_smaller = sum(x.size for x in leaves if x not in free) < inner.size
        if needed and is_smaller and any(reader.factors for reader in graph.readers[y]):
            new = {x: x.stacked(scan.length) for x in leaves if x not in consts and x not in xs}
            scan.ys = [pair for pair in scan.ys if pair[0] is not y]
            scan.ys += ((outer, x) for x, outer in new.items())
            operands = [(consts | xs | new)[x] for x in leaves]
            axes = [None if x in consts else 0 for x in leaves]
            after.append(_mapped(Graph(leaves, needed, [inner]), operands, axes, y, node))
    return [scan.node(), *after]


def _mapped(
    trip: Graph, operands: list[Value], axes: list[int | None], result: Value, scan: Node
) -> Node:
    def run(node: Node, *xs: Any) -> list[Any]:
        length = node.outputs[0].shape[0]
        return jax.vmap(partial(evaluate, trip), tuple(axes), axis_size=length)(*xs)

    pairs = zip((*operands, result), (*axes, 0), strict=True)
    *inputs, output = ((axis, *[None] * len(x.shape))[: len(x.shape)] for x, axis in pairs)
    origin = replace(trip.nodes[-1].origin, scope=scan.origin.scope)
    return Node("map", run, operands, [result], origin, factors=Factors(inputs, [output]))


def _with_operands_made_inside(graph: Graph, node: Node, limit: int) -> list[Node]:
    """Each trip makes its own slice of a large operand, or a large constant such as a mask."""
    scan, before = Scan.of(node), []
    for outer, inner in [*scan.consts, *scan.xs]:
        if outer.size <= limit or outer not in graph.producers or inner in scan.body().outputs:
            continue
        is_scanned = len(outer.shape) > len(inner.shape)
        made = (_slice_of if is_scanned else _constant)(graph, outer, inner, limit)
        if made is None:
            continue
        if is_scanned:
            trips = made.inputs[0].stacked(scan.length)
            numbers = partial(lax.iota, jnp.int32, scan.length)
            before.append(call("iota", numbers, [], trips, node.origin))
            scan.xs.append((trips, made.inputs[0]))
        scan.consts += ((x, x) for x in made.inputs[is_scanned:])
        scan.nodes = [*made.nodes, *(n.reading({inner: made.outputs[0]}) for n in scan.nodes)]
    return [*before, scan.node()]


def _constant(graph: Graph, outer: Value, inner: Value, limit: int) -> Graph | None:
    def is_given(value: Value) -> bool:
        node = graph.producers[value]
        return value.size <= limit or node.factors is None or node.is_work

    renamed: dict[Value, Value] = {}
    nodes = [node.copy(renamed) for node in graph.needed_for([outer], is_given)]
    leaves = leaves_of(nodes)
    is_cheap = nodes and all(value.size <= limit for value in leaves)
    return Graph(leaves, nodes, [renamed[outer]]) if is_cheap else None


def _slice_of(graph: Graph, outer: Value, inner: Value, limit: int) -> Graph | None:
    """Its first input is the number of the trip."""
    cut = Cut(0, outer.shape[0], 1)
    if graph.producers[outer].factors is None or cut.units < 2:
        return None
    members = follow(graph, {outer: cut}, limit).members
    body = Body(members, 1, Value(INDEX))
    body.add(
        graph.needed_for([outer], lambda v: v.size <= limit or graph.producers[v] not in members)
    )
    if (row := body.values.get((outer, cut))) is None:
        return None
    nodes = [*body.nodes, call("row", lambda x: x[0], [row], inner.copy(), body.nodes[-1].origin)]
    leaves = [value for value in leaves_of(nodes) if value is not body.start]
    arguments = set(graph.inputs)  # to read a slice of these where it is needed saves a copy
    if any(value.size >= outer.size and value not in arguments for value in leaves):
        return None
    return Graph([body.start, *leaves], nodes, nodes[-1].outputs)
