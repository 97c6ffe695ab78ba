"""`tpumem.diagnose`: why the peak is as high as it is, in sentences that need no HLO."""

import numbers
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tpumem.cost.collectives import Collective
from tpumem.diagnosis.activation_rules import is_undone
from tpumem.diagnosis.breakdown import break_down
from tpumem.diagnosis.composition import Composition, composition, printed_parts
from tpumem.diagnosis.evidence import Evidence, mesh_axes, named, spelled, where
from tpumem.diagnosis.lifetimes import Lifetime, Region
from tpumem.diagnosis.remedies import Remedy, advise
from tpumem.diagnosis.roles import slice_dims
from tpumem.diagnosis.spike import Spike, Tower, returns_to_peak, typical_bytes, writer
from tpumem.model import (
    Profile,
    Summary,
    TpumemError,
    an,
    counted,
    listing,
    printable,
    printed_size,
    require_profile,
    size,
)

_MENTION = 0.01  # of the peak; smaller parts are left to the data
_BIG = 0.1
_DOES = {
    "all-reduce": "adds up an array across cores",
    "all-gather": "gives every core the whole of a split array",
    "reduce-scatter": "adds up an array across cores and leaves each a part",
    "all-to-all": "splits an array over cores along another axis",
    "collective-permute": "sends an array from one core to another",
}
_REASONS = {
    "argument": ", an argument",
    "output": ", an output",
    "constant": ", a constant",
    "saved": ", saved for the backward pass",
    "loop": ", held by a loop",
    "waiting": "",
}
_NAMED_ROLES = ("parameters", "optimizer state", "gradients", "copies of weights")
_PASS_NAMES = {"forward": "forward pass", "backward": "backward pass", "update": "update"}


@dataclass(frozen=True, repr=False)
class Diagnosis(Summary):
    """Findings as data, and as the `sentences` that printing it shows.

    Attributes:
        over_bytes: how far over capacity the program is; 0 if it fits, None if that is unknown.
        spike: None for a flat profile, and for a source with no curve.
        lifetimes: the buffers at the peak, largest first, each with why it is alive.
        towers: the peak and the next high points, highest first.
        remedies: what to try, the largest estimated saving first.
    """

    fits: bool | None
    over_bytes: int | None
    spike: Spike | None
    composition: Composition
    lifetimes: tuple[Lifetime, ...]
    towers: tuple[Tower, ...]
    regions: tuple[Region, ...]
    collectives: tuple[Collective, ...]
    remedies: tuple[Remedy, ...]
    sentences: tuple[str, ...]


def diagnose(profile: Profile, budget: int | None = None) -> Diagnosis:
    """Explain a profile from any source. What the source lacks is said, and the rest is given.

    Near a `budget` in bytes, as near the capacity, the remedies include the more costly ones.
    """
    require_profile("diagnose", profile)
    if budget is not None and not (isinstance(budget, numbers.Real) and budget > 0):
        raise TpumemError(f"diagnose: budget is a number of bytes, not {budget!r}")
    return diagnosis_of(Evidence(profile, budget))


def diagnosis_of(evidence: Evidence) -> Diagnosis:
    profile, parts = evidence.profile, composition(evidence)
    changes, next_step = advise(evidence)
    said = [*_findings(evidence, parts), *map(str, changes), next_step, *profile.notes]
    return Diagnosis(
        fits=profile.fits,
        over_bytes=profile.over_bytes,
        spike=evidence.spike,
        composition=parts,
        lifetimes=tuple(evidence.reasoned),
        towers=evidence.towers,
        regions=evidence.regions,
        collectives=evidence.collectives,
        remedies=changes,
        sentences=tuple(printable(sentence) for sentence in said if sentence),
    )


def excess(profile: Profile) -> str | None:
    """How far over it is, in words. One buffer that does not fit gives only a lower bound."""
    figures = dict(profile.figures)
    if profile.message_kind == "one buffer" and "limit" in figures:
        return f"at least {printed_size(figures['used'] - figures['limit'])}"
    over = profile.over_bytes
    return (printed_size if figures else size)(over) if over else None


