"""One array in a device's memory, from the op that writes it to the last op that needs it."""

from typing import Literal

from tpumem.model.op import Op, Source
from tpumem.model.record import record
from tpumem.model.shape import Shape
from tpumem.model.units import size

HBM = 0  # the memory space that runs out; 1 is on chip and 5 is the host

Kind = Literal["argument", "output", "constant", "temporary"]


@record
class Buffer:
    """A buffer is live from position `start` to position `end`, both included.

    An op that works in place ends its operand's buffer and starts its own in the same bytes.
    The buffers of such a chain have the same `storage` and are never live together.
    Arguments, outputs and constants are live throughout.
    """

    name: str
    shape: Shape | None
    bytes: int
    unpadded_bytes: int
    op: Op  # its producer
    start: int = 0
    end: int = 0
    kind: Kind = "temporary"
    memory_space: int = HBM
    storage: int = 0
    last_user: str | None = None  # the name of the last op that reads it
    donated: bool = False  # an argument whose bytes an output takes over

    @property
    def padding_bytes(self) -> int:
        return self.bytes - self.unpadded_bytes

    @property
    def label(self) -> str:
        """The name to show: an argument goes by its name in the function."""
        return self.op.scope if self.kind == "argument" and self.op.scope else self.name

    @property
    def opcode(self) -> str:
        return self.op.opcode

    @property
    def scope(self) -> str:
        return self.op.scope

    @property
    def source(self) -> Source | None:
        return self.op.source

    @property
    def replica_groups(self) -> tuple[tuple[int, ...], ...] | None:
        return self.op.replica_groups

    def __repr__(self) -> str:
        return f"<Buffer {self.label}: {self.shape}, {size(self.bytes)}, {self.kind}>"
