"""A jaxpr in a form that is quick to edit, and `evaluate`, which traces it again.

A rewrite builds a new graph from the nodes of the old one, which stays as it was.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jax import lax
from jax.extend import source_info_util

from tpumem.fixes.axes import COPIES, Factors
from tpumem.fixes.sharding import varying

_DERIVATIVE = re.compile(r"\b(jvp|transpose)\(")
MATMULS = frozenset({"dot_general", "conv_general_dilated"})
# These only move elements about.
MOVES = COPIES | {"transpose", "reshape", "squeeze", "broadcast_in_dim"}
BARRIER = "optimization_barrier"
SOLVE = "custom_linear_solve"
MAPPED = "vprim"  # one of Equinox's ops, under `vmap`


@dataclass(eq=False)
class Value:
    """`splits` holds, for each axis, the names and sizes of the mesh axes that may split it."""

    aval: Any
    constant: Any = None
    is_zero: bool = False
    splits: Mapping[int, frozenset[tuple[str, int]]] = field(default_factory=dict)
    mesh: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def devices(self) -> int:
        return math.prod(n for _, n in frozenset().union(*self.splits.values()))

    @cached_property
    def size(self) -> int:
        """The elements on one device. It guides choices, and is never reported."""
        return math.prod(n if isinstance(n, int) else 2 for n in self.shape) // self.devices

    @property
    def bytes(self) -> int:
        return self.size * self.aval.dtype.itemsize if self.shape else 0

    def shards(self, axis: int) -> int:
        names = self.splits.get(axis)
        return math.gcd(self.shape[axis], math.prod(n for _, n in names)) if names else 1

    def is_split(self, mesh_axes: frozenset[tuple[str, int]]) -> bool:
        return any(mesh_axes & names for names in self.splits.values())

    def copy(self) -> "Value":
        return replace(self)

    def resized(self, axis: int, length: int) -> "Value":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, aval=self.aval.update(shape=shape), constant=None)

    def stacked(self, length: int) -> "Value":
        """The value with a new first axis."""
        sharding = self.aval.sharding
        spec = sharding.spec.update(partitions=(None, *sharding.spec))
        splits = {axis + 1: names for axis, names in self.splits.items()}
        aval = self.aval.update(shape=(length, *self.shape), sharding=sharding.update(spec=spec))
        return Value(aval, splits=splits, mesh=self.mesh)


@dataclass(frozen=True)
class Origin:
    """Where in the user's program a node comes from, and the settings that it was traced under."""

    scope: Any
    traceback: Any
    context: Any
    is_repeat: bool = False  # a copy that a rewrite has put in the backward pass

    @cached_property
    def is_backward(self) -> bool:
        outermost = _DERIVATIVE.search(str(self.scope))
        return outermost is not None and outermost[1] == "transpose"


@dataclass(eq=False)
class Node:
    """One op. `run(node, *operands)` traces it, and returns a list of results.

    `is_pure` says that it may be run again, and `has_effects` that it must run, in its turn.
    """

    name: str
    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    origin: Origin
    params: Mapping[str, Any] = field(default_factory=dict)
    factors: Factors | None = None
    bodies: Sequence["Graph"] = ()
    is_pure: bool = True
    has_effects: bool = False

    @property
    def is_work(self) -> bool:
        """Whether it costs far more than the elements that it makes."""
        return self.name in MATMULS or bool(self.bodies)

    @property
    def carries(self) -> Sequence[tuple[Value, Value]]:
        """Of a loop, each input of its body that the next trip has from an output."""
        if self.name == "scan":
            scan = Scan.of(self)
            return [(x, y) for (_, x), (_, y) in zip(scan.init, scan.final, strict=True)]
        outputs = self.bodies[0].outputs if self.name == "while" else ()
        return list(zip(self.bodies[0].inputs[::-1], outputs[::-1], strict=False))

    @property
    def returning(self) -> Sequence["Graph"]:
        """The bodies whose outputs are the node's. The second of a `while` is its test."""
        return self.bodies[:1] if self.name == "while" else self.bodies

    @property
    def namesakes(self) -> list[tuple[Value, Value]]:
        """Each of its inputs and outputs, with what a body calls that."""
        sides = [(self.inputs, body.inputs) for body in self.bodies]
        sides += [(self.outputs, body.outputs) for body in self.returning]
        return [pair for side in sides for pair in zip(*side, strict=False)]

    def copy(self, renamed: dict[Value, Value]) -> "Node":
        """The same op with results of its own, which are added to `renamed`."""
        inputs = [renamed.get(x, x) for x in self.inputs]
        outputs = [x.copy() for x in self.outputs]
        renamed.update(zip(self.outputs, outputs, strict=True))
        return replace(self, inputs=inputs, outputs=outputs)

    def reading(self, renamed: Mapping[Value, Value]) -> "Node":
        if renamed.keys().isdisjoint(self.inputs):
            return self
        return replace(self, inputs=[renamed.get(x, x) for x in self.inputs])


