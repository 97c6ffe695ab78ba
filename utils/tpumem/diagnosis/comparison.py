"""`tpumem.compare`: what a change did to the peak."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tpumem.diagnosis.evidence import Evidence, named, where
from tpumem.model import Buffer, Profile, Summary, listing, printable, require_profile, size

_MENTION = 0.02  # of the peak
_LINES: tuple[Callable[[Buffer], str], ...] = (lambda b: b.source.text if b.source else "", where)


@dataclass(frozen=True, repr=False)
class Comparison(Summary):
    """A ratio is before over after, so 2.0 means halved; it is None if a figure is unknown.

    `went` holds the buffers at the first peak that have no like at the second, and `came` the
    reverse, largest first. Like means of one kind and shape, and for a temporary from the same
    source line, since names differ between compiles.
    """

    before: Profile
    after: Profile
    peak_ratio: float | None
    temp_ratio: float | None
    went: tuple[Buffer, ...]
    came: tuple[Buffer, ...]
    sentences: tuple[str, ...]


def compare(before: Profile, after: Profile) -> Comparison:
    """Hold two profiles against each other. `tpumem.plot` draws the result on one scale."""
    require_profile("compare", before, after)
    old, new = ([life.buffer for life in Evidence(p).at_peak] for p in (before, after))
    gap = missing_list(before, after)
    # The text of a line stays the same when an edit moves it.
    shared = (key for key in _LINES if any(map(key, old)) and any(map(key, new)))
    line = next(shared, None)
    went, came = (() if gap else tuple(unmatched(*pair, line)) for pair in ((old, new), (new, old)))
    said = [
        _other_compiler(before, after),
        _change("The peak", "s", before.peak_bytes, after.peak_bytes)
        or "The peaks cannot be compared: a source does not give one.",
        _change("Temporaries", "", before.temp_bytes, after.temp_bytes),
        _fit(before, after),
        gap,
        moved("Gone from the peak", went, before.peak_bytes),
        moved("New at the peak", came, after.peak_bytes),
    ]
    return Comparison(
        before,
        after,
        peak_ratio=_ratio(before.peak_bytes, after.peak_bytes),
        temp_ratio=_ratio(before.temp_bytes, after.temp_bytes),
        went=went,
        came=came,
        sentences=tuple(printable(sentence) for sentence in said if sentence),
    )


def missing_list(before: Profile, after: Profile) -> str | None:
    """Why nothing can be said of what went and what came, if that is so."""
    sides = [name for name, p in (("before", before), ("after", after)) if not p.buffers]
    if not sides:
        return None
    subject = f"The source for {sides[0]} lists no" if len(sides) == 1 else "Neither source lists"
    return f"{subject} buffers, so what went from the peak and what came to it are unknown."


def _ratio(before: int | None, after: int | None) -> float | None:
    if before is None or after is None:
        return None
    return 1.0 if before == after else before / after if after else math.inf


def unmatched(
    these: list[Buffer], those: list[Buffer], line: Callable[[Buffer], str] | None = None
) -> Iterator[Buffer]:
    """Those of `these` that have no like in `those`."""

    def likeness(buffer: Buffer) -> tuple[str, str, int, str]:
        made_at = line(buffer) if line and buffer.kind == "temporary" else ""
        return buffer.kind, buffer.shape.brief if buffer.shape else "", buffer.bytes, made_at

    spare = Counter(map(likeness, those))
    for buffer in these:
        spare[likeness(buffer)] -= 1
        if spare[likeness(buffer)] < 0:
            yield buffer


def _change(subject: str, s: str, before: int | None, after: int | None) -> str | None:
    if before is None or after is None:
        return None
    if size(before) == size(after):
        return f"{subject} stay{s} at {size(after)}."
    low, high = sorted((before, after))
    verb, way = ("fall", "lower") if after < before else ("rise", "higher")
    change = f"{subject} {verb}{s} from {size(before)} to {size(after)}"
    if not low:
        return f"{change}."
    by = f"{high / low:.1f}×" if high >= 1.2 * low else f"{abs(after / before - 1):.1%}"
    return f"{change}, {by} {way}."


def _other_compiler(before: Profile, after: Profile) -> str | None:
    if not before.platforms.isdisjoint(after.platforms):
        return None
    return (
        f"The first is from {before.compiler} and the second from {after.compiler}, which plan "
        "even the same program differently."
    )


def _fit(before: Profile, after: Profile) -> str | None:
    if after.fits is False:
        still = "still " if before.fits is False else ""
        return f"The program {still}does not fit."
    return "The program now fits." if after.fits and before.fits is False else None


def moved(heading: str, buffers: Iterable[Buffer], peak_bytes: int | None = None) -> str | None:
    """A sentence that lists them by shape and line, but not those small beside `peak_bytes`."""
    alike = Counter((f"{named(b)}{where(b, ' from ')}", b.bytes) for b in buffers)
    said = [
        f"{count} × {name} ({size(count * n_bytes)})" if count > 1 else f"{name} ({size(n_bytes)})"
        for (name, n_bytes), count in sorted(alike.items(), key=lambda kv: -kv[0][1] * kv[1])
        if count * n_bytes >= _MENTION * (peak_bytes or 0)
    ]
    return f"{heading}: {listing(said, most=6)}." if said else None
