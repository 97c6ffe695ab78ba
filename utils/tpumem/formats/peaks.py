"""A program's name and peak without reading its ops, to choose quickly among many."""

from collections import Counter
from typing import Any

from tpumem.formats.hlo_buffers import in_hbm, is_resident
from tpumem.formats.hlo_proto import parse_hlo_proto, read_hlo_proto
from tpumem.formats.schema import FREE, SHARE_WITH
from tpumem.model import HBM, Profile


def _heap_peak(events: Any, sizes: dict[int, int]) -> int:
    storage_of: dict[int, int] = {}
    holders: Counter[int] = Counter()
    live = peak = 0
    for event in events:
        kind, value = event.kind, event.value_id
        if kind == SHARE_WITH:
            storage_of[value] = storage_of.get(event.shared_id, event.shared_id)
        storage, step = storage_of.get(value, value), -1 if kind == FREE else 1
        holders[storage] += step
        if holders[storage] == (step > 0):  # its first holder came, or its last went
            live += step * sizes.get(storage, 0)
            peak = max(peak, live)
    return peak


def _peak(data: bytes, proto: Any) -> int | None:
    assignment = proto.assignment
    if not assignment.allocations:
        return None
    sizes = {value.id: value.size for value in assignment.values if value.color == HBM}
    heaps = [t.events for t in assignment.traces if t.events and t.events[0].value_id in sizes]
    if len(heaps) > 1:  # only the ops tell how they overlap
        return read_hlo_proto(data, parsed=proto).peak_bytes
    resident = sum(a.size for a in in_hbm(assignment) if is_resident(a))
    return resident + sum(_heap_peak(heap, sizes) for heap in heaps)


def name_and_peak(data: bytes) -> tuple[str, int | None]:
    """Of a serialized HloProto. The peak is `None` where buffers were not yet assigned."""
    proto = parse_hlo_proto(data)
    return proto.module.name, _peak(data, proto)


class Programs:
    """Those of a source's traces. Hosts repeat programs, so each is measured and kept once.

    The one with the highest peak stays parsed, because it is the likeliest to be read.
    """

    def __init__(self) -> None:
        self._measured: dict[bytes, tuple[str, int | None, bytes]] = {}
        self._highest: tuple[int, bytes, Any] = (-1, b"", None)

    def measure(self, data: bytes) -> tuple[str, int | None, bytes]:
        """Its name, its peak, and the copy of it to keep."""
        if data not in self._measured:
            proto = parse_hlo_proto(data)
            peak = _peak(data, proto)
            self._measured[data] = proto.module.name, peak, data
            if peak is not None and peak > self._highest[0]:
                self._highest = peak, data, proto
        return self._measured[data]

    def read(self, data: bytes, **known: Any) -> Profile:
        _, highest, proto = self._highest
        return read_hlo_proto(data, parsed=proto if data is highest else None, **known)
