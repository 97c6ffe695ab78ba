"""Recorded profiles against fresh compiles. `tpumem record` makes them again."""

import re
import zipfile

import pytest

from tpucourse.models import recordings

pytestmark = [pytest.mark.pinned, pytest.mark.parametrize("name", recordings.PROGRAMS)]


def story(profile, cycles):
    ops = [(op.name, op.shape, op.cycles if cycles else None) for op in profile.ops]
    return profile.curve, profile.temp_bytes, ops


@pytest.mark.parametrize("cycles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_it_has_not_drifted(name, cycles):
    fresh = recordings.compile_again(name, cycles)
    assert story(recordings.recorded(name), cycles) == story(fresh, cycles)


def test_its_source_lines_are_still_where_it_says(name):
    """Not held against a fresh compile: a helper that JAX has cached keeps its first caller."""
    sources = {op.source for op in recordings.recorded(name).ops if op.source}
    own = [source for source in sources if source.file.startswith("tpucourse/")]
    assert own
    for source in own:
        lines = (recordings.FOLDER.parents[2] / source.file).read_text().splitlines()
        assert lines[source.line - 1].strip() == source.text


def test_it_has_cycles_and_no_absolute_path(name):
    assert any(op.cycles for op in recordings.recorded(name).ops)
    with zipfile.ZipFile(recordings.FOLDER / f"{name}.tpumem") as archive:
        for member in archive.namelist():
            assert not re.search(rb"/(home|root|tmp|usr|work|Users)/|\.venv", archive.read(member))
