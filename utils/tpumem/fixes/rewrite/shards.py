"""Which axes of each value a mesh may split, and the rewrites that only a mesh calls for.

Under Auto axes the compiler decides that, by spreading the shardings of the arguments and of the
constraints along the same factors. Here an axis counts as split if any such sharding can reach it.
To think an axis split when it is not does no harm: chunks are only taken from it in another order.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from tpumem.fixes.rewrite.graph import BARRIER, Graph, Node, Value
from tpumem.fixes.sharding import as_names

Axis = tuple[Value, int]
MeshAxis = tuple[str, int]  # its name and size
# The shape of an argument or a result, one of its axes, and a mesh axis that splits that.
Split = tuple[tuple[int, ...], int, str, int]


def mesh_axes(sharding: Any) -> Iterator[tuple[int, MeshAxis]]:
    for axis, entry in enumerate(getattr(sharding, "spec", ())):
        for name in as_names(entry if isinstance(entry, str | tuple) else None):
            if (size := sharding.mesh.shape[name]) > 1:
                yield axis, (name, size)


def mark_splits(graph: Graph, given: Sequence[Split]) -> None:
    """Set `splits` on the values of a graph that has just been read."""
    pending = list(_stated(graph, given))
    if not pending:
        return
    stated = (sharding for node in graph.nodes for _, sharding in _shardings(node))
    meshes = (getattr(each, "mesh", None) for each in (*graph.inputs, *stated))
    mesh = next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None)
    neighbours = defaultdict(list)
    for node in graph.walk():
        for first, *others in _same_axes(node):
            for other in others:
                neighbours[first].append(other)
                neighbours[other].append(first)
    while pending:
        (value, axis), mesh_axis = pending.pop()
        known = value.splits.get(axis, frozenset())
        if mesh_axis not in known and value.shape[axis] % mesh_axis[1] == 0:
            value.splits, value.mesh = {**value.splits, axis: known | {mesh_axis}}, mesh
            pending += ((other, mesh_axis) for other in neighbours[value, axis])


def gathered(x: Any, value: Value, across: frozenset[MeshAxis]) -> Any:
    """`x`, which is traced for `value`, with a whole copy at each place along those mesh axes."""
    mesh = value.mesh
    if mesh is None or not mesh.are_all_axes_auto or not value.is_split(across):
        return x
    spec: list[Any] = [PartitionSpec.UNCONSTRAINED] * len(value.shape)
    for axis, names in value.splits.items():
        if across & names:
            kept = {name for name, _ in names - across}
            spec[axis] = tuple(name for name in mesh.axis_names if name in kept) or None
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))


def _stated(graph: Graph, given: Sequence[Split]) -> Iterator[tuple[Axis, MeshAxis]]:
    for value in (*graph.inputs, *graph.outputs):
        for shape, axis, name, size in given:
            if value.shape == shape:
                yield (value, axis), (name, size)
    for node in graph.walk():
        for value, sharding in _shardings(node):
            yield from (((value, axis), mesh_axis) for axis, mesh_axis in mesh_axes(sharding))


def _shardings(node: Node) -> Iterator[tuple[Value, Any]]:
    for value in (*node.inputs, *node.outputs):
        yield value, getattr(value.aval, "sharding", None)
    if node.name == "sharding_constraint":
        yield node.outputs[0], node.params["sharding"]
    for values, side in ((node.inputs, "in"), (node.outputs, "out")):
        if node.name == "jit":
            yield from zip(values, node.params[f"{side}_shardings"], strict=True)
        elif node.name == "shard_map":
            specs = node.params[f"{side}_specs"]
            shardings = (NamedSharding(node.params["mesh"], spec) for spec in specs)
            yield from zip(values, shardings, strict=True)


def _same_axes(node: Node) -> Iterable[list[Axis]]:
    values = (*node.inputs, *node.outputs)
    groups: Mapping[Hashable, list[Axis]] = defaultdict(list)
    if node.bodies and node.name != "shard_map":
        return _from_the_end(node.namesakes)
    if node.name == BARRIER:
        return _from_the_end(zip(node.inputs, node.outputs, strict=True))
    if node.name == "reshape":  # axes that start at the same place have the same shards
        for value in values:
            for axis, length in enumerate(value.shape):
                if length > 1:
                    groups[math.prod(value.shape[:axis])].append((value, axis))
    elif node.factors is not None:
        labels = (*node.factors.operands, *node.factors.results)
        for value, each in zip(values, labels, strict=True):
            for axis, label in enumerate(each):
                if label is not None:
                    groups[label].append((value, axis))
    return groups.values()


def _from_the_end(pairs: Iterable[tuple[Value, Value]]) -> Iterator[list[Axis]]:
    for outer, inner in pairs:
        extra = len(outer.shape) - len(inner.shape)
        yield from ([(outer, axis + extra), (inner, axis)] for axis in range(len(inner.shape)))


def merge_shard_maps(graph: Graph) -> Graph:
    """`jax.grad` of a `shard_map` makes two. In one body, their ops can be rewritten together."""
    maps = [node for node in graph.nodes if node.name == "shard_map" and not node.has_effects]
    for first, second in itertools.combinations(maps, 2):
        if second.origin.is_backward and (merged := _merged(graph, first, second)):
            return merge_shard_maps(graph.replacing({first: [], second: [merged]}).in_order())
    return graph


def _merged(graph: Graph, first: Node, second: Node) -> Node | None:
    [forward], [backward] = first.bodies, second.bodies
    made = _results(first)
    operands = list(zip(second.inputs, backward.inputs, second.params["in_specs"], strict=True))
    passed = {inner: made[x][0] for x, inner, spec in operands if x in made and made[x][1] == spec}
    others = [operand for operand in operands if operand[1] not in passed]
    settings = first.params.keys() - {"jaxpr", "in_specs", "out_specs"}
    if (
        not passed
        or any(inner.aval != value.aval for inner, value in passed.items())
        or any(first.params[name] != second.params[name] for name in settings)
        or first in graph.needed_for((x for x, _, _ in others), lambda _: False)
    ):
        return None
    made |= _results(second)
    kept = [x for x in made if x in graph.outputs or graph.readers[x] not in ([], [second])]
    nodes = [
        replace(
            inner.reading(passed),
            origin=replace(inner.origin, scope=node.origin.scope + inner.origin.scope),
        )
        for node in (first, second)
        for inner in node.bodies[0].nodes
    ]
    body = Graph(
        [*forward.inputs, *(inner for _, inner, _ in others)],
        nodes,
        [passed.get(made[x][0], made[x][0]) for x in kept],
    ).pruned()
    specs = {
        "in_specs": [*first.params["in_specs"], *(spec for _, _, spec in others)],
        "out_specs": [made[x][1] for x in kept],
    }
    return replace(
        first,
        inputs=[*first.inputs, *(x for x, _, _ in others)],
        outputs=kept,
        origin=replace(first.origin, scope=first.origin.scope[:0]),
        params={**first.params, **specs},
        bodies=[body],
    )


def _results(shard_map: Node) -> dict[Value, tuple[Value, Any]]:
    """Each result, with its name in the body and its PartitionSpec."""
    inside = zip(shard_map.bodies[0].outputs, shard_map.params["out_specs"], strict=True)
    return dict(zip(shard_map.outputs, inside, strict=True))
