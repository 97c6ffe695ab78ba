"""The viewer's script, style and data, and all three as one HTML file that works offline."""

import base64
import gc
import hashlib
import html
import json
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any, TypeVar

from tpumem.diagnosis.breakdown import OWN, UNPLACED, Breakdown, Module, break_down
from tpumem.diagnosis.comparison import compare, missing_list
from tpumem.diagnosis.evidence import Evidence
from tpumem.diagnosis.findings import diagnosis_of, excess
from tpumem.diagnosis.lifetimes import Lifetime
from tpumem.diagnosis.module_paths import ModulePath
from tpumem.model import HBM, Buffer, Op, Profile, an, listing, printable, require_profile, size

# The files are ordinary ES modules. anywidget and a lone HTML file can each load only one, so
# they are joined, each after those it imports. Their top-level names must therefore differ.
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)

# The policy lets the page run its own script and load nothing.
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>main {{ max-width: 1240px; margin: auto; }}
{style}</style>
</head>
<body>
<main><noscript>This memory viewer needs JavaScript.</noscript></main>
<script id="profile" type="text/plain">{packed}</script>
<script type="module">{script}</script>
</body>
</html>
"""  # noqa: E501

T = TypeVar("T")
Branch = tuple[Module, ...]  # a module, after those that it is in

_MOST_COLOURS = 7  # of modules
_MOST_GROUPS = 16
_UNEXPLAINED = (
    "This program is so large that the viewer leaves out its diagnosis and breakdown.",
    "Call tpumem.diagnose and tpumem.breakdown, or the viewer's save(path) for a page with both.",
)


def _read_static(name: str) -> str:
    return (files("tpumem.views") / "static" / name).read_text(encoding="utf-8")


def _gather_modules(name: str, found: dict[str, str]) -> dict[str, str]:
    if name not in found:
        text = _read_static(name)
        for imported in _IMPORT.findall(text):
            _gather_modules(imported, found)
        found[name] = _IMPORT.sub("", text)
    return found


@cache
def viewer_script(entry: str) -> str:
    """The module `entry`, with all that it imports."""
    return "\n".join(_gather_modules(entry, {}).values())


def viewer_style() -> str:
    return _read_static("viewer.css")


def write_page(
    profile: Profile, path: str | os.PathLike[str], *, after: Profile | None = None
) -> Path:
    """Write the viewer for `profile`, or for it and `after`, to `path`."""
    profiles = [profile] if after is None else [profile, after]
    require_profile("write_page", *profiles)
    script = viewer_script("page.js")
    page = _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        title=html.escape(printable(f"Memory of {_name(profile) or 'a program'}")),
        style=viewer_style(),
        packed=pack(profiles),
        script=script,
    )
    file = Path(path).expanduser()
    file.write_bytes(page.encode())
    return file


@contextmanager
def _without_gc() -> Iterator[None]:
    """Packing makes many small objects, and each collection would walk the whole profile again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_gc()
def pack(profiles: Sequence[Profile], explain: bool = True) -> str:
    """JSON, deflated and in base64: it is small in a notebook, and inert inside HTML.

    Without `explain` it leaves out the diagnosis and the breakdown, which take most of the time.
    """
    titles = ("Before", "After") if len(profiles) == 2 else ("",)
    found = [Evidence(profile) for profile in profiles]
    parts = [break_down(evidence) if explain else Breakdown(0, {}, ()) for evidence in found]
    coloured = _colours_for_all(parts)
    names = ["/".join(module.name for module in branch) for branch in coloured]
    data = {
        "profiles": [
            _describe(evidence, title)
            | (_sentences(evidence) if explain else {"findings": _UNEXPLAINED, "advice": ()})
            | {"breakdowns": _breakdowns(evidence, part, coloured) if explain else {}}
            | _places(evidence, evidence.lifetimes if explain else (), coloured)
            for evidence, part, title in zip(found, parts, titles, strict=True)
        ],
        "coloured": names if explain else None,
        "space": first_space(profiles),
        "changes": _changes(*profiles) if len(profiles) == 2 else None,
    }
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 2)).decode()


def first_space(profiles: Sequence[Profile]) -> int:
    """The memory space to open on: HBM, unless an error is about another and lists no HBM."""
    first = profiles[0]
    if first.curve or not first.buffers or first.live_at(None):
        return HBM
    return first.peak_buffers[0].memory_space


def _colours_for_all(parts: Sequence[Breakdown]) -> list[Branch]:
    """Each profile's largest modules, taken in turns."""
    turns = chain.from_iterable(zip_longest(*map(_coloured_modules, parts)))
    named = {tuple(module.name for module in branch): branch for branch in turns if branch}
    return list(named.values())[:_MOST_COLOURS]


