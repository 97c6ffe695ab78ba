"""Until when each value is needed, and by which op.

The heap trace gives the order in which values are freed but not the positions. Those come
from following each value through tuples, loops and other ops that pass it on uncopied.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from tpumem.formats.hlo_ops import Program

Index = tuple[int, ...]  # a path into nested tuples
Held = dict[Index, frozenset[int]]  # the values that an op's result consists of

_SAME_AS_OPERAND = ("bitcast", "opt-barrier", "add-dependency", "domain", "while")
_READS_NOTHING = ("get-tuple-element", "tuple", "bitcast", "opt-barrier", "while", "call")


def _under(held: Held, slot: int) -> Held:
    return {index[1:]: values for index, values in held.items() if index and index[0] == slot}


def _nested(parts: Iterable[tuple[int, Held]]) -> Held:
    return {(slot, *index): values for slot, held in parts for index, values in held.items()}


class Uses:
    """`end[value]` is the last position that needs a value, `reader[value]` its last reader."""

    def __init__(self, program: Program, defined: Mapping[str, Held]) -> None:
        self.end: dict[int, int] = {}
        self.reader: dict[int, str] = {}
        self._program = program
        self._ops = {op.name: op for op in program.ops}
        self._held: dict[str, Held] = defaultdict(dict)
        for position, op in enumerate(program.ops):
            inherited = self._inherited(position)
            self._held[op.name] = held = inherited | defined.get(op.name, {})
            self._need(held, position)
            for operand in op.operands:
                self._use(self._held[operand], position)
            if op.first is not None:  # what a computation returns outlasts its last op
                for inner in program.graph.called(program.instructions[position]):
                    self._need(self._held[program.graph.root(inner).name], self._last_of(inner) + 1)
            if op.opcode == "conditional":
                self._need(self._held[op.operands[0]], position)

    def _last_of(self, computation: Any) -> int:
        return self._ops[self._program.graph.scheduled(computation)[-1].name].position or 0

    def _need(self, held: Held, position: int) -> None:
        end = self.end
        for values in held.values():
            for value in values:
                if end.get(value, -1) < position:
                    end[value] = position

    def _use(self, held: Held, position: int) -> None:
        op = self._program.ops[position]
        if op.opcode == "get-tuple-element":
            self._need({(): held.get((), frozenset())}, position)
        elif op.opcode == "while":  # handed over to the body, which follows the condition
            condition = self._program.graph.called(self._program.instructions[position])[1]
            self._need(held, self._last_of(condition) + 1)
        elif op.opcode in ("conditional", "call"):  # handed over on entry
            self._need(held, op.first or 0)
        else:
            self._need(held, position)
        if op.opcode not in _READS_NOTHING and op.opcode != "conditional":
            for values in held.values():
                for value in values:
                    self.reader[value] = op.name

    def _inherited(self, position: int) -> Held:
        op, instruction = self._program.ops[position], self._program.instructions[position]
        operands = [self._held[name] for name in op.operands]
        if op.opcode == "get-tuple-element":
            return _under(operands[0], instruction.tuple_index)
        if op.opcode == "tuple":
            return _nested(enumerate(operands))
        if op.opcode in _SAME_AS_OPERAND:
            return operands[0]
        if op.opcode == "parameter" and op.inside:
            return self._argument(position)
        if op.opcode in ("conditional", "call"):
            merged: Held = {}
            for inner in self._program.graph.called(instruction):
                for index, values in self._held[self._program.graph.root(inner).name].items():
                    merged[index] = merged.get(index, frozenset()) | values
            return merged
        return self._asynchronous(op.opcode, operands)

    def _argument(self, position: int) -> Held:
        program = self._program
        caller = self._ops[program.ops[position].inside[-1]]
        slot = program.instructions[position].parameter_number
        if caller.opcode == "conditional":  # operand 0 chooses the branch
            branches: Any = program.instructions[caller.position or 0].called_ids
            slot = 1 + list(branches).index(program.computations[position].id)
        return self._held[caller.operands[slot]]

    @staticmethod
    def _asynchronous(opcode: str, operands: list[Held]) -> Held:
        """A `-start` op holds its operands and its result in a tuple; `-done` picks the result."""
        if opcode == "copy-start":
            return _nested([(1, operands[0])])
        if opcode == "async-start":
            return _nested([(0, _nested(enumerate(operands)))])
        if opcode in ("all-gather-start", "collective-permute-start"):
            return _nested(
                [(0, operands[0] if len(operands) == 1 else _nested(enumerate(operands)))]
            )
        if opcode == "copy-done":
            return _under(operands[0], 0)
        if opcode in ("all-reduce-done", "async-update"):
            return operands[0]
        return _under(operands[0], 1) if opcode.endswith("-done") and operands else {}
