"""Every family, converted and compiled, against its float reference.

A limit is the loss of another model on the same tokens, never a number. One yardstick is the same
checkpoint with its weights rounded as llama.cpp's Q4_0 does it, and all else left in float.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import twinmac
from tests.converting import convert
from tests.models.cases import REAL_MODEL, edit_tensors
from tests.random_checkpoint import FAMILIES, FIRST_FAMILIES, write_checkpoint
from tests.reported import BEGIN, REPORTED
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.reference import FloatModel

TOKENS = np.append(BEGIN, np.random.default_rng(0).integers(1, 300, 4095))
ALLOWED_GROWTH = 1.5
"""Of the loss, through a bias that the float model hardly notices."""


def probabilities(graph, weights, tokens):
    model = FloatModel(graph, weights)
    return softmax(model.logits(model.forward([tokens]))[0], axis=1)


def losses(folder, tokens, windows=2):
    """Ours, as the mean KL over each of some windows of positions."""
    checkpoint = open_checkpoint(folder)
    convert(checkpoint, folder / "converted")
    ours = softmax(twinmac.load(folder / "converted").logits(tokens), axis=1)
    exact = probabilities(checkpoint.graph, checkpoint.weights, tokens)
    return rel_entr(exact, ours).sum(axis=1).reshape(windows, -1).mean(axis=1)


def q4_0_loss(checkpoint, tokens, head):
    """Each 32 weights share the step that takes the largest of them to −8."""

    def read(name, rows=slice(None)):
        values = checkpoint.weights.read(name, rows)
        is_folded = name == "layer_embed_mix.weight"
        if is_folded or not name.endswith(".weight") or (name == "head.weight" and not head):
            return values
        groups = np.pad(values, ((0, 0), (0, -values.shape[1] % 32))).reshape(len(values), -1, 32)
        step = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1)[..., None], -1) / -8
        rounded = np.clip(np.rint(groups / np.where(step, step, 1)), -8, 7) * step
        return rounded.reshape(len(values), -1)[:, : values.shape[1]]

    both = checkpoint.weights, SimpleNamespace(read=read)
    exact, rounded = (probabilities(checkpoint.graph, weights, tokens) for weights in both)
    return rel_entr(exact, rounded).sum(axis=1).mean()


@pytest.mark.parametrize(
    ("family", "planted"),
    [
        *((it, {}) for it in FAMILIES),
        *((it, {"residual_outliers": 1000}) for it in FIRST_FAMILIES),
        *((it, {"as_reported": True}) for it in REPORTED),
    ],
    ids=lambda it: it if isinstance(it, str) else "".join(it),
)
def test_a_random_model_loses_no_more_than_plain_rounding(tmp_path, family, planted):
    """Past the sliding windows of 20, and past the 100 tokens of a calibration sequence."""
    folder = write_checkpoint(tmp_path, family, **planted)
    plain = q4_0_loss(open_checkpoint(folder), TOKENS[:512], head=True)
    assert losses(folder, TOKENS[:512], windows=1) < plain


@pytest.mark.parametrize("family", FIRST_FAMILIES)
def test_a_huge_k_bias_costs_next_to_nothing(tmp_path, family):
    """In the pair that turns most slowly, under the RoPE base of Qwen2.5 and Gemma 3."""
    options = {} if family == "gpt2" else {"rope_theta": 1e6, "rope_local_base_freq": 1e6}
    biased, plain = (
        losses(write_checkpoint(tmp_path / str(size), family, k_bias=size, **options), TOKENS[:256])
        for size in (500, 1e-9)
    )
    assert (biased < ALLOWED_GROWTH * plain).all()


def write_biased_qwen(folder, pairs, k_bias, q_bias):
    """As reported for Qwen2.5: some RoPE pairs of Q and K hold a large bias and nothing else."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    options = {"rope_theta": 1e6, "max_position_embeddings": 4096, "use_sliding_window": False}
    channels = [*pairs, *(pair + 32 for pair in pairs)]

    def plant(tensors):
        for name, values in tensors.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values.reshape(-1, 64, 128)[:, channels] = 0
            if name.endswith(("q_proj.bias", "k_proj.bias")):
                values.reshape(-1, 64)[:, channels] = q_bias if "q_proj" in name else k_bias
        return tensors

    edit_tensors(write_checkpoint(folder, "qwen2", **sizes, **options), plant)
    return folder


@pytest.mark.parametrize(
    ("pairs", "k_bias", "q_bias"),
    [([30, 31], 175, 69), ([24, 25], 130, 15), ([26, 31], 130, 15), (range(24, 32), 130, 15)],
)
def test_qwens_biases_cost_next_to_nothing_at_any_position(tmp_path, pairs, k_bias, q_bias):
    biased = losses(write_biased_qwen(tmp_path / "biased", pairs, k_bias, q_bias), TOKENS, 4)
    plain = losses(write_biased_qwen(tmp_path / "plain", pairs, 0, 0), TOKENS, 4)
    assert (biased < ALLOWED_GROWTH * plain).all()


def test_the_real_model_loses_less_than_half_of_what_q4_0_does():
    """The head stays in float for the yardstick: llama.cpp keeps a tied one in 8 bits."""
    checkpoint = open_checkpoint(REAL_MODEL)
    prose = (Path(__file__).parents[1] / "benchmarks" / "texts" / "prose.txt").read_text("utf-8")
    with twinmac.load(REAL_MODEL) as model:
        tokens = model.text.encode(prose)[:1024]
        ours = softmax(model.logits(tokens), axis=1)
    exact = probabilities(checkpoint.graph, checkpoint.weights, tokens)
    assert rel_entr(exact, ours).sum(axis=1).mean() < q4_0_loss(checkpoint, tokens, head=False) / 2
