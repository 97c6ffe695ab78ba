"""A message about memory, in any of its forms and whole or in part, to a Profile with no curve.

A text is cut into reports at each headline. Every report is searched for the same `_FIGURES`, and
its headline says only what kind of failure it is.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from tpumem.formats import devices, oom_notes
from tpumem.formats.oom_entries import (
    first_number,
    listed_ops,
    read_entries,
    read_op,
    read_rows,
    shape_in,
)
from tpumem.formats.oom_notes import Framework
from tpumem.formats.pasted import SPACES, pattern, printed_bytes, unmangle
from tpumem.formats.shapes import with_tiles
from tpumem.model import HBM, Buffer, Device, KiB, Profile, listing, printed_size

# Each pattern's one group is the figure. The first pattern that is found gives it.
_FIGURES = {
    "used": (
        r"(?-i:Used) (SIZE) of SIZE",
        r"(?:memory required[^()]{0,80}|temporaries )\((SIZE)\)|\((SIZE)\) exceeds available",
        r"Requires (SIZE), has",
        r"allocation with size (SIZE)",
        r"Allocation \(size=(COUNT)\)",
        r"total allocation: (SIZE)",
        r"only reduced to SIZE \((COUNT) bytes|only reduced to (SIZE)",
        r"input/output arguments \((COUNT)\)",
        r"Total bytes(?: used)?: (COUNT) \(",
    ),
    "limit": (
        r"(?-i:Used) SIZE of (SIZE)|of (SIZE) (?:SPACE)",
        r"available HBM \((SIZE)|has (SIZE) available|available bytes: (SIZE)",
        r"and limit (SIZE)",
        r"exceed memory \(size=(COUNT)\)",
        r"HBM capacity (SIZE):",
        r"use below SIZE \((COUNT) bytes|use below (SIZE)",
        r"base limit \((COUNT)\)",
        r"requested COUNT, available: (COUNT)",
    ),
    "over": (r"Exceeded (?:SPACE) capacity by (SIZE)|scoped (?:SPACE) limit by (SIZE)",),
    "total": (r"Total hbm usage >= (SIZE)",),
    "reserved": (r"reserved:? (SIZE)(?! reservable|eak)",),  # the P of "PeakReserved" is no unit
    "allocated": (r"Currently allocated: (SIZE)",),
    "program": (r"program (SIZE)|Program (?:hbm )?requirement:? (SIZE)",),
    "arguments": (
        r"arguments (SIZE)|parameter allocation: (SIZE)|argument_size_in_bytes=(COUNT)[,)]",
    ),
    "outputs": (
        r"Output size (SIZE)|live_out allocation: (SIZE)|output_size_in_bytes=(COUNT)[,)]",
    ),
    "aliased": (r"shares (SIZE) with|alias_size_in_bytes=(COUNT)[,)]",),
    "temporaries": (
        r"HLO temp (SIZE)|temp allocation: (SIZE)|(?<!host_)temp_size_in_bytes=(COUNT)[,)]",
    ),
    "constants": (r"constant allocation: (SIZE)|global (SIZE)",),
    "code": (r"generated_code_size_in_bytes=(COUNT)[,)]",),
    "unpadded": (r"Unpadded \((SIZE)\)",),
    "padded": (r"(?<!un)Padded \((SIZE)\)",),
    "fragmentation": (r"fragmentation \((SIZE)\)|temp fragmentation: (SIZE)",),
    "tensorcore": (r"(?:TensorCore|TC) Hbm usage:? (SIZE)",),
    "sparsecore": (r"(?:SparseCore|SC) Hbm usage:? (SIZE)",),
    "before": (r"down from SIZE \((COUNT) bytes",),
    "wanted": (
        r"(?:to alloc(?:ate)?|allocating) (COUNT) bytes",
        r"(?:exceeded: requested|host memory of size:) (COUNT)",
        r"(?:to allocate|to reserve|allocating|request for) (SIZE)",
    ),
    "free": (r"There are (SIZE) free|Free memory/Total memory: (COUNT)/",),
    "reservable": (r"(SIZE) reservable",),
    "contiguous": (r"contiguous region of free memory is (SIZE)",),
}
_SPACE = pattern(
    r"(?:memory space|space =|of SIZE|Exceeded|scoped|Total|Program|allocations in) (SPACE)"
)
_MODULE = pattern(
    r"HLO module: ([\w<>-]+)|while running replica.{0,80}?\b(jit_\w+)|program '([\w<>-]+)"
)
_PHRASES = pattern(  # those that mark a piece of text as part of a message
    r"(?:Total (?:SPACE) usage >=|Program (?:SPACE) requirement|(?:SPACE) (?:capacity|limit) by"
    r"|available HBM \(|available bytes:|(?:parameter|temp|total) allocation:|possible. There are"
    r"|HLO temporaries \(|Requires SIZE, has) SIZE|HLO temp SIZE \(|SIZE reservable"
    r"|Unpadded \(SIZE\) Padded \(SIZE|Used \d+\.\d\d[GT] of \d+\.\d\dG\b"
)
_SIGNS = (
    "out of memory",
    "xla label",
    "would exceed memory",
    "scoped allocation",
    "that was not possible",
    "failed to alloc",
    "allocate pinned host memory",
    "shared memory size limit",
    "oom when allocating",
    "hbm usage",
    "available hbm",
    "hbm capacity",
    "aborting compilation early",
    "reduce memory use below",
    "exceeds the base limit",
)
_WEAK_SIGNS = ("involuntary full remat", "temp_size_in_bytes", "total bytes")

_ERROR = Profile("unknown", out_of_memory=True, origin="error message")
_WARNING = Profile("unknown", origin="compiler warning")
_USAGE = Profile("unknown", origin="memory usage report")


@dataclass(frozen=True)
class _Report:
    """`text` runs from a headline to the next, and `lead` is a little of what comes before."""

    text: str
    lead: str
    framework: Framework
    is_on_host: bool  # whether every allocator that the whole text names is the host's

    @cached_property
    def figures(self) -> dict[str, int]:
        found = {name: self._figure(forms) for name, forms in _FIGURES.items()}
        figures = {name: n for name, n in found.items() if n is not None}
        padded, unpadded = figures.pop("padded", 0), figures.pop("unpadded", 0)
        if padded > unpadded > 0:
            figures["padding"] = padded - unpadded
            figures.setdefault("temporaries", padded)
        elif not padded and (share := self.says(r"HLO temp SIZE \((\d\d?\.\d)% utilization")):
            held = figures["temporaries"] - figures.get("fragmentation", 0)
            figures["padding"] = round(held * (1 - float(share[1]) / 100))
        if "tensorcore" in figures and "sparsecore" in figures:
            figures["used"] = figures["tensorcore"] + figures["sparsecore"]
        return figures

    def _figure(self, forms: tuple[str, ...]) -> int | None:
        for form in forms:
            if found := pattern(form).search(self.text):
                printed = printed_bytes(found[found.lastindex or 0] + "B")  # a COUNT has no unit
                return printed[0] if printed else None
        return None

    def says(self, words: str) -> re.Match[str] | None:
        return pattern(words).search(self.text)

    def profile(self, blank: Profile, *notes: str, **fields: Any) -> Profile:
        """`blank` with the report's figures, and `notes` before those that all reports get."""
        figures, device = self.figures, fields.get("device")
        can_compile = self.framework is oom_notes.JAX and not (device and "TPU" not in device.name)
        known: dict[str, Any] = {
            "figures": tuple(figures.items()),
            "peak_bytes": figures.get("used", figures.get("total")),
            "temp_bytes": figures.get("temporaries"),
            "notes": (*notes, *oom_notes.totals(figures), oom_notes.no_curve(can_compile)),
        }
        return replace(blank, **(known | fields))

    def device(self, otherwise: Device | None) -> Device | None:
        limit = self.figures.get("limit")
        return devices.tpu_with(limit) if limit else otherwise


