"""What `tpumem.fit` returns, and how it explains itself."""

import linecache
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

from tpumem.cost.estimate import cost, memory_name
from tpumem.diagnosis.changes import total
from tpumem.diagnosis.findings import rematerialization
from tpumem.fixes.rewrite.graph import MATMULS, Origin
from tpumem.fixes.rewrite.loops import chunkings
from tpumem.model import Profile, Source, Summary, an, counted, listing, printable, size
from tpumem.model.display import Output, output
from tpumem.model.profile import BufferKind
from tpumem.search.fit_plans import Trial

_OPTIMIZER_STATE = re.compile(r"opt|\b(mu|nu)\b")
_PLUMBING = re.compile(r"[/\\](jax|tpumem[/\\](fixes|compiler|run|search))[/\\]|^<frozen")
_KEPT = {
    "all": "all but its large values",
    "matmuls": "only the results of its matrix products",
    "inputs": "only its inputs",
}
_CPU_OPTIONS = "On a CPU, the new step may need more than this if it is called inside another jit."
_SLOW = 2.5  # times the work
_MATTERS = 0.1  # of the memory that the step needs


@dataclass(frozen=True, repr=False)
class Fit(Summary):
    """`fn` is called as the step is. `plan` is a dictionary for `json.dump` and `tpumem.rewrite`.

    `tried` holds each plan that was compiled, with its profile, starting with the plain step's.
    """

    fn: Callable[..., Any]
    plan: dict[str, Any]
    budget: int
    chosen: Trial
    tried: tuple[Trial, ...]
    notes: tuple[str, ...] = ()

    @property
    def before(self) -> Profile:
        return self.tried[0].profile

    @property
    def profile(self) -> Profile:
        """The memory of `fn`. It has no cycle estimates: for those, profile `fn`."""
        return self.chosen.profile

    @property
    def fits(self) -> bool:
        return self.chosen.bytes <= self.budget

    @cached_property
    def sentences(self) -> tuple[str, ...]:  # type: ignore[override]
        found = [self._verdict()]
        if self.chosen is not self.tried[0]:
            found += [*_chunks(self.chosen), *_repeats(self.chosen)]
            found += _price(self.before, self.profile)
            found += [_CPU_OPTIONS] if self.chosen.cpu_options else []
        found.append(rematerialization(self.profile) or "")
        if not self.fits:
            found += _what_remains(self.profile)
        return tuple(printable(sentence) for sentence in (*found, *self.notes) if sentence)

    def _verdict(self) -> str:
        plain, device = self.tried[0], self.profile.device
        before, after = (
            size(trial.bytes) if trial.bytes < math.inf else "more than the compiler would lay out"
            for trial in (plain, self.chosen)
        )
        before += f" on {an(device.name if device else 'device')} (compiled)"
        kind = "capacity" if self.budget == self.profile.capacity_bytes else "budget"
        limit, tries = f"the {kind} of {size(self.budget)}", counted(len(self.tried), "compile")
        if self.chosen is plain and self.fits:
            return f"The step needs {before}, within {limit}, so it is left as it is."
        if self.chosen is plain:
            return f"The step needs {before}, over {limit}. Nothing leaner was found in {tries}."
        outcome = "within" if self.fits else "the least that was found, but still over"
        return f"The step needed {before}. After {tries} it needs {after}, {outcome} {limit}."


@output.register
def _fit_output(result: Fit) -> Output:
    from tpumem.views.plots import image_tag, plot

    text = output.dispatch(Summary)(result)
    if result.chosen is result.tried[0] or not result.before.hlo_proto:
        return text
    figure = plot(result.before, result.profile, labels=("Before", "After"))
    image = image_tag(figure, "Memory in use through the step, before and after")
    return replace(text, html=text.html + image)


def _place(origin: Origin) -> str:
    """The user's own line, after the library's line that it leads to."""
    frames = origin.traceback.frames if origin.traceback else ()
    stack = [Source(f.file_name, f.line_num) for f in frames if not _PLUMBING.search(f.file_name)]
    own = next((source for source in stack if not source.is_library), None)
    if own is None:
        return stack[0].brief if stack else "a line that JAX did not record"
    text = linecache.getline(own.file, own.line).strip()
    text = text if len(text) <= 60 else f"{text[:59]}…"
    where = f"{own.brief} (`{text}`)" if text else own.brief
    return where if own is stack[0] else f"{stack[0].brief}, called from {where}"