def _colour(path: ModulePath, coloured: Sequence[Branch]) -> int | None:
    """The number of the innermost coloured module that `path` is in."""
    around = (
        number
        for number, branch in enumerate(coloured)
        if len(branch) <= len(path)
        if all(name in module.members for name, module in zip(path, branch, strict=False))
    )
    return max(around, key=lambda number: len(coloured[number]), default=None)


def _breakdowns(evidence: Evidence, hbm: Breakdown, coloured: Sequence[Branch]) -> dict[int, Any]:
    """One for each memory space."""
    spaces = {buffer.memory_space for buffer in evidence.profile.buffers} - {HBM}
    found = {HBM: hbm} | {space: break_down(evidence, space) for space in spaces}
    return {
        space: vars(part) | {"modules": [_row(module, (), coloured) for module in part.modules]}
        for space, part in found.items()
    }


def _row(module: Module, parent: ModulePath, coloured: Sequence[Branch]) -> dict[str, Any]:
    """A module with its bytes by role and by colour. Its rows of `children` add up to it."""
    path = (*parent, module.members[0])
    colour = _colour(path, coloured)
    children = [_row(child, path, coloured) for child in module.children]
    own: dict[str, Any] = {
        "name": OWN,
        "bytes": module.own_bytes,
        "roles": Counter(module.roles) - sum((Counter(c["roles"]) for c in children), Counter()),
        "colours": Counter({-1 if colour is None else colour: module.own_bytes}),
        "children": [],
    }
    colours = sum((row["colours"] for row in (*children, own)), Counter[int]())
    rest = [own] if children and module.own_bytes else []
    return vars(module) | {"colours": colours, "children": children + rest}


def _coloured_modules(parts: Breakdown) -> list[Branch]:
    """The largest modules, each opened into its children while there are colours to spare."""
    least = 0.02 * parts.bytes
    branches: list[Branch] = [(m,) for m in parts.modules if m.bytes > least and m.name != UNPLACED]
    while True:
        branches.sort(key=lambda branch: -branch[-1].bytes)
        for branch in branches:
            inner = [(*branch, child) for child in branch[-1].children if child.bytes > least]
            is_most = 2 * sum(each[-1].bytes for each in inner) > branch[-1].bytes
            if is_most and len(branches) + len(inner) - 1 <= _MOST_COLOURS:
                branches = [other for other in branches if other is not branch] + inner
                break
        else:
            return branches[:_MOST_COLOURS]


def _sentences(evidence: Evidence) -> dict[str, Sequence[str]]:
    profile, diagnosis = evidence.profile, diagnosis_of(evidence)
    # The sentences from the first remedy on say what to do, and so do a message's notes.
    advice = {printable(str(remedy)) for remedy in diagnosis.remedies}
    advice |= set(map(printable, profile.notes if not profile.curve else ()))
    turn = next((i for i, said in enumerate(diagnosis.sentences) if said in advice), None)
    return {
        "findings": diagnosis.sentences[:turn],
        "advice": diagnosis.sentences[turn:] if turn else (),
    }


def _name(profile: Profile) -> str:
    return "" if profile.module == "unknown" else profile.module


def _describe(evidence: Evidence, title: str) -> dict[str, Any]:
    profile, found = evidence.profile, evidence.regions
    has_passes = any(region.kind != "loop" for region in found)
    bands = [
        {"kind": r.kind, "start": r.start, "end": r.end, "text": r.label}
        | {"lane": int(has_passes and r.kind == "loop")}
        for r in found
    ]
    peak, capacity = profile.peak_bytes, profile.capacity_bytes
    limit = f" of {size(capacity)}" if capacity else ""
    height = "peak unknown" if peak is None else f"peak {size(peak)}{limit}"
    if peak is None and profile.out_of_memory:
        height = f"over by {over}" if (over := excess(profile)) else "out of memory"
    device = profile.device.name if profile.device else ""
    if profile.device and (profile.device.count or 0) > 1:
        device = f"one device of {an(device)}"
    return {
        "title": title,
        "module": _name(profile) or "the program",
        "headline": f"{title}: {height}" if title else height[0].upper() + height[1:],
        "verdict": _verdict(profile),
        "provenance": " · ".join(filter(None, [_name(profile), device, profile.origin])),
        "fits": profile.fits,
        "peak": peak,
        "capacity": capacity,
        "notes": profile.notes,
        "curve": profile.curve,
        "regions": bands,
        "lanes": len({band["lane"] for band in bands}),
        **_columns(evidence),
    }


