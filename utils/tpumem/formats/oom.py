"""An out-of-memory message, in any of its forms, to a Profile with no curve.

There are three steps: undo what pasting did to the text, find where each report in it starts, and
read that report's totals and the buffers that it lists.
"""

import html
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from tpumem.formats import devices
from tpumem.formats.shapes import with_tiles
from tpumem.hlo.program import collective_of
from tpumem.hlo.replica_groups import read_groups, write_groups
from tpumem.hlo.schema import HloProto
from tpumem.hlo.text import SHAPE_START, operand_names, read_shape_at, split_call, write_metadata
from tpumem.model import HBM, Buffer, BufferKind, FormatError, KiB, Op, Profile, Shape, Source, size

_COLOURS = re.compile(r"(?:\x1b|\\x1b|\\u001b|\ufffd)?\[[0-9;]{1,20}m|\x1b\[[0-9;]*[A-Za-z]")
_MARKUP = re.compile(r"`|\*\*|</?(?:pre|code|b|p|details|summary)>|[\ufeff\u200b\u00ad\x00]")
_ESCAPED = re.compile(r"""\\{1,8}([-._*\[\]()<>#=%{}"'/])""")
_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019\ufffd", "\"\"'' ")
_QUOTED_OR_BREAK = re.compile(r'(op_name="[^"\n]{0,2000}")|\\{1,8}[nrt]|<br ?/?>')
_LOG_PREFIX = re.compile(
    r"""^(?:[ \t]*(?:
        >(?!=) | \#(?=\s) | \|
        | \[?\d{4}-\d\d-\d\d[T\ ][\d:.,]+Z?\]?:?        # a time
        | [IWEF]\d{4}\ [\d:.]+(?:\ +\d+)?\ \S+:\d+\]    # glog
        | [IWEF](?:\ +\d+)?\ \S+:\d+\]                  # TensorFlow
        | \([\w.]+\ pid=[^)\n]*\) | \[[A-Za-z][\w\ .:-]*\]:?(?=\s)  # a worker
    ))+""",
    re.X | re.M,
)
# What starts a line of a report, so that whatever comes before it is a prefix.
_LINE_START = re.compile(
    r"^(.{0,200}?)[ \t]*(?:(?:\d+\\?\. )?Size:|Operator:|Shape:|Unpadded size:|XLA [Ll]abel:"
    r"|Allocation type:|Buffer \d+:|Entry Parameter|Total hbm usage|={20})",
    re.M,
)

SPACES = {"hbm": HBM, "vmem": 1, "sflag": 2, "cmem": 3, "host": 5, "smem": 6}
_SIZE = r"\d{1,20}(?:[.,]\d{1,3})? ?(?:[KMGTP](?:i?B)?|B)"

_BLANK = Profile("unknown", out_of_memory=True, origin="error message")
_NO_CURVE = (
    "An error message has no curve and no lifetimes. For those, compile the same function with "
    "tpumem.profile, which works on a program that does not fit and needs no TPU."
)
_SIGNS = (
    "out of memory",
    "xla label",
    "would exceed memory",
    "scoped allocation",
    "that was not possible",
    "failed to allocate request",
)

_Reader = Callable[[re.Match[str], str], Profile]


