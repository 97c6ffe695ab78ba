"""The changes that fit the evidence, each with the peak to expect.

A rule takes the Evidence and gives a Remedy or `None`. The heuristics that the rules share guess,
from a buffer's shape and scope, what the code that made it was doing.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tpumem.diagnosis.evidence import Chain, Evidence, mesh_axes, named, where
from tpumem.diagnosis.lifetimes import Lifetime, phase
from tpumem.diagnosis.spike import writer
from tpumem.hlo.proto import argument_copies
from tpumem.model import Buffer, MiB, Op, listing, size

Kind = Literal["unstack", "checkpoint", "donate", "layout", "reshard", "batch_shards"]

LEAST_GAIN = 0.1  # of the peak

_UNSTACK_SCOPE = r"(?<!jit\()\bunstack\b"  # the scope that tpumem.unstack opens
_LARGE = 0.25  # of the peak, or of the largest buffer
_REPEATED = 4

# Where `unstack` itself cuts the batch, as opposed to an op of the function that it calls.
_CUTS_BATCH = re.compile(
    _UNSTACK_SCOPE + r"\)*(/while(/body)?)?(/closed_call)?(/jit\(dynamic_\w+\))?"
    r"/(while|dynamic_slice|dynamic_update_slice|slice|squeeze|reshape|transpose)$"
)

_PASSES_ON = ("bitcast", "copy", "copy-start", "copy-done", "get-tuple-element", "convert")


@dataclass(frozen=True)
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


def remedies(evidence: Evidence) -> tuple[Remedy, ...]:
    """What to try, the largest saving first. Each saving is estimated on its own.

    A remedy is offered if it frees a tenth of the peak, or enough to make the program fit.
    """
    if gathered := _pass_batch_shards(evidence):  # what else the loop holds follows from this
        return (gathered,)
    least = max(MiB, min(LEAST_GAIN * evidence.total_bytes, evidence.over_bytes or float("inf")))
    found = (rule(evidence) for rule in _RULES)
    worthwhile = [remedy for remedy in found if remedy and remedy.estimated_saving_bytes >= least]
    return tuple(sorted(worthwhile, key=lambda remedy: -remedy.estimated_saving_bytes))


# Heuristics


def _is_stack(evidence: Evidence, lifetime: Lifetime) -> bool:
    """Whether it holds one slice for each trip of a loop."""
    if evidence.profile.has_program:
        return lifetime.stacked
    op = lifetime.buffer.op  # a source without the program shows only how it was made
    reserved = op.opcode == "custom-call" and "broadcast" in op.scope
    return reserved or ("/while" in op.scope and op.scope.endswith("dynamic_update_slice"))


def _batch_sizes(evidence: Evidence) -> set[int]:
    """The first axis of each argument that may be an input, alone or merged with the second."""
    inputs = (
        life.dims
        for life in evidence.at_peak
        if life.reason == "argument" and not life.buffer.donated
    )
    return {n for dims in inputs if dims for n in (dims[0], math.prod(dims[:2]))}


def _activations(evidence: Evidence) -> list[Lifetime]:
    """The temporaries at the peak that are no stack, and no gradient or copy of an argument."""

    def sizes(lifetime: Lifetime) -> tuple[int, ...]:  # unchanged by a transpose or a cast
        return tuple(sorted(n for n in lifetime.dims if n > 1))

    arguments = [life for life in evidence.at_peak if life.reason == "argument"]
    weights = {sizes(life) for life in arguments if len(life.dims) < 3 or life.buffer.donated}
    like_argument = set(map(sizes, arguments))
    return [
        life
        for life in evidence.at_peak
        if life.is_temporary and len(life.dims) > 1 and not _is_stack(evidence, life)
        if sizes(life) not in weights
        if sizes(life) not in like_argument or life.reason == "saved"
    ]


def _batched_activations(evidence: Evidence) -> list[Lifetime]:
    """The activations whose first axis may be the batch, largest first."""
    sizes = _batch_sizes(evidence)
    return [
        life
        for life in _activations(evidence)
        if life.dims[0] > 1 and (life.dims[0] in sizes or not evidence.profile.curve)
    ]


def _repeated_activations(evidence: Evidence) -> list[Lifetime]:
    """The largest set of saved activations that one line made over and over."""
    alike: dict[object, list[Lifetime]] = defaultdict(list)
    for life in _activations(evidence):
        user = life.last_user
        if life.reason == "saved" and not (user and "checkpoint" in user.scope):
            alike[life.dims, life.bytes, life.buffer.source].append(life)
    sets = [found for found in alike.values() if len(found) >= _REPEATED]
    return max(sets, key=lambda found: len(found) * found[0].bytes, default=[])


def _covers_batch(evidence: Evidence, copies: list[Lifetime]) -> bool:
    """Whether copies of a buffer are slices that add up to a batch, and not one for each layer."""
    first, sizes = copies[0], _batch_sizes(evidence)
    made = sum(
        any(b.shape == first.buffer.shape and b.source == first.buffer.source for b in chain)
        for chain in evidence.chains
    )
    return first.dims[0] not in sizes and not sizes.isdisjoint((made, made * first.dims[0]))


def _stands_out(evidence: Evidence, n_bytes: int) -> bool:
    """Whether there is cause to advise on this many bytes, which a flat profile rarely gives."""
    urgent = evidence.spike is not None or evidence.profile.fits is False
    return urgent or n_bytes >= _LARGE * evidence.total_bytes


# Rules


def _checkpoint_in_loop(evidence: Evidence) -> Remedy | None:
    stacks: dict[str, list[Lifetime]] = defaultdict(list)
    for life in evidence.at_peak:
        if life.is_temporary and _is_stack(evidence, life) and _is_residual(life):
            stacks[life.loop.name if life.loop else ""].append(life)
    saved = max(stacks.values(), key=lambda found: sum(life.bytes for life in found), default=[])
    loop = saved[0].loop if saved else None
    spare = _beyond_carry(saved, loop)
    if not spare:
        return None
    keeps, trips = (
        ("saves", f"each of its {loop.trips} trips") if loop else ("seems to save", "each trip")
    )
    advice = (
        f"Try a checkpoint inside the loop{where(loop or spare[0], ' at ')}: it {keeps} "
        f"{size(sum(buffer.bytes for buffer in spare))} for the backward pass, a slice for "
        f"{trips}. Wrap its body in jax.checkpoint or, if it runs over examples, use "
        "tpumem.unstack."
    )
    return Remedy.of(evidence, "checkpoint", advice, spare, evidence.peak_without(spare))


def _is_residual(life: Lifetime) -> bool:
    if life.last_user is None:  # the source does not say who reads it
        return phase(life.producer) == "forward"
    return life.reason == "saved" and "checkpoint" not in life.last_user.scope


def _beyond_carry(stacks: list[Lifetime], loop: Op | None) -> list[Buffer]:
    """A checkpointed loop still saves what it carries from trip to trip: the smallest such."""
    carried = Counter(shape.dims for shape in (loop.shape.elements if loop and loop.shape else ()))
    spare = []
    for life in reversed(stacks):
        carried[life.dims[1:]] -= 1
        if carried[life.dims[1:]] < 0:
            spare.append(life.buffer)
    return spare[::-1]


def _checkpoint_each_layer(evidence: Evidence) -> Remedy | None:
    copies = _repeated_activations(evidence)
    if not copies or _covers_batch(evidence, copies):
        return None
    buffers = [life.buffer for life in copies]
    advice = (
        f"Try a checkpoint around each layer: {len(copies)} copies of {named(buffers[0])}"
        f"{where(buffers[0], ' from ')} wait for the backward pass. With jax.checkpoint, it "
        "computes each again when it needs it."
    )
    return Remedy.of(evidence, "checkpoint", advice, buffers, evidence.peak_without(buffers[1:]))


def _unstack_batch(evidence: Evidence) -> Remedy | None:
    batched = [
        life
        for life in _batched_activations(evidence)
        if not re.search(_UNSTACK_SCOPE, life.buffer.scope)
    ]
    if not batched:
        return None
    top, batch = batched[0], batched[0].dims[0]
    tower = [x for x in batched if x.dims[0] == batch and x.bytes >= _LARGE * top.bytes]
    shapes = {life.dims for life in tower}
    if not _stands_out(evidence, top.bytes):
        return None

    def freed(chain: Chain) -> float:
        alike = any(buffer.shape and buffer.shape.dims in shapes for buffer in chain)
        return chain[0].bytes * (1 - 1 / batch) if alike and chain[0].kind == "temporary" else 0

    advice = (
        f"Try unstacking the batch: if the {batch} in {named(top.buffer)} counts examples, wrap "
        f"the code {where(top.buffer, 'around ') or 'that makes it'} in tpumem.unstack, which "
        "handles one at a time."
    )
    buffers = (life.buffer for life in tower)
    return Remedy.of(evidence, "unstack", advice, buffers, evidence.peak_after(freed))


def _unstack_python_loop(evidence: Evidence) -> Remedy | None:
    copies = _repeated_activations(evidence)
    if not copies or not _covers_batch(evidence, copies):
        return None
    buffers = [life.buffer for life in copies]
    advice = (
        "Try tpumem.unstack in place of the Python loop over the batch: the compiler sees that "
        f"loop written out, and keeps {len(copies)} results{where(buffers[0], ' of ')} at once "
        "for the backward pass."
    )
    return Remedy.of(evidence, "unstack", advice, buffers, evidence.peak_without(buffers[1:]))


def _pass_batch_shards(evidence: Evidence) -> Remedy | None:
    gathers = [
        collective
        for collective in evidence.collectives
        if collective.kind == "all-gather" and _CUTS_BATCH.search(collective.op.scope)
    ]
    if not gathers:
        return None
    worst = max(gathers, key=lambda collective: collective.total_bytes)
    names = {collective.op.name for collective in gathers}
    buffers = [buffer for chain in evidence.chains for buffer in chain if buffer.op.name in names]
    times = f" {worst.executions} times" if worst.executions > 1 else ""
    advice = (
        f"Pass batch_shards={worst.group_size or 'n'} to tpumem.unstack: the batch is split over "
        f"{mesh_axes(worst.mesh_axes) or 'cores'}, and to slice it every core gathers all "
        f"{size(worst.bytes)} of it{times}. With batch_shards, each core slices its own part."
    )
    return Remedy.of(evidence, "batch_shards", advice, buffers, evidence.peak_without(buffers))


def _donate_arguments(evidence: Evidence) -> Remedy | None:
    pairs = list(_donation_pairs(evidence))
    if not pairs:
        return None
    names = dict.fromkeys(re.split(r"\[|\.(?!\d)", argument.label)[0] for argument, _ in pairs)
    advice = (
        f"Try donating {listing(list(names))}: the program returns arrays of the same shape, and "
        "holds both old and new. If you no longer need the old, name them in jax.jit's "
        "donate_argnums."
    )
    peak = evidence.peak_without(output for _, output in pairs)
    return Remedy.of(evidence, "donate", advice, (argument for argument, _ in pairs), peak)


def _donation_pairs(evidence: Evidence) -> Iterator[tuple[Buffer, Buffer]]:
    """Each kept argument with the output that is its new value."""
    kept: dict[str, dict[str, Buffer]] = defaultdict(dict)
    for buffer in (life.buffer for life in evidence.at_peak if life.reason == "argument"):
        if buffer.shape and not buffer.donated:
            kept[buffer.shape.brief][buffer.op.name] = buffer
    ops = {op.name: op for op in evidence.profile.ops}
    has_gradient = any(phase(op) == "backward" for op in ops.values())
    for output in (life.buffer for life in evidence.at_peak if life.reason == "output"):
        alike = kept[output.shape.brief] if output.shape else {}
        # A gradient has its argument's shape too, but is not made from that argument.
        name = next((name for name in _inputs(output.op, ops) if name in alike), None)
        if name is not None:
            yield alike.pop(name), output
        elif alike and (phase(output.op) == "update" or not has_gradient):
            yield alike.popitem()[1], output


def _inputs(op: Op, ops: dict[str, Op]) -> Iterator[str]:
    for name in op.operands:
        for _ in range(8):  # a damaged program may go round in a circle
            if name in ops and ops[name].opcode in _PASSES_ON and ops[name].operands:
                name = ops[name].operands[0]
        yield name


def _change_layout(evidence: Evidence) -> Remedy | None:
    buffers = sorted((life.buffer for life in evidence.at_peak), key=_waste, reverse=True)
    buffers = list(filter(_waste, buffers))
    if not buffers:
        return None
    worst = buffers[0]
    axes = zip(worst.shape.dims, worst.shape.padded_dims, strict=True) if worst.shape else ()
    grown = [f"axis {i} from {n} to {to}" for i, (n, to) in enumerate(axes) if to > n]
    advice = (
        f"Try another layout: {named(worst)} takes {size(worst.bytes)} for "
        f"{size(worst.unpadded_bytes)} of values, because a TPU stores arrays in whole tiles"
        f"{f' and so pads {listing(grown)}' if grown else ''}. Reshape it so that its last two "
        "axes are multiples of 8 and 128."
    )
    peak = evidence.peak_after(lambda chain: min(map(_waste, chain)))
    return Remedy.of(evidence, "layout", advice, buffers, peak)


def _waste(buffer: Buffer) -> int:
    """A buffer's padding, where that adds a quarter or more."""
    return buffer.padding_bytes if 4 * buffer.padding_bytes >= buffer.unpadded_bytes > 0 else 0


