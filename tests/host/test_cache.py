import shutil
import subprocess
import sys

import pytest

from tests.small_model import checkpoint, converted  # noqa: F401
from twinmac.export.npu import write_npu
from twinmac.host.cache import cache_folder, cached
from twinmac.spec.config import PRESETS

HARMS = {
    "flip": lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "delete": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("victim", ["file", "folder/rtl/a.v", ".twinmac-cache.sums"])
def test_a_damaged_entry_is_built_again_and_a_sound_one_is_not(tmp_path, monkeypatch, victim, harm):
    monkeypatch.setenv("TWINMAC_CACHE", str(tmp_path))
    builds = []

    def write(path):
        builds.append(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("contents")

    def use():
        folder = cached("kind", "folder", lambda path: write(path / "rtl" / "a.v"))
        return [it.read_text() for it in (folder / "rtl" / "a.v", cached("kind", "file", write))]

    assert use() == use() == ["contents"] * 2
    assert len(builds) == 2
    HARMS[harm](tmp_path / "kind" / victim)
    assert use() == ["contents"] * 2
    built = len(builds)
    assert use() == ["contents"] * 2
    assert len(builds) == built > 2


def test_damaged_machine_code_and_fingerprints_change_no_answer(checkpoint, tmp_path, monkeypatch):  # noqa: F811
    script = "import sys, twinmac; print(twinmac.load(sys.argv[1]).logits([5, 6]).tolist())"
    command = [sys.executable, "-c", script, checkpoint]
    expected = subprocess.check_output(command)
    for kind in ("emulator", "fingerprints"):
        shutil.copytree(cache_folder(kind), tmp_path / kind)
        for entry in (tmp_path / kind).glob("[!.]*"):
            entry.write_bytes(entry.read_bytes()[:40])
    monkeypatch.setenv("TWINMAC_CACHE", str(tmp_path))
    assert subprocess.check_output(command) == expected


def test_a_cut_netlist_never_reaches_a_kit(tmp_path, monkeypatch):
    write_npu(PRESETS["tiny"], tmp_path / "first")
    shutil.copytree(cache_folder("verilog"), tmp_path / "verilog")
    for netlist in tmp_path.glob("verilog/*/rtl/npu.v"):
        netlist.write_bytes(netlist.read_bytes()[:5000])
    monkeypatch.setenv("TWINMAC_CACHE", str(tmp_path))
    write_npu(PRESETS["tiny"], tmp_path / "second")
    first, second = ((tmp_path / it / "rtl/npu.v").read_bytes() for it in ("first", "second"))
    assert len(second) == len(first)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TWINMAC_CACHE", "~/x")
    assert cache_folder("models") == tmp_path / "x" / "models"
