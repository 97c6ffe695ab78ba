"""The HTML file, opened from disk in Chromium with no network."""

from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.views.browsing import click_spike, clipboard, find_spike
from tpucourse import recorded
from tpumem import Profile, compare, load, size
from tpumem.diagnosis.lifetimes import regions
from tpumem.model import Source
from tpumem.views.page import write_page

ERRORS = Path(__file__).parents[1] / "formats" / "data"
MARKUP = "</script><img src=x onerror=alert(1)><b>$x$"

HEIGHTS = """canvas => {
  const { width, height } = canvas;
  const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
  const heights = Array(width).fill(0);
  for (let i = 0; i < width * height; i++) heights[i % width] += data[4 * i + 3] > 0;
  return heights;
}"""


@pytest.fixture
def gpt():
    return recorded("gpt")


@pytest.fixture
def show(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))

    def show(profile, after=None):
        page.goto(write_page(profile, tmp_path / "viewer.html", after=after).as_uri())
        find_spike(page)
        return page.get_by_role("slider").first

    yield show
    assert page.errors == []
    assert set(requests) == {(tmp_path / "viewer.html").as_uri()}


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})").all_inner_texts()


def window(chart):
    return tuple(map(int, chart.get_attribute("data-window").split("-")))


def test_the_spike_stays_pinned_and_its_shape_can_be_copied(page, show, gpt):
    show(gpt)
    logits, card = gpt.peak_buffers[0], page.get_by_label("Pinned buffer")
    click_spike(page)
    page.mouse.move(0, 0)
    expect(page.locator(".tm-tip")).to_be_hidden()
    for fact in (
        f"{logits.bytes:,} bytes",
        "{0,4}, {1,5}, {2,6} and {3,7}",
        f"{logits.start} to {logits.end}",
        logits.name,
        logits.last_user,
        logits.source.brief,
        logits.source.text,
    ):
        expect(card).to_contain_text(fact)

    bar, plot = (page.locator(part).bounding_box() for part in (".tm-lifetime", "canvas"))
    per_position = plot["width"] / len(gpt.curve)
    assert bar["x"] - plot["x"] == pytest.approx(logits.start * per_position, abs=1)
    assert bar["width"] == pytest.approx((logits.end - logits.start + 1) * per_position, abs=1)

    page.get_by_role("button", name="Copy the shape").click()
    expect(card).to_contain_text("Copied")
    assert clipboard(page) == str(logits.shape)

    page.evaluate("navigator.clipboard.writeText('')")
    page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject(); }")
    page.get_by_role("button", name="Copy the shape").click()
    assert clipboard(page) == str(logits.shape)


def test_the_pixels_follow_the_curve(page, show, gpt):
    chart = show(gpt)
    heights = page.locator("canvas").evaluate(HEIGHTS)
    scale = max(heights) / gpt.peak_bytes
    for position, n_bytes in enumerate(gpt.curve):
        x = int((position + 0.5) * len(heights) / len(gpt.curve))
        assert heights[x] == pytest.approx(n_bytes * scale, abs=1.5)
    for words in (size(gpt.capacity_bytes), size(gpt.peak_bytes), *(r.label for r in regions(gpt))):
        expect(chart).to_contain_text(words)

    page.get_by_label("Capacity to scale").check()
    heights, full = page.locator("canvas").evaluate(HEIGHTS), page.locator("canvas").bounding_box()
    share = gpt.peak_bytes / gpt.capacity_bytes
    assert max(heights) / full["height"] == pytest.approx(share, abs=0.01)


def test_a_spike_thinner_than_a_pixel_is_drawn_and_can_be_clicked(page, show, gpt):
    page.set_viewport_size({"width": 200, "height": 900})
    logits, peak = gpt.peak_buffers[0], gpt.peak_position
    thin = [replace(b, start=peak, end=peak) if b is logits else b for b in gpt.buffers]
    thin = [b for b in thin if b.storage != logits.storage or b.name == logits.name]
    curve = [
        sum(b.bytes for b in thin if b.start <= at <= b.end and not b.memory_space)
        for at in range(len(gpt.curve))
    ]
    show(replace(gpt, buffers=tuple(thin), curve=tuple(curve)))
    point = find_spike(page)
    page.locator("canvas").click(position=point | {"x": point["x"] + 4}, force=True)
    expect(page.locator(".tm-shape")).to_have_text(str(logits.shape))


