"""Rules for memory that does not grow with the batch: weights, optimizer state and padding."""

import re
from collections.abc import Iterable, Iterator

from tpumem.diagnosis.changes import Change, Kind, shrink, total
from tpumem.diagnosis.evidence import Evidence, named
from tpumem.diagnosis.lifetimes import Lifetime
from tpumem.hlo.proto import argument_copies
from tpumem.model import Buffer, Shape, listing, size


def _with_new_values(evidence: Evidence, arguments: Iterable[Buffer]) -> list[Lifetime]:
    """The arguments, their copies, and the outputs that replace them."""
    chosen = set(map(id, arguments))
    chosen |= {id(new) for old, new in evidence.flow.replacements if id(old) in chosen}
    return [
        life
        for life in evidence.lifetimes
        if id(life.buffer) in chosen or id(evidence.roles.copied(life)) in chosen
    ]


def _donate(evidence: Evidence) -> Iterator[Change]:
    pairs = evidence.flow.replacements
    if not pairs:
        return
    names = dict.fromkeys(re.split(r"\[|\.(?!\d)", old.label)[0] for old, _ in pairs)
    outputs = {id(new) for _, new in pairs}
    # Equinox flattens a function's arguments into one of its own.
    is_equinox = any(name.startswith("dynamic_nodonate") for name in names)
    # A label may also be the compiler's own, or a place in `*args`.
    is_named = all(name.isidentifier() and not name.endswith("args") for name in names)
    how = "give their positions in jit's donate_argnums"
    if is_equinox:
        how = 'use `eqx.filter_jit(step, donate="all")`'
    elif is_named:
        how = f"give the step's jit `donate_argnames={list(names)}`"
    yield Change(
        "donate",
        f"Try donating {'the arguments' if is_equinox else listing(list(names))}: "
        "the program returns arrays of the same shape, and holds both old and new.",
        f"If you no longer need the old, {how}.",
        shrink(life for life in evidence.at_peak if id(life.buffer) in outputs),
    )


def _shard(evidence: Evidence) -> Iterator[Change]:
    """Splitting weights costs traffic, so it is advised only once half the capacity is in use."""
    profile = evidence.profile
    is_half_full = 2 * evidence.total_bytes > evidence.limit_bytes
    if not profile.hlo_proto or not (is_half_full or profile.fits is False):
        return
    copies = argument_copies(profile.hlo_proto, evidence.devices)
    repeated = [life.buffer for life in evidence.at_peak if copies.get(life.buffer.op.name, 1) > 1]
    states = {id(life.buffer) for life in evidence.with_role("optimizer state")}
    # Where only the state is split, every core still gathers the update of all the parameters.
    whole_update = max(0, total(evidence.trained) - total(evidence.with_role("gradients")))
    choices: list[tuple[Kind, str, list[Buffer], str]] = [
        ("reshard", "the arguments", repeated, "such arrays"),
        (
            "shard_optimizer",
            "only the optimizer state",
            [buffer for buffer in repeated if id(buffer) in states],
            "the state, in the step's arguments and results",
        ),
    ]
    for kind, what, buffers, whose in choices:
        if not buffers:
            continue
        n = copies[buffers[0].op.name]
        shares: dict[int, float] = {}
        for count in {copies[buffer.op.name] for buffer in buffers}:
            alike = (buffer for buffer in buffers if copies[buffer.op.name] == count)
            shares |= shrink(_with_new_values(evidence, alike), 1 / count)
        yield Change(
            kind,
            f"Try sharding {what}: {n} cores each hold the same {size(total(buffers))}, such as "
            f"{named(buffers[0])}.",
            f"Name more mesh axes in the PartitionSpec of {whose}, so that each core holds its "
            "own part.",
            shares,
            added_bytes=whole_update if kind == "shard_optimizer" else 0,
        )


def _factor_optimizer(evidence: Evidence) -> Iterator[Change]:
    state = [life.buffer for life in evidence.with_role("optimizer state") if len(life.dims) > 1]
    if not evidence.is_tight or not total(state) >= 0.9 * total(evidence.trained) > 0:
        return
    # Adam's update is fused with each gradient. A factored one needs the whole gradient first.
    added = max(0, state[0].bytes - total(evidence.with_role("gradients")))
    moments = 2 * total(evidence.trained)  # the rest, such as an average of the weights, stays
    yield Change(
        "factored_optimizer",
        f"Try an optimizer with less state: it takes {size(total(state))}, for "
        f"{size(total(evidence.trained))} of parameters.",
        "`optax.adafactor(learning_rate)` keeps a row and a column for each matrix."
        + ("" if evidence.devices > 1 else " With more devices, you could shard the state."),
        shrink(_with_new_values(evidence, state), max(0, 1 - moments / total(state))),
        "it is another optimizer, so the results change, and its settings need tuning.",
        added,
    )


def _waste(buffer: Buffer) -> int:
    """What tiles add to a buffer, where that is a quarter or more. Wider values are not that."""
    shape, values = buffer.shape, buffer.unpadded_bytes
    if shape and shape.element_bits > shape.dtype_bits >= 8:
        values = values * shape.element_bits // shape.dtype_bits
    return buffer.bytes - values if 4 * (buffer.bytes - values) >= values > 0 else 0


def _padded_axes(shape: Shape | None) -> tuple[str, str]:
    """Which axes grow, and what to do about the one that grows the most."""
    pairs = enumerate(zip(shape.dims, shape.padded_dims, strict=True)) if shape else ()
    grown = sorted(((i, n, to) for i, (n, to) in pairs if to > n), key=lambda a: a[1] / a[2])
    if not grown:
        return "", "Look for arrays with a short last axis, and merge it with another."
    axis, length, padded = grown[0]
    said = listing([f"axis {i} from {n} to {to}" for i, n, to in grown])
    action = f"Merge axis {axis} with another by a reshape." if length > 1 else f"Drop axis {axis}."
    use = f"A length of {padded} would put the padding to use, but would free none of it."
    return f" and so pads {said}", f"{action} {use}"


def layout(evidence: Evidence) -> Iterator[Change]:
    worst = max(evidence.at_peak, key=lambda life: _waste(life.buffer), default=None)
    if not worst or not _waste(buffer := worst.buffer):
        return
    what = f"{named(buffer)}{evidence.place(worst)} takes {size(buffer.bytes)} for"
    what += f" {size(buffer.unpadded_bytes)} of values"
    axes, action = _padded_axes(buffer.shape)
    yield Change(
        "layout",
        f"Try another layout: {what}, because a TPU stores arrays in whole tiles{axes}.",
        action,
        {
            id(life.chain): 1 - waste / life.bytes
            for life in evidence.lifetimes
            if (waste := min(map(_waste, life.chain)))
        },
        "changing a length changes the results, unless what is added is masked.",
    )


RULES = (_donate, layout, _shard, _factor_optimizer)
