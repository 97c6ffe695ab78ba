"""The JSON that XProf's memory viewer draws, to a Profile."""

import json
from dataclasses import replace
from typing import Any

from tpumem.hlo.program import collective_of
from tpumem.hlo.text import read_shape_at
from tpumem.model import Buffer, BufferKind, FormatError, MiB, Op, Profile, Source

_KINDS: dict[str, BufferKind] = {
    "Parameter": "argument",
    "Output": "output",
    "Constant": "constant",
}
_NOTE = (
    "Memory viewer JSON lists only the buffers that are live at the peak, and not what reads them "
    "or which cores they cross. Its positions count the ops that allocate. The *.xplane.pb that "
    "it was made from has the rest."
)


def _keys(record: dict[str, Any]) -> dict[str, Any]:
    """Both `peakHeapMib` and `peak_heap_mib` are in use."""
    return {key.replace("_", "").lower(): value for key, value in record.items()}


def _bytes(mib: float) -> int:
    return round(float(mib) * MiB)


def _timeline(view: dict[str, Any]) -> tuple[list[str], list[int], list[int]]:
    """The names and sizes at each position, and the position of each of the viewer's events.

    The viewer has a point for every allocation and release, so an op that works in place draws
    a dip that never happens. Only the points after an allocation are kept.
    """
    sizes = [_bytes(mib) for mib in view.get("heapsizes", ())]
    if not any(sizes):  # a program with no temporaries has no events
        sizes = [_bytes(view["peakheapmib"])]
    labels = view.get("hloinstructionnames") or [""] * len(sizes)
    names: list[str] = []
    curve: list[int] = []
    positions = []
    for label, before, after in zip(labels, sizes, sizes[1:], strict=False):
        if after > before and label and names[-1:] == [label]:
            curve[-1] = max(curve[-1], after)
        elif after > before:
            names.append(str(label))
            curve.append(after)
        positions.append(max(0, len(curve) - 1))
    return names or [""], curve or sizes[:1], positions


def _buffer(card: dict[str, Any], start: int, end: int) -> Buffer:
    name = str(card.get("instructionname") or card["label"])
    shape = read_shape_at(card["shapestring"])[0] if card.get("shapestring") else None
    at, kind = card.get("sourceinfo", {}), _KINDS.get(card.get("groupname", ""), "temporary")
    op = Op(
        name.partition("{")[0],
        str(card.get("opcode", "")),
        shape,
        position=start if kind == "temporary" and shape else None,
        scope=str(card.get("tfopname", "")),
        stack=(Source(str(at["filename"]), int(at.get("linenumber", 0))),)
        if at.get("filename")
        else (),
        collective=collective_of(str(card.get("opcode", ""))),
    )
    n_bytes = _bytes(card.get("logicalbuffersizemib", 0))
    unpadded = min(n_bytes, _bytes(card.get("unpaddedshapemib", 0))) or n_bytes
    storage = int(card.get("logicalbufferid", 0))
    return Buffer(name, shape, n_bytes, unpadded, op, start, end, kind, storage=storage)


def _profile(view: dict[str, Any]) -> Profile:
    names, curve, positions = _timeline(view)
    peak = curve.index(max(curve))
    donated = {
        int(value.get("id", 0))
        for allocation in view.get("indefinitelifetimes", ())
        if {"entry computation parameter", "may-be live out"} <= {*allocation.get("attributes", ())}
        for value in allocation.get("logicalbuffers", ())
    }
    buffers = []
    for card in view.get("maxheap", ()):
        start, end = 0, len(curve) - 1
        if span := view.get("logicalbufferspans", {}).get(str(card.get("logicalbufferid", 0))):
            start, end = positions[span.get("start", 0)], positions[span.get("limit", 0)]
        buffer = _buffer(card, min(start, peak), max(end, peak))
        buffers.append(replace(buffer, donated=buffer.storage in donated))
    producers = {buffer.op.name: buffer.op for buffer in buffers}
    total = _bytes(view.get("totalbufferallocationmib", 0))
    return Profile(
        module=str(view.get("modulename", "unknown")),
        buffers=tuple(buffers),
        ops=tuple(replace(producers.get(n, Op(n)), position=i) for i, n in enumerate(names)),
        curve=tuple(curve),
        peak_bytes=curve[peak],
        temp_bytes=total - _bytes(view.get("indefinitebufferallocationmib", 0)) if total else None,
        fragmentation_bytes=max(0, total - curve[peak]) if total else None,
        origin="memory viewer JSON",
        notes=(_NOTE,),
    )


def read_viewer_json(text: str) -> Profile:
    try:
        view = json.loads(text, object_hook=_keys)
        view = view[0] if isinstance(view, list) else view
        if any(view.get("heapsizes", ())) or view.get("peakheapmib"):
            return _profile(view)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as e:
        raise FormatError("damaged or truncated memory viewer JSON") from e
    raise FormatError("memory viewer JSON with no data in it")