def test_the_keyboard_walks_positions_and_buffers(page, show, gpt):
    chart = show(gpt)
    page.keyboard.press("Tab")
    last, peak = len(gpt.curve) - 1, gpt.peak_position
    steps = [("ArrowLeft", peak - 1), ("Home", 0), ("ArrowLeft", 0), ("End", last), ("p", peak)]
    for key, position in steps:
        page.keyboard.press(key)
        expect(chart).to_have_attribute("aria-valuenow", str(position))
        live = gpt.live_at(position)
        expect(page.locator(".tm-where")).to_contain_text(
            f"{size(gpt.curve[position])} at position {position} in {len(live)} buffers"
        )
        assert column(page, 3)[:10] == [size(buffer.bytes) for buffer in live[:10]]

    page.keyboard.press("ArrowDown")
    expect(page.locator(".tm-lifetime")).to_have_count(1)
    page.keyboard.press("Escape")
    expect(page.locator(".tm-lifetime")).to_have_count(0)

    page.locator("tbody tr").first.press("ArrowDown")
    expect(page.locator(".tm-shape")).to_have_text(str(gpt.peak_buffers[1].shape))


def test_the_table_sorts_searches_and_reaches_every_buffer(page, show, gpt):
    show(gpt)
    live = gpt.live_at(gpt.peak_position)
    page.get_by_role("button", name="Sort by padding").click()
    assert column(page, 4)[0] == size(max(buffer.padding_bytes for buffer in live))
    page.get_by_role("button", name="Sort by age").click()
    assert column(page, 5)[0] == str(gpt.peak_position)
    page.get_by_role("button", name="Sort by age").click()
    assert column(page, 5)[0] == "0"

    while (more := page.get_by_role("button", name="Show more")).is_visible():
        more.dispatch_event("click")
    assert sorted(column(page, 1)) == sorted(buffer.label for buffer in live)

    page.get_by_role("searchbox").fill("ALL-REDUCE 2048,1,12608")
    assert column(page, 1) == [live[0].name]
    page.get_by_role("searchbox").fill("no such buffer")
    assert column(page, 1) == []
    assert find_spike(page) is None


def test_zoom_and_pan(page, show, gpt):
    chart = show(gpt)
    whole = f"0-{len(gpt.curve) - 1}"
    chart.press("+")
    expect(chart).not_to_have_attribute("data-window", whole)
    start, end = window(chart)
    assert start < gpt.peak_position < end
    assert end - start == pytest.approx(len(gpt.curve) / 2, abs=2)

    page.mouse.move(800, 200)
    page.mouse.down()
    page.mouse.move(500, 200)
    page.mouse.up()
    expect(chart).not_to_have_attribute("data-window", f"{start}-{end}")
    assert window(chart)[0] > start
    expect(chart).to_have_attribute("aria-valuenow", str(gpt.peak_position))

    page.get_by_role("button", name="Show all positions").click()
    expect(chart).to_have_attribute("data-window", whole)
    page.mouse.move(600, 200)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(chart).not_to_have_attribute("data-window", whole)

    chart.press("0")
    expect(chart).to_have_attribute("data-window", whole)
    loop = next(region for region in regions(gpt) if region.kind == "loop")
    page.locator(".tm-loop").first.click()
    expect(chart).to_have_attribute("data-window", f"{loop.start}-{loop.end}")


def test_before_and_after_share_a_scale_and_list_what_changed(page, show, gpt):
    after = recorded("gpt_unstacked")
    show(gpt, after)
    high, low = (max(canvas.evaluate(HEIGHTS)) for canvas in page.locator("canvas").all())
    assert low / high == pytest.approx(after.peak_bytes / gpt.peak_bytes, abs=0.01)

    change = compare(gpt, after)
    page.get_by_label("Went from the peak").get_by_role("button").first.click()
    expect(page.locator(".tm-shape")).to_have_text(str(change.went[0].shape))
    came = page.get_by_label("Came to the peak").get_by_role("button")
    came.filter(has_text=change.came[0].shape.brief).first.click()
    expect(page.locator(".tm-shape")).to_contain_text(change.came[0].shape.brief)
    expect(page.locator(".tm-where")).to_contain_text(f"After: {size(after.peak_bytes)}")


def test_another_memory_space_has_its_own_chart_and_table(page, show, gpt):
    show(gpt)
    space = next(buffer.memory_space for buffer in gpt.buffers if buffer.memory_space)
    page.get_by_label("Memory space").select_option(str(space))
    page.get_by_role("button", name="Go to the peak").click()
    peak = max(sum(b.bytes for b in gpt.live_at(at, space)) for at in range(len(gpt.curve)))
    expect(page.locator(".tm-where")).to_contain_text(f"{size(peak)} at position")
    expect(page.locator(".tm-capacity")).to_have_count(0)


