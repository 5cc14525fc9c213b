"""Fixtures for the tests of the runtime and the command line: a small random model."""

import pytest

import twinmac
from tests.random_checkpoint import write_checkpoint
from twinmac.host.cache import cache_folder
from twinmac.runtime.source import ModelSource


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint") / "small-llama")


@pytest.fixture(scope="session")
def converted(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "small.twinmac"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TWINMAC_CACHE", str(tmp_path_factory.mktemp("cache")))
        ModelSource(checkpoint).convert(path)
    return path


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """An empty cache, but for the emulator and the simulators, which take long to build."""
    folder = tmp_path / "cache"
    folder.mkdir()
    for kind in ("emulator", "verilog", "simulators", "locks"):
        (folder / kind).symlink_to(cache_folder(kind))
    monkeypatch.setenv("TWINMAC_CACHE", str(folder))
    return folder


@pytest.fixture
def model(converted):
    with twinmac.load(converted) as loaded:
        yield loaded