_Reader = Callable[[_Report], Profile | None]


def _on_chip(report: _Report, space: str, buffers: tuple[Buffer, ...]) -> Profile:
    wanted, at = report.figures.get("used"), report.says("allocating on stack for")
    if not buffers and wanted and at:
        label = report.text[at.end() :]
        op = read_op(label, "", shape_in(label.partition("=")[2]), "scoped allocation")
        buffers = (Buffer(op.name, None, wanted, wanted, op, memory_space=SPACES[space]),)
    notes = tuple(oom_notes.on_chip(space, report.figures, buffers, report.text))
    if not buffers and (ops := listed_ops(report.text)):
        notes += (f"The message lists {listing(ops, most=3)}, and gives no sizes.",)
    return replace(_ERROR, buffers=buffers, device=devices.TPU, notes=notes)


def _space(report: _Report) -> str:
    """The first memory that the report names. Without a name, a list of scoped entries is VMEM."""
    if named := _SPACE.search(report.text):
        return named[1].lower()
    kinds = {kind.lower() for kind in pattern(r"Allocation type: (\w{3})").findall(report.text)}
    return "vmem" if kinds == {"sco"} or report.says("Scoped allocation with") else "hbm"


def _compile_time(report: _Report) -> Profile:
    space, figures = _space(report), report.figures
    listed = read_entries(report.text, SPACES[space], True)
    buffers = tuple(buffer for buffer in listed if buffer.memory_space == SPACES[space])
    if space != "hbm":
        return _on_chip(report, space, buffers)
    notes: tuple[str, ...] = ()
    if report.says(r"temporaries \("):
        notes += ('What this message calls "HLO temporaries" includes the arguments and outputs.',)
    if report.says("Aborting compilation early|Requires SIZE, has"):
        notes += (
            "The compiler stopped early, so the figure is its estimate. One so far over the limit "
            "often means that a large array is whole on every device: check the shardings.",
        )
    if "tensorcore" in figures and "sparsecore" in figures:
        notes += (oom_notes.sparse_core(figures),)
    profile = report.profile(_ERROR, *notes, buffers=buffers, device=report.device(devices.TPU))
    if profile.peak_bytes is None and {"program", "arguments"} <= figures.keys():
        return replace(profile, peak_bytes=figures["program"] + figures["arguments"])
    return profile


