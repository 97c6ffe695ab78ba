"""Each way to install, as far as a first lesson and a first report, outside the checkout."""

import json
import os
import shutil
import subprocess

import pytest

from scripts import environments
from scripts.environments import ROOT
from tpucourse.build import setup_cell
from tpucourse.build.course import Course

pytestmark = pytest.mark.slow


def clone(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    return folder / "clone"


def from_wheel(folder):
    python = environments.create(folder / "env")
    wheel = environments.build_wheel(folder / "dist")
    environments.install(python, f"{wheel}[course]", "ipykernel", "papermill")
    return python


def from_git(folder):
    """By the setup cell of a course whose repository is a local one."""
    python = environments.create(folder / "env")
    environments.install(python, "pip", "ipykernel", "papermill")
    cell = setup_cell.setup_cell(Course(ROOT, {"repository": clone(folder).as_uri()}))
    subprocess.run([python, "-c", cell], cwd=folder, env=environments.activated(python), check=True)
    return python


def from_conda(folder):
    if not shutil.which("micromamba"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba on PATH")
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder / "env"]
    subprocess.run([*create, "--file", "environment.yml"], cwd=clone(folder), check=True)
    return folder / "env" / "bin" / "python"


@pytest.mark.parametrize("route", [from_wheel, from_git, from_conda])
def test_a_user_gets_the_lessons_runs_one_and_reads_a_profile(route, tmp_path):
    python, home = route(tmp_path), tmp_path / "home"
    shutil.rmtree(tmp_path / "clone", ignore_errors=True)
    home.mkdir()
    variables = environments.activated(python) | {"TPUMEM_CACHE": str(tmp_path / "cache")}

    def run(*command):
        ran = subprocess.run(command, cwd=home, env=variables, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    notes = [line[:31] for line in run("tpumem", "doctor").splitlines() if line[:2] != "ok"]
    assert notes == [f"note   Cannot compile for a {name}" for name in ("TPU", "GPU")]  # unasked
    run("tpumem", "lessons", "lessons")
    committed = run("git", "-C", ROOT, "ls-files", "lessons/*.ipynb").split()
    assert [name for name in committed if not (home / name).is_file()] == []
    run("papermill", "lessons/01_first_spike.ipynb", "done.ipynb")
    assert "not attempted" in (home / "done.ipynb").read_text()

    run("python", "-c", "import tpucourse as t, tpumem; tpumem.save(t.recorded('gpt'), 'p')")
    report = json.loads(run("tpumem", "report", "p.tpumem", "--json"))
    assert report["buffers"][0]["bytes"] == 32 * 2048 * 12608 * 4