def _places(
    evidence: Evidence, lifetimes: Sequence[Lifetime], coloured: Sequence[Branch]
) -> dict[str, Any]:
    """Each buffer's role and module, where known, and which coloured module that is in."""

    def describe(place: tuple[str, ModulePath]) -> dict[str, Any]:
        role, path = place
        return {"role": role, "module": "/".join(path), "colour": _colour(path, coloured)}

    known: dict[int, tuple[str, ModulePath]] = {}
    for life in lifetimes:
        place = evidence.roles.of(life), evidence.module_paths.of(life)
        known.update(dict.fromkeys(map(id, life.chain), place))
    places = [known.get(id(buffer), ("", ())) for buffer in evidence.profile.buffers]
    return {"places": _shared(places, places, describe)}


def _verdict(profile: Profile) -> str:
    peak, capacity = profile.peak_bytes or 0, profile.capacity_bytes or 0
    if peak <= capacity < (needed := profile.needed_bytes or 0):
        return f"does not fit: {size(needed)} with fragmentation"
    if profile.peak_bytes and (over := excess(profile)):
        return f"does not fit: over by {over}"
    return {True: "fits", False: "does not fit", None: ""}[profile.fits]


def _columns(evidence: Evidence) -> dict[str, Any]:
    """A list for each field, not a record for each buffer. What many share is sent once."""
    profile = evidence.profile
    buffers, has_curve = profile.buffers, bool(profile.curve)
    ops = [b.op for b in buffers]
    # Equal shapes and call stacks are nearly always one object, and hashing them is slow.
    array = [
        (id(b.shape), b.bytes, b.unpadded_bytes, b.kind, b.memory_space, b.donated) for b in buffers
    ]
    site = [(id(op.stack), op.opcode, op.scope, op.collective, op.replica_groups) for op in ops]
    in_spike = set(map(id, evidence.spike.lifetime.chain if evidence.spike else ()))
    return {
        "ops": [op.name for op in profile.ops] if has_curve else [],
        "arrays": _shared(buffers, array, _array),
        "sites": _shared(ops, site, _site),
        "spike": [i for i, b in enumerate(buffers) if id(b) in in_spike],
        "columns": {
            "producer": [op.name for op in ops],
            "name": [None if (label := b.label) == b.op.name else label for b in buffers],
            "lastUser": [b.last_user or "" for b in buffers],
            "start": [b.start if has_curve else 0 for b in buffers],
            "end": [b.end if has_curve else 0 for b in buffers],
            "storage": [b.storage for b in buffers],
        },
    }


def _shared(
    items: Sequence[T], keys: Sequence[Hashable], describe: Callable[[T], dict[str, Any]]
) -> dict[str, Any]:
    """One of `rows` for each distinct key, and the `row` of each item."""
    numbers: dict[Hashable, int] = defaultdict(count().__next__)  # a new key takes the next
    row = list(map(numbers.__getitem__, keys))
    return {"row": row, "rows": list(map(describe, dict(zip(row, items, strict=True)).values()))}


def _array(buffer: Buffer) -> dict[str, Any]:
    return {
        "shape": str(buffer.shape or ""),
        "bytes": buffer.bytes,
        "padding": buffer.padding_bytes,
        "kind": buffer.kind,
        "space": buffer.memory_space,
        "donated": buffer.donated,
    }


def _site(op: Op) -> dict[str, Any]:
    source = op.source
    return {
        "opcode": op.opcode,
        "scope": op.scope,
        "cores": _cores(op),
        # `brief` leaves out the folder, which a page that is passed around should not reveal.
        "source": source.brief if source else "",
        "code": source.text if source else "",
    }


def _cores(op: Op) -> str:
    groups = op.replica_groups or ()
    if op.collective == "collective-permute":
        return listing([f"{source}→{target}" for source, target in groups], _MOST_GROUPS)
    return listing(["{" + ",".join(map(str, group)) + "}" for group in groups], _MOST_GROUPS)


def _changes(before: Profile, after: Profile) -> dict[str, Any]:
    found = compare(before, after)
    went, came = _grouped(found.went, before), _grouped(found.came, after)
    return {"went": went, "came": came, "unknown": missing_list(before, after)}


def _grouped(buffers: Sequence[Buffer], profile: Profile) -> list[dict[str, int]]:
    index = {id(buffer): i for i, buffer in enumerate(profile.buffers)}
    alike = defaultdict(list)
    for buffer in buffers:
        origin = buffer.source or buffer.label
        alike[buffer.shape and buffer.shape.brief, buffer.bytes, origin].append(index[id(buffer)])
    rows = [
        {"index": copies[0], "copies": len(copies), "bytes": n_bytes * len(copies)}
        for (_, n_bytes, _), copies in alike.items()
    ]
    return sorted(rows, key=lambda row: -row["bytes"])
