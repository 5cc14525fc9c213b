"""Gemma 4's embeddings: in 8 bits, and checked a row at a time."""

import os
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from tests.converting import convert
from tests.models.cases import edit_tensors
from tests.random_checkpoint import write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.spec.numbers import from_bf16


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    def with_a_huge_channel(tensors):
        tensors["model.embed_tokens.weight"][:, 5] *= 1000
        return tensors

    folders = [
        write_checkpoint(tmp_path_factory.mktemp("gemma4"), "gemma4", seed=it) for it in (0, 1)
    ]
    for folder in folders:
        edit_tensors(folder, with_a_huge_channel)
        convert(open_checkpoint(folder), folder / "model")
    return folders


@pytest.fixture
def path(originals, tmp_path):
    return shutil.copy(originals[0] / "model", tmp_path)


def test_every_channel_keeps_8_bits(originals, path):
    """Rounding errs by 1/√12 of a step, and a step is about 4 of 127 mean sizes."""
    model, checkpoint = ConvertedModel.open(path), open_checkpoint(originals[0])
    rows = from_bf16(np.array([np.frombuffer(model.embedding(it), "u2") for it in range(300)]))
    own = FloatModel(checkpoint.graph, checkpoint.weights).layer_embeddings(
        np.arange(300), range(4)
    )
    pairs = (
        (rows[:, :72], checkpoint.weights.read("embed")),
        (rows[:, 128:].reshape(300, 4, 64)[..., :24], own),
    )
    for found, exact in pairs:
        assert ((found - exact).std(axis=0) < 0.01 * exact.std(axis=0)).all()
    assert model.spans["inputs"][1] < 1.05 * rows.size
    with safe_open(path, "numpy") as file:
        assert "inputs" in file.keys()  # noqa: SIM118


def test_opening_reads_none_of_it_and_a_damaged_row_is_refused_when_it_is_read(path, monkeypatch):
    start, size = ConvertedModel.open(path).spans["inputs"]
    with open(path, "r+b") as file:
        file.seek(start + 7 * size // 300 + 20)
        file.write(b"spoilt")
    ends, read = [], os.pread
    monkeypatch.setattr(os, "pread", lambda fd, n, at: (ends.append(at + n), read(fd, n, at))[1])
    model = ConvertedModel.open(path)
    assert max(ends) == start
    assert model.embedding(6) != model.embedding(8)
    with pytest.raises(TwinmacError, match="is damaged"):
        model.embedding(7)


def test_another_models_rows_are_not_taken_for_its_own(originals, path):
    model, other = ConvertedModel.open(path), ConvertedModel.open(originals[1] / "model")
    start, size = other.spans["inputs"]
    with open(path, "r+b") as file:
        file.seek(model.spans["inputs"][0])
        file.write(other.path.read_bytes()[start : start + size])
    with pytest.raises(TwinmacError, match="is damaged"):
        model.embedding(7)


def test_a_file_that_ends_within_it_is_refused(path):
    model = ConvertedModel.open(path)
    os.truncate(path, os.path.getsize(path) - 1)
    for attempt in (lambda: ConvertedModel.open(path), lambda: model.embedding(299)):
        with pytest.raises(TwinmacError, match="is damaged"):
            attempt()
