"""An HloProto, which is a compiled module with its buffer assignment, to a Profile."""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from google.protobuf.message import DecodeError

from tpumem.formats.hlo_buffers import Assignment, in_hbm, is_resident
from tpumem.formats.hlo_ops import LineText, Program, read_cycles
from tpumem.formats.schema import HloProto
from tpumem.model import HBM, Buffer, FormatError, Profile


def parse_hlo_proto(data: bytes) -> Any:
    try:
        proto = HloProto.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise FormatError("not an HloProto, or a damaged or truncated one") from error
    if not proto.module.computations:
        raise FormatError("not an HloProto: there is no program in it")
    return proto


def live_bytes(buffers: Iterable[Buffer], positions: int) -> tuple[int, ...]:
    """The HBM curve: the sum of the live buffers at each position."""
    steps = [0] * (positions + 1)
    for buffer in buffers:
        if buffer.memory_space == HBM:
            steps[buffer.start] += buffer.bytes
            steps[buffer.end + 1] -= buffer.bytes
    return tuple(accumulate(steps[:-1]))


def read_hlo_proto(
    data: bytes,
    cycles: Mapping[str, int] | None = None,
    line_text: LineText = lambda file, line: "",
    parsed: Any = None,
    **known: Any,
) -> Profile:
    """Read a serialized HloProto.

    Args:
        cycles: estimates by op name, where they were not written into the module itself.
        line_text: gives the text of a source line, from its file and number.
        parsed: what `parse_hlo_proto` gave for `data`, if that is at hand.
        known: fields of the Profile that an HloProto does not hold, such as `device`.
    """
    proto = parse_hlo_proto(data) if parsed is None else parsed
    if not proto.assignment.allocations:
        raise FormatError(
            f"the program {proto.module.name!r} has no buffer assignment; "
            "in an XLA dump only *after_optimizations.hlo.pb has one"
        )
    try:
        if not cycles and b"estimated_cycles" in data:
            cycles = read_cycles(proto.module)
        program = Program(proto.module, cycles or {}, line_text)
        buffers = tuple(Assignment(program, proto.assignment).buffers())
        curve = live_bytes(buffers, len(program.ops))
        peak = max(curve)
    except (LookupError, ValueError, RecursionError, ZeroDivisionError) as error:
        raise FormatError("a damaged HloProto: it refers to parts that it lacks") from error
    held = in_hbm(proto.assignment)
    return Profile(
        module=proto.module.name,
        buffers=buffers,
        ops=tuple(program.ops),
        curve=curve,
        peak_bytes=peak,
        temp_bytes=sum(a.size for a in held if not is_resident(a)),
        fragmentation_bytes=max(0, sum(a.size for a in held) - peak),
        hlo_proto=data,
        **known,
    )