def verdict(profile: Profile) -> str:
    """Whether the program fits, or by how much it is over."""
    peak, capacity, device = profile.peak_bytes, profile.capacity_bytes, profile.device
    figures = dict(profile.figures)
    spell, over = printed_size if figures else size, excess(profile)
    refused = "The program ran out of memory" if profile.out_of_memory else ""
    if peak is None:
        start = f"{refused}{f' by {over}' if over else ''}, and the" if refused else "The"
        return f"{start} source does not give its peak."
    if profile.origin == "compiled" and device and not capacity:
        where = f"one device of a {device.name}, which has no capacity to hold it against"
        return f"The peak is {spell(peak)} on {where}."
    if not capacity or not device:
        unknown = f"The peak is {spell(peak)}. The source does not give the device's capacity."
        return f"{refused}. {unknown}" if refused else unknown
    part = f"one {'card' if device.platform == 'gpu' else 'core'} of {an(device.name)}"
    core = part if device.generation and device.count else "one device"
    if over:
        needs = f"it needs {spell(profile.needed_bytes or peak)}, which is {over} more than the"
        if profile.origin == "compiler warning" and capacity == figures.get("limit"):
            return f"XLA warns that the program may not fit: {needs} limit of {spell(capacity)}."
        beside = " beside the memory already in use" if "allocated" in figures else ""
        return f"The program does not fit{beside}: {needs} {spell(capacity)} on {core}."
    outcome = f"{refused}, although" if refused else "The program fits:"
    return f"{outcome} its peak is {spell(peak)} of the {spell(capacity)} on {core}."


def rematerialization(profile: Profile) -> str | None:
    """Near its capacity XLA trades time for memory, and the peak stops following the program."""
    if not profile.rematerialized or not profile.curve:
        return None
    return (
        f"XLA has rematerialized {counted(len(profile.rematerialized), 'op')} to squeeze the "
        "program in: it computes them again rather than keep their results. That costs time, and "
        "the peak may hide how much the program has grown."
    )


def outline(evidence: Evidence) -> str | None:
    """Whether the curve is spiky or flat."""
    spike, curve = evidence.spike, evidence.profile.curve
    if spike:
        at = f"s {spike.start} to {spike.end}" if spike.start < spike.end else f" {spike.start}"
        return (
            f"There is a spike at position{at} of the program's {len(curve)} ops: memory rises "
            f"from a typical {size(spike.typical_bytes)} to {size(spike.bytes)}."
        )
    if not curve:
        return None
    typical = typical_bytes(curve)
    if typical >= 0.9 * max(curve):
        return "There is no spike: memory stays near its peak for most of the program."
    ratio = max(curve) / max(typical, 1)
    return f"There is no spike: the peak is only {ratio:.1f}× the typical {size(typical)}."


def _findings(evidence: Evidence, parts: Composition) -> Iterator[str | None]:
    profile = evidence.profile
    yield verdict(profile)
    if profile.compiled_for and profile.device:
        yield (
            f"It was compiled for {an(profile.compiled_for)}, and its layouts and order would "
            f"differ if it were compiled for {an(profile.device.generation)}."
        )
    yield rematerialization(profile)
    if is_undone(evidence):
        yield (
            "As plain JAX calls it, the CPU's compiler undoes a checkpoint that is not in a loop. "
            '`tpumem.profile(step, *args, device="cpu")` keeps it, as an accelerator does.'
        )
    yield outline(evidence)
    yield from _buffers(evidence)
    yield _next_peak(evidence)
    yield _composition_sentence(evidence, parts)
    if found := evidence.coupling:
        mixes = f"An op{evidence.place(found.op)} {found.does}"
        yield f"{mixes}, so slices of the batch would give other results."
    yield " ".join(_regions(evidence.regions))
    yield _traffic(evidence)