@dataclass(eq=False)
class Graph:
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def readers(self) -> Mapping[Value, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                found[value].append(node)
        return found

    @cached_property
    def positions(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.nodes)}

    def walk(self) -> Iterator[Node]:
        """Its nodes, and those of every body inside it."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def and_bodies(self) -> list["Graph"]:
        return [self, *(body for node in self.walk() for body in node.bodies)]

    def with_bodies(self, change: Callable[["Graph"], "Graph"]) -> "Graph":
        nodes = [replace(n, bodies=[*map(change, n.bodies)]) if n.bodies else n for n in self.nodes]
        return replace(self, nodes=nodes)

    def replacing(self, new: Mapping[Node, Sequence[Node]]) -> "Graph":
        return replace(self, nodes=[each for node in self.nodes for each in new.get(node, [node])])

    def is_from_input(self, value: Value) -> bool:
        """Whether it is one of the graph's inputs, moved about."""
        while (node := self.producers.get(value)) is not None:
            if node.name not in MOVES and node.name != BARRIER:
                return False
            value = node.inputs[node.outputs.index(value)]
        return True

    def needed_for(self, values: Iterable[Value], is_given: Callable[[Value], bool]) -> list[Node]:
        """The nodes that compute `values` from those that are given, in their order."""
        found, pending = set(), list(values)
        while pending:
            node = self.producers.get(value := pending.pop())
            if node is not None and node not in found and not is_given(value):
                found.add(node)
                pending += node.inputs
        return sorted(found, key=self.positions.__getitem__)

    def pruned(self) -> "Graph":
        """Without the nodes that nothing needs, or a scan's stacked results that nothing reads."""
        live, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.has_effects or not live.isdisjoint(node.outputs):
                nodes.append(Scan.of(node).pruned(live).node() if node.name == "scan" else node)
                live.update(nodes[-1].inputs)
        return replace(self, nodes=nodes[::-1])

    def in_order(self) -> "Graph":
        """With each node moved no further forward than its readers need. Effects keep order."""
        with_effects = [node for node in self.nodes if node.has_effects]
        earlier = dict(zip(with_effects[1:], with_effects, strict=False))
        done: dict[Node, None] = {}
        pending = list(reversed(self.nodes))
        while pending:
            node = pending[-1]
            needed = (*map(self.producers.get, node.inputs), earlier.get(node))
            if missing := [other for other in needed if other is not None and other not in done]:
                pending += reversed(missing)
            else:
                done[pending.pop()] = None
        return replace(self, nodes=list(done))


def leaves_of(nodes: Sequence[Node]) -> list[Value]:
    """What the nodes read and do not make, apart from constants."""
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    return [value for value in read if value not in made and value.constant is None]