def test_a_source_that_lists_only_the_peak_keeps_its_whole_curve(page, show, gpt):
    show(gpt)
    whole = page.locator("canvas").evaluate(HEIGHTS)
    expect(page.locator(".tm-legend")).not_to_contain_text("not listed")
    show(replace(gpt, buffers=tuple(gpt.peak_buffers[:3])))
    expect(page.locator(".tm-legend")).to_contain_text("not listed")
    assert page.locator("canvas").evaluate(HEIGHTS) == whole


def test_a_list_of_buffers_with_no_curve_and_no_device(page, show, gpt):
    listed = tuple(gpt.peak_buffers[:5])
    show(replace(gpt, buffers=listed, curve=(), ops=(), device=None, notes=("Only five.",)))
    assert column(page, 1) == [buffer.label for buffer in listed]
    expect(page.locator("main")).to_contain_text("Only five.")
    expect(page.locator(".tm-capacity")).to_have_count(0)
    page.locator("canvas").click(force=True)
    expect(page.locator(".tm-shape")).to_have_text(str(listed[0].shape))

    show(Profile("nothing known"))
    expect(page.locator(".tm-heading")).to_have_text("Peak unknown")


@pytest.mark.parametrize("name", ["list", "one_buffer", "vmem_list", "scoped_vmem"])
def test_an_error_that_the_compiler_printed(page, show, name):
    error = load(ERRORS / f"{name}.txt")
    show(error)
    expect(page.locator(".tm-verdict")).to_have_text("does not fit")
    largest = error.peak_buffers[0]
    if largest.memory_space:
        expect(page.get_by_label("Memory space")).to_have_value(str(largest.memory_space))
    page.locator("tbody tr").first.click()
    expect(page.get_by_label("Pinned buffer")).to_contain_text(f"{largest.bytes:,} bytes")
    expect(page.locator(".tm-outline")).to_have_count(1)
    expect(page.locator(".tm-lifetime")).to_have_count(0)


def test_a_long_name_keeps_both_its_ends(page, show, gpt):
    page.set_viewport_size({"width": 1000, "height": 900})
    name = "state.opt_state[0].mu['params']['decoder']['layers']['mlp']['wi_1']['kernel']"
    show(replace(gpt, buffers=(replace(gpt.peak_buffers[0], name=name),)))
    assert column(page, 1) == [name]
    cell = page.locator("tbody td").first
    assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert page.locator(".tm-name-start").bounding_box()["width"] > 30


def test_the_label_of_a_spike_covers_no_other_tower(page, show, gpt):
    show(gpt)
    expect(page.locator(".tm-note").first).to_have_text(gpt.peak_buffers[0].shape.brief)
    curve = list(gpt.curve)
    for step in (-30, 30):
        curve[gpt.peak_position + step] = gpt.peak_bytes - 1
    show(replace(gpt, curve=tuple(curve)))
    assert find_spike(page)
    expect(page.locator(".tm-note")).to_have_count(0)
    expect(page.locator(".tm-peak")).to_have_count(1)


def test_names_are_text_and_never_markup(page, show, gpt):
    def renamed(buffer):
        source = Source(MARKUP.replace("/", ""), 1, text=MARKUP)
        op = replace(buffer.op, name=MARKUP, opcode=MARKUP, scope=MARKUP, stack=(source,))
        return replace(buffer, name=MARKUP, op=op, last_user=MARKUP)

    odd = replace(gpt, module=MARKUP, notes=(MARKUP,), buffers=tuple(map(renamed, gpt.buffers)))
    show(odd, recorded("gpt_unstacked"))
    click_spike(page)
    expect(page.get_by_label("Pinned buffer")).to_contain_text(MARKUP)
    assert column(page, 1)[0] == MARKUP
    assert MARKUP in page.title()
    expect(page.locator("img")).to_have_count(0)


def test_it_follows_the_light_and_dark_themes(page, show, gpt):
    show(gpt)
    for scheme, ink in (("light", "rgb(0, 0, 0)"), ("dark", "rgb(255, 255, 255)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator(".tm-peak")).to_have_css("fill", ink)
        expect(page.locator(".tm-viewer")).not_to_have_css("background-color", ink)
