"""Every test runs on 8 CPU devices and compiles for TPUs that are not attached."""

import os
import re
import shutil
from pathlib import Path

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["MPLBACKEND"] = "agg"

ROOT = Path(__file__).resolve().parent.parent


def missing(reason):
    """Skip a test whose tool is not installed. CI installs every tool, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_collection_modifyitems(items):
    """Notebooks take minutes each, so they start first, and the short tests fill in behind."""
    items.sort(key=lambda item: item.path.name != "test_notebooks.py")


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
