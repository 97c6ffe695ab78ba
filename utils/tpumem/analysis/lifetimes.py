"""How long a buffer's bytes stay in use, and why."""

from collections import defaultdict
from typing import Literal

from tpumem.analysis.regions import Region, phase
from tpumem.model import HBM, Buffer, Op, Profile
from tpumem.model.record import record

Reason = Literal["argument", "output", "constant", "saved", "loop", "waiting"]


@record
class Lifetime:
    """One stretch of memory, from the op that first writes it to the last op that reads it.

    Attributes:
        buffer: the member of `chain` that it is named for: a collective's, if there is one.
        chain: the buffers that overwrite each other in place in these bytes, in order.
        reason: why it is still alive. "saved" is an activation kept for the backward pass,
            "loop" is held through every trip of `loop`, and "waiting" only awaits `last_user`.
        loop: the outermost loop that runs, from start to end, while it is alive and uses it.
        stacked: whether a loop fills it, one slice a trip.
    """

    buffer: Buffer
    chain: tuple[Buffer, ...]
    last_user: Op | None
    reason: Reason
    loop: Op | None = None
    stacked: bool = False

    @property
    def start(self) -> int:
        return self.chain[0].start

    @property
    def end(self) -> int:
        return self.chain[-1].end

    @property
    def bytes(self) -> int:
        return self.buffer.bytes

    @property
    def dims(self) -> tuple[int, ...]:
        return self.buffer.shape.dims if self.buffer.shape else ()

    @property
    def producer(self) -> Op:
        return self.chain[0].op

    @property
    def is_temporary(self) -> bool:
        return self.buffer.kind == "temporary"


class Lifetimes:
    """The HBM lifetimes of a profile."""

    def __init__(self, profile: Profile, regions: tuple[Region, ...] = ()) -> None:
        self._profile = profile
        self._ops = {op.name: op for op in profile.ops}
        self._turn = next((r.start for r in regions if r.kind == "backward"), None)
        self._described: dict[tuple[int, int], Lifetime] = {}
        self.chains = _chains(profile)

    def at(self, position: int | None) -> list[Lifetime]:
        """Those alive at `position`, largest first. `None` stands for all that an error lists."""
        alive = []
        for number, chain in enumerate(self.chains):
            if position is None or chain[0].start <= position <= chain[-1].end:
                key = number, (position or 0) if len(chain) > 1 else 0  # which member is live
                if key not in self._described:
                    self._described[key] = self._describe(chain, key[1])
                alive.append(self._described[key])
        return sorted(alive, key=lambda lifetime: -lifetime.bytes)

    def _describe(self, chain: tuple[Buffer, ...], position: int) -> Lifetime:
        def rank(buffer: Buffer) -> tuple[bool, bool]:
            reserves = buffer.opcode in ("custom-call", "broadcast") and buffer is chain[0]
            return not reserves, buffer.start <= position <= buffer.end

        buffer = next((part for part in chain if part.op.collective), None) or max(chain, key=rank)
        user = self._ops.get(chain[-1].last_user or "")
        loop = self._loop(chain, user)
        dims = buffer.shape.dims if buffer.shape else ()
        filled = loop is not None and any(loop.name in part.op.inside for part in chain)
        stacked = loop is not None and filled and dims[:1] == (loop.trips,)
        reason: Reason = "loop" if loop else "waiting"
        if buffer.kind != "temporary":
            reason = buffer.kind
        elif self._is_saved(buffer, chain, user):
            reason = "saved"
        return Lifetime(buffer, chain, user, reason, loop, stacked)

    def _loop(self, chain: tuple[Buffer, ...], user: Op | None) -> Op | None:
        users = [part.op for part in chain] + ([user] if user else [])
        for name in (name for op in users for name in op.inside):
            loop = self._ops.get(name)
            if loop and loop.opcode == "while" and chain[0].start <= (loop.first or 0):
                return loop
        return None

    def _is_saved(self, buffer: Buffer, chain: tuple[Buffer, ...], user: Op | None) -> bool:
        made = phase(buffer.op) if buffer.op.collective else phase(chain[0].op) or phase(buffer.op)
        if made == "forward" and user and phase(user) == "backward":
            return True
        # Copies have no scope, and a fusion has that of only one of its parts.
        crosses = self._turn is not None and chain[0].start < self._turn <= chain[-1].end
        return crosses and made in ("forward", None) and not (user and phase(user) == "forward")


def _chains(profile: Profile) -> list[tuple[Buffer, ...]]:
    in_hbm = [buffer for buffer in profile.buffers if buffer.memory_space == HBM]
    if not profile.curve or len({buffer.storage for buffer in profile.buffers}) == 1:
        return [(buffer,) for buffer in in_hbm]  # the source does not say what shares bytes
    storages: dict[int, list[list[Buffer]]] = defaultdict(list)
    for buffer in sorted(in_hbm, key=lambda buffer: buffer.start):
        chains = storages[buffer.storage]
        if chains and chains[-1][-1].end + 1 == buffer.start:
            chains[-1].append(buffer)
        else:
            chains.append([buffer])
    return [tuple(chain) for chains in storages.values() for chain in chains]
