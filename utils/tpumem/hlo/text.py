"""Shapes and modules as XLA prints them, to the same messages that an HloProto holds."""

import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from tpumem.hlo.replica_groups import write_groups
from tpumem.hlo.schema import DTYPES
from tpumem.model import FormatError, Shape

_TUPLE_DEPTH = 32  # the limit on tuple shapes within tuple shapes
_DTYPE_NAMES = "|".join(name for name in DTYPES if name not in ("invalid", "tuple", "buffer"))
SHAPE_START = re.compile(
    rf"(?:\(\s?){{0,64}}\b(?:{_DTYPE_NAMES})\s*\[", re.I
)  # finds a shape in other text

_ARRAY = re.compile(
    r"""\s*(?P<dtype>[a-z]\w*)\s*\[(?P<dims>[^\[\]]*)\]
    (?:\s?\{(?P<layout>[\d,\s]*)(?::(?P<marks>[^{}]*))?\} | \s?\[(?P<old_layout>[\d,\s]*)\])?""",
    re.I | re.X,
)
_GAP = re.compile(r"(?:\s|/\*[^*]*\*/)*")  # long tuples are numbered: /*index=5*/
_MARK = re.compile(r"([A-Z#*]+)((?:\([^()]*\))+)")
_SPELLED_OUT = {"float": "f", "bfloat": "bf", "int": "s", "uint": "u", "complex": "c"}

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) (?:\(.*\) -> .* )?\{$", re.M)
_INSTRUCTION = re.compile(r"^  (ROOT )?%?([\w.-]+) = ", re.M)
_OPCODE = re.compile(r"\s*([a-z][a-z0-9-]*)\(")
_NAME = re.compile(r"[\w.-]+")
_CALLS = ("body", "condition", "true_computation", "false_computation", "calls", "to_apply")
_CALLED = re.compile(rf"\b({'|'.join(_CALLS)}|branch_computations)=(\{{[^}}]*\}}|[%\w.-]+)")
_METADATA = re.compile(
    r'\b(op_name|source_file|source_line|stack_frame_id)="?((?<=")(?:[^"\\]|\\.)*|\d{1,9})'
)


def _dtype(text: str) -> str:
    """XLA's name for a type, also from NumPy's: `bfloat16` is `bf16`."""
    name = re.sub("^[a-z]+", lambda m: _SPELLED_OUT.get(m[0], m[0]), text.lower())
    name = {"bool": "pred", "i8": "s8", "i16": "s16", "i32": "s32", "i64": "s64"}.get(name, name)
    name = name.replace("_", "")
    if name not in DTYPES or name in ("invalid", "tuple"):
        raise FormatError(f"unknown element type {text!r}; expected one such as f32, bf16 or s32")
    return name


def _numbers(text: str, what: str) -> tuple[int, ...]:
    parts = [part.strip().removeprefix("<=") for part in text.split(",")] if text.strip() else []
    if len(parts) > 64 or not all(re.fullmatch("[0-9]{1,19}", part) for part in parts):
        raise FormatError(f"{what} must be whole numbers with commas between, not {text[:60]!r}")
    return tuple(map(int, parts))


def _array(found: re.Match[str]) -> Shape:
    dtype, dims = _dtype(found["dtype"]), _numbers(found["dims"], "sizes")
    order = found["layout"] if found["layout"] is not None else found["old_layout"]
    layout = None if order is None and dims else _numbers(order or "", "a layout")
    if layout is not None and sorted(layout) != list(range(len(dims))):
        raise FormatError(f"the layout {{{order}}} must name each of the {len(dims)} axes once")
    printed = re.sub(r"\s", "", found["marks"] or "").upper()
    if _MARK.sub("", printed):
        raise FormatError(f"cannot read {printed[:60]!r}; a tile is written T(8,128)")
    marks = {
        name: [_numbers(group, f"{name}(...)") for group in groups[1:-1].split(")(")]
        for name, groups in _MARK.findall(printed)
        if name in ("T", "E", "S")
    }
    if not all(tile and all(tile) for tile in marks.get("T", ())):
        raise FormatError("a tile cannot be empty")
    bits, space = (sum(marks.get(name, [()])[0]) for name in "ES")
    return Shape(dtype, dims, layout, tuple(marks.get("T", ())), bits, space)


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def read_shape_at(text: str, at: int = 0, depth: int = 0) -> tuple[Shape, int]:
    """The shape that starts at `text[at]`, and where it ends."""
    at = _skip(text, at)
    if not text.startswith("(", at):
        if found := _ARRAY.match(text, at):
            return _array(found), found.end()
        raise FormatError("expected a shape such as f32[32,2048]{1,0:T(8,128)}")
    if depth >= _TUPLE_DEPTH:
        raise FormatError(f"tuples are nested more than {_TUPLE_DEPTH} deep")
    elements: list[Shape] = []
    at = _skip(text, at + 1)
    while not text.startswith(")", at):
        if elements and not text.startswith(",", at):
            raise FormatError("a tuple is not closed")
        element, at = read_shape_at(text, at + bool(elements), depth + 1)
        elements.append(element)
        at = _skip(text, at)
    return Shape("tuple", elements=tuple(elements)), at + 1


def write_shape(proto: Any, shape: Shape) -> None:
    proto.element_type = DTYPES.index(shape.dtype)
    proto.dims.extend(shape.dims)
    for element in shape.elements:
        write_shape(proto.elements.add(), element)
    layout = proto.layout
    layout.minor_to_major.extend(shape.layout or ())
    for tile in shape.tiles:
        layout.tiles.add(dims=tile)
    layout.element_bits, layout.memory_space = shape.element_bits, shape.memory_space


def write_metadata(metadata: Any, attributes: str) -> None:
    found = dict(reversed(_METADATA.findall(attributes)))
    metadata.op_name = found.get("op_name", "").replace('\\"', '"').replace("\\\\", "\\")
    metadata.source_file = found.get("source_file", "").replace("\\\\", "\\")
    numbers = (found.get(key, "") for key in ("source_line", "stack_frame_id"))
    metadata.source_line, metadata.frame_id = (int(n) if n.isdigit() else 0 for n in numbers)


def split_call(text: str) -> tuple[str, str, str]:
    """`add(%a, %b), key=value` as its opcode, what is in the brackets, and what follows."""
    found = _OPCODE.match(text)
    if not found:
        return "", "", text
    depth = 1
    for bracket in re.compile("[()]").finditer(text, found.end()):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return found[1], text[found.end() : bracket.start()], text[bracket.end() :]
    return found[1], text[found.end() :], ""


def operand_names(inside: str) -> list[str]:
    if "%" in inside:
        return re.findall(r"%([\w.#-]+)", inside)
    return re.findall(r"(?:^|[ ,/])([A-Za-z_][\w.-]*)(?=,|$)", inside)


def write_instruction(instruction: Any, text: str) -> tuple[list[str], list[str]]:
    """Fill in from what follows ` = `. Returns the names of its operands and of what it calls."""
    shape, end = read_shape_at(text)
    write_shape(instruction.shape, shape)
    instruction.opcode, inside, attributes = split_call(text[end:])
    attributes, _, config = attributes.partition(", backend_config=")
    instruction.backend_config = config.encode()
    write_metadata(instruction.metadata, attributes)
    write_groups(instruction, attributes)
    if instruction.opcode == "parameter":
        instruction.parameter_number = int(inside)
        return [], []
    if instruction.opcode == "constant":
        if shape.dtype[0] in "su" and re.fullmatch(r"-?\d{1,18}", inside):
            instruction.literal.s64s.append(int(inside))
        return [], []
    if index := re.search(r", index=(\d+)", attributes):
        instruction.tuple_index = int(index[1])
    if direction := re.search(r", direction=(\w+)", attributes):
        instruction.comparison = direction[1]
    called = dict(_CALLED.findall(attributes))
    order = (*_CALLS, "branch_computations")
    return operand_names(inside), [n for key in order for n in _NAME.findall(called.get(key, ""))]


def _table(head: str, title: str) -> list[str]:
    found = re.search(rf"^{title}\n((?:\d+ .*\n)*)", head, re.M)
    return [row.partition(" ")[2] for row in found[1].splitlines()] if found else []


def _write_frames(index: Any, head: str) -> None:
    index.files.extend(row[1:-1].replace("\\\\", "\\") for row in _table(head, "FileNames"))
    index.functions.extend(row[1:-1] for row in _table(head, "FunctionNames"))
    for row in _table(head, "FileLocations"):
        file, function, line = map(int, re.findall(r"=(-?\d+)", row)[:3])
        index.locations.add(file_id=file, function_id=function, line=line)
    frames = [[*map(int, re.findall(r"=(\d+)", row))] for row in _table(head, "StackFrames")]
    for location, parent in frames:  # the first has no parent, yet some compilers print 1 for it
        index.frames.add(location_id=location, parent_id=parent - frames[0][1])


def module_name(text: str) -> str:
    found = re.match(r"\s*HloModule ([^\s,]+)", text)
    return found[1] if found else "unknown"


class _Body:
    """The instructions of one computation, in program order.

    Newer compilers leave out each `get-tuple-element` and write its result as `%tuple#1`. Those
    are put back, in the gaps that the printed order has for them.
    """

    def __init__(self, computation: Any) -> None:
        self._computation = computation
        self._named: dict[str, Any] = {}
        self._places: dict[str, int] = {}
        self._order: list[str] = []
        self._gaps: list[int] = []

    def _new(self, name: str) -> Any:
        number = self._computation.id << 32 | len(self._named)
        self._named[name] = self._computation.instructions.add(name=name, id=number)
        return self._named[name]

    def _place(self, name: str, after: int | None = None) -> None:
        gap = len(self._gaps) if after is None else bisect(self._gaps, after)
        at = self._places[name] = self._gaps.pop(gap) if gap < len(self._gaps) else len(self._order)
        self._order[at : at + 1] = [name]

    def _operand(self, name: str) -> Any:
        whole, _, slot = name.rpartition("#")
        if name not in self._named and whole:
            source, part = self._operand(whole), self._new(name)
            part.opcode, part.tuple_index = "get-tuple-element", int(slot)
            part.operand_ids.append(source.id)
            part.shape.CopyFrom(source.shape.elements[int(slot)])
            self._place(name, after=self._places[whole])
        return self._named[name]

    def add(self, name: str, line: str, computations: Mapping[str, int], then: list[str]) -> Any:
        instruction = self._new(name)
        operands, called = write_instruction(instruction, line)
        instruction.operand_ids.extend(self._operand(operand).id for operand in operands)
        instruction.called_ids.extend(computations[inner] for inner in called)
        self._place(name)
        self._gaps += range(len(self._order), len(self._order) + len(then))
        self._order += then
        return instruction

    def schedule(self) -> list[int]:
        return [(self._named.get(name) or self._new(name)).id for name in self._order]


def _unprinted(steps: Sequence[str], printed: set[str]) -> dict[str, list[str]]:
    """For each printed instruction, the steps that follow it and are not printed."""
    following: dict[str, list[str]] = {}
    run: list[str] = []
    for step in steps:
        if step in printed:
            run = following[step] = []
        else:
            run.append(step)
    return following


def write_module(module: Any, text: str, steps: Sequence[str] = ()) -> None:
    """`steps` names the ops in program order, where the dump lists them."""
    head, *parts = _COMPUTATION.split(text)
    if not parts or "\n}" not in parts[-1] or not any(parts[::3]):
        raise FormatError("the program's text is truncated")
    module.name = module_name(head)
    _write_frames(module.frames, head)
    ids = {name: n for n, name in enumerate(parts[1::3], start=1)}
    following = _unprinted(steps, {name for _, name in _INSTRUCTION.findall(text)})
    for is_entry, name, lines in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        computation = module.computations.add(name=name, id=ids[name])
        if is_entry:
            module.entry_id = computation.id
        body, (_, *rows) = _Body(computation), _INSTRUCTION.split(lines)
        for is_root, op, line in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
            instruction = body.add(op, line, ids, following.get(op, []))
            if is_root:
                computation.root_id = instruction.id
        schedule = module.schedule.sequences.add(computation_id=computation.id)
        schedule.sequence.ids.extend(body.schedule())
