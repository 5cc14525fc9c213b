"""Files as each release wrote or read them. Add new ones, and never regenerate these."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import twinmac
from tests.models.cases import long_rope
from tests.random_checkpoint import write_checkpoint
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.spec.config import Clocks, DdrProfile, GemmConfig, GemvConfig, Hardware, MemoryConfig
from twinmac.spec.hardware_file import load_hardware

HERE = Path(__file__).parent


def test_a_version_1_model_still_follows_its_float_checkpoint():
    """A random Qwen2 of one layer, and its float logits for the tokens 10 to 41."""
    with twinmac.load(HERE / "model-v1.twinmac") as model:
        ours = softmax(model.logits(range(10, 42)), axis=1)
        assert model.text.decode(model.encode("Hi")).endswith("assistant\n")
    exact = softmax(np.load(HERE / "model-v1-float-logits.npy").astype(np.float32), axis=1)
    assert rel_entr(exact, ours).sum(axis=1).mean() < 0.1
    assert rel_entr(exact, ours[::-1]).sum(axis=1).mean() > 0.5


CHECKPOINTS = {
    "gemma3": {"hidden_size": 48},
    "gpt2": {"hidden_size": 48, "max_position_embeddings": 64},
    "llama": {"mlp_bias": True, "residual_outliers": 1000},
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("family", CHECKPOINTS)
def test_a_model_gives_the_bits_of_its_release_and_knows_its_checkpoint(tmp_path, family, version):
    """Rows 0, 25 and 39 of the emulator's logits for the tokens 10 to 49."""
    path = HERE / f"model-v{version}-{family}.twinmac"
    expected = np.load(HERE / f"model-v{version}-emulator-logits.npz")[family]
    np.testing.assert_array_equal(twinmac.load(path).logits(range(10, 50))[[0, 25, 39]], expected)
    for seed in (0, 1):
        options = CHECKPOINTS[family] | {"intermediate_size": 32, "seed": seed}
        checkpoint = open_checkpoint(write_checkpoint(tmp_path, family, **options))
        assert ConvertedModel.open(path).was_made_from(checkpoint) == (seed == 0)


def test_a_hardware_file_with_every_key_of_version_0_1_still_means_the_same():
    assert load_hardware(HERE / "hardware-0.1.toml") == Hardware(
        GemmConfig(width=16, height=8, cascade=4, arrays=2),
        GemvConfig(cores=3, lanes=16),
        MemoryConfig(l2_kib=512, weight_buffer_kib=64, ports=2),
        Clocks(core_mhz=300, axi_mhz=200),
        DdrProfile(gb_per_s=(3.0, 5.5), latency_ns=300, seek_ns=20, outstanding=6),
    )


LATER = {
    "widths": ("llama", {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 4160}),
    "gemma4": ("gemma4", {"hidden_size": 32, "intermediate_size": 32}),
    "lfm3": ("lfm3", {"hidden_size": 32, "intermediate_size": 32}),
    "phi3": ("phi3", {"intermediate_size": 32, **long_rope(20)}),
}


@pytest.mark.parametrize("name", LATER)
def test_so_does_one_with_every_width_or_the_later_blocks(tmp_path, name):
    path, (family, options) = HERE / f"model-v2-{name}.twinmac", LATER[name]
    expected = np.load(HERE / "model-v2-later-logits.npz")[name]
    np.testing.assert_array_equal(
        twinmac.load(path).logits(range(10, 50))[[0, 39], -300:], expected
    )
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, family, **options))
    assert ConvertedModel.open(path).was_made_from(checkpoint)


def test_every_width_gives_those_bits_on_both_engines_of_the_rtl():
    with twinmac.load(HERE / "model-v2-widths.twinmac", "rtl", "tiny") as model:
        graph, expected = model.source.converted.graph, np.load(HERE / "model-v2-later-logits.npz")
        assert {it.format.bits for it in graph.matrices.values()} == {3, 4, 6, 8}
        assert len({it.format for it in graph.slabs}) == 2
        for engine in ("gemm", "gemv"):
            found = model.logits(range(10, 13), engine)
            np.testing.assert_array_equal(found[0, -300:], expected["widths"][0])
            with model.emulated() as emulated:
                np.testing.assert_array_equal(found, emulated.logits(range(10, 13)))