def _reshard_result(evidence: Evidence) -> Remedy | None:
    top = next((life for life in _batched_activations(evidence) if life.buffer.op.collective), None)
    collective = writer(top.buffer, evidence.collectives) if top else None
    if not top or not collective or collective.kind not in ("all-reduce", "all-gather"):
        return None
    copies = collective.group_size or 1
    if copies == 1 or top.dims[0] % copies or not _stands_out(evidence, top.bytes):
        return None
    advice = (
        f"Try resharding: after the {collective.kind}, {copies} cores hold the same "
        f"{size(top.bytes)}. Split the batch over {mesh_axes(collective.mesh_axes) or 'them'} "
        f"instead, so that each holds its own part and the {collective.kind} is not needed."
    )
    freed = top.bytes * (1 - 1 / copies)
    peak = evidence.peak_after(lambda chain: freed if chain is top.chain else 0)
    return Remedy.of(evidence, "reshard", advice, [top.buffer], peak)


def _shard_arguments(evidence: Evidence) -> Remedy | None:
    """Splitting weights costs traffic, so it is advised only once half the capacity is in use."""
    profile = evidence.profile
    tight = profile.fits is False or 2 * evidence.total_bytes > (profile.capacity_bytes or math.inf)
    if not tight or not profile.hlo_proto:
        return None
    devices = math.prod(n for _, n in profile.mesh) if profile.mesh else None
    copies = argument_copies(profile.hlo_proto, devices)
    held = (life.buffer for life in evidence.at_peak if life.reason == "argument")
    repeated = [buffer for buffer in held if copies.get(buffer.op.name, 1) > 1]
    if not repeated:
        return None
    advice = (
        f"Try sharding the arguments: {copies[repeated[0].op.name]} cores each hold the same "
        f"{size(repeated[0].bytes)} of {named(repeated[0])}. Name more mesh axes in the "
        "PartitionSpec of such arrays, so that each core holds its own part."
    )
    spared = {id(buffer): buffer.bytes * (1 - 1 / copies[buffer.op.name]) for buffer in repeated}
    peak = evidence.peak_after(lambda chain: spared.get(id(chain[0]), 0))
    return Remedy.of(evidence, "reshard", advice, repeated, peak)


_RULES = (
    _checkpoint_in_loop,
    _checkpoint_each_layer,
    _unstack_batch,
    _unstack_python_loop,
    _donate_arguments,
    _change_layout,
    _reshard_result,
    _shard_arguments,
)