def evaluate(graph: Graph, *arguments: Any) -> list[Any]:
    known = dict(zip(graph.inputs, arguments, strict=True))
    outer_scope = source_info_util.current_name_stack()

    def read(value: Value) -> Any:
        return known[value] if value.constant is None else value.constant

    for node in graph.nodes:
        origin = node.origin
        with (
            source_info_util.user_context(origin.traceback, name_stack=outer_scope + origin.scope),
            origin.context.manager if origin.context else nullcontext(),
        ):
            results = node.run(node, *map(read, node.inputs))
        known.update(zip(node.outputs, results, strict=True))
    return [read(value) for value in graph.outputs]


def call(
    name: str, fn: Callable[..., Any], inputs: Sequence[Value], output: Value, origin: Origin
) -> Node:
    """A node that traces a function with one result."""
    return Node(name, lambda _, *operands: [fn(*operands)], inputs, [output], origin)


def barrier(inputs: Sequence[Value], outputs: Sequence[Value], origin: Origin) -> Node:
    """XLA starts nothing that reads an output until it has all inputs, and cannot see through."""
    return Node(BARRIER, _run_barrier, inputs, outputs, origin)


def _run_barrier(node: Node, *operands: Any) -> list[Any]:
    """In a `shard_map`, one barrier for all would mark the weights as differing between devices."""
    results: dict[int, Any] = {}
    for axes in dict.fromkeys(map(varying, operands)):
        alike = {i: x for i, x in enumerate(operands) if varying(x) == axes}
        results |= lax.optimization_barrier(alike)
    return [results[i] for i in range(len(operands))]


Pairs = list[tuple[Value, Value]]  # a value outside a scan, and what it is called in the body


@dataclass
class Scan:
    """A scan's node, taken apart so that operands and results can be added and removed."""

    template: Node
    consts: Pairs
    init: Pairs
    xs: Pairs
    final: Pairs
    ys: Pairs
    nodes: Sequence[Node]

    @classmethod
    def of(cls, node: Node) -> "Scan":
        """What is scanned over, or stacked, has one axis more outside the body than inside."""
        [body] = node.bodies
        inputs = list(zip(node.inputs, body.inputs, strict=True))
        outputs = list(zip(node.outputs, body.outputs, strict=True))
        first_x, carries = (
            sum(len(outer.shape) == len(inner.shape) for outer, inner in pairs)
            for pairs in (inputs, outputs)
        )
        first_carry = first_x - carries
        consts, init, xs = inputs[:first_carry], inputs[first_carry:first_x], inputs[first_x:]
        return cls(node, consts, init, xs, outputs[:carries], outputs[carries:], body.nodes)

    @property
    def length(self) -> int:
        return self.template.params["length"]

    @property
    def inputs(self) -> Pairs:
        return self.consts + self.init + self.xs

    @property
    def outputs(self) -> Pairs:
        return self.final + self.ys

    def body(self) -> Graph:
        return Graph([x for _, x in self.inputs], self.nodes, [x for _, x in self.outputs])

    def node(self, **params: Any) -> Node:
        return replace(
            self.template,
            inputs=[x for x, _ in self.inputs],
            outputs=[x for x, _ in self.outputs],
            bodies=[self.body()],
            params={**self.template.params, **params},
        )

    def pruned(self, live: set[Value]) -> "Scan":
        scan = replace(self, ys=[pair for pair in self.ys if pair[0] in live])
        body = scan.body().pruned()
        read = {*body.readers, *body.outputs}
        consts, xs = (
            [pair for pair in pairs if pair[1] in read] for pairs in (self.consts, self.xs)
        )
        return replace(scan, consts=consts, xs=xs, nodes=body.nodes)


def run_scan(node: Node, *operands: Any) -> list[Any]:
    scan = Scan.of(node)
    first, last = len(scan.consts), len(scan.consts) + len(scan.init)

    def trip(carry: Any, xs: Any) -> Any:
        results = evaluate(node.bodies[0], *operands[:first], *carry, *xs)
        return tuple(results[: len(carry)]), results[len(carry) :]

    options = {name: node.params[name] for name in ("length", "reverse", "unroll")}
    final, ys = lax.scan(trip, operands[first:last], operands[last:], **options)
    return [*final, *ys]
