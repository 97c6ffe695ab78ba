"""The lessons' diagrams. Each is on white paper of its own, so it reads in a dark theme too."""

from collections.abc import Mapping
from itertools import pairwise, product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, Rectangle

from tpucourse.notebook.explorers import sheet, write
from tpumem.model import size
from tpumem.views.palette import (
    BLUE,
    DARK_GREY,
    DARK_RED,
    GREY,
    INK,
    ORANGE,
    PALE_BLUE,
    PALE_GREY,
    SKY,
)

Point = tuple[float, float]


def _note(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    write(axes, x, y, text, **{"size": 9, "ha": "center", "color": DARK_GREY, **style})


def _heading(axes: Axes, y: float, text: str) -> None:
    write(axes, 0.15, y, text, weight="bold")


def _box(axes: Axes, corner: Point, extent: Point, text: str = "", fill: str = PALE_BLUE) -> None:
    axes.add_patch(Rectangle(corner, *extent, facecolor=fill, edgecolor=GREY, linewidth=0.8))
    _note(axes, corner[0] + extent[0] / 2, corner[1] + extent[1] / 2, text, color=INK)


def _arrow(axes: Axes, start: Point, end: Point, heads: str = "-|>", colour: str = INK) -> None:
    style: dict[str, Any] = {"mutation_scale": 10, "shrinkA": 0, "shrinkB": 0, "linewidth": 1.1}
    axes.add_patch(FancyArrowPatch(start, end, arrowstyle=heads, color=colour, **style))


def chip() -> Any:
    """A TPU v3-8, and what one of its cores is made of."""
    axes = sheet(2.9)
    _heading(axes, 0.2, "A TPU v3-8: four chips, two cores each")
    for x in (0.2, 1.85):
        for y in (0.5, 1.75):
            _box(axes, (x, y), (1.25, 0.8), fill="white")
            _box(axes, (x + 0.08, y + 0.1), (0.5, 0.6), "core", PALE_GREY)
            _box(axes, (x + 0.67, y + 0.1), (0.5, 0.6), "core", PALE_GREY)
        _arrow(axes, (x + 0.62, 1.3), (x + 0.62, 1.75), "<|-|>", BLUE)
    for y in (0.9, 2.15):
        _arrow(axes, (1.45, y), (1.85, y), "<|-|>", BLUE)
    _note(axes, 1.65, 2.73, "The arrows are the network (ICI).", color=BLUE)

    write(axes, 3.9, 0.2, "One core", weight="bold")
    _box(axes, (3.9, 0.5), (3.55, 2.25), fill=PALE_GREY)
    axes.plot([3.02, 3.9, 3.9, 3.02], [0.6, 0.5, 2.75, 1.2], color=GREY, linewidth=0.8, ls=":")
    _box(
        axes,
        (4.05, 0.65),
        (1.45, 1.95),
        "HBM\n16 GiB\n\nEvery array lives\nhere, and this is\nwhat runs out.",
        ORANGE,
    )
    _box(axes, (5.85, 0.65), (1.45, 0.85), "VMEM\nsmall and fast:\nthe pieces in use")
    _box(axes, (5.85, 1.85), (1.45, 0.75), "matrix units (MXU)\nand vector unit", "white")
    _arrow(axes, (5.5, 1.07), (5.85, 1.07), "<|-|>")
    _arrow(axes, (6.57, 1.5), (6.57, 1.85), "<|-|>")
    return axes.figure


def gpt() -> Any:
    """The GPT's forward pass, with the shape of each activation."""
    axes = sheet(2.75)
    _heading(axes, 0.2, "The GPT, and the shape of the array that each part passes on")
    parts = [
        ("embedding", "looks up a vector\nfor each token", PALE_BLUE),
        ("12 blocks", "each is attention,\nthen an MLP", PALE_BLUE),
        ("output layer", "scores every word\nat every token", ORANGE),
        ("cross-entropy", "compares the scores\nwith the targets", ORANGE),
    ]
    passed = [
        "tokens\n[batch, 2048]",
        "[batch, 2048, 1024]",
        "h\n[batch, 2048, 1024]",
        "logits\n[batch, 2048, 50432]",
        "loss\none number",
    ]
    for i, shape in enumerate(passed):
        x = 0.55 + 1.62 * i
        _arrow(axes, (x - 0.2, 1.4), (x + 0.2, 1.4))
        axes.plot([x, x], [0.98, 1.33], color=GREY, linewidth=0.8, ls=":")
        _note(axes, x, 0.93, shape, va="bottom", color=DARK_RED if "logits" in shape else INK)
    for i, (name, job, fill) in enumerate(parts):
        _box(axes, (0.75 + 1.62 * i, 1.15), (1.22, 0.5), name, fill)
        _note(axes, 1.36 + 1.62 * i, 1.88, job)
    _arrow(axes, (3.99, 2.15), (6.83, 2.15), "-", DARK_RED)
    _note(axes, 5.41, 2.28, "the head", color=DARK_RED)
    _note(
        axes,
        3.8,
        2.58,
        "The sequence is 2048 tokens, the hidden size 1024, and the vocabulary 50432 words.",
    )
    return axes.figure


def _matrix(axes: Axes, corner: Point, extent: Point, half: str, fill: str) -> None:
    """A matrix of which one core holds the `half` that is "left", "top" and so on, or "all"."""
    (x, y), (width, height) = corner, extent
    held = {
        "all": (corner, extent),
        "left": (corner, (width / 2, height)),
        "right": ((x + width / 2, y), (width / 2, height)),
        "top": (corner, (width, height / 2)),
        "bottom": ((x, y + height / 2), (width, height / 2)),
    }
    _box(axes, corner, extent, fill="white")
    _box(axes, *held[half], fill=fill)


def _product(axes: Axes, y: float, h: str, w: str, logits: str) -> None:
    """One core's part in `h @ w`."""
    _matrix(axes, (1.3, y), (0.4, 0.8), h, SKY)
    _note(axes, 1.88, y + 0.4, "×", size=12)
    _matrix(axes, (2.05, y + 0.2), (1.1, 0.4), w, SKY)
    _note(axes, 3.33, y + 0.4, "=", size=12)
    _matrix(axes, (3.5, y), (1.1, 0.8), logits, ORANGE)


def _name_the_matrices(axes: Axes, y: float) -> None:
    _note(axes, 1.45, y, "h\n[tokens, hidden]", color=INK)
    _note(axes, 2.65, y, "w\n[hidden, words]", color=INK)
    _note(axes, 4.05, y, "logits\n[tokens, words]", color=INK)


def all_reduce() -> Any:
    """Why splitting the axis that a product sums over needs a sum across cores."""
    axes = sheet(3.2)
    _heading(axes, 0.2, "Two cores split the hidden axis. Each holds what is coloured.")
    _name_the_matrices(axes, 0.65)
    _note(axes, 6.9, 0.65, "logits,\nfinished", color=INK)
    for y, core, h, w in [(0.95, "first", "left", "top"), (2.0, "second", "right", "bottom")]:
        write(axes, 0.15, y + 0.4, f"{core} core")
        _product(axes, y, h, w, "all")
        _note(axes, 4.05, y + 0.4, f"{core} half\nof the terms", color=INK)
        _box(axes, (6.35, y), (1.1, 0.8), "the sum\nof both", ORANGE)
        _arrow(axes, (4.6, y + 0.4), (5.05, 1.88 + (y - 1.48) / 4))
        _arrow(axes, (5.9, 1.88 + (y - 1.48) / 4), (6.35, y + 0.4))
    _box(axes, (5.05, 1.63), (0.85, 0.5), "all-reduce", PALE_GREY)
    _note(
        axes,
        3.8,
        3.03,
        "Half of the work, but a result of the full size, all of which crosses the network.",
    )
    return axes.figure


def splits() -> Any:
    """The three axes of the head's product, each split over two cores."""
    axes = sheet(4.0)
    _heading(axes, 0.2, "Three ways to split a product in two. One core holds what is coloured.")
    _name_the_matrices(axes, 0.65)
    write(axes, 5.0, 0.65, "Summed across cores is\nthe one that is not split:", size=9)
    rows = [
        ("hidden axis", ("left", "top", "all"), "the logits,\nin the forward pass"),
        ("words", ("all", "left", "left"), "the gradient for h,\nin the backward pass"),
        ("tokens", ("top", "all", "top"), "the gradient for w,\nin the backward pass"),
    ]
    for i, (axis, halves, summed) in enumerate(rows):
        y = 0.98 + i
        write(axes, 0.15, y + 0.4, f"split the\n{axis}")
        _product(axes, y, *halves)
        write(axes, 5.0, y + 0.4, summed, color=INK if i else DARK_RED)
    return axes.figure


def loops() -> Any:
    """When each example's logits are live, under three ways to take a loop's gradient."""
    axes = sheet(4.1)
    forward, backward = [f"F{n}" for n in range(1, 5)], [f"B{n}" for n in range(4, 0, -1)]
    rows = [
        ("A plain loop", "keeps all, and repeats nothing", forward + backward),
        (
            "A checkpoint in the loop",
            "keeps one, and makes each twice",
            forward + [op for n in range(4, 0, -1) for op in (f"F{n}", f"B{n}")],
        ),
        (
            "The gradient in the loop",
            "keeps one, and repeats nothing",
            [op for n in range(1, 5) for op in (f"F{n}", f"B{n}")],
        ),
    ]
    for row, (name, effect, ops) in enumerate(rows):
        floor = 1.15 + row
        _heading(axes, floor, name)
        write(axes, 0.15, floor + 0.22, effect, size=9, color=DARK_GREY)
        places = [2.5 + 0.41 * i for i in range(len(ops) + 1)]
        for op, (left, right) in zip(ops, pairwise(places), strict=True):
            _box(
                axes, (left, floor), (right - left, 0.3), op, PALE_BLUE if "F" in op else PALE_GREY
            )
        for start, op in enumerate(ops):
            if "F" in op:  # its logits wait for the backward op, unless they are made again first
                later = ops[start + 1 :]
                end = start if op in later else ops.index(f"B{op[1]}")
                level = int(op[1]) if row == 0 else 1
                width = places[end + 1] - places[start]
                _box(
                    axes, (places[start], floor - 0.08 - 0.23 * level), (width, 0.23), op[1], ORANGE
                )
    _note(
        axes,
        3.8,
        3.82,
        "Time runs to the right. F2 and B2 are the forward and backward pass of example 2.\n"
        "An orange bar is one example's logits, for as long as they are live.",
    )
    return axes.figure


def _chain(axes: Axes, y: float, parts: list[tuple[str, str]], widths: list[str]) -> None:
    """Boxes in a row, with the width of what passes along each arrow."""
    for i, width in enumerate(widths):
        x = 0.15 + 1.35 * i
        _arrow(axes, (x, y), (x + 0.5, y))
        _note(axes, x + 0.25, y - 0.45, width, color=DARK_RED, va="bottom")
        axes.plot([x + 0.25] * 2, [y - 0.42, y - 0.07], color=GREY, linewidth=0.8, ls=":")
    for i, (name, fill) in enumerate(parts):
        _box(axes, (0.65 + 1.35 * i, y - 0.3), (0.85, 0.6), name, fill)


def block() -> Any:
    """The two halves of a Llama's block, with the values that each step makes for one token."""
    axes = sheet(4.15)
    _heading(axes, 0.2, "One block: first attention")
    attention = [
        ("norm", PALE_GREY),
        ("query\nkey\nvalue", PALE_BLUE),
        ("softmax\nof q · k", PALE_GREY),
        ("mix v by\nthe scores", PALE_GREY),
        ("out", PALE_BLUE),
    ]
    made = ["q: hidden\nk, v: narrow", "scores:\nheads × sequence", "hidden", "hidden"]
    _chain(axes, 1.3, attention, ["hidden", "hidden", *made])
    _heading(axes, 2.05, "and then the MLP")
    mlp = [("norm", PALE_GREY), ("gate\nup", PALE_BLUE), ("silu(gate)\n× up", PALE_GREY)]
    _chain(
        axes, 3.0, [*mlp, ("down", PALE_BLUE)], ["hidden", "hidden", "mlp, twice", "mlp", "hidden"]
    )
    _note(
        axes,
        3.8,
        3.78,
        "Each name in a blue box is a matrix. Above an arrow are the values made for a token.\n"
        "narrow = hidden / heads × kv_heads. Each half adds its result to its input.",
    )
    return axes.figure


def trades() -> Any:
    """Saved activations through one step: all kept, and under each of three trades."""
    axes = sheet(4.35)
    hill = [1, 2, 3, 4, 4, 3, 2, 1]
    rows: list[tuple[str, str, list[Point]]] = [  # each stretch is (on the device, on the host)
        ("Keep it all", "", [(n, 0.0) for n in hill]),
        ("Recompute", "costs FLOPs", [(1 + 0.2 * (n - 1), 0.0) for n in hill]),
        ("Accumulate", "costs a second gradient\n(not drawn)", [(n / 2, 0.0) for n in hill * 2]),
        ("Offload", "costs transfers", [(1, n - 1) for n in hill]),
    ]
    for row, (name, price, heights) in enumerate(rows):
        floor, width = 0.95 + 0.92 * row, 4.8 / len(heights)
        _heading(axes, floor - 0.35, name)
        write(axes, 0.15, floor - 0.22, price, size=9, va="top", color=DARK_GREY)
        for i, (held, away) in enumerate(heights):
            x, fill = 2.5 + width * i, ORANGE if i % 8 < 4 else SKY
            _box(axes, (x, floor - 0.18 * held), (width, 0.18 * held), fill=fill)
            if away:
                _box(axes, (x, floor - 0.18 * (held + away)), (width, 0.18 * away), fill="white")
    _note(axes, 4.9, floor - 0.45, "on the host", backgroundcolor="white")
    _note(
        axes,
        3.8,
        4.05,
        "A sketch of the activations that are held, as a step goes through four layers:\n"
        "forward in orange, and then backward in blue.",
    )
    return axes.figure


def scores() -> Any:
    """One head's causal scores: all at once, by blocks of queries, and by tiles."""
    axes = sheet(3.5)
    panels = [
        ("All at once", "sequence × sequence", lambda row, column: True),
        ("A block of queries", "block × sequence", lambda row, column: row == 3),
        (
            "A tile, as in flash attention",
            "block × block",
            lambda row, column: (row, column) == (3, 1),
        ),
    ]
    for panel, (name, live, is_live) in enumerate(panels):
        left = 0.55 + 2.4 * panel
        write(axes, left + 0.95, 0.2, name, weight="bold", ha="center")
        for row, column in product(range(5), repeat=2):
            fill = ORANGE if is_live(row, column) else PALE_BLUE if column <= row else "white"
            corner = left + 0.38 * column, 0.62 + 0.38 * row
            _box(axes, corner, (0.38, 0.38), "×" if column > row else "", fill)
        _note(axes, left + 0.95, 0.48, "keys")
        _note(axes, left - 0.14, 1.57, "queries", rotation=90)
        _note(axes, left + 0.95, 2.72, f"live: {live}", color=DARK_RED)
    _note(
        axes,
        3.8,
        3.18,
        "One head's scores. Orange is in memory at one time, and blue is made at another.\n"
        "A crossed tile is masked, since its keys come after its queries.",
    )
    return axes.figure


def shardings() -> Any:
    """What one of four devices holds of the weights, the gradients and Adam's moments."""
    axes = sheet(3.65)
    _heading(axes, 0.2, "One device of four holds what is coloured")
    names = ("weights", "gradients", "Adam's\nmean", "Adam's\nsquare")
    rows = [
        ("Data parallel", 4, "all-reduce the gradients"),
        ("ZeRO-1", 2, "reduce-scatter the gradients,\nall-gather the new weights"),
        ("FSDP", 0, "for each layer: all-gather its\nweights, going forward and back;\n"
         "reduce-scatter its gradients"),
    ]  # fmt: skip
    for column, name in enumerate(names):
        _note(axes, 1.85 + 0.95 * column, 0.62, name, color=INK)
    write(axes, 5.3, 0.62, "What crosses the network", size=9)
    for row, (name, whole, sent) in enumerate(rows):
        y = 0.92 + 0.9 * row
        write(axes, 0.15, y + 0.36, name)
        write(axes, 5.3, y + 0.36, sent, size=9, color=DARK_GREY)
        for column, part in product(range(4), repeat=2):
            fill = (SKY if column < 2 else ORANGE) if column < whole or part == 1 else "white"
            _box(axes, (1.5 + 0.95 * column, y + 0.18 * part), (0.7, 0.18), fill=fill)
    return axes.figure


def budget(parts: Mapping[str, float], most: float) -> Any:
    """A budget of `most` bytes as a bar, with what is left once the `parts` have their share."""
    axes, left = sheet(1.75), 0.2
    _heading(axes, 0.2, f"One device's {size(most)}, on paper")
    shares = {**parts, "left for all the rest": most - sum(parts.values())}
    for i, (name, n_bytes) in enumerate(shares.items()):
        width = 7.2 * n_bytes / most
        fill = (SKY, PALE_BLUE, ORANGE)[i % 3] if name in parts else "white"
        _box(axes, (left, 0.5), (width, 0.6), size(n_bytes), fill)
        _note(axes, left + width / 2, 1.2, name, color=INK, va="top")
        left += width
    return axes.figure
