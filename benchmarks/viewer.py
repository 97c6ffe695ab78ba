"""How quickly the viewer draws a large profile and answers a click. Its table is in the docs.

python -m benchmarks.viewer [--buffers 50000] [--lab] [--screenshots]
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect, sync_playwright

from tests.views.browsing import click_spike, jupyterlab, run
from tpucourse import recorded
from tpumem.hlo.proto import live_bytes
from tpumem.model import Op, Profile
from tpumem.views.page import write_page

ROOT = Path(__file__).resolve().parent.parent
DRAW_LIMIT, CLICK_LIMIT = 2.0, 0.1  # seconds
RUNS, CLICKS = 3, 20

# A timeout set in an animation frame runs once that frame has been painted.
_WATCH = """
const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
window.clicks = [];
addEventListener("pointerup", ({ timeStamp }) => {
  clicks.push(painted().then(() => performance.now() - timeStamp));
}, true);
window.drawn = async (chart) => {
  while (!document.querySelector(chart)) await new Promise((done) => setTimeout(done, 10));
  await painted();
};
"""
_CHART = ".tm-chart[data-window]"


def repeated(n_buffers: int) -> Profile:
    """The recorded GPT step, end to end until it has `n_buffers`. The steps share their state."""
    step = recorded("gpt")
    temporaries = [b for b in step.buffers if b.kind == "temporary"]
    state = [b for b in step.buffers if b.kind != "temporary"]
    copies, length = -(-(n_buffers - len(state)) // len(temporaries)), len(step.ops)
    storages = 1 + max(b.storage for b in step.buffers)
    buffers, ops = [replace(b, end=copies * length - 1) for b in state], []
    for copy in range(copies):
        shift = copy * length
        moved = {op.name: _moved(op, f".{copy}", shift) for op in step.ops}
        ops += moved.values()
        buffers += [
            replace(
                b,
                name=f"{b.name}.{copy}",
                op=moved.get(b.op.name, b.op),
                start=b.start + shift,
                end=b.end + shift,
                storage=b.storage + copy * storages,
                last_user=b.last_user and f"{b.last_user}.{copy}",
            )
            for b in temporaries
        ]
    curve = live_bytes(buffers, len(ops))
    return replace(step, buffers=tuple(buffers), ops=tuple(ops), curve=curve, hlo_proto=None)


def _moved(op: Op, suffix: str, shift: int) -> Op:
    return replace(
        op,
        name=op.name + suffix,
        operands=tuple(name + suffix for name in op.operands),
        inside=tuple(name + suffix for name in op.inside),
        position=op.position + shift,
        first=None if op.first is None else op.first + shift,
    )


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _clicks(page: Page) -> list[float]:
    canvas = page.locator(".tm-chart canvas")
    box = canvas.bounding_box()
    for i in range(CLICKS):
        point = {"x": box["width"] * (i + 0.5) / CLICKS, "y": box["height"] * (0.97 - 0.01 * i)}
        canvas.click(position=point, force=True)
        page.evaluate("clicks.at(-1)")
    return [ms / 1000 for ms in page.evaluate("Promise.all(clicks)")[-CLICKS:]]


Rows = Iterator[tuple[str, list[float], float | None]]


def page_rows(page: Page, profile: Profile, folder: Path) -> Rows:
    file = folder / "large.html"

    def draw() -> None:
        page.goto(file.as_uri())
        page.evaluate(f"drawn({_CHART!r})")

    yield (
        "Write the HTML file",
        [_seconds(lambda: write_page(profile, file)) for _ in range(RUNS)],
        None,
    )
    print(f"The file takes {file.stat().st_size / 2**20:.1f} MiB.", file=sys.stderr)
    yield "Open the file, to the painted chart", [_seconds(draw) for _ in range(RUNS)], DRAW_LIMIT
    yield "Click in the file, to the painted answer", _clicks(page), CLICK_LIMIT


def lab_rows(page: Page, n_buffers: int, folder: Path) -> Rows:
    setup = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from benchmarks.viewer import repeated\n"
        "from tpumem import viewer\n"
        f"profile = repeated({n_buffers})\n"
        "print('ready')"
    )
    with jupyterlab(folder) as lab:
        lab.write("large.ipynb", setup, "viewer(profile)")
        cells = lab.open(page, "large.ipynb")
        run(cells.first).get_by_text("ready").wait_for()

        def draw() -> None:
            page.keyboard.press("Control+Enter")
            page.evaluate(f"drawn({_CHART + ':not(.old)'!r})")

        times = []
        for _ in range(RUNS):
            page.locator(_CHART).evaluate_all("all => all.forEach(c => c.classList.add('old'))")
            cells.nth(1).locator(".cm-content").click()
            times.append(_seconds(draw))
            # The kernel goes on to draw the still picture; the next run must not queue behind it.
            expect(cells.nth(1).locator(".jp-InputPrompt")).not_to_contain_text("*")
            page.wait_for_timeout(2000)
        yield "Run the cell in JupyterLab, to the painted chart", times, DRAW_LIMIT
        yield "Click in JupyterLab, to the painted answer", _clicks(page), CLICK_LIMIT


def screenshots(page: Page, folder: Path) -> None:
    gpt, fixed = recorded("gpt"), recorded("gpt_unstacked")
    for name, after, theme in (("viewer", None, "light"), ("viewer-before-after", fixed, "dark")):
        page.emulate_media(color_scheme=theme)
        page.goto(write_page(gpt, folder / "gpt.html", after=after).as_uri())
        click_spike(page)
        page.mouse.move(0, 0)
        page.get_by_role("button", name="Go to the peak").click()
        page.mouse.click(0, 0)
        file = ROOT / "docs" / "images" / f"{name}.png"
        page.locator(".tm-viewer").screenshot(path=file)
        Image.open(file).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
            file, optimize=True
        )


def report(rows: Rows) -> bool:
    """Print the rows, and say whether every median is within its limit."""
    is_within = True
    for name, times, limit in rows:
        median = statistics.median(times)
        is_within &= limit is None or median < limit
        print(f"| {name} | {median * 1e3:.0f} | {max(times) * 1e3:.0f} |", flush=True)
    return is_within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--buffers", type=int, default=50_000)
    parser.add_argument("--lab", action="store_true", help="also time it in JupyterLab")
    parser.add_argument("--screenshots", action="store_true", help="only retake the docs' pictures")
    args = parser.parse_args()
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        if args.screenshots:
            size = {"width": 1100, "height": 950}
            screenshots(browser.new_page(viewport=size, device_scale_factor=1.5), folder)
            return 0
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
        page.set_default_timeout(120_000)
        page.add_init_script(_WATCH)
        profile = repeated(args.buffers)
        print(f"{len(profile.buffers):,} buffers, {len(profile.ops):,} positions\n")
        print("| Measured | Median, ms | Slowest, ms |\n|---|---|---|")
        is_within = report(page_rows(page, profile, folder))
        if args.lab:
            is_within &= report(lab_rows(page, args.buffers, folder))
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())
