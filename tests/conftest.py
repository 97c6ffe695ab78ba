"""Every test runs on 8 CPU devices. One marked `tpu` or `gpu` is left out without that compiler."""

import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tpucourse import CPU_ONLY
from tpumem.compiler import gpu, tpu

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["MPLBACKEND"] = "agg"

ROOT = Path(__file__).resolve().parent.parent
OPTIONAL = {"tpu": tpu, "gpu": gpu}
LEFT_OUT = re.compile(r"needs the ([TG]PU)'s compiler(?:: (\w+))?$")
# The argument of `pytest.mark.tpu`, and why such a test cannot use the CPU's compiler.
TPU_REASONS = {
    "machines": "hold libtpu's topologies, capacities and refusals",
    "layout": "hold the TPU's tiles, padding and memory spaces",
    "cycles": "hold its cycle estimates, and the times that follow from them",
    "plan": "hold what it fuses, schedules or rematerializes, and the figures that follow",
    "kernels": "compile Pallas kernels or host offloading",
    "plugin": "load libtpu, or read what it writes",
    "course": "hold the course to its TPU budgets and recordings, and repeat its CPU tests there",
}


def missing(reason):
    """Skip a test whose tool is not installed. CI installs every tool, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_addoption(parser):
    for name in OPTIONAL:
        parser.addoption(f"--require-{name}", action="store_true", help="fail without its compiler")


def pytest_configure(config):
    for name, backend in OPTIONAL.items():
        if config.getoption(f"--require-{name}") and (problem := backend.problem()):
            raise pytest.UsageError(f"Cannot compile for a {name.upper()}: {problem}")


def pytest_collection_modifyitems(items):
    no_tpu, no_gpu = tpu.problem(), gpu.problem()
    for item in items:
        if marker := item.get_closest_marker("tpu"):
            (reason,) = marker.args
            assert reason in TPU_REASONS, f"{item.nodeid}: choose from {[*TPU_REASONS]}"
            if no_tpu:
                item.add_marker(pytest.mark.skip(reason=f"needs the TPU's compiler: {reason}"))
        if no_gpu and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs the GPU's compiler"))


def pytest_unconfigure(config):
    """After pytest's own last line, say what was left out."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    skipped = (report.longrepr[2] for report in getattr(reporter, "stats", {}).get("skipped", ()))
    found = [match.groups() for text in skipped if (match := LEFT_OUT.search(text))]
    for reason, n in Counter(reason for _, reason in found if reason).most_common():
        reporter.line(f"{n:5} {TPU_REASONS[reason]}")
    for name, n in sorted(Counter(name for name, _ in found).items(), reverse=True):
        reporter.line(
            f"{n} tests were left out, because they need the {name}'s compiler. "
            f"`make test-{name.lower()}` runs them."
        )


@pytest.fixture(autouse=True)
def course_machine(request, monkeypatch):
    """The course compiles for the CPU wherever the tests run, unless one is marked for the TPU."""
    monkeypatch.setenv(CPU_ONLY, "" if request.node.get_closest_marker("tpu") else "1")


@pytest.fixture(scope="session")
def shared():
    """Profiles and error messages that other people captured, kept outside the repository."""
    folder = ROOT.parent / "shared"
    if not (folder / "profiles").is_dir():
        pytest.skip("needs the third-party profiles beside the checkout")
    return folder


@pytest.fixture(scope="session")
def browser():
    """Headless Chromium that can resolve no name, and so reaches only this machine."""
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if path is None:
        missing("needs Chromium on PATH")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[offline, "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page that lists its errors in `errors`, and the requests it was denied in `blocked`."""
    context = browser.new_context(
        viewport={"width": 1280, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )
    page = context.new_page()
    page.set_default_timeout(120_000)
    page.errors, page.blocked = [], []
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))

    def block(route):
        page.blocked.append(route.request.url)
        route.abort()

    context.route(re.compile(r"^https?://(?!(127\.0\.0\.1|localhost)[:/])"), block)
    yield page
    context.close()


@pytest.fixture(scope="session")
def bubblewrap():
    from tpucourse.grading.sandbox import Sandbox, Unavailable

    try:
        return Sandbox.bubblewrap()
    except Unavailable as error:
        missing(str(error))
