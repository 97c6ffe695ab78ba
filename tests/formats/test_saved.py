import json
import zipfile
from dataclasses import replace

import pytest

import tpumem
from tpumem.formats.files import SAVED_INDEX


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        index = json.loads(archive.read(SAVED_INDEX))
    change(index)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(SAVED_INDEX, json.dumps(index))
    return path


def test_version_1_opens_for_ever(small):
    assert (small.module, small.peak_bytes, small.temp_bytes) == ("jit_head", 1842176, 820224)
    assert (small.device.name, small.mesh) == ("v3-8", (("hidden", 2), ("vocab", 4)))
    (reduced,) = (buffer for buffer in small.buffers if buffer.name == "all-reduce.4")
    assert reduced.replica_groups == ((0, 4), (1, 5), (2, 6), (3, 7))
    assert "jnp.tanh(h @ w)" in reduced.source.text
    assert any(op.cycles for op in small.ops)


@pytest.mark.parametrize(
    "name", ["version_1.tpumem", "dump_jax_0.7.2.zip", "list.txt", "vmem_list.txt"]
)
def test_a_profile_of_any_origin_comes_back_whole(data, tmp_path, name):
    profile = tpumem.load(data / name)
    profile = replace(profile, notes=(*profile.notes, "Größe <b>\n"), out_of_memory=True)
    assert tpumem.load(tpumem.save(profile, tmp_path / "again.tpumem")) == profile


def test_saving_twice_gives_the_same_bytes(small, tmp_path):
    first = tpumem.save(small, tmp_path / "new" / "first")
    second = tpumem.save(tpumem.load(first), tmp_path / "second.tpumem")
    assert first.name == "first.tpumem"
    assert first.read_bytes() == second.read_bytes()


def test_a_newer_version_is_refused(small, tmp_path):
    path = rewritten(tpumem.save(small, tmp_path / "p"), lambda index: index.update(version=2))
    with pytest.raises(tpumem.FormatError, match=r"p\.tpumem: saved in format version 2.*update"):
        tpumem.load(path)


@pytest.mark.parametrize("column", [["many"], [], None, [[1]]])
def test_a_value_of_the_wrong_type_is_damage(small, tmp_path, column):
    path = tpumem.save(small, tmp_path / "p")
    rewritten(path, lambda index: index["tables"]["Profile"].update(peak_bytes=column))
    with pytest.raises(tpumem.FormatError, match="damaged saved profile"):
        tpumem.load(path)


def test_save_names_a_wrong_argument(small, tmp_path):
    with pytest.raises(tpumem.TpumemError, match="a Profile and then a path"):
        tpumem.save("p.tpumem", small)
    with pytest.raises(tpumem.TpumemError, match="is a folder"):
        tpumem.save(small, tmp_path)