def _one_buffer(report: _Report) -> Profile:
    wanted, limit, space = report.figures["used"], report.figures.get("limit"), _space(report)
    printed = report.says("shape = '([^']*)'")
    shape = shape_in(printed[1]) if printed else None
    shape = with_tiles(shape) if shape and with_tiles(shape).bytes == wanted else shape
    named = report.says(r"tag = 'output of ([\w.-]+)|\] :: %?([\w.-]*\d)")
    op = read_op("", "", shape, named[1] or named[2] if named else "allocation")
    unpadded = min(shape.unpadded_bytes, wanted) if shape else wanted
    buffers = (Buffer(op.name, shape, wanted, unpadded, op, memory_space=SPACES[space]),)
    if space != "hbm":
        return _on_chip(report, space, buffers)
    note = (
        f"One buffer of {printed_size(wanted)} is larger than the whole memory"
        f"{f' of {printed_size(limit)}' if limit else ''}. The compiler stopped there, so the "
        "program's peak is unknown, and at least that."
    )
    device = replace(devices.TPU, capacity_bytes=limit)
    return report.profile(_ERROR, note, buffers=buffers, device=device, peak_bytes=None)


def _run_time(report: _Report) -> Profile:
    loading = "Error loading program|ProgramAllocationFailure|to reserve|reservable"
    is_program = bool(pattern(loading).search(report.lead + report.text[:200]))
    notes = oom_notes.run_time(report.figures, is_program, report.framework)
    buffers = tuple(read_entries(report.text, HBM, True))
    return report.profile(
        _ERROR,
        *notes,
        buffers=buffers,
        device=report.device(None),
        peak_bytes=report.figures.get("total"),
    )


def _pinned_host(report: _Report) -> Profile:
    note = oom_notes.pinned_host(report.figures)
    return replace(_ERROR, figures=tuple(report.figures.items()), notes=(note,))


def _shared_memory(report: _Report) -> Profile:
    return replace(_ERROR, device=devices.GPU, notes=(oom_notes.shared_memory(report.figures),))


def _optional_request(report: _Report) -> Profile:
    return replace(_WARNING, notes=(oom_notes.optional_request(report.figures),))


