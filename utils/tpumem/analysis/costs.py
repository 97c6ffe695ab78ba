"""`tpumem.cost`: how long a compiled program would take, and what sets its pace."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tpumem.analysis import work
from tpumem.analysis.cost_records import CollectiveCost, Cost, Limit, OpCost
from tpumem.analysis.hardware import Speeds, speeds
from tpumem.analysis.prose import require_profile
from tpumem.analysis.repeats import repeats
from tpumem.analysis.traffic import traffic
from tpumem.analysis.words import listing
from tpumem.formats.hlo_graph import Graph
from tpumem.formats.hlo_proto import parse_hlo_proto
from tpumem.model import KiB, Op, Profile, TpumemError

__all__ = ["CollectiveCost", "Cost", "OpCost", "cost"]

_HOST = 5  # its memory space


def cost(profile: Profile, trips: int | Mapping[str, int] | None = None) -> Cost:
    """Estimate one call of a program on one device, counting a loop's body once a trip.

        >>> x = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
        >>> cost(tpumem.profile(lambda x: x @ x, x, device="v5e-1")).limit
        'compute'

    Args:
        trips: how often the loops run whose trips depend on data: one number for all, or one
            for each by name. Without it they count once, and `caveats` says so.
    """
    require_profile("cost", profile)
    if profile.hlo_proto is None:
        raise TpumemError(
            f"this profile ({profile.origin}) holds no program, so there is nothing to cost. "
            "Use tpumem.profile, or load a trace or an HloProto"
        )
    assumed, rates = _assumed_trips(profile, trips), speeds(profile.device)
    graph = Graph(parse_hlo_proto(profile.hlo_proto).module)
    named = work.by_name(graph)
    single_ops = list(_ops(profile, graph, named, rates))
    single_messages = list(traffic(profile, graph, named))

    weights = [0.0] * len(profile.ops)
    for part in single_ops:
        weights[part.op.position or 0] = part.hbm_bytes if rates is None else part.seconds or 0
    for message in single_messages:
        weights[message.op.position or 0] += message.seconds or 0
    known = {op.name: op.trips for op in profile.ops if op.trips is not None}
    counts = repeats(profile.ops, known | assumed, weights)
    runs = {op.name: n for op, n in zip(profile.ops, counts, strict=True)}

    ops = [_repeated(part, runs[part.op.name]) for part in single_ops if runs[part.op.name]]
    ops.sort(key=lambda part: (-(part.seconds or 0), -part.hbm_bytes))
    messages = [
        CollectiveCost(m.op, m.kind, n, m.bytes * n, m.seconds and m.seconds * n)
        for m in single_messages
        if (n := runs[m.op.name])
    ]
    messages.sort(key=lambda message: -message.bytes)
    estimated = _has_estimates(single_ops)
    return Cost(
        profile.module,
        profile.device,
        cycles=sum(part.cycles or 0 for part in ops) if estimated else None,
        ops=tuple(ops if estimated else (replace(part, seconds=None) for part in ops)),
        collectives=tuple(messages),
        uncosted=tuple(part for part in ops if estimated and part.cycles is None),
        notes=tuple(_notes(profile, estimated)),
        caveats=tuple(_caveats(profile, named, assumed)),
    )


def _open_loops(profile: Profile) -> list[Op]:
    return [op for op in profile.ops if op.opcode == "while" and op.trips is None]


def _assumed_trips(profile: Profile, trips: int | Mapping[str, int] | None) -> dict[str, int]:
    names = [op.name for op in _open_loops(profile)]
    if trips is None:
        return {}
    for n in trips.values() if isinstance(trips, Mapping) else [trips]:
        if not isinstance(n, numbers.Integral) or n < 0:
            raise TpumemError(f"trips must be a whole number, 0 or more, not {n!r}")
    if not isinstance(trips, Mapping):
        return dict.fromkeys(names, trips)
    if strangers := [name for name in trips if name not in names]:
        found = ", ".join(names) or "none"
        raise TpumemError(f"{strangers[0]!r} is no loop of unknown trips; this program has {found}")
    return dict(trips)


def _ops(
    profile: Profile, graph: Graph, named: work.Instructions, rates: Speeds | None
) -> Iterator[OpCost]:
    """One run of each op that does work on the device itself."""
    launches = {op.name for op in profile.ops if op.opcode == "async-start"}
    for op in profile.ops:
        computation, instruction = named[op.name]
        if work.is_idle(instruction) and not op.cycles:
            continue
        flops = work.flops(graph, computation, instruction)
        if op.collective and not (op.cycles or flops):
            continue
        moved = work.hbm_bytes(graph, computation, instruction)
        if rates is None:
            yield OpCost(op, 1, op.cycles, flops, moved, None, "compute" if flops else "memory")
            continue
        computing, moving = flops / rates.flops, moved / rates.hbm_bytes
        seconds = max(computing, moving) if op.cycles is None else op.cycles / rates.cycles
        if op.cycles is None and (op.opcode == "copy-start" or launches.intersection(op.inside)):
            seconds = 0  # a transfer that goes on while other ops run
        limit: Limit = "compute" if computing >= moving else "memory"
        yield OpCost(op, 1, op.cycles, flops, moved, seconds, limit)


def _repeated(part: OpCost, n: int) -> OpCost:
    cycles, seconds = part.cycles and part.cycles * n, part.seconds and part.seconds * n
    return OpCost(part.op, n, cycles, part.flops * n, part.hbm_bytes * n, seconds, part.limit)


def _has_estimates(ops: Sequence[OpCost]) -> bool:
    """The compiler never estimates transfers, kernels or scalars: a program of those lacks none."""
    return any(part.cycles for part in ops) or not any(
        part.op.opcode == "fusion" or part.flops or part.hbm_bytes > 64 * KiB
        for part in ops
        if not part.op.opcode.startswith(("copy", "custom-call"))
    )


def _notes(profile: Profile, estimated: bool) -> Iterator[str]:
    if not estimated:
        if profile.fits is False:
            yield "The program does not fit, so the compiler made no cycle estimates."
        elif profile.origin == "compiled":
            yield "There are no cycle estimates: profile it again without cycles=False."
        else:
            yield "This file holds no cycle estimates, so there is no time."
    if speeds(profile.device) is None:
        yield "The time needs a TPU's speeds. If this is for one, name it: profile.on('v3-8')."
    elif (
        profile.device and not profile.device.topology and any(op.collective for op in profile.ops)
    ):
        name = f"{profile.device.generation}-8"
        yield f"The time needs the size of the machine. Name it, as in profile.on('{name}')."


def _caveats(
    profile: Profile, named: work.Instructions, assumed: Mapping[str, int]
) -> Iterator[str]:
    for loop in _open_loops(profile):
        where = f"{loop.name} ({loop.source.brief})" if loop.source else loop.name
        if loop.name in assumed:
            yield f"The loop {where} is taken to run {assumed[loop.name]} times."
        else:
            yield f"The loop {where} has unknown trips and counts once; pass trips= to set them."
    if any(op.collective and "start" in f"{op.opcode} {op.name}" for op in profile.ops):
        yield "Some collectives can overlap with other ops. The time takes no credit for that."
    if any(buffer.memory_space == _HOST for buffer in profile.buffers):
        yield "Transfers to and from the host are not timed, and can take far longer than the rest."
    if kernels := [op.name for op in profile.ops if work.is_kernel(named[op.name][1])]:
        yield f"FLOPs inside custom calls are not counted: {listing(kernels)}."
    if choices := [op.name for op in profile.ops if op.opcode == "conditional"]:
        yield f"Each conditional counts as its slowest branch: {listing(choices)}."
