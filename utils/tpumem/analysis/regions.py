"""Where the forward pass, the backward pass, the update and the loops lie in program order."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Literal

from tpumem.model import Op, Profile
from tpumem.model.record import record

Phase = Literal["forward", "backward", "update"]

_PHASES: tuple[Phase, ...] = ("forward", "backward", "update")
_PLUMBING = re.compile(r"^p?jit\([^/]*|\w+\(|\)|\b(while|body|closed_call|checkpoint|shard_map)\b")


@record
class Region:
    """Positions `start` to `end`, both included. A loop's body is on the axis once.

    A loop's `name` is the named scope around it, or else the name of its `while` op.
    """

    kind: Literal["forward", "backward", "update", "loop"]
    start: int
    end: int
    trips: int | None = None
    name: str = ""

    @property
    def label(self) -> str:
        """A few words for a picture: `backward`, or `loop ×12`."""
        return self.kind if self.trips is None else f"loop ×{self.trips}"


def phase(op: Op) -> Phase | None:
    """What an op's own scope says. JAX writes `jvp(` under `grad`, and `transpose(` going back."""
    if "transpose(" in op.scope:
        return "backward"
    if "jvp(" in op.scope:
        return "forward"
    return "update" if "/" in op.scope and op.opcode != "parameter" else None


def has_program(profile: Profile) -> bool:
    """Whether the source holds every op. Memory viewer JSON names only those behind the peak."""
    return any(op.operands for op in profile.ops)


def regions(profile: Profile) -> tuple[Region, ...]:
    """The passes, which cover the axis end to end, and then the outermost loops.

    A program that takes no gradient has no passes, nor has one that takes it inside a loop.
    """
    if not has_program(profile):
        return ()
    loops = [(at, op) for at, op in enumerate(profile.ops) if op.opcode == "while"]
    return (*_passes(profile.ops, {op.name: op for _, op in loops}), *_outermost(loops))


def _outermost(loops: list[tuple[int, Op]]) -> Iterator[Region]:
    names = {op.name for _, op in loops}
    for position, op in loops:
        if op.first is not None and names.isdisjoint(op.inside):
            name = "/".join(filter(None, _PLUMBING.sub("", op.scope).split("/")))
            yield Region("loop", op.first, position, op.trips, name or op.name)


def _votes(ops: tuple[Op, ...], loops: dict[str, Op]) -> Iterator[Phase | None]:
    """Each op's phase. A loop's ops all vote as the loop does, so that no cut falls inside it."""
    for inside, run in groupby(ops, attrgetter("inside")):
        loop = next((loops[name] for name in inside if name in loops), None)
        voters = list(run)
        yield from [phase(loop)] * len(voters) if loop else map(phase, voters)


def _passes(ops: tuple[Op, ...], loops: dict[str, Op]) -> Iterator[Region]:
    """The scheduler interleaves the passes, so cut where the most ops end up in their own."""
    forward = backward = update = 0  # votes so far
    turn = lead = backward_at_turn = 0  # the first cut goes where forward leads backward the most
    best, cuts = None, (0, 0)
    for at, vote in enumerate(_votes(ops, loops), start=1):
        if vote == "forward":
            forward += 1
        elif vote == "backward":
            backward += 1
        elif vote == "update":
            update += 1
        if forward - backward >= lead:
            turn, lead, backward_at_turn = at, forward - backward, backward
        right = lead + backward - update  # ops in their own pass, less all that vote for update
        if backward > backward_at_turn and (best is None or right >= best):
            best, cuts = right, (turn, at)
    if best is None:
        return
    edges = (0, *cuts, len(ops))
    for kind, start, stop in zip(_PHASES, edges, edges[1:], strict=False):
        if start < stop:
            yield Region(kind, start, stop - 1, name=kind)
