"""An HLO module as a list of ops in program order."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from tpumem.formats.hlo_graph import Graph, read_shape
from tpumem.formats.replica_groups import read_groups
from tpumem.model import Op, Shape, Source

LineText = Callable[[str, int], str]

_COLLECTIVE = re.compile(
    "(all-reduce|all-gather|reduce-scatter|(?:ragged-)?all-to-all|collective-permute"
    "|collective-broadcast)(?:-start)?"
)
_CYCLES = re.compile(rb'"estimated_cycles":"?(\d+)')
_CONTROL_FLOW = ("while", "conditional", "call", "async-start")
_TRACER = "tpumem/compiler/lowering.py"  # frames from there outward only asked for the profile


@lru_cache(maxsize=512)
def collective_of(opcode: str) -> str | None:
    found = _COLLECTIVE.fullmatch(opcode.replace("cross-replica-sum", "all-reduce"))
    return found[1] if found else None


def read_cycles(module: Any) -> dict[str, int]:
    """The compiler's estimate for each op that has one. They appear during code generation."""
    cycles = {}
    for computation in module.computations:
        for instruction in computation.instructions:
            config = instruction.backend_config or instruction.backend_payload.value
            if not config and instruction.HasField("backend_payload") and module.payloads:
                config = module.payloads[instruction.backend_payload.id]
            if found := _CYCLES.search(config):
                cycles[instruction.name] = int(found[1])
    return cycles


class Program:
    """`ops[i]` describes `instructions[i]`, which belongs to `computations[i]`."""

    def __init__(self, module: Any, cycles: Mapping[str, int], line_text: LineText) -> None:
        self.graph = Graph(module)
        self.ops: list[Op] = []
        self.instructions: list[Any] = []
        self.computations: list[Any] = []
        self._cycles, self._line_text = cycles, line_text
        self._frames = module.frames
        self._stacks: dict[int, tuple[Source, ...]] = {0: ()}
        self._shapes: dict[bytes, Shape] = {}
        self._visited: set[int] = set()
        self._flatten(self.graph.entry, ())

    def _flatten(self, computation: Any, inside: tuple[str, ...]) -> None:
        """Number the ops as XLA's live-range analysis does: what an op calls comes before it."""
        if computation.id in self._visited:
            return
        self._visited.add(computation.id)
        for instruction in self.graph.scheduled(computation):
            first = None
            if instruction.opcode in _CONTROL_FLOW:
                first, called = len(self.ops), self.graph.called(instruction)
                for inner in reversed(called) if instruction.opcode == "while" else called:
                    self._flatten(inner, (*inside, instruction.name))
            self.ops.append(self.describe(computation, instruction, len(self.ops), inside, first))
            self.instructions.append(instruction)
            self.computations.append(computation)

    def describe(
        self,
        computation: Any,
        instruction: Any,
        position: int | None = None,
        inside: tuple[str, ...] = (),
        first: int | None = None,
    ) -> Op:
        name, opcode, metadata = instruction.name, instruction.opcode, instruction.metadata
        collective, groups, is_nameless = None, None, not metadata.op_name
        if is_nameless or any(map(collective_of, self.graph.opcodes(instruction))):
            for _, part in self.graph.fused(computation, instruction):
                if found := collective_of(part.opcode):
                    collective, groups = found, read_groups(part)
                if is_nameless and part.metadata.op_name:
                    metadata = part.metadata
        return Op(
            name=name,
            opcode=opcode,
            shape=self._shape(instruction.shape),
            position=position,
            operands=tuple([i.name for i in self.graph.operands(computation, instruction)]),
            scope=metadata.op_name.replace("\\'", "'"),
            stack=self._stack(metadata.frame_id) or self._single_line(metadata),
            computation=computation.name,
            inside=inside,
            first=first,
            trips=self.graph.trips(computation, instruction) if opcode == "while" else None,
            collective=collective,
            replica_groups=groups,
            cycles=self._cycles.get(name),
        )

    def _shape(self, proto: Any) -> Shape:
        key = proto.SerializeToString()
        if key not in self._shapes:
            parts = tuple(map(self._shape, proto.elements))  # tuples repeat their elements
            self._shapes[key] = Shape("tuple", elements=parts) if parts else read_shape(proto)
        return self._shapes[key]

    def _source(self, file: str, line: int, function: str = "") -> Source:
        return Source(file, line, function, self._line_text(file, line))

    def _single_line(self, metadata: Any) -> tuple[Source, ...]:
        file = metadata.source_file
        return (self._source(file, metadata.source_line),) if file else ()

    def _stack(self, frame_id: int) -> tuple[Source, ...]:
        index = self._frames
        if frame_id not in self._stacks and 0 < frame_id <= len(index.frames):
            self._stacks[frame_id] = ()  # some compilers write a frame as its own parent
            frame = index.frames[frame_id - 1]
            at = index.locations[frame.location_id - 1]
            file, function = index.files[at.file_id - 1], index.functions[at.function_id - 1]
            if not file.endswith(_TRACER):
                here = self._source(file, at.line, function)
                self._stacks[frame_id] = (here, *self._stack(frame.parent_id))
        return self._stacks.get(frame_id, ())
