"""Rotation and balancing must leave the float model's function alone, and even out its sizes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.random_checkpoint import FAMILIES, FIRST_FAMILIES, OUTLIER_CHANNELS, write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.reference import FloatModel
from twinmac.quantize.layer import FloatLayer
from twinmac.quantize.rotate import Rotated, find_outliers

TOKENS = np.random.default_rng(0).integers(0, 300, (3, 40))
PLANTED = [(it, {"k_bias": 500, "residual_outliers": 1000}) for it in FIRST_FAMILIES]


def models(folder, family, **options):
    checkpoint = open_checkpoint(write_checkpoint(folder, family, **options))
    original = FloatModel(checkpoint.graph, checkpoint.weights)
    rotated = Rotated(checkpoint.graph, checkpoint.weights, find_outliers(original, TOKENS))
    return original, rotated


def first_layer(rotated):
    """Balanced."""
    layer, flow = FloatLayer(rotated, 0), FloatModel(rotated.graph, rotated).begin(TOKENS)
    for block in layer.blocks:
        layer.run(block, flow)
        layer.balance(block, False, {})
    return layer


@pytest.mark.parametrize(("family", "plants"), [*((it, {}) for it in FAMILIES), *PLANTED])
def test_the_rotated_and_balanced_model_gives_the_same_logits(tmp_path, family, plants):
    original, rotated = models(tmp_path, family, mlp_bias=family == "llama" or None, **plants)
    model = FloatModel(rotated.graph, rotated)
    before, flow, shared = model.begin(TOKENS), model.begin(TOKENS), {}
    for index in range(len(rotated.graph.layers)):
        layer = FloatLayer(rotated, index)
        for block in layer.blocks:
            layer.run(block, before)
            layer.balance(block, True, shared)
            balanced = layer.energies
            layer.run(block, flow)
            for name, measured in layer.energies.items():
                np.testing.assert_allclose(balanced[name], measured, rtol=4e-3)
    expected = original.logits(original.forward(TOKENS))
    np.testing.assert_allclose(model.logits(flow.hidden), expected, atol=1e-3 * np.ptp(expected))


def test_a_plain_model_needs_no_gains_and_has_its_stream_mixed(tmp_path):
    original, rotated = models(tmp_path, "llama", residual_outliers=2)
    assert not rotated.needs_gains
    energies = [np.square(it.read("embed")).mean(axis=0) for it in (original.weights, rotated)]
    assert energies[0].max() > 20 * energies[0].mean()
    assert energies[1].max() < 10 * energies[1].mean()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_huge_channels_are_kept_out_of_the_rotation(tmp_path, family):
    original, rotated = models(tmp_path, family, residual_outliers=1000)
    directions = find_outliers(original, TOKENS)
    assert list(np.flatnonzero(directions.any(axis=1))) == OUTLIER_CHANNELS
    assert rotated.needs_gains
    assert np.abs(rotated.read("embed")[:, 2:]).max() < 2


@pytest.mark.parametrize(("family", "limit"), [("qwen2", 40), ("gpt2", 6)])
def test_a_huge_k_bias_is_shared_with_q_or_without_rope_dropped(tmp_path, family, limit):
    rotated = models(tmp_path, family, k_bias=500)[1]
    assert np.abs(rotated.read("layers.0.k.bias")).max() > 490
    assert np.abs(first_layer(rotated).tensors["k.bias"]).max() < limit


def test_the_busiest_ffn_channels_come_first(tmp_path):
    layer = first_layer(models(tmp_path, "llama")[1])
    assert (np.diff(layer.energies["inner"]) <= 0).all()


def test_layer_norms_with_post_norms_are_refused(tmp_path):
    original, _ = models(tmp_path, "gpt2")
    with pytest.raises(TwinmacError, match="post-norms"):
        Rotated(
            original.graph.with_blocks(lambda block: replace(block, post_norm=True)),
            original.weights,
            np.empty((72, 0)),
        )
