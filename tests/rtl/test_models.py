"""Whole models on the RTL: the emulator's logits and KV cache, whatever memory held before."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from tests.compiler.harness import run_rows
from tests.converting import convert
from tests.random_checkpoint import FAMILIES, write_checkpoint
from twinmac.compiler.batches import Batch
from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.models.rows import text_rows, tree_rows
from twinmac.runtime.runner import DeviceRunner
from twinmac.spec.config import PRESETS

CONTEXT = 128
NEW_TOKENS = 3


def logits_of(runner, prompt_tokens):
    tokens = np.random.default_rng(0).integers(0, 300, prompt_tokens + NEW_TOKENS).tolist()
    passes = pairwise([0, *range(prompt_tokens, len(tokens) + 1)])
    return [run_rows(runner, text_rows(tokens[at:end], at, "last")) for at, end in passes]


@pytest.mark.parametrize(
    ("family", "preset", "prompt_tokens"),
    [*((family, "tiny", 23) for family in FAMILIES), ("llama", "kv260", 97)],
)
def test_a_small_model_agrees_with_the_emulator(tmp_path, family, preset, prompt_tokens):
    convert(open_checkpoint(write_checkpoint(tmp_path / "model", family)), tmp_path / "converted")
    model, hardware = ConvertedModel.open(tmp_path / "converted"), PRESETS[preset]
    compiled = CompiledModel(model.graph, hardware, CONTEXT)
    conditions = Conditions(seed=4, stalls=0.3, state_noise=True, ddr_noise=True)
    with closing(Simulator(hardware, conditions)) as device:
        rtl, clean, noisy = (
            DeviceRunner(model, compiled, each)
            for each in (device, ModelledDevice(hardware), ModelledDevice(hardware))
        )
        noisy.write_state(rtl.read_state())
        logits = logits_of(rtl, prompt_tokens)
        np.testing.assert_array_equal(logits, logits_of(clean, prompt_tokens))
        np.testing.assert_array_equal(logits, logits_of(noisy, prompt_tokens))
        np.testing.assert_equal(rtl.read_state(), noisy.read_state())
    assert np.std(logits) > 0.1


@pytest.mark.parametrize(
    ("family", "preset"),
    [("gemma3", "tiny"), ("qwen2", "kv260"), ("lfm3", "tiny"), ("gemma4", "tiny")],
)
def test_streams_and_a_tree_in_one_pass_agree_with_the_emulator(tmp_path, family, preset):
    convert(open_checkpoint(write_checkpoint(tmp_path / "model", family)), tmp_path / "converted")
    model, hardware = ConvertedModel.open(tmp_path / "converted"), PRESETS[preset]
    compiled = CompiledModel(model.graph, hardware, CONTEXT, pages=7)
    tokens = np.random.default_rng(0).integers(0, 300, CONTEXT).tolist()
    tables, lengths = ([5, 2], [0, 6], [3, 1]), (70, 61, 3)
    before = [text_rows(tokens[:n], 0, "none", it) for n, it in zip(lengths, tables, strict=True)]
    rows = tree_rows(tokens[80:87], [0, 0, 1, 2, 1, 4], 70, tables[0])
    rows += text_rows(tokens[90:91], 3, "all", tables[2])
    rows += text_rows(tokens[100:106], 61, "none", tables[1])

    conditions = Conditions(seed=5, stalls=0.3, state_noise=True, ddr_noise=True)
    with closing(Simulator(hardware, conditions)) as device:
        rtl, emulator = (
            DeviceRunner(model, compiled, it) for it in (device, ModelledDevice(hardware))
        )
        emulator.write_state(rtl.read_state())
        for each in before:
            run_rows(emulator, each)
        rtl.write_state(emulator.read_state())
        found, expected = (it.run(Batch.of(rows)).logits.values() for it in (rtl, emulator))
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_equal(rtl.read_state(), emulator.read_state())
    assert len(np.unique(found, axis=0)) == 8
