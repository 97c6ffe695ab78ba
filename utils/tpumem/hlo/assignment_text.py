"""An XLA dump in text form, to a Profile.

The text has no heap trace. One is made from the printed live ranges and offsets, and from there
on the dump is read as an HloProto is.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from tpumem.hlo.buffers import RENAMES, Assignment, is_resident
from tpumem.hlo.program import Program
from tpumem.hlo.proto import read_hlo_proto
from tpumem.hlo.schema import ALLOC, FREE, SHARE_WITH, HloProto
from tpumem.hlo.text import read_shape_at, write_module, write_shape
from tpumem.model import FormatError, Profile

_ALLOCATION = re.compile(r"^allocation (\d+): (?:0x\w+, )?size (\d+)(.*)", re.M)
_VALUE = re.compile(
    r"^ value: <(\d+) ([\w.-]+)(?:\{([\d,]*)\})?(?: \(phi\))? ?@(\d+)> "
    r"\(size=(\d+),offset=(\d+)\): (.*)",
    re.M,
)
_RANGE = re.compile(r"^    ([\w.-]+)\{([\d,]*)\}:(\d+)-(\d+)$", re.M)
_STEP = re.compile(r"^    \d+:([\w.-]+)$", re.M)

_NO_PROGRAM = (
    "The program's text (*after_optimizations.txt) is not beside this buffer assignment, so "
    "opcodes, source lines and loops are unknown."
)
_NO_RANGES = (
    "The dump's *live-range.txt is missing, so lifetimes are worked out from the program, and may "
    "differ a little from the compiler's."
)
_NO_ORDER = (
    "Nor is its *live-range.txt, so there is no curve. The buffers are those of the whole program, "
    "and the peak is all that the compiler set aside, gaps included."
)


def _index(text: str) -> tuple[int, ...]:
    return tuple(int(n) for n in text.split(",") if n)


def _write_flat_module(module: Any, name: str, text: str) -> None:
    """Where the program is missing: its ops by name alone, with the shapes of their values."""
    module.name, module.entry_id = name, 1
    computation, steps = module.computations.add(id=1), _STEP.findall(text)
    shapes = {value[1]: value[6] for value in _VALUE.findall(text) if not value[2]}
    names = dict.fromkeys([*steps, *(value[1] for value in _VALUE.findall(text))])
    for number, op in enumerate(names, start=1):
        instruction = computation.instructions.add(name=op, id=number)
        if op in shapes:
            write_shape(instruction.shape, read_shape_at(shapes[op])[0])
    if steps:
        module.schedule.sequences.add(computation_id=1).sequence.ids.extend(
            range(1, len(steps) + 1)
        )


def _write_allocations(proto: Any, text: str) -> None:
    names = {i.name for computation in proto.module.computations for i in computation.instructions}
    _, *parts = _ALLOCATION.split(text)
    for index, n_bytes, about, body in zip(*(parts[i::4] for i in range(4)), strict=True):
        color = re.search(r", color (\d+)", about)
        allocation = proto.assignment.allocations.add(
            index=int(index),
            size=int(n_bytes),
            color=int(color[1]) if color else 0,
            is_parameter=", parameter " in about,
            maybe_live_out="maybe-live-out" in about,
            is_constant=", constant" in about,
            is_thread_local="thread-local" in about,
        )
        for number, name, path, space, length, offset, _ in _VALUE.findall(body):
            if name in names:  # the inside of an asynchronous op is not printed
                allocation.assigned.add(value_id=int(number), offset=int(offset), size=int(length))
                value = proto.assignment.values.add(id=int(number), size=int(length))
                value.color, value.defined_at.instruction_name = int(space), name
                value.defined_at.index.extend(_index(path))


def _write_traces(proto: Any, text: str) -> None:
    program = Program(proto.module, {}, lambda file, line: "")
    assignment = Assignment(program, proto.assignment)
    ops, needed = assignment.producers, assignment.uses.end
    steps = _STEP.findall(text)
    position = {op.name: op.position for op in program.ops}
    printed = {(name, _index(path)): (int(a), int(b)) for name, path, a, b in _RANGE.findall(text)}
    defined = {value.id: value.defined_at for value in proto.assignment.values}

    def lifetime(value: int) -> tuple[int, int] | None:
        shape = ops[value].shape
        for slot in defined[value].index:
            shape = shape.elements[slot] if shape and shape.elements else None
        if shape and shape.dtype == "tuple":  # its table of pointers is kept outside the heap
            return None
        if steps:
            return printed.get((ops[value].name, tuple(defined[value].index)))
        start = position.get(ops[value].name)
        return None if start is None else (start, needed.get(value, start))

    for allocation in proto.assignment.allocations:
        if is_resident(allocation) or allocation.is_thread_local:
            continue
        turns = defaultdict(list)  # of the values that have the same bytes
        for assigned in allocation.assigned:
            if span := lifetime(assigned.value_id):
                turns[assigned.offset, assigned.size].append((*span, assigned.value_id))
        events = []
        for values in turns.values():
            first, busy, wanted = 0, -1, -1
            for start, end, value in sorted(values):
                at = ops[value].position or 0
                shares = busy >= 0 and (
                    start <= busy or at <= wanted or ops[value].opcode in RENAMES
                )
                first = first if shares else value
                events.append((start, 0, at, SHARE_WITH if shares else ALLOC, value, first))
                events.append((end, 1, at, FREE, value, 0))
                busy, wanted = max(busy, end), needed.get(value, -1)
        trace = proto.assignment.traces.add()
        for *_, kind, value, first in sorted(events):
            trace.events.add(kind=kind, value_id=value, shared_id=first)


def _without_curve(profile: Profile) -> Profile:
    return replace(
        profile,
        buffers=tuple(replace(b, start=0, end=0) for b in profile.buffers if b.memory_space == 0),
        ops=(),
        curve=(),
        peak_bytes=profile.needed_bytes,
        fragmentation_bytes=None,
        notes=(_NO_PROGRAM, _NO_ORDER),
    )


def _is_whole(text: str) -> bool:
    assigned = {(value[1], value[2]) for value in _VALUE.findall(text)}
    if not assigned or ("InstructionSequence:" in text and "Live ranges at" not in text):
        return False
    return all(found[:2] in assigned for found in _RANGE.findall(text)) and text.endswith("\n")


def read_text_dump(assignment: str, module: str | None, name: str = "unknown") -> Profile:
    """Read the text of a buffer assignment, followed by its live ranges, and of its module."""
    if not _is_whole(assignment):
        raise FormatError("the buffer assignment, or its list of live ranges, is truncated")
    proto = HloProto()
    try:
        if module is None:
            _write_flat_module(proto.module, name, assignment)
        else:
            write_module(proto.module, module, _STEP.findall(assignment))
        _write_allocations(proto, assignment)
        _write_traces(proto, assignment)
    except FormatError:
        raise
    except (LookupError, ValueError, RecursionError, ZeroDivisionError) as error:
        raise FormatError("a damaged dump: it refers to parts that it lacks") from error
    # What was put together here is too little for XProf, so the Profile does not keep it.
    profile = replace(read_hlo_proto(proto.SerializeToString()), hlo_proto=None)
    if _STEP.search(assignment):
        return replace(profile, notes=() if module else (_NO_PROGRAM,))
    return replace(profile, notes=(_NO_RANGES,)) if module else _without_curve(profile)
