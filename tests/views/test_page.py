import base64
import json
import re
import subprocess
import sys
import zlib
from dataclasses import replace

import pytest

from tpucourse import recorded
from tpucourse.models.recordings import FOLDER
from tpumem import TpumemError
from tpumem.views.page import write_page


def data_in(file):
    packed = re.search(r'id="profile"[^>]*>([^<]*)<', file.read_text(encoding="utf-8"))[1]
    return zlib.decompress(base64.b64decode(packed)).decode()


def test_report_writes_the_page_without_the_heavy_libraries(tmp_path):
    code = (
        "import sys; from tpumem.cli import main; main(sys.argv[1:]);"
        "heavy = {'jax', 'matplotlib', 'anywidget', 'ipywidgets'} & set(sys.modules);"
        "assert not heavy, heavy"
    )
    file = tmp_path / "gpt.html"
    command = [sys.executable, "-c", code, "report", FOLDER / "gpt.tpumem", "--html", file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(data_in(file))["profiles"][0]["peak"] == recorded("gpt").peak_bytes


def test_the_page_names_no_folder(tmp_path):
    gpt = recorded("gpt")
    logits = gpt.peak_buffers[0]
    op = replace(logits.op, stack=(replace(logits.source, file="/private/project/model.py"),))
    buffers = tuple(replace(b, op=op) if b is logits else b for b in gpt.buffers)
    data = data_in(write_page(replace(gpt, buffers=buffers), tmp_path / "gpt.html"))
    assert "model.py" in data
    assert "private" not in data


def test_the_page_says_when_only_fragmentation_is_over_capacity(tmp_path):
    gpt = recorded("gpt")
    crowded = replace(gpt, fragmentation_bytes=gpt.capacity_bytes)
    assert "with fragmentation" in data_in(write_page(crowded, tmp_path / "gpt.html"))


def test_what_is_not_a_profile_is_refused(tmp_path):
    with pytest.raises(TpumemError, match="write_page takes a Profile, not a str"):
        write_page("gpt.tpumem", tmp_path / "gpt.html")
    assert not (tmp_path / "gpt.html").exists()