def _not_tpu(report: _Report) -> Profile:
    if report.is_on_host:
        return _pinned_host(report)
    is_cpu = report.says("^Out of memory allocating|by allocator (?:mkl)?cpu")
    device = devices.CPU if is_cpu else devices.GPU
    notes = oom_notes.not_tpu(device.name, report.figures, report.framework)
    buffers = tuple(read_entries(report.text, HBM, False))
    peak = report.figures.get("used") if report.says("total allocation:") else None
    return report.profile(_ERROR, *notes, buffers=buffers, device=device, peak_bytes=peak)


def _limit_warning(report: _Report) -> Profile:
    is_arguments = report.says("^(?:The byte size of )?input/output")
    device = Device("GPU" if is_arguments else "GPU or TPU", "", None, report.figures.get("limit"))
    if is_arguments:
        return report.profile(_WARNING, oom_notes.input_output(report.figures), device=device)
    notes = oom_notes.rematerialization(report.figures), oom_notes.excess(report.figures)
    return report.profile(_WARNING, *notes, device=device)


def _resharding(report: _Report) -> Profile:
    shardings = report.says(r"from sharding (\{.{1,200}?\}) to (\{.{1,200}?\}) (?:without|effic)")
    found = report.says(r"HLO operation:? (%?[\w.-]+ = (.{0,2000}))")
    shape = shape_in(found[2]) if found else None
    op = read_op(found[1] if found else "", "", shape, "")
    place = f", at {op.source.brief}," if op.source and not op.source.is_library else ""
    note = oom_notes.resharding(op.name, shape, shardings.groups() if shardings else (), place)
    return replace(_WARNING, notes=(note,))


def _memory_analysis(report: _Report) -> Profile:
    figures, peak = report.figures, None
    if {"arguments", "outputs", "temporaries"} <= figures.keys():
        held = figures["arguments"] + max(0, figures["outputs"] - figures.get("aliased", 0))
        peak = held + figures["temporaries"]
    return report.profile(Profile("unknown", origin="memory analysis"), peak_bytes=peak)


def _usage_report(report: _Report) -> Profile | None:
    if pattern(r"\(color=[1-9]\d?\) $").search(report.lead):
        return None  # of another memory than the device's own
    rows, total = list(read_rows(report.text)), report.figures["used"]
    held = accumulate(row.bytes for row in rows)  # rows may overlap, and then pass the total
    buffers = tuple(row for row, n in zip(rows, held, strict=True) if n <= 1.001 * total)
    note = (
        "Each buffer is a place in memory that arrays use in turn, shown by its largest shape. "
        "Some may be arguments or outputs, though all are counted as temporaries."
    )
    return report.profile(_USAGE, note, buffers=buffers)


def _fragment(report: _Report) -> Profile | None:
    """Text with no headline, which counts if it has a list's entries or a phrase of a message."""
    if report.says(r"Buffer \d+: Size:|Size: [\d.]+[KMG]iB|(?:parameter|temp|total) allocation:"):
        profile = _not_tpu(report)
    elif report.says("That was not possible. There are SIZE|SIZE reservable"):
        profile = _run_time(report)
    else:
        profile = _compile_time(report)
    if not profile.buffers and not _PHRASES.search(report.text):
        return None
    is_tail = profile.buffers and first_number(report.text) > 1
    note = f"The start of the message is missing{', with its largest buffers' if is_tail else ''}."
    return replace(profile, notes=(note, *profile.notes))


@dataclass(frozen=True)
class _Form:
    """Within `follows` characters of a headline with the same reader, it continues that report."""

    headline: str
    read: _Reader
    follows: int = 0


_FORMS = (
    _Form("Ran out of memory (?:in memory space (?:SPACE)|on HBM)", _compile_time),
    _Form("Used SIZE of SIZE (?:SPACE)", _compile_time, follows=200),
    _Form("Scoped allocation with size", _compile_time, follows=20_000),
    _Form("Aborting compilation early|(?:TensorCore|TC) Hbm usage:? SIZE", _compile_time),
    _Form(r"Allocation \(size=COUNT\) would exceed memory", _one_buffer),
    _Form("Attempting to (?:allocate|reserve) SIZE|Failed to allocate request for SIZE", _run_time),
    _Form("Out of memory (?:while trying to allocate|allocating) (?:COUNT bytes|SIZE)", _not_tpu),
    _Form("ran out of memory trying to allocate (?!SIZE with freed_by)SIZE", _not_tpu),
    _Form("ran out of memory trying to allocate SIZE with freed_by", _optional_request),
    _Form("OOM when allocating tensor|Async failed to allocate COUNT bytes", _not_tpu),
    _Form("failed to alloc COUNT bytes on host", _pinned_host),
    _Form("could not allocate pinned host memory", _pinned_host, follows=400),
    _Form("Shared memory size limit exceeded: requested COUNT", _shared_memory),
    _Form(r"failed to allocate SIZE \(COUNT bytes\) from device", _not_tpu),
    _Form("BufferAssignment OOM Debugging", _not_tpu, follows=200),
    _Form(r"reduce memory use below -?SIZE|input/output arguments \(COUNT\)", _limit_warning),
    _Form("Involuntary full rematerialization", _resharding),
    _Form(r"CompiledMemoryStats\(", _memory_analysis),
    _Form(r"Total bytes(?: used)?: COUNT \(SIZE\)", _usage_report),
)
_LEAD = 150  # characters


