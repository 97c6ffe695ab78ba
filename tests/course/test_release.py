import json
import subprocess
import sys

import nbformat
import pytest

from tests.grading.classroom import COURSE, LESSON, known
from tpucourse.build import release
from tpucourse.build.secret import Key, read_secret
from tpucourse.build.setup_cell import WHEEL
from tpucourse.grading.cells import own_cells, variant_in
from tpumem.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roster.csv").write_text("id\ns01\n../s02\n")
    return lambda line: main(line.split())


def code(path):
    return [c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code"]


def test_a_release_has_the_chosen_lesson_its_links_and_no_answer(run, tmp_path):
    assert run("release 6 --out out --secret secret --repository owner/class") == 0
    out, key = tmp_path / "out", read_secret(tmp_path / "secret")[LESSON]
    (path,) = out.rglob("*.ipynb")
    assert f"github/owner/class/blob/main/lessons/{LESSON}.ipynb" in path.read_text()
    assert "7 points" in path.read_text()
    assert variant_in(code(path)) == key.variant()
    assert own_cells(known()[LESSON], code(path)) == {}  # nothing but stubs
    assert (out / "utils/tpumem/__init__.py").exists()  # the setup cell installs from there
    everything = b"".join(p.read_bytes() for p in out.rglob("*") if p.is_file())
    assert key.value.encode() not in everything and b'kept_bytes = planned["' not in everything
    assert json.loads((out / "release.json").read_text())["format"] == 1
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_each_student_keeps_a_variant_of_their_own(run, tmp_path):
    variants = []
    for out in ("first", "again"):
        assert run(f"release 6 --out {out} --secret secret --roster roster.csv") == 0
        paths = sorted((tmp_path / out / "students").glob("*/*.ipynb"))
        variants.append([variant_in(code(path)) for path in paths])
    assert variants[0] == variants[1] and len(set(variants[0])) == 2


def test_a_students_folder_has_the_steps_and_a_wheel_that_pip_installs(run, tmp_path):
    assert run("release 6 --out out --secret secret --roster roster.csv") == 0
    folder = tmp_path / "out/students/s01"
    readme = (folder / "README.md").read_text()
    assert f'pip install "./{WHEEL}[lab]"' in readme and f"]({LESSON}.ipynb)" in readme
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", "site", folder / WHEEL], check=True)
    for name in (
        "bin/tpumem",
        "tpucourse/models/profiles/gpt.tpumem",
        "tpumem/views/static/dom.js",
    ):
        assert (tmp_path / "site" / name).is_file()
    assert list((tmp_path / "site").rglob("*.ipynb")) == []


def test_a_key_is_drawn_again_if_the_public_answer_would_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(Key, "variant", lambda key, *student: key.value)
    draws = iter(["public", "lucky"])
    monkeypatch.setattr(release.secrets, "token_hex", lambda n: next(draws))
    release.release(COURSE, ["6"], tmp_path / "out", secret=tmp_path / "secret")
    assert read_secret(tmp_path / "secret")[LESSON].value == "lucky"


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("release 6 --out .", "not an empty folder"),
        ("release 6 --out out --secret out/secret", "students would get the secret"),
        ("release 6 --out out --roster roster.csv", "needs --secret"),
        ("release 6 --out out --secret roster.csv", "not a secret file"),
        ("release 66 --out out", "no lesson"),
        ("release 6 --out out --repository a;b", "neither OWNER/NAME"),
    ],
)
def test_a_refusal_leaves_nothing_behind(run, tmp_path, capsys, line, says):
    assert run(line) == 2
    assert says in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["roster.csv"]


def test_a_lesson_cannot_change_from_one_variant_to_many(run, capsys):
    assert run("release 6 --out a --secret secret") == 0
    assert run("release 6 --out b --secret secret --roster roster.csv") == 2
    assert "released without --roster" in capsys.readouterr().err
