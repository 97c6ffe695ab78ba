"""`tpumem.plot`: memory against program order, for one profile or several on one scale."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator
from PIL import Image

from tpumem.diagnosis.comparison import Comparison
from tpumem.diagnosis.evidence import Evidence, named
from tpumem.diagnosis.lifetimes import Lifetime, Lifetimes
from tpumem.diagnosis.spike import writer
from tpumem.model import (
    HBM,
    Buffer,
    Displayable,
    GiB,
    KiB,
    MiB,
    Profile,
    TpumemError,
    printable,
    require_profile,
    size,
)
from tpumem.model.display import Output, output
from tpumem.views.palette import (
    BLUE,
    DARK_GREEN,
    DARK_GREY,
    DARK_RED,
    GRID,
    INK,
    ORANGE,
    PALE_BLUE,
    PALE_GREY,
)

_DPI = 140
_SCREEN_DPI = 96
_COLOURS = 160

_COLUMNS = 3

_CLEAR = {"fc": "white", "lw": 0, "pad": 1.2}  # a box that keeps lines from crossing a label
_TEXT = 8.5  # points
_ROW = 0.075  # the height of a row under the curve, as a share of the scale
_STEPS = 1500  # more than there are pixels; a longer curve is drawn several ops to a step
_FAR = 2  # a capacity more than this many times the highest curve would squash it


class Picture(Figure, Displayable):
    """A figure that shows itself once in a notebook, as a small and sharp PNG.

    pyplot does not know of it, so it neither shows it a second time nor keeps it alive.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        FigureCanvasAgg(self)

    def _ipython_display_(self) -> None:
        # Once pyplot has been used, IPython would prefer pyplot's larger PNG to the bundle's.
        output(self).show()


@output.register
def _picture_output(picture: Picture) -> Output:
    return Output(
        repr(picture),
        data={"image/png": base64.b64encode(png(picture)).decode()},
        metadata={"image/png": {"width": round(picture.get_figwidth() * _SCREEN_DPI)}},
    )


def png(figure: Figure) -> bytes:
    """A figure as a PNG with a palette, which takes far fewer bytes than full colour."""
    pixels, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(pixels, format="png", dpi=_DPI, pil_kwargs={"compress_level": 0})
    image = Image.open(pixels).convert("RGB")
    image.quantize(_COLOURS, Image.Quantize.MAXCOVERAGE).save(packed, "png", optimize=True)
    return packed.getvalue()


def image_tag(figure: Figure, alt: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png(figure)).decode()}"
    return f'<img src="{source}" width="730" style="max-width:100%" alt="{alt}">'


def plot(
    profile: Profile | Comparison,
    *more: Profile,
    labels: Sequence[str] | None = None,
    budget: float | None = None,
    highlight: Buffer | str | bool | None = None,
    title: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
) -> Figure:
    """Draw one device's memory at each op, against its capacity.

    One buffer is drawn as an orange bar, as long as its lifetime and as tall as its size.
    A source with no curve, such as an error message, is drawn as a pile of the buffers it lists.
    The figure shows as a cell's last line; anywhere else, pass it to `display` or `savefig` it.

    Args:
        profile: a Profile, or the result of `tpumem.compare`.
        more: further profiles, drawn beside the first on the same scale.
        labels: a heading for each profile.
        budget: bytes of temporaries, drawn as a line that far above the arguments and outputs.
        highlight: the buffer for the orange bar, or its name; False for none. By default the
            spike's buffer, or else the largest temporary at the peak. Beside a spike, a profile
            that is rid of it shows what is left of that buffer.
        title: a heading over the whole figure.
        ax: matplotlib axes to draw on, one for each profile.
    """
    profiles: list[Any] = [profile, *more]
    if isinstance(profile, Comparison):
        profiles[:1] = profile.before, profile.after
        labels = labels or (None if more else ("Before", "After"))
    require_profile("plot", *profiles)
    headings = [labels] if isinstance(labels, str) else list(labels or ())
    if headings and len(headings) != len(profiles):
        raise TpumemError(f"plot: {len(headings)} labels for {len(profiles)} profiles")
    if budget is not None and not 0 <= budget < np.inf:
        raise TpumemError(f"plot: budget is a number of bytes, not {budget!r}")

    found = [Evidence(each) for each in profiles]
    chosen = [_highlighted(evidence, highlight) for evidence in found]
    if highlight is None and found[0].spike:
        spike = found[0].spike.buffer
        chosen[1:] = (_remains(spike, evidence) for evidence in found[1:])
    if isinstance(highlight, Buffer | str) and not any(chosen):
        raise TpumemError(f"plot: highlight={highlight!r} is no buffer in this profile's HBM")
    figure, axes = _axes(len(profiles), ax)
    scale = Scale.of(found, budget)
    for i, (evidence, lifetime) in enumerate(zip(found, chosen, strict=True)):
        heading = headings[i] if headings else evidence.profile.module
        first_in_row = ax is not None or i % _columns(len(profiles)) == 0
        Panel(axes[i], evidence, scale).draw(str(heading), lifetime, budget, first_in_row)
    if title:
        figure.suptitle(
            plain_label(title, 120), x=0.01, ha="left", size=12, weight="bold", color=INK
        )
    return figure


