import json

import ml_dtypes
import numpy as np
import pytest

from tests.models import cases
from tests.random_checkpoint import FAMILIES, FIRST_FAMILIES, OUTLIER_CHANNELS, write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint, read_graph
from twinmac.models.reference import FloatModel
from twinmac.models.text import Text

LOGITS = dict(np.load(cases.RECORDED / "logits.npz"))
CONFIGS = json.loads((cases.RECORDED / "configs.json").read_text())
BATCH = np.reshape(cases.TOKENS, (3, 50))


def load(source):
    checkpoint = open_checkpoint(source)
    return FloatModel(checkpoint.graph, checkpoint.weights)


def assert_close(actual, expected, share=1e-4):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.ptp(expected))


@pytest.mark.parametrize("case", cases.MODELS)
def test_logits_match_transformers(tmp_path, case):
    cases.MODELS[case](tmp_path)
    model = load(tmp_path)
    assert_close(model.logits(model.forward([cases.TOKENS]))[0, cases.POSITIONS], LOGITS[case])


@pytest.mark.parametrize("case", cases.MODELS)
def test_a_config_means_the_same_when_transformers_5_saves_it(tmp_path, case):
    cases.MODELS[case](tmp_path)
    (tmp_path / "saved.json").write_text(json.dumps(CONFIGS[case]))
    assert read_graph(tmp_path / "saved.json") == read_graph(tmp_path)


def test_the_real_model_matches_transformers():
    checkpoint = open_checkpoint(cases.REAL_MODEL)
    tokens = Text(checkpoint.text).encode_chat(cases.REAL_QUESTION)
    assert tokens == LOGITS["real-tokens"].tolist()
    model = FloatModel(checkpoint.graph, checkpoint.weights)
    logits = model.logits(model.forward([tokens])[0, -1])
    assert_close(logits[cases.REAL_WORDS], LOGITS["real-logits"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "share"), [(np.float32, 1e-5), (ml_dtypes.bfloat16, 1e-2)])
def test_a_batch_in_pieces_equals_each_sequence_at_once(tmp_path, family, dtype, share):
    model = load(write_checkpoint(tmp_path, family))
    cache = model.new_cache(3, 50, dtype)
    for state in cache.states.values():
        state[:] = np.nan
    pieces = [model.forward(piece, cache) for piece in np.split(BATCH, [1, 18, 19, 45], axis=1)]
    alone = np.concatenate([model.forward(row[None]) for row in BATCH])
    assert_close(np.concatenate(pieces, axis=1), alone, share)


def test_lowering_the_length_forgets_tokens(tmp_path):
    model = load(write_checkpoint(tmp_path, "gemma3"))
    cache = model.new_cache(1, 50)
    model.forward([[*BATCH[0, :30], *BATCH[1, 30:]]], cache)
    cache.length = 30
    assert_close(model.forward(BATCH[:1, 30:], cache), model.forward(BATCH[:1])[:, 30:])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_observer_sees_what_each_linear_is_given(tmp_path, family):
    model = load(write_checkpoint(tmp_path, family))
    seen, given, linear = {}, {}, model.linear

    def spy(name, x):
        given[name] = x.copy()
        return linear(name, x)

    model.linear = spy
    model.layer(1, model.begin(BATCH), observe=lambda name, x: seen.update({name: x.copy()}))
    assert set(seen) == {it for block in model.graph.layers[1] for it in model.graph.linears(block)}
    for name, inputs in seen.items():
        np.testing.assert_array_equal(inputs, given[f"layers.1.{name}"])


@pytest.mark.parametrize("family", FIRST_FAMILIES)
def test_planted_outliers_are_there_and_leave_the_model_undecided(tmp_path, family):
    model = load(write_checkpoint(tmp_path, family, k_bias=500, residual_outliers=1000))
    hidden = model.forward(BATCH)
    assert model.weights.read("layers.1.k.bias").max() == 500
    assert np.abs(hidden[..., OUTLIER_CHANNELS]).min() > 500 * np.median(np.abs(hidden))
    assert 0.5 < model.logits(hidden).std(-1).mean() < 8


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [([[]], "at least one"), ([[300]], "below 300"), ([[-1]], "below 300"), ([[0] * 513], "512")],
)
def test_impossible_tokens_are_refused(tmp_path, tokens, cause):
    with pytest.raises(TwinmacError, match=cause):
        load(write_checkpoint(tmp_path)).forward(tokens)


def test_a_full_cache_is_refused(tmp_path):
    model = load(write_checkpoint(tmp_path))
    cache = model.new_cache(1, 2)
    model.forward([[5, 6]], cache)
    with pytest.raises(TwinmacError, match="2 tokens is full"):
        model.forward([[7]], cache)


def test_lfm3_as_published_turns_half_of_its_pairs(tmp_path):
    """It says `default` where it means `proportional`, which transformers assumes without it."""
    far = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    kinds = {
        "full_attention": far,
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    published = write_checkpoint(tmp_path / "published", "lfm3", rope_parameters=kinds)
    assert read_graph(published) == read_graph(write_checkpoint(tmp_path, "lfm3"))
