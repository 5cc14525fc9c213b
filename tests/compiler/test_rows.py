"""A row's sequence, position, slot and mask bound each do their own job."""

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from tests.compiler.harness import Harness, run_rows
from tests.quantize.dequantized import dequantized
from twinmac.errors import TwinmacError
from twinmac.models.rows import Row, text_rows
from twinmac.runtime.runner import FloatRunner
from twinmac.spec.config import PRESETS

KV260 = PRESETS["kv260"]
TEXTS = np.random.default_rng(0).integers(0, 300, (3, 170)).tolist()


def kl(expected, found):
    return rel_entr(softmax(expected, axis=-1), softmax(found, axis=-1)).sum(axis=-1).mean()


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "gpt2"])
def test_sequences_that_share_a_pass_get_the_logits_that_they_would_alone(converted, name):
    alone = [Harness(converted(name), KV260, 200).logits(text) for text in TEXTS]
    each = [text_rows(text, 0, "all", sequence) for sequence, text in enumerate(TEXTS)]
    cuts = [0, 1, 9, 120, 121, 170]
    rows = [row for at in range(5) for own in each for row in own[cuts[at] : cuts[at + 1]]]
    found = run_rows(Harness(converted(name), KV260, 200, seed=1, sequences=3).runner, rows)
    np.testing.assert_array_equal(found, [alone[row.sequence][row.position] for row in rows])


MOVES = {
    "a gap in the positions": {"position": 230},
    "blind to the latest slots": {"visible": 7},
    "an earlier slot": {"slot": 12, "visible": 13},
}


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "gpt2"])
@pytest.mark.parametrize("count", [1, 8, 70])
@pytest.mark.parametrize("move", MOVES)
def test_each_of_the_three_places_means_what_it_does_in_float(converted, name, count, move):
    first = Row(0, position=30, slot=30, visible=31)._replace(**MOVES[move])
    moved = [
        Row(token, first.position + at, first.slot + at, first.visible + at, wants_logits=True)
        for at, token in enumerate(TEXTS[1][:count])
    ]
    before = text_rows(TEXTS[0][:30], 0, "none")
    expected, unmoved = (
        run_rows(FloatRunner(dequantized(converted(name)), 320), before + rows)
        for rows in (moved, text_rows(TEXTS[1][:count], 30, "all"))
    )
    found = run_rows(Harness(converted(name), KV260, 320).runner, before + moved)
    assert kl(expected, found) < kl(expected, unmoved) / 4


def test_only_the_rows_that_want_logits_give_them(converted):
    harness = Harness(converted("llama"), KV260, 200)
    expected, wanted = harness.logits(TEXTS[0]), [0, 1, 2, 40, 100, 101]
    rows = [it._replace(wants_logits=it.slot in wanted) for it in text_rows(TEXTS[0], 0, "none")]
    np.testing.assert_array_equal(run_rows(harness.runner, rows), expected[wanted])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (Row(0, 5, 5, 7), "cannot see 7"),
        (Row(0, 5, 5, 0), "cannot see 0"),
        (Row(0, 5, 64, 6), "do not fit the context"),
        (Row(0, 5, 5, 6, sequence=1), "cannot run"),
    ],
)
def test_a_row_that_has_no_place_is_refused(converted, row, cause):
    with pytest.raises(TwinmacError, match=cause):
        run_rows(Harness(converted("llama"), KV260, 64).runner, [row])