def _buffers(evidence: Evidence) -> Iterator[str | None]:
    top, has_curve = evidence.culprit, bool(evidence.profile.curve)
    if top is None:
        return
    buffer, what = top.buffer, "buffer" if top == evidence.at_peak[0] else "temporary"
    subject = f"The largest {what} {'at the peak' if has_curve else 'listed'}"
    subject = "The spike's main buffer" if evidence.spike else subject
    place = evidence.place(top) if top.is_temporary else ""
    text = buffer.source.text if buffer.source and where(buffer) else ""
    yield (
        f"{subject} is {buffer.label}, "
        f"{f'{spelled(buffer.shape)}, ' if buffer.shape else ''}{size(buffer.bytes)}"
        f"{place and ', made'}{place}{f': {text}' if text else '.'}"
    )
    yield _what_it_is(evidence, top)
    if collective := writer(buffer, evidence.collectives):
        yield f"It is the result of {_collective(collective)}."
    if not has_curve:  # the buffers of a list need not be alive at once
        return
    yield _why_alive(top)
    others = [life for life in evidence.reasoned if life.chain is not top.chain]
    twins = sum(life.dims == top.dims and life.bytes == top.bytes for life in others)
    big = [life for life in others if life.bytes >= _BIG * evidence.total_bytes]
    if twins >= max(2, len(big)) and twins * top.bytes >= _BIG * evidence.total_bytes:
        yield f"Beside it stand {twins} more of the same shape, {size(twins * top.bytes)} in all."
    elif big:
        beside = [f"{named(x.buffer)}, {size(x.bytes)}{_REASONS[x.reason]}" for x in big[:3]]
        yield f"Beside it {'stands' if len(big) == 1 else 'stand'} {'; '.join(beside)}."


def _what_it_is(evidence: Evidence, life: Lifetime) -> str | None:
    """Its role, or for an activation what its axes count, as far as anything tells."""
    roles = evidence.roles
    if original := roles.original(life):
        return f"It is a copy of {named(original)}."
    if not roles.is_activation(life):
        role = roles.of(life)
        return f"It counts under {role}." if role in _NAMED_ROLES else None
    said = []
    if life.stacked:
        meaning = evidence.trips_meaning(life.loop) if life.loop else ""
        said.append(f"the {life.dims[0]} counts a loop's trips{meaning}")
    dims = slice_dims(life)
    has_batch = roles.has_batch(life)
    if roles.batch_input and has_batch:
        what = f"{roles.batch} is" if roles.batch in dims else f"{dims[0]} counts the tokens of"
        said.append(f"{what} the batch, as in {named(roles.batch_input)}")
    # Without the batch beside it, the inputs may have time first, and this is then the batch.
    if roles.sequence in dims and roles.sequence != roles.batch and (has_batch or roles.batch == 1):
        said.append(f"{roles.sequence} is the length of the sequence")
    return f"Of its axes, {'; '.join(said)}." if said else None


def _why_alive(life: Lifetime) -> str:
    if not life.is_temporary:
        return f"It is {_REASONS[life.reason].lstrip(', ')}, so it is in memory from start to end."
    made, until, user = f"written at position {life.start}", f"position {life.end}", life.last_user
    if life.stacked:
        made = f"filled by a loop, a slice on each of {life.dims[0]} trips,"
    elif again := listing([buffer.op.name for buffer in life.chain[1:]], most=3):
        made += f" by {life.producer.name}, overwritten in place by {again},"
    if life.reason == "saved":
        until += f", because the backward pass reads it{f' ({user.name})' if user else ''}"
    elif life.reason == "loop":
        until += ", because every trip of a loop uses it"
    elif user:
        until = f"{user.name} reads it at {until}"
    return f"It is {made} and kept until {until}."