def _columns(count: int) -> int:
    return 2 if count == 4 else min(count, _COLUMNS)


def _axes(count: int, given: Axes | Sequence[Axes] | None) -> tuple[Any, list[Axes]]:
    if given is not None:
        axes = list(np.ravel(np.array(given, dtype=object)))
        if len(axes) != count:
            raise TpumemError(f"plot: ax holds {len(axes)} axes for {count} profiles")
        return axes[0].figure, axes
    columns = _columns(count)
    rows = -(-count // columns)
    size = ((7.6, 9.6, 10.8)[columns - 1], 3.5 * rows)
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06, wspace=0.04, hspace=0.06)
    figure = Picture(size, layout=layout, facecolor="white")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def _remains(spike: Buffer, evidence: Evidence) -> Lifetime | None:
    """In a profile that has no spike now, what the line that made `spike` still makes."""
    alike = [
        buffer
        for buffer in evidence.profile.buffers
        if spike.source and buffer.source == spike.source and buffer.opcode == spike.opcode
        if buffer.kind == "temporary" and buffer.memory_space == HBM
    ]
    if evidence.spike or not alike or evidence.total_bytes >= spike.bytes:
        return evidence.culprit
    return _highlighted(evidence, max(alike, key=lambda buffer: buffer.bytes))


def _highlighted(evidence: Evidence, wanted: Buffer | str | bool | None) -> Lifetime | None:
    profile = evidence.profile
    if wanted is False:
        return None
    if wanted is None or wanted is True:
        return evidence.culprit
    for buffer in profile.buffers:
        is_it = buffer == wanted or wanted in (buffer.name, buffer.label)
        if is_it and buffer.memory_space == HBM:
            alive = Lifetimes(profile).at(buffer.start if profile.curve else None)
            return next(life for life in alive if any(part is buffer for part in life.chain))
    return None


def plain_label(text: str, most: int = 44) -> str:
    """Text from a profile, cut to fit, and kept from being read as mathematics."""
    text = printable(text)
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