def _chunks(trial: Trial) -> Iterator[str]:
    loops = Counter[str]()
    for each in chunkings(trial.graph):
        place = _place(each.region.graph.producers[each.seed].origin)
        values = f"of shape {list(each.seed.shape)} at {place}"
        if each.is_whole_step:
            sums = ", and adds their sums in float32" if any(map(each.sums, each.loops)) else ""
            axis = f"axis {each.cut.axis} of the value {values}"
            yield f"The whole step runs in {each.trips} chunks, along {axis}{sums}."
        else:
            how = f"in {each.trips} chunks along axis {each.cut.axis}"
            loops[f"Values {values} are made {how}"] += len(each.loops)
    yield from (f"{text}, in {counted(n, 'loop')}." for text, n in loops.items())


def _repeats(trial: Trial) -> Iterator[str]:
    plan, repeated = trial.plan, [node for node in trial.graph.walk() if node.origin.is_repeat]
    if not repeated:
        return
    if plan.keep != "all" or not plan.nest:
        some = f"Each of the first {plan.share:.0%} of the layers"
        which = some if plan.share < 1 else "Each layer or trip of a scan"
        yield f"{which} saves {_KEPT[plan.keep]}."
    if plan.nest:
        yield "Only each block of trips, or of layers, saves its inputs."
    heavy = [node for node in repeated if node.name in MATMULS] or repeated
    heavy.sort(key=lambda node: -sum(value.size for value in node.outputs))
    places = list(dict.fromkeys(_place(node.origin) for node in heavy[:20]))[:2]
    yield f"The backward pass computes the rest again, as at {listing(places)}."


def _ratio(value: float) -> str:
    return f"{value:.2f}×" if value >= 0.01 else "under 1% of"


def _price(before: Profile, after: Profile) -> Iterator[str]:
    if not (before.hlo_proto and after.hlo_proto):
        return
    old, new = cost(before), cost(after)
    memory = memory_name(after.device)
    totals = {"FLOPs": (old.flops, new.flops), f"{memory} traffic": (old.hbm_bytes, new.hbm_bytes)}
    if new.flops < old.flops / 2:  # XLA has turned thin products into ops that are not counted
        del totals["FLOPs"]
    ratios = [f"{_ratio(b / a)} the {name}" for name, (a, b) in totals.items() if a]
    plain = "the plain step, which XLA had rematerialized" if before.rematerialized else "before"
    if ratios:
        yield f"Against {plain}, it takes {listing(ratios)} (estimated from the compiled ops)."
    if any(b > _SLOW * a > 0 for a, b in totals.values()):
        yield "Expect it to be much slower. A larger budget, or a rewrite by hand, may do better."
    if old.collective_bytes or new.collective_bytes:
        sent, was = size(new.collective_bytes), size(old.collective_bytes)
        yield f"Each device's collectives carry {sent}, where they carried {was}."


def _what_remains(profile: Profile) -> Iterator[str]:
    """The changes that would alter the results or the way the step is called are the user's."""
    if not profile.hlo_proto:
        yield from profile.notes
        return
    at_peak, enough = profile.peak_buffers, _MATTERS * (profile.needed_bytes or 0)
    kinds = [[buffer for buffer in at_peak if buffer.kind == kind] for kind in get_args(BufferKind)]
    arguments, outputs, _, temporaries = kinds
    named = zip(("arguments", "outputs", "constants", "temporaries"), kinds, strict=True)
    totals = [f"{size(total(found))} of {name}" for name, found in named if found]
    yield f"At its peak it holds {listing(totals)}."
    if temporaries and (largest := temporaries[0]).shape and largest.bytes > enough:
        source = f" at {largest.source.brief}" if largest.source else ""
        yield f"The largest temporary is {largest.shape.brief}{source}, of {size(largest.bytes)}."

    spare = Counter(buffer.bytes for buffer in arguments if not buffer.donated)
    if (reusable := sum((spare & Counter(b.bytes for b in outputs)).elements())) > enough:
        yield f"If outputs replace arguments, `donate_argnums` would save up to {size(reusable)}."
    if (state := total(b for b in arguments if _OPTIMIZER_STATE.search(b.label))) > enough:
        yield f"The optimizer's arguments take {size(state)}. Another optimizer may keep less."
    if total(arguments) > enough:
        yield f"Sharding over more devices would divide the {size(total(arguments))} of arguments."
    if (wide := total(b for b in at_peak if b.shape and b.shape.dtype == "f32")) > 3 * enough:
        yield f"{size(wide)} is in float32. In bfloat16 it would be half, but results would change."