def _reports(text: str, framework: Framework) -> list[tuple[_Reader, _Report]]:
    found = [(head, form) for form in _FORMS for head in pattern(form.headline).finditer(text)]
    starts: list[tuple[int, _Reader]] = [(0, _fragment)]
    for head, form in sorted(found, key=lambda pair: pair[0].start()):
        start, read = starts[-1]
        if read is not form.read or head.start() - start >= form.follows:
            starts.append((head.start(), form.read))
    allocators = pattern(r"allocator \(?(\w*bfc)").findall(text)
    on_host = {"host" in name for name in allocators} == {True}
    return [
        (read, _Report(text[start:end], text[max(0, start - _LEAD) : start], framework, on_host))
        for (start, read), (end, _) in pairwise([*starts, (len(text), _fragment)])
    ]


def _module(text: str, profile: Profile) -> str:
    if named := _MODULE.search(text):
        return named[1] or named[2] or named[3]
    scopes = (re.match(r"(p?jit|pmap)\(([\w<>]+)\)", buffer.scope) for buffer in profile.buffers)
    return next((f"{scope[1]}_{scope[2]}" for scope in scopes if scope), profile.module)


def _excerpt(log: str) -> str:
    """Of a long log, the stretch around its last sign of an error."""
    if len(log) < 16 * KiB:
        return log
    lowered = log.lower()
    for signs in (_SIGNS, _WEAK_SIGNS):
        if (last := max(map(lowered.rfind, signs))) >= 0:
            return log[max(0, last - 256 * KiB) : last + 64 * KiB]
    return ""


def _fullness(profile: Profile) -> tuple[bool, int, bool, bool]:
    return (
        profile.out_of_memory,
        len(profile.buffers),
        bool(profile.peak_bytes),
        bool(profile.figures),
    )


def read_message(pasted: str) -> Profile | None:
    """The fullest report in `pasted`, the last of them if there is a tie; `None` if it has none.

    An error counts before a warning. Of the last warning of each kind, the first note is kept.
    """
    excerpt = _excerpt(pasted)
    text, framework = unmangle(excerpt), oom_notes.framework_of(excerpt)
    found = [(each, report) for read, report in _reports(text, framework) if (each := read(report))]
    if not found:
        return None
    profile, report = max(reversed(found), key=lambda each: _fullness(each[0]))
    for usage, _ in found:  # some errors end with such a report, in place of a list
        if usage.origin == _USAGE.origin and profile.peak_bytes and not profile.buffers:
            profile = replace(
                profile, buffers=usage.buffers, notes=(usage.notes[0], *profile.notes)
            )
    warnings = {
        r.text[:6].lower(): p for p, r in found if p.origin == _WARNING.origin
    }  # by headline
    notes = [*profile.notes, *(warning.notes[0] for warning in warnings.values())]
    peaks = {other.peak_bytes for other, _ in found if other.origin == profile.origin}
    if peaks - {None, profile.peak_bytes}:
        notes.append("The text holds different errors. This is the fullest, or else the last.")
    if any(b.shape and b.shape.tiles for b in profile.buffers) and not report.says(r":T\("):
        notes.append("The message prints no tiles. Those shown are assumed, and give its sizes.")
    return replace(
        profile,
        module=_module(report.lead + report.text, profile),
        notes=tuple(dict.fromkeys(notes)),
        framework=framework.name,
    )