@dataclass(frozen=True)
class Scale:
    """What the panels of a figure share. It is true from 0 to `limit`, and `top` is the edge."""

    limit: float
    top: float
    rows: int
    panels: int

    @classmethod
    def of(cls, found: Sequence[Evidence], budget: float | None) -> "Scale":
        heights: list[float] = [evidence.total_bytes for evidence in found]
        heights += [e.resident_bytes + budget for e in found if budget is not None]
        high = max(1, *heights)
        capacities = [evidence.profile.capacity_bytes or 0 for evidence in found]
        limit = max(1.25 * high, *(1.1 * n for n in capacities if n <= _FAR * high), 0)
        rows = max(len({region.kind == "loop" for region in e.regions}) for e in found)
        return cls(limit, limit * (1.13 if max(capacities) > limit else 1), rows, len(found))

    @property
    def unit(self) -> tuple[int, str]:
        units = ((GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB"))
        return next(((n, name) for n, name in units if self.limit >= 1.5 * n), (1, "B"))


class Panel:
    """The y axis is in bytes. Op `i` covers x from `i - 0.5` to `i + 0.5`."""

    def __init__(self, ax: Axes, evidence: Evidence, scale: Scale) -> None:
        self.ax, self.evidence, self.scale = ax, evidence, scale
        self.profile = evidence.profile
        self.curve = np.array(self.profile.curve, dtype=float)
        self.left, self.right = -0.5, max(len(self.curve), 1) - 0.5
        self.levels: list[float] = []
        self.letter = (self.right - self.left) / (98, 62, 46)[min(scale.panels, 3) - 1]

    def draw(
        self, heading: str, lifetime: Lifetime | None, budget: float | None, y_labels: bool
    ) -> None:
        self._frame(heading, y_labels)
        self._capacity()
        if budget is not None:
            level = self.evidence.resident_bytes + budget
            of_what = " of temporaries" if self.scale.panels == 1 else ""  # where there is room
            self._line(
                level, f"budget: {size(budget)}{of_what}", DARK_GREEN, (4, 1.5, 1, 1.5), side=-1
            )
        if not self.curve.size:
            self._pile(lifetime)
            return
        self._curve()
        self._regions()
        if lifetime:
            self._bar(lifetime)

    def _text(
        self, x: float, y: float, text: str, color: str = INK, lift: int = 0, **style: Any
    ) -> None:
        style = {"size": _TEXT, "va": "bottom", "zorder": 6, "annotation_clip": False, **style}
        note = self.ax.annotate(
            text, (x, y), (0, lift), "data", "offset points", color=color, **style
        )
        note.set_in_layout(False)

    def _frame(self, heading: str, y_labels: bool) -> None:
        ax, scale, profile = self.ax, self.scale, self.profile
        ax.set(xlim=(self.left, self.right), facecolor="white", axisbelow=True)
        rows_below = scale.rows + 0.3 if scale.rows else 0
        ax.set_ylim(-scale.top * _ROW * rows_below, scale.top)
        unit, name = scale.unit
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, scale.limit / unit)
        shown = [tick for tick in ticks if 0 <= tick * unit <= 0.97 * scale.limit]
        ax.set_yticks([t * unit for t in shown], [f"{t:g} {name}" if t else "0" for t in shown])
        ax.tick_params(colors=DARK_GREY, labelsize=_TEXT, length=0, labelleft=y_labels)
        ax.grid(axis="y", color=GRID, lw=0.8)
        ax.spines[:].set_visible(False)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        below = "position in program order (ops)" if self.curve.size else "this source has no curve"
        if (device := self.profile.device) and self.curve.size and not device.capacity_bytes:
            below += f", on a {plain_label(device.name, 16)}"  # or else the capacity names it
        ax.set_xlabel(below, color=DARK_GREY, size=_TEXT)
        most = (48, 30, 22)[min(scale.panels, 3) - 1]
        ax.set_title(plain_label(heading, most), loc="left", size=10.5, weight="bold", color=INK)
        peak = "" if profile.peak_bytes is None else f"peak {size(profile.peak_bytes)}"
        over = profile.fits is False
        verdict = ", ".join(filter(None, [peak, "does not fit" if over else ""]))
        ax.set_title(verdict, loc="right", size=9.5, color=DARK_RED if over else INK)

    def _curve(self) -> None:
        firsts = np.arange(0, len(self.curve), -(-len(self.curve) // _STEPS))
        steps = np.maximum.reduceat(self.curve, firsts)  # the highest of each, so no spike is lost
        edges = np.append(firsts, len(self.curve)) - 0.5
        resident = min(self.evidence.resident_bytes, self.curve.min())
        self.ax.stairs(steps, edges, baseline=resident, fill=True, color=PALE_BLUE, lw=0)
        self.ax.axhspan(0, resident, color=PALE_GREY, lw=0)
        self.ax.stairs(steps, edges, baseline=None, color=BLUE, lw=1.3, zorder=4)
        if resident > 0.055 * self.scale.top:
            said = "arguments and outputs"
            self._text(
                self.right - self.letter, resident / 2, said, DARK_GREY, ha="right", va="center"
            )

    def _regions(self) -> None:
        row, regions = _ROW * self.scale.top, self.evidence.regions
        has_loops = any(region.kind == "loop" for region in regions)
        for region in regions:
            is_loop, width = region.kind == "loop", region.end - region.start + 1
            if is_loop and width < self.letter / 4:
                continue
            y = -row * (0.7 + (has_loops and not is_loop))
            gap = min(self.letter / 5, width / 4)
            ends = [region.start - 0.5 + gap, region.end + 0.5 - gap]
            color = BLUE if is_loop else DARK_GREY
            self.ax.plot(ends, [y, y], color=color, lw=0.7, marker="|", ms=5)
            for text in (region.label, region.label.removeprefix("loop ")):
                if (len(text) + 1) * self.letter * 0.85 <= width:
                    style: dict[str, Any] = {"ha": "center", "va": "center", "bbox": _CLEAR}
                    self._text(sum(ends) / 2, y, text, color, size=8, **style)
                    break

    def _bar(self, lifetime: Lifetime) -> None:
        """The bar sits as high under the curve as it fits, so that a spike is seen to be it."""
        start, end = lifetime.start - 0.5, lifetime.end + 0.5
        top = self.curve[lifetime.start : lifetime.end + 1].min()
        top = top if lifetime.is_temporary else lifetime.bytes
        self.ax.fill_between(
            [start, end], top - lifetime.bytes, top, color=ORANGE, lw=0, zorder=3, label="lifetime"
        )
        collective = writer(lifetime.buffer, self.evidence.collectives)
        what = [f"{collective.kind} ({collective.old_name})"] if collective else []
        lines = [plain_label(named(lifetime.buffer)), *what, size(lifetime.bytes)]
        self._label(lines, start, end, top - lifetime.bytes, top)

    def _label(self, lines: list[str], start: float, end: float, low: float, high: float) -> None:
        """Inside the bar if that is large enough, else beside it, else above the curve."""
        line, text = 0.072 * self.scale.top, "\n".join(lines)
        width, height = max(map(len, lines)) * self.letter, len(lines) * line
        style: dict[str, Any] = {"size": 9, "linespacing": 1.3, "va": "center", "ha": "center"}
        heights = np.linspace(high - 0.7 * height, low + 0.7 * height, 8)
        free = [y for y in heights if not self._crossed(y - height / 2, y + height / 2)]
        y = free[0] if free and height * 1.2 < high - low else None
        if y is not None and width < end - start:
            self._text((start + end) / 2, y, text, **style)
            return
        leader = {"arrowstyle": "-", "color": DARK_GREY, "lw": 0.7, "shrinkA": 2, "shrinkB": 0}
        for edge, side in ((end, 1), (start, -1)):
            x = edge + 3 * side * self.letter
            left, right = sorted((x, x + side * width))
            on_axes = self.left <= left and right <= self.right
            if y is not None and on_axes and self._highest(left, right) < y - height / 2:
                style["ha"], at = "left" if side > 0 else "right", (edge, y)
                break
        else:
            lines = [f"{lines[0]}, {lines[-1]}", *lines[1:-1]]
            half = min(max(map(len, lines)) * self.letter, self.right - self.left) / 2
            x = min(max((start + end) / 2, self.left + half), self.right - half)
            text, height = "\n".join(lines), len(lines) * line
            y = self._highest(x - half, x + half) + (height + line) / 2
            at = (min(max(x, start + self.letter / 3), end - self.letter / 3), high)
            if self._crossed(y - height / 2, y + height / 2):
                y = max(self._crossed(y - height / 2, y + height / 2)) + 0.6 * height
                y = y if y + height / 2 < self.scale.limit else low - (height + line) / 2
                at = (at[0], high if y > high else low)
        box = _CLEAR if y > self._highest(x, x) else None
        style |= {"arrowprops": leader, "bbox": box, "color": INK, "zorder": 6}
        self.ax.annotate(text, at, (x, y), **style).set_in_layout(False)

    def _crossed(self, low: float, high: float) -> list[float]:
        """The levels of the capacity and budget lines, with their labels, in that range."""
        return [level for level in self.levels if low - 0.05 * self.scale.top < level < high]

    def _line(
        self, level: float, said: str, color: str, dashes: tuple[float, ...], side: int
    ) -> None:
        """A line across the panel, labelled on the given side unless the curve is in the way."""
        self.levels.append(level)
        self.ax.axhline(level, color=color, lw=1.2, ls=(0, dashes), zorder=5)
        width = len(said) * self.letter * 0.9
        ends = [(self.left, self.left + width, "left"), (self.right - width, self.right, "right")]
        left, right, align = min(ends[::-side], key=lambda e: self._highest(*e[:2]) > level)
        x = left if align == "left" else right
        self._text(x, level, said, color, lift=3, ha=align, bbox=_CLEAR)

    def _highest(self, low: float, high: float) -> float:
        return self.curve[max(0, round(low)) : round(high) + 1].max(initial=0)

    def _pile(self, chosen: Lifetime | None) -> None:
        self.ax.set_xticks([])
        total, top = self.evidence.total_bytes, self.scale.top
        if not total:
            self._text(0, top / 2, "It gives no sizes either.", DARK_GREY, ha="center")
        layers = [
            (life.bytes, named(life.buffer), ORANGE if life == chosen else PALE_BLUE)
            for life in self.evidence.at_peak[:30]
        ]
        rest = "the rest" if layers else "buffers not listed"
        layers.append((max(0, total - sum(layer[0] for layer in layers)), rest, PALE_GREY))
        floor = 0
        for n_bytes, name, color in layers:
            edge = 0.8 if n_bytes > 0.01 * top else 0
            self.ax.bar(-0.36, n_bytes, 0.2, floor, color=color, ec="white", lw=edge)
            if n_bytes > 0.05 * top:
                said = f"{plain_label(name)}, {size(n_bytes)}"
                self._text(-0.24, floor + n_bytes / 2, said, va="center")
            floor += n_bytes

    def _capacity(self) -> None:
        capacity, scale, device = self.profile.capacity_bytes, self.scale, self.profile.device
        if not capacity or not device:
            return
        said = f"capacity: {size(capacity)}"
        part = "card" if device.platform == "gpu" else "core"
        said = f"{plain_label(device.name, 16)} {said} a {part}" if device.generation else said
        if capacity <= scale.limit:
            self._line(capacity, said, DARK_RED, (5, 3), side=1)
        else:  # a line at the top would make the curve look nearer to it than it is
            share = self.evidence.total_bytes / capacity
            used = f"{share:.0%}" if share >= 0.01 else "Under 1%"
            said = f"{used} of the {said}" if scale.panels < 3 else f"{used} of {size(capacity)}"
            self._text(self.right, scale.limit * 1.04, said, DARK_GREY, ha="right", bbox=_CLEAR)
