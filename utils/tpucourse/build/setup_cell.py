"""What every notebook starts with: a badge, a setup cell, and metadata that asks for a TPU."""

import json
import re
from typing import Any
from urllib.parse import quote

from tpucourse.build.course import Course
from tpumem import __version__
from tpumem.compiler.runtime import PINNED_JAX, PINNED_LIBTPU
from tpumem.model import TpumemError

WHEEL = f"tpumem-{__version__}-py3-none-any.whl"
_COLAB = "https://colab.research.google.com"
_GITHUB = re.compile(r"(?:https://github\.com/|git@github\.com:)?([\w-]+/[\w.-]+?)(?:\.git)?/?")
_GIT_URL = re.compile(r"(https?|ssh|file)://[^\s;#]+")

_SETUP = """\
# @title Set up {{ display-mode: "form" }}
# Run this first. It installs the course on Colab or Kaggle, and leaves your own copy alone.
import {modules}
from importlib.metadata import distributions, version

pins = {pins}
found = {{name: dist.version for name in pins for dist in distributions(name=name)}}
hosted = "COLAB_RELEASE_TAG" in os.environ or "KAGGLE_KERNEL_RUN_TYPE" in os.environ
if "tpumem" not in found or (hosted and found != pins):
{package}
    print("Installing the course and its TPU compiler. This takes a minute.")
    ran = subprocess.run([sys.executable, "-m", "pip", "install", package], capture_output=True)
    if ran.returncode:
        raise RuntimeError(f"pip failed. Is internet access on?\\n{{ran.stderr.decode()}}")
if "jax" in sys.modules and sys.modules["jax"].__version__ != version("jax"):
    raise RuntimeError("Another jax was already imported. Restart the session and run this first.")

import tpucourse

tpucourse.start({variant})"""

# A browser adds " (1)" to the name of a second download, and pip refuses such a name.
_FROM_UPLOAD = f"""\
    wheel, renamed = "{WHEEL}", "*tpumem-{__version__}*.whl"
    places = [".", "..", "/kaggle/input/**"]
    uploads = [path for at in places for path in glob.glob(f"{{at}}/{{renamed}}", recursive=True)]
    if not uploads and hosted:
        raise RuntimeError(f"Upload {{wheel}} (Colab: Files; Kaggle: Input), then run this again.")
    if not uploads:
        raise RuntimeError(f"Put {{wheel}} in this notebook's folder, then run this again.")
    newest = max(uploads, key=os.path.getmtime)
    package = shutil.copy(newest, os.path.join(tempfile.mkdtemp(), wheel)) + "[course]\""""


def repository_url(course: Course) -> str | None:
    """The git URL that `repository` names, or `None` while it is empty."""
    named = course.settings.get("repository", "")
    if named == "":
        return None
    if isinstance(named, str) and (github := _GITHUB.fullmatch(named)):
        return f"https://github.com/{github[1]}"
    if isinstance(named, str) and _GIT_URL.fullmatch(named):
        return named
    raise TpumemError(f"repository {named!r} is neither OWNER/NAME on GitHub nor a git URL")


def _branch(course: Course) -> str | None:
    named = course.settings.get("branch", "")
    if not isinstance(named, str) or not re.fullmatch(r"[\w./-]*", named):
        raise TpumemError(f"branch {named!r} is not the name of a branch or tag")
    return named or None


def setup_cell(course: Course, variant: str | None = None) -> str:
    """The first code cell. It installs from the course's repository, or from an uploaded wheel."""
    if url := repository_url(course):
        source = "@".join(filter(None, [f"git+{url}", _branch(course)]))
        modules = "os, subprocess, sys"
        package = f"    package = {json.dumps(f'tpumem[course] @ {source}', ensure_ascii=False)}"
    else:
        modules, package = "glob, os, shutil, subprocess, sys, tempfile", _FROM_UPLOAD
    return _SETUP.format(
        modules=modules,
        pins=json.dumps({"tpumem": __version__, "jax": PINNED_JAX, "libtpu": PINNED_LIBTPU}),
        package=package,
        variant=repr(variant) if variant else "",
    )


def colab_url(course: Course, path: str) -> str:
    """Colab opens a notebook from a link only if it is on GitHub; otherwise this is its home."""
    if github := _GITHUB.fullmatch(repository_url(course) or ""):
        place = f"{github[1]}/blob/{_branch(course) or 'main'}/{path}"
        return f"{_COLAB}/github/{quote(place)}"
    return _COLAB


def badge(course: Course, path: str) -> str:
    """Markdown to put under the title of the notebook at `path` in the repository."""
    url = colab_url(course, path)
    link = f"[![Open in Colab]({_COLAB}/assets/colab-badge.svg)]({url})"
    if url != _COLAB:
        return link
    also = "" if repository_url(course) else f", then add `{WHEEL}` under Files"
    return f"{link} On Colab, upload this notebook{also}."


def notebook_metadata() -> dict[str, Any]:
    return {
        "accelerator": "TPU",
        "colab": {"gpuType": "V5E1"},
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    }
