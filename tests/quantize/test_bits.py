"""The dial: any mean width from 3.25 to 8.25 bits."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr, softmax

import twinmac
from tests.compiler.shapes import smollm2_135m
from tests.converting import convert
from tests.models.cases import edit_tensors
from tests.published import write_config
from tests.random_checkpoint import write_checkpoint
from twinmac import TwinmacError
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.quantize.allocation import allocate, head_effects

TOKENS = np.random.default_rng(0).integers(0, 300, 200)
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
GRAPH = smollm2_135m(layers=3)


@given(st.floats(3.25, 8.25), st.integers(0, 99))
def test_an_allocation_keeps_to_its_bits_and_wastes_less_than_one_more_step(bits, seed):
    sizes = {name: it.outputs * it.inputs for name, it in GRAPH.matrices.items()}
    random = np.random.default_rng(seed)
    effects = {name: size * 10 ** random.uniform(-2, 2) for name, size in sizes.items()}
    found = allocate(GRAPH, bits, effects)
    assert bits - 2 * max(sizes.values()) / sum(sizes.values()) < found.mean_bits <= bits
    alike = sorted((it for it in sizes if it.startswith("head")), key=effects.get)
    widths = [found.matrices[it].format.bits for it in alike]
    assert widths == sorted(widths)


@pytest.mark.parametrize("bits", [3, 4, 6, 8])
def test_equal_effects_get_equal_widths(bits):
    effects = {name: it.outputs * it.inputs for name, it in GRAPH.matrices.items()}
    assert {it.format.bits for it in allocate(GRAPH, bits + 0.25, effects).matrices.values()} == {
        bits
    }


def test_by_default_the_heads_common_tokens_get_bits_from_its_rare_ones():
    found = allocate(
        GRAPH, 4.25, head_effects(GRAPH, np.random.default_rng(0).zipf(1.2, 9999) % 49_152)
    )
    assert [it.format.bits for it in found.slabs][:2] == [6, 4]
    assert found.mean_bits == 4.25 and all(it.startswith("head") for it in found.formats)


def test_each_bit_more_at_least_halves_the_loss(tmp_path):
    """In theory it quarters it. Activations in 8 bits set a floor, so the last step only gains."""
    checkpoint, losses = open_checkpoint(write_checkpoint(tmp_path, **SIZES)), []
    exact = softmax(twinmac.load(tmp_path, "float").logits(TOKENS), axis=1)
    for bits in (3.25, 4.25, 5.25, 6.25, 8.25):
        convert(checkpoint, path := tmp_path / str(bits), bits=bits)
        ours = softmax(twinmac.load(path, bits=bits).logits(TOKENS), axis=1)
        losses.append(rel_entr(exact, ours).sum(axis=1).mean())
        assert bits - 0.3 < ConvertedModel.open(path).graph.mean_bits <= bits
    assert all(after < before / 2 for before, after in pairwise(losses[:-1]))
    assert losses[-1] < losses[-2]


def test_bits_go_where_they_move_the_logits(tmp_path):
    """The first FFN adds next to nothing to the stream, and the second most of it.

    All that feeds the second matters too, so the bits allow 6 for all but three matrices.
    """

    def lopsided(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] /= 100
        tensors["model.layers.1.mlp.down_proj.weight"] *= 10
        return tensors

    edit_tensors(write_checkpoint(tmp_path, **SIZES), lopsided)
    convert(open_checkpoint(tmp_path), tmp_path / "model", bits=5.75)
    layers = ConvertedModel.open(tmp_path / "model").graph.layers
    for name in ("up", "gate", "down"):
        assert layers[0].matrices[name].format.bits <= 4
        assert layers[1].matrices[name].format.bits >= 6


@pytest.mark.parametrize("bits", np.arange(3.25, 8.3, 0.625).tolist())
@pytest.mark.parametrize("name", ["SmolLM2-135M", "Llama 3.2 1B"])
def test_decode_keeps_to_the_memory_roofline_at_every_width(tmp_path, name, bits):
    figures = twinmac.estimate(write_config(tmp_path, name), bits=bits, new_tokens=1)
    assert figures["bits"] == pytest.approx(bits, abs=0.03)
    assert figures["decode"]["roofline"]["bound"] == "memory"
    assert figures["decode"]["roofline"]["share"] >= 0.9


@pytest.mark.parametrize("bits", [3.2, 8.3, float("nan"), "4", 0])
def test_other_widths_are_refused(tmp_path, bits):
    for attempt in (twinmac.load, twinmac.estimate):
        with pytest.raises(TwinmacError, match="bits"):
            attempt(write_checkpoint(tmp_path), bits=bits)


def test_each_width_is_cached_apart_and_a_file_keeps_its_own(checkpoint, converted, own_cache):
    wide, plain = (twinmac.load(checkpoint, bits=it).source.converted for it in (8.25, None))
    assert (wide.graph.mean_bits, plain.graph.mean_bits) == (8.25, 4.25)
    with pytest.raises(TwinmacError, match=r"already converted, to 4\.25 bits"):
        twinmac.load(converted, bits=6)
