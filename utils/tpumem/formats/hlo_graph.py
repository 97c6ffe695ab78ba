"""Look-ups in an HloModuleProto: operands, called computations, schedule, loop bounds."""

from collections.abc import Iterator
from typing import Any

from tpumem.formats.schema import DTYPES
from tpumem.model import Shape

_LOCAL = 0xFFFFFFFF  # newer compilers keep the computation's id in the upper half of an id
_FUSING = ("fusion", "async-start")


def read_shape(proto: Any) -> Shape:
    known = 0 <= proto.element_type < len(DTYPES)
    dtype = DTYPES[proto.element_type] if known else "unknown"
    if dtype == "tuple":
        return Shape(dtype, elements=tuple(map(read_shape, proto.elements)))
    layout = proto.layout
    return Shape(
        dtype,
        tuple(proto.dims),
        tuple(layout.minor_to_major) if len(layout.minor_to_major) == len(proto.dims) else None,
        tuple(tuple(max(n, 1) for n in tile.dims) for tile in layout.tiles if tile.dims),
        layout.element_bits,
        layout.memory_space,
    )


class Graph:
    """Methods take the computation that holds an instruction, since ids are local to it."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.computations = {computation.id: computation for computation in module.computations}
        self.entry = self.computations[module.entry_id]
        self._schedule = {s.computation_id: s.sequence.ids for s in module.schedule.sequences}
        self._by_id: dict[int, dict[int, Any]] = {}

    def instruction(self, computation: Any, instruction_id: int) -> Any:
        return self._index(computation)[instruction_id & _LOCAL]

    def _index(self, computation: Any) -> dict[int, Any]:
        key = computation.id
        if key not in self._by_id:
            self._by_id[key] = {i.id & _LOCAL: i for i in computation.instructions}
        return self._by_id[key]

    def operands(self, computation: Any, instruction: Any) -> list[Any]:
        index = self._index(computation)
        return [index[i & _LOCAL] for i in instruction.operand_ids]

    def root(self, computation: Any) -> Any:
        return self.instruction(computation, computation.root_id)

    def called(self, instruction: Any) -> list[Any]:
        """For a loop: its body, then its condition."""
        return [self.computations[i] for i in instruction.called_ids]

    def scheduled(self, computation: Any) -> list[Any]:
        if computation.id not in self._schedule:
            return list(computation.instructions)
        index = self._index(computation)
        return [index[i & _LOCAL] for i in self._schedule[computation.id]]

    def fused(self, computation: Any, instruction: Any) -> Iterator[tuple[Any, Any]]:
        """The instruction and all that is fused into it, each with its computation."""
        yield computation, instruction
        if instruction.opcode in _FUSING:
            for inner in self.called(instruction):
                for part in inner.instructions:
                    yield from self.fused(inner, part)

    def opcodes(self, instruction: Any) -> set[str]:
        """The opcodes of all that `fused` gives, found in a fraction of its time."""
        found = {instruction.opcode}
        for inner in self.called(instruction) if instruction.opcode in _FUSING else ():
            for part in inner.instructions:
                found.add(opcode := part.opcode)
                if opcode in _FUSING:
                    found |= self.opcodes(part)
        return found

    def trips(self, computation: Any, loop: Any) -> int | None:
        """How often a loop runs, if it counts from one constant to another."""
        body, condition = self.called(loop)
        (state,) = self.operands(computation, loop)
        test, result = self._plain(condition, self.root(condition)), self.root(body)
        if test.comparison not in ("LT", "LE") or {state.opcode, result.opcode} != {"tuple"}:
            return None

        def value(owner: Any, instruction: Any) -> int | None:
            instruction = self._plain(owner, instruction)
            if instruction.opcode == "get-tuple-element" and owner is not computation:
                slot = instruction.tuple_index
                after = self._plain(body, self.operands(body, result)[slot])
                kept = after.opcode == "get-tuple-element" and after.tuple_index == slot
                return value(computation, self.operands(computation, state)[slot]) if kept else None
            literal = instruction.literal
            numbers = [*literal.s32s, *literal.s64s, *literal.u32s, *literal.u64s]
            return numbers[0] if len(numbers) == 1 else None

        counter, limit = (self._plain(condition, i) for i in self.operands(condition, test))
        if counter.opcode != "get-tuple-element":
            return None
        update = self._plain(body, self.operands(body, result)[counter.tuple_index])
        if update.opcode != "add":
            return None
        start = value(computation, self.operands(computation, state)[counter.tuple_index])
        stop, step = value(condition, limit), value(body, self.operands(body, update)[1])
        if start is None or stop is None or step is None or step <= 0:
            return None
        return len(range(start, stop + (test.comparison == "LE"), step))

    def _plain(self, computation: Any, instruction: Any) -> Any:
        while instruction.opcode in ("copy", "bitcast", "copy-start", "copy-done"):
            instruction = self.operands(computation, instruction)[0]
        return instruction
