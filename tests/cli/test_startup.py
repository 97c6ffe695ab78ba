"""The short cuts that `tpumem report` takes change nothing that it prints."""

import os
import subprocess
import sys

import pytest

import tpumem
from tpumem.cli import main
from tpumem.cli._startup import defer
from tpumem.teaching import recorded
from tpumem.views.text import report


@pytest.mark.parametrize("parser", ["upb", "python"])
def test_a_new_process_prints_what_the_library_does_with_either_protobuf(tmp_path, parser):
    tpumem.export(recorded("head"), tmp_path)
    printed = subprocess.check_output(
        [sys.executable, "-m", "tpumem", "report", tmp_path],
        env=os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": parser, "PYTHONUTF8": "1"},
        encoding="utf-8",
    )
    assert printed == report(tpumem.load(tmp_path)) + "\n"


def test_a_deferred_module_runs_on_first_use(tmp_path, monkeypatch, capsys):
    (tmp_path / "postponed").mkdir()
    (tmp_path / "postponed" / "slow.py").write_text("print('ran')\nanswer = 7")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        defer("postponed.absent")
        defer("postponed.slow")
        from postponed import slow

        assert capsys.readouterr().out == ""
        assert (slow.answer, capsys.readouterr().out) == (7, "ran\n")
    finally:
        del sys.modules["postponed"], sys.modules["postponed.slow"]


@pytest.mark.parametrize("command", [[], ["report"]])
def test_help_fits_the_terminal(monkeypatch, capsys, command):
    widest = []
    for columns in ("60", "200"):
        monkeypatch.setenv("COLUMNS", columns)
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        widest.append(max(map(len, capsys.readouterr().out.splitlines())))
    assert widest[0] <= 60 < 80 < widest[1]