def _collective(collective: Collective) -> str:
    kind, groups = collective.kind, collective.groups
    text = _kind(collective)
    text += f", which {_DOES[kind]}" if kind in _DOES else ""
    if not groups:
        return text
    if sum(map(len, groups)) <= 16:
        text += f". The groups of cores are {collective.listed}"
    else:
        text += f". It runs in {counted(len(groups), 'group')} of {len(groups[0])} cores"
    text += f", also written {collective.iota}" if collective.iota else ""
    return text + _along(collective)


def _kind(collective: Collective) -> str:
    article = "an" if collective.kind.startswith("a") else "a"
    return f"{article} {collective.kind} ({collective.old_name} in old profiles)"


def _along(collective: Collective) -> str:
    return f", along {mesh_axes(collective.mesh_axes)}" if collective.mesh_axes else ""


def _next_peak(evidence: Evidence) -> str | None:
    if evidence.spike is None:
        return None
    if again := [str(at) for at in returns_to_peak(evidence.profile.curve, evidence.towers[0])]:
        places = f"position{'s' if again[1:] else ''} {listing(again)}"
        return f"Memory falls and then comes back to the same height, at {places}."
    if len(evidence.towers) == 1:
        return "There is no second peak behind it."
    tower = evidence.towers[1]
    if evidence.spike.lifetime.start <= tower.position <= evidence.spike.lifetime.end:
        height = f"{size(tower.bytes)} at position {tower.position}"
        return f"The same buffer is part of the next peak, of {height}."
    brief = [life for life in tower.lifetimes if tower.start <= life.start or life.end <= tower.end]
    known = brief and evidence.profile.has_program
    cause = f", with {named(brief[0].buffer)}{where(brief[0].buffer, ' from ')}" if known else ""
    return f"The next peak behind it is {size(tower.bytes)}, at position {tower.position}{cause}."


def _composition_sentence(evidence: Evidence, parts: Composition) -> str | None:
    profile, peak = evidence.profile, evidence.total_bytes
    least = _MENTION * peak
    if printed := printed_parts(profile):
        ranked = Counter(printed).most_common()
        said = [f"{n / peak:.0%} {what}" for what, n in ranked if n >= least]
        text = f"By the message's totals, the peak is {listing(said, most=5)}."
    else:
        roles = {role: n for role, n in break_down(evidence).roles.items() if n >= least}
        if not roles.keys() - {"unplaced"}:
            return None
        said = [f"{size(n)} {'' if r == 'unplaced' else 'of '}{r}" for r, n in roles.items()]
        text = f"The peak is made of {listing(said, most=len(said))}."
    if parts.padding >= least:
        text += f" Padding is {size(parts.padding)} of that, or {parts.padding / peak:.0%}."
    if parts.fragmentation > least:
        text += f" Gaps between buffers (fragmentation) add {size(parts.fragmentation)}."
    return text if said else None


def _regions(regions: tuple[Region, ...]) -> Iterator[str]:
    passes = [f"{_PASS_NAMES[r.kind]} {r.start} to {r.end}" for r in regions if r.kind != "loop"]
    loops = [
        f"{r.start} to {r.end}{f' ({r.trips} trips)' if r.trips else ''}"
        for r in regions
        if r.kind == "loop"
    ]
    if passes:
        yield f"By position: {listing(passes)}."
    if loops:
        yield f"{'Loops cover' if loops[1:] else 'A loop covers'} positions {listing(loops)}."


def _traffic(evidence: Evidence) -> str | None:
    found = evidence.collectives
    if not found or not evidence.profile.has_program:
        return None
    largest = max(found, key=lambda collective: collective.total_bytes)
    total = size(sum(collective.total_bytes for collective in found))
    told = evidence.culprit is not None and evidence.culprit.buffer.op.name == largest.op.name
    which = f"{_kind(largest)}{where(largest.op, ' at ')}{_along(largest)}"
    which = f"the {largest.kind} above" if told else which
    share = "All of it" if len(found) == 1 else f"The largest share, {size(largest.total_bytes)},"
    return (
        f"Collectives, the ops that move data between cores, deliver {total} to each core in one "
        f"run. {share} is from {which}."
    )
