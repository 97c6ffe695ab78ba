"""A change to try, and the peak to expect after it."""

from collections.abc import Iterable
from typing import Literal

from tpumem.analysis.evidence import Evidence
from tpumem.model import Buffer, size
from tpumem.model.record import record

Kind = Literal["unstack", "checkpoint", "donate", "layout", "reshard", "batch_shards"]


@record
class Remedy:
    """`buffers` are those that the change shrinks.

    The figures are estimates: they assume that the compiler keeps its order of ops.
    `estimated_peak_bytes` is None where the source gives no peak.
    """

    kind: Kind
    advice: str
    buffers: tuple[Buffer, ...]
    estimated_peak_bytes: int | None
    estimated_saving_bytes: int

    @classmethod
    def of(
        cls, evidence: Evidence, kind: Kind, advice: str, buffers: Iterable[Buffer], peak: int
    ) -> "Remedy":
        known = None if evidence.profile.peak_bytes is None else peak
        return cls(kind, advice, tuple(buffers), known, evidence.total_bytes - peak)

    def __str__(self) -> str:
        if not self.estimated_saving_bytes:
            return self.advice
        if self.estimated_peak_bytes is None:
            return f"{self.advice} Estimated saving: {size(self.estimated_saving_bytes)}."
        return f"{self.advice} Estimated peak: {size(self.estimated_peak_bytes)}."
