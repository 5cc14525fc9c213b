from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.converting import convert
from tests.random_checkpoint import write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.models.text import Text
from twinmac.quantize import Recipe, calibration, openers
from twinmac.runtime import writing
from twinmac.runtime.writing import open_writer

DRAFTS = []


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_checkpoint(tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="module", autouse=True)
def draft(checkpoint, tmp_path_factory):
    DRAFTS.append(tmp_path_factory.mktemp("draft") / "model")
    convert(checkpoint, DRAFTS[-1], bits=8.25)


def calibration_of(checkpoint, recipe, graph=None, **text_changes):
    model, shares = ConvertedModel.open(DRAFTS[-1]), []
    model.text = replace(checkpoint.text, **text_changes)
    with open_writer(model, FloatModel(checkpoint.graph, checkpoint.weights)) as write:
        given = graph or checkpoint.graph, Text(model.text), recipe, write, shares.append
        found = calibration.calibrate(*given)
    assert sum(shares) == pytest.approx(1)
    return found


def calibrate(checkpoint, source=None, **text_changes):
    """The tokens, and their text."""
    tokens = calibration_of(checkpoint, Recipe(calibration=source), **text_changes).tokens
    assert tokens.shape == (32, 100)
    return tokens, [Text(checkpoint.text).decode(row) for row in tokens.tolist()]


def test_the_model_writes_prose_chat_and_code_from_a_fixed_seed(checkpoint):
    tokens, texts = calibrate(checkpoint)
    assert texts[0].startswith(openers.PROSE[0])
    assert texts[1].startswith(f"user\n{openers.CHAT[0]}assistant\n")
    assert texts[2].startswith(openers.CODE[0])
    np.testing.assert_array_equal(calibrate(checkpoint)[0], tokens)


@pytest.mark.parametrize("is_too_wide", [False, True])
def test_the_text_is_a_sample_of_the_model(checkpoint, monkeypatch, is_too_wide):
    """Then its mean surprise is the model's entropy: greedy text has less, random text more."""
    monkeypatch.setattr(writing, "TOP_K", 0)
    if is_too_wide:
        monkeypatch.setattr(writing, "CompiledModel", Mock(side_effect=TwinmacError))
    tokens, importance, _ = (it[::2] for it in calibration_of(checkpoint, Recipe(), stop_ids=()))
    model = FloatModel(checkpoint.graph, checkpoint.weights)
    logs = log_softmax(model.logits(model.forward(tokens))[:, 50:-1], axis=-1)
    surprise = -np.take_along_axis(logs, tokens[:, 51:, None], axis=-1).mean()
    assert surprise == pytest.approx(-(np.exp(logs) * logs).sum(-1).mean(), abs=0.25)
    assert np.corrcoef(importance[:, 50:-1].ravel(), logs.max(axis=-1).ravel())[0, 1] < -0.8


def test_a_new_text_starts_after_a_stop_token(checkpoint):
    first = calibrate(checkpoint, stop_ids=tuple(range(300)))[1][0]
    later = (*openers.PROSE[1:], *openers.CODE, "user\n")
    assert any(opener[:12] in first for opener in later)


def test_a_long_system_prompt_does_not_crowd_out_the_answers(checkpoint):
    template = "<|turn|>" + "0123456789" * 30 + checkpoint.text.chat_template
    _, texts = calibrate(checkpoint, chat_template=template)
    assert all("assistant\n" in it[:70] for it in texts[1::2])


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}"])
def test_a_model_without_a_working_template_gets_plain_questions(checkpoint, template):
    _, texts = calibrate(checkpoint, chat_template=template)
    assert texts[1].startswith(f"Question: {openers.CHAT[0]}")


def test_every_learned_position_is_calibrated(checkpoint):
    graph = replace(checkpoint.graph, learned_positions=True, max_positions=1500)
    assert calibration_of(checkpoint, Recipe(), graph).tokens.shape == (2, 1500)


def test_a_long_text_is_sampled_from_end_to_end(checkpoint):
    source = " ".join(map(str, range(100_000, 200_000)))
    _, texts = calibrate(checkpoint, source)
    assert all(text in source for text in texts)
    assert source.index(texts[0]) == 0
    assert source.index(texts[-1]) > 0.9 * len(source)


def test_a_short_text_is_used_whole_and_the_model_writes_the_rest(checkpoint):
    source = "0123456789" * 25
    _, texts = calibrate(checkpoint, source)
    assert "".join(texts).startswith(source)
    assert "0123" not in texts[3]


@pytest.mark.parametrize("source", ["", " \n"])
def test_an_empty_text_is_refused(checkpoint, source):
    with pytest.raises(TwinmacError, match="calibration text is empty"):
        calibrate(checkpoint, source)
