import io
import re
import socket
import subprocess
import sys
import time
import types

import numpy as np
import pytest
from PIL import Image

import tpumem
from tpucourse import recorded
from tpucourse.notebook import xprof_page
from tpucourse.notebook.xprof_page import close_xprof, open_xprof

# Takes XProf's place where only the starting and stopping are under test.
STAND_IN = """
import socket, sys, time

def main():
    option = lambda name: sys.argv[sys.argv.index(name) + 1]
    with socket.create_server((option("--host"), int(option("--port")))):
        time.sleep(300)
"""
CONTROLS = [
    "Sessions",
    "Tools",
    "XLA Modules",
    "Memory Types",
    "Memory Allocation Size (MiB) vs Program Order",
    "Buffer Allocation Timeline",
    "HLO Ops at Peak Memory Allocation Time",
    "by Program Order",
    "by Buffer Size",
    "by Padding Size",
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    close_xprof()


def install(tmp_path, server=STAND_IN):
    package = tmp_path / xprof_page.PACKAGES / "xprof"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "server.py").write_text(server)


def port_of(text):
    return int(re.search(r"http://127\.0\.0\.1:(\d+)/", text)[1])


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_without_xprof_it_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr(xprof_page, "find_spec", lambda name: None)
    assert "%pip install --quiet --target xprof-packages" in open_xprof(tmp_path).text


def test_a_grader_starts_no_server(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUMEM_GRADING", "1")
    assert "not started" in open_xprof(tmp_path).text


def test_only_a_local_folder_is_served(tmp_path):
    with pytest.raises(tpumem.TpumemError, match="not a folder on this machine"):
        open_xprof(tmp_path / "missing")


def test_one_server_a_folder_until_it_is_closed(tmp_path):
    install(tmp_path)
    port = port_of(open_xprof(tmp_path).text)
    assert port_of(open_xprof(tmp_path, run="other").text) == port and listens(port)
    close_xprof()
    assert not listens(port)


def test_a_server_that_fails_is_reported(tmp_path):
    install(tmp_path, "raise ImportError('no such wheel')")
    assert "did not start (ImportError: no such wheel)" in open_xprof(tmp_path).text


def test_a_server_that_never_answers_is_given_up(tmp_path, monkeypatch):
    install(tmp_path, "import time; time.sleep(300)")
    monkeypatch.setattr(xprof_page, "START_SECONDS", 0.3)
    assert "no answer" in open_xprof(tmp_path).text


def test_the_server_goes_with_a_kernel_that_dies(tmp_path):
    install(tmp_path)
    kernel = (
        "import os; from tpucourse.notebook.xprof_page import open_xprof; "
        "print(open_xprof('.'), flush=True); os._exit(1)"
    )
    died = subprocess.run([sys.executable, "-c", kernel], capture_output=True, text=True)
    port, deadline = port_of(died.stdout), time.monotonic() + 60
    while listens(port) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not listens(port)


def test_colab_is_asked_for_a_link_and_a_frame(tmp_path, monkeypatch):
    install(tmp_path)
    asked = {}
    output = types.ModuleType("google.colab.output")
    output.serve_kernel_port_as_window = lambda port, path, **_: asked.update(link=(port, path))
    output.serve_kernel_port_as_iframe = lambda port, path, **_: asked.update(frame=(port, path))
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("google.colab"))
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    open_xprof(tmp_path, run="first")
    port, path = asked["frame"]
    assert asked["link"] == (port, path) and listens(port)
    assert path == "/?tool=memory_viewer&run=first"


def on_the_tallest_bar(canvas):
    """A third of the way down, only the spike is drawn."""
    pixels = np.asarray(Image.open(io.BytesIO(canvas.screenshot())).convert("RGB"))
    y = len(pixels) // 3
    (coloured,) = np.nonzero(np.ptp(pixels[y], axis=1) > 30)
    return {"x": float(np.median(coloured)), "y": y}


@pytest.mark.slow
def test_the_real_page_has_the_spike_and_the_controls_that_the_lesson_names(tmp_path, page):
    pytest.importorskip("xprof")
    step = recorded("gpt")
    run = tpumem.export(step, tmp_path)
    page.goto(re.search(r"http\S+", open_xprof(tmp_path, run.name).text)[0])
    page.get_by_text(f"Peak memory allocation: {step.peak_bytes / 2**20:.2f} MiB").wait_for()
    text = page.inner_text("body")
    assert [name for name in CONTROLS if name not in text] == []
    assert f"{step.needed_bytes / 2**20:.2f} MiB (with fragmentation)" in text

    timeline = page.locator("buffer-allocation-timeline canvas").first
    timeline.click(position=on_the_tallest_bar(timeline))
    page.mouse.move(0, 0)
    card = page.locator(".timeline-tooltip").inner_text(timeout=20_000)
    wanted = ["Size", "Shape", "Lifetime Span", "Framework Op", "f32[32,2048,1,12608]"]
    assert [name for name in wanted if name not in card] == []

    tpumem.export(recorded("gpt_unstacked"), tmp_path)
    page.reload()
    page.get_by_text("Sessions (2)").wait_for()