def _without_own_prefix(text: str) -> str:
    """Remove a prefix of an unknown form, which differs from line to line only in its numbers."""
    forms = Counter(
        r"\d+".join(
            r"\s*".join(map(re.escape, re.split(r"\s+", p))) for p in re.split(r"\d+", lead)
        )
        for lead in _LINE_START.findall(text)
    )
    if not forms:
        return text
    form, count = forms.most_common(1)[0]
    is_prefix = form and count > max(1, forms.total() // 2)
    return re.sub(f"^{form}", "", text, flags=re.M) if is_prefix else text


def unmangle(text: str) -> str:
    """The message as one line, with nothing where its line breaks were.

    A break may have been put inside a word or in place of a space, and which is unknown.
    So patterns for the result must take every space as optional.
    """
    text = html.unescape(_COLOURS.sub("", text))
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", text).translate(_QUOTES))
    text = _ESCAPED.sub(r"\1", text)
    if re.search(r"\\n(?:\\n| +(?:Shape|Unpadded|XLA|Allocation)|\\t)|<br", text):  # a repr or JSON
        text = _QUOTED_OR_BREAK.sub(lambda found: found[1] or "\n", text)
    text = _LOG_PREFIX.sub("", _without_own_prefix(text))
    return "".join(" ".join(line.split()) for line in text.splitlines())


def _pattern(words: str) -> re.Pattern[str]:
    """A pattern for unmangled text: spaces are optional, and SIZE stands for `11.60G`."""
    words = words.replace(" ", r"\s?").replace("SIZE", _SIZE).replace("SPACE", "|".join(SPACES))
    return re.compile(words, re.I)


_KEYS = _pattern(
    r"(Unpadded size|Extra memory due to padding|Size|Operator|Entry Parameter Subshape"
    r"|Shape|XLA label|Allocation type):|(Largest program allocations in)|(={10,})"
)


def _printed_bytes(text: str) -> tuple[int, float] | None:
    """The size that `text` starts with, and how far rounding may have moved it."""
    found = re.match(r"\s?(\d{1,20})(?:[.,](\d{1,3}))? ?([BKMGTP])", text.upper())
    if not found:
        return None
    unit, decimals = 1024 ** "BKMGTP".index(found[3]), found[2] or ""
    step = unit / 10 ** len(decimals)
    return round(int(found[1] + decimals) * step), step * 0.51


def _exact(printed: str, *candidates: int) -> int | None:
    """Sizes are printed to three or four figures. Prefer an exact one that rounds to the same."""
    rough = _printed_bytes(printed)
    if rough is None:
        return next(iter(candidates), None)
    return next((n for n in candidates if abs(n - rough[0]) <= rough[1]), rough[0])


def _shape_in(text: str) -> Shape | None:
    """The shape that `text` starts with, unless it was cut off."""
    with suppress(FormatError):
        return read_shape_at(text.replace(" ", ""))[0]
    return None


def _read_op(label: str, operator: str, shape: Shape | None, fallback: str) -> Op:
    """From `name = shape opcode(operands), ...`, where a GPU prints only the opcode."""
    instruction = HloProto().module.computations.add().instructions.add()
    write_metadata(instruction.metadata, f"{operator} {label}")
    name, opcode, inside, groups = fallback, "", "", None
    if named := re.match(r"\s?%?([\w.-]+) ?= ?", label):
        name, call = named[1], label[named.end() :]
        with suppress(ValueError, LookupError, ZeroDivisionError):  # old labels are cut off
            opcode, inside, attributes = split_call(
                call[read_shape_at(call)[1] :] if SHAPE_START.match(call) else call
            )
            write_groups(instruction, attributes)
            groups = read_groups(instruction)
    elif re.fullmatch(r"[a-z][a-z-]*", label.strip()):
        opcode = label.strip()
    elif "constant" in label:
        opcode = "constant"
    at = instruction.metadata
    return Op(
        name,
        opcode,
        shape,
        operands=tuple(operand_names(inside)),
        scope=re.sub(r"\\+n\s*", " ", at.op_name),
        stack=(Source(at.source_file, at.source_line),) if at.source_file else (),
        collective=collective_of(opcode),
        replica_groups=groups,
    )


def _buffer(entry: dict[str, str], number: int, space: int, on_tpu: bool) -> Buffer | None:
    shape = _shape_in(entry.get("shape") or entry.get("entryparametersubshape", ""))
    if shape is None and not entry.keys() & {"xlalabel", "allocationtype", "operator"}:
        return None
    arrays = [] if shape is None or shape.dtype == "tuple" else [shape]
    if arrays and (on_tpu or arrays[0].layout):
        arrays.insert(0, with_tiles(arrays[0]))
    n_bytes = _exact(entry.get("size", ""), *(array.bytes for array in arrays))
    if n_bytes is None:
        return None
    shape = next((array for array in arrays if array.bytes == n_bytes), shape)
    unpadded = _exact(entry.get("unpaddedsize", ""), *(array.unpadded_bytes for array in arrays))
    op = _read_op(entry.get("xlalabel", ""), entry.get("operator", ""), shape, f"buffer {number}")
    kind: BufferKind = "temporary"
    if "entryparametersubshape" in entry or op.opcode == "parameter":
        kind = "argument"
    elif entry.get("allocationtype", "").strip().startswith("global"):
        kind = "constant"
    unpadded = min(n_bytes, unpadded or n_bytes)
    return Buffer(op.name, shape, n_bytes, unpadded, op, 0, 0, kind, space, storage=number)


def _entries(text: str, space: int) -> Iterator[tuple[dict[str, str], int]]:
    _, *parts = _KEYS.split(text)
    entry: dict[str, str] = {}
    for name, heading, rule, value in zip(*(parts[i::4] for i in range(4)), strict=True):
        key = (name or "").replace(" ", "").lower()
        if heading or rule or key == "size" or key in entry:
            yield entry, space
            entry = {}
        if heading:
            space = SPACES.get(re.split(r"\W", value.strip().lower())[0], space)
        elif key:
            entry[key] = value
    yield entry, space


def _repeats(buffer: Buffer, first: Buffer) -> bool:
    """A list runs from large to small, so meeting its first entry again starts a second copy."""
    return (buffer.bytes, buffer.shape, buffer.scope) == (first.bytes, first.shape, first.scope)


def _read_entries(text: str, space: int, on_tpu: bool) -> list[Buffer]:
    """The entries in unmangled text. They are in `space` until a heading says otherwise."""
    buffers: list[Buffer] = []
    for entry, listed_in in _entries(text, space):
        if buffer := _buffer(entry, len(buffers) + 1, listed_in, on_tpu):
            if buffers and buffer.bytes > buffers[-1].bytes and _repeats(buffer, buffers[0]):
                break
            buffers.append(buffer)
    return buffers


_MODULE = _pattern(
    r"HLO module: ([\w<>-]+)|while running replica.{0,80}?\b(jit_\w+)|program '(\w+)'"
)


def _size_after(words: str, text: str) -> int | None:
    found = _pattern(f"{words} (SIZE)").search(text)
    printed = _printed_bytes(found[1]) if found else None
    return printed[0] if printed else None


def _on_chip(space: str, wanted: int | None, limit: int | None) -> str:
    figures = f": {size(wanted)} wanted, of {size(limit)}" if wanted and limit else ""
    if space == "host":
        return f"This is not an HBM problem. What ran out is the host's memory{figures}."
    return (
        f"This is not an HBM problem. What ran out is {space.upper()}, a small memory on the "
        f"chip{figures}. Usually one kernel's blocks are too large: make them smaller. Freeing "
        "HBM will not help."
    )


def _totals(text: str, used: int | None, limit: int | None) -> list[str]:
    rows = {name: _size_after(name, text) for name in ("program", "arguments", "reserved")}
    notes = []
    if parts := ", ".join(f"{name} {size(n)}" for name, n in rows.items() if n is not None):
        notes.append(f"The message's totals: {parts}.")
    if rows["reserved"] and used and limit and used == _size_after("Total hbm usage >=", text):
        notes.append("In this older form, the total and the limit both include reserved memory.")
    if gaps := _size_after(r"fragmentation \(", text):
        notes.append(f"The total includes {size(gaps)} of fragmentation.")
    return notes


def _listed(head: re.Match[str], text: str) -> Profile:
    space = head["space"].lower()
    used, limit = _size_after("Used", text[:400]), _size_after("Used SIZE of", text[:400])
    buffers = [
        b for b in _read_entries(text, SPACES[space], True) if b.memory_space == SPACES[space]
    ]
    if space != "hbm":
        used = used or _size_after("allocation with size", text)
        limit = limit or _size_after("and limit", text)
        if not buffers and used and (at := _pattern("allocating on stack for").search(text)):
            label = text[at.end() :]
            op = _read_op(label, "", _shape_in(label.partition("=")[2]), "scoped allocation")
            buffers = [Buffer(op.name, None, used, used, op, memory_space=SPACES[space])]
        notes = (_on_chip(space, used, limit),)
        return replace(_BLANK, buffers=tuple(buffers), device=devices.TPU, notes=notes)
    return replace(
        _BLANK,
        buffers=tuple(buffers),
        peak_bytes=used,
        temp_bytes=_size_after("HLO temp", text),
        device=devices.tpu_with(limit) if limit else devices.TPU,
        notes=(*_totals(text, used, limit), _NO_CURVE),
    )


def _scoped(head: re.Match[str], text: str) -> Profile:
    space = _pattern("exceeded scoped (SPACE)").search(text)
    wanted, limit = _size_after("with size", text), _size_after("and limit", text)
    name = space[1].lower() if space else "vmem"
    buffers = tuple(_read_entries(text, SPACES[name], True))
    notes = (_on_chip(name, wanted, limit),)
    return replace(_BLANK, buffers=buffers, device=devices.TPU, notes=notes)


def _one_buffer(head: re.Match[str], text: str) -> Profile:
    wanted, limit = int(head["wanted"]), int(head["limit"])
    found = _pattern("space = (SPACE)").search(text)
    space = found[1].lower() if found else "hbm"
    printed = _pattern("shape = '([^']*)'").search(text)
    shape = _shape_in(printed[1]) if printed else None
    shape = with_tiles(shape) if shape and with_tiles(shape).bytes == wanted else shape
    named = _pattern(r"tag = 'output of ([\w.-]+)|\] :: %?([\w.-]*\d)").search(text)
    op = _read_op("", "", shape, named[1] or named[2] if named else "allocation")
    unpadded = min(shape.unpadded_bytes, wanted) if shape else wanted
    buffers = (Buffer(op.name, shape, wanted, unpadded, op, memory_space=SPACES[space]),)
    if space != "hbm":
        notes = (_on_chip(space, wanted, limit),)
        return replace(_BLANK, buffers=buffers, device=devices.TPU, notes=notes)
    note = (
        f"One buffer of {size(wanted)} is larger than the whole memory of {size(limit)}. The "
        "compiler stopped there, so the program's peak is unknown, and at least that."
    )
    device = replace(devices.TPU, capacity_bytes=limit)
    return replace(_BLANK, buffers=buffers, device=device, notes=(note, _NO_CURVE))


def _totals_only(head: re.Match[str], text: str) -> Profile:
    limit = _size_after(r"available HBM \(", text)
    note = (
        'This message gives totals only and lists no buffers. What it calls "HLO temporaries" '
        "includes the arguments and outputs."
    )
    return replace(
        _BLANK,
        peak_bytes=_size_after(r"required[^()]{0,80}\(", text),
        device=devices.tpu_with(limit) if limit else devices.TPU,
        notes=(note, _NO_CURVE),
    )


def _run_time(head: re.Match[str], text: str) -> Profile:
    wanted, free = _size_after("", head[0]), _size_after("There are", text[:300])
    what = "the program's temporaries" if "reserve" in head[0].lower() else "one array"
    note = (
        f"This is a run-time error: the program compiled, but {size(wanted or 0)} for {what} could "
        f"not be had{'' if free is None else f' with {size(free)} free'}. Other arrays hold the "
        "memory: list them with jax.live_arrays(), then delete or donate those no longer needed."
    )
    gaps = "More was free than was asked for, but not in one piece: the memory is fragmented."
    fragmented = (gaps,) if wanted and free and free > wanted else ()
    return replace(_BLANK, notes=(note, *fragmented, _NO_CURVE))


def _not_tpu(head: re.Match[str], text: str) -> Profile:
    exact = _pattern(r"(\d+) bytes").search(head[0])
    wanted = int(exact[1]) if exact else _size_after("", head[0])
    device = devices.CPU if "allocating" in head[0] else devices.GPU
    asked = f" A request for {size(wanted)} failed at run time." if wanted else ""
    note = f"This error is from a {device.name}, whose arrays have no tiles or padding.{asked}"
    return replace(
        _BLANK,
        buffers=tuple(_read_entries(text, HBM, False)),
        peak_bytes=_size_after("total allocation:", text),
        temp_bytes=_size_after("preallocated temp allocation:", text),
        device=device,
        notes=(note, _NO_CURVE),
    )


def _headless(text: str) -> Profile:
    on_tpu = not _pattern(r"Buffer \d+: Size:|Size: [\d.]+[KMG]iB").search(text)
    buffers = tuple(_read_entries(text, HBM, on_tpu))
    note = "The start of the message is missing, so its total and its limit are unknown."
    notes = [note, *_totals(text, None, None), _NO_CURVE]
    if buffers and all(buffer.memory_space != HBM for buffer in buffers):
        notes[1:] = [
            _on_chip(next(k for k, v in SPACES.items() if v == buffers[0].memory_space), 0, 0)
        ]
    elif buffers:
        buffers = tuple(buffer for buffer in buffers if buffer.memory_space == HBM)
    device = devices.TPU if on_tpu else devices.GPU
    return replace(_BLANK, buffers=buffers, device=device, notes=tuple(notes))


_FORMS: dict[str, _Reader] = {
    "Ran out of memory in memory space (?P<space>SPACE)": _listed,
    "Used SIZE of SIZE (?P<space>SPACE)": _listed,
    "Scoped allocation with size": _scoped,
    r"Allocation \(size=(?P<wanted>\d{1,20})\) would exceed memory \(size=(?P<limit>\d{1,20})\)": (
        _one_buffer
    ),
    r"Ran out of memory on HBM(?=[^()]{0,100}\(SIZE)": _totals_only,
    "Attempting to (?:allocate|reserve) SIZE|Failed to allocate request for SIZE": _run_time,
    r"Out of memory (?:while trying to allocate|allocating) (?:\d{1,20} bytes|SIZE)": _not_tpu,
    "ran out of memory trying to allocate SIZE|BufferAssignment OOM Debugging": _not_tpu,
}


def _headlines(text: str) -> list[tuple[re.Match[str], _Reader]]:
    """Where each report starts. Some forms also occur as the second sentence of another."""
    found = [
        (head, read) for form, read in _FORMS.items() for head in _pattern(form).finditer(text)
    ]
    starts: list[tuple[re.Match[str], _Reader]] = []
    for head, read in sorted(found, key=lambda pair: pair[0].start()):
        gap = head.start() - starts[-1][0].end() if starts else len(text)
        opening = head[0][:4].lower()
        goes_on = gap < 200 if opening in ("used", "buff") else opening == "scop" and gap < 20_000
        if not (goes_on and starts and starts[-1][1] in (_listed, _not_tpu)):
            starts.append((head, read))
    return starts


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
    last = max(lowered.rfind(sign) for sign in _SIGNS)
    return log[max(0, last - 256 * KiB) : last + 64 * KiB] if last >= 0 else ""


def read_message(pasted: str) -> Profile | None:
    """The fullest report in `pasted`, the last of them if there is a tie; `None` if it has none."""
    text = unmangle(_excerpt(pasted))
    heads = _headlines(text)
    cuts = [*(head.start() for head, _ in heads), len(text)]
    reports = [
        (read(head, text[start:end]), text[max(0, start - 100) : end])
        for (head, read), (start, end) in zip(heads, pairwise(cuts), strict=True)
    ]
    if (before := _headless(text[: cuts[0]])).buffers:
        reports.insert(0, (before, text[: cuts[0]]))
    if not reports:
        return None
    profile, part = max(reversed(reports), key=lambda r: (len(r[0].buffers), bool(r[0].peak_bytes)))
    notes = profile.notes
    if any(other.peak_bytes not in (None, profile.peak_bytes) for other, _ in reports):
        notes += ("The text holds different errors. This is the fullest, or else the last.",)
    if any(b.shape and b.shape.tiles for b in profile.buffers) and not re.search(r":T\(", part):
        notes += ("The message prints no tiles. Those shown are assumed, and give its sizes.",)
    return replace(profile, module=_module(part, profile), notes=notes)
