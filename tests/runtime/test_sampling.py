import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from twinmac.errors import TwinmacError
from twinmac.runtime.logits import LogitRows
from twinmac.runtime.sampling import Sampler
from twinmac.spec.layout import SPAN

SHARES = np.array([0.05, 0.5, 0.001, 0.15, 0.299])
TOKENS = [0, 255, 256, 300, 699]
LOGITS = np.full(700, -1000, np.float32)
LOGITS[TOKENS] = np.log(SHARES) + 70


def picks(sampler, logits, positions, bits=np.int32, spoil=lambda row: None):
    """As `np.int16`, they are BF16 as the device leaves them."""
    row = LogitRows.of(logits[None]).row(0)
    row = (row >> 16).astype(bits) if bits == np.int16 else row
    spoil(row)
    pick, rows = sampler.picker(len(logits), bits), LogitRows(lambda _: row, None)
    return [pick(rows, 0, position) for position in positions]


def frequencies(sampler):
    return np.bincount(picks(sampler, LOGITS, range(3000)), minlength=len(LOGITS))[TOKENS] / 3000


@pytest.mark.parametrize("temperature", [0, 1e-320, 1e-6])
def test_a_cold_sampler_takes_the_likeliest_token(temperature):
    assert picks(Sampler(temperature), LOGITS, [3]) == [255]


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_tokens_come_as_often_as_the_tempered_softmax_says(temperature):
    expected = SHARES ** (1 / temperature)
    assert frequencies(Sampler(temperature)) == pytest.approx(expected / expected.sum(), abs=0.03)


@pytest.mark.parametrize(("top_p", "kept"), [(1e-9, [1]), (0.6, [1, 4]), (0.9, [1, 3, 4])])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_p, kept):
    seen = frequencies(Sampler(1, top_p))
    assert np.flatnonzero(seen).tolist() == kept
    assert seen[kept] == pytest.approx(SHARES[kept] / SHARES[kept].sum(), abs=0.03)


def test_top_p_cuts_through_equal_tokens():
    flat = np.zeros(8, np.float32)
    assert set(picks(Sampler(1, 0.3), flat, range(99))) == {0, 1, 2}


@given(
    vocab_size=st.integers(1, 5000),
    levels=st.sampled_from([1, 3, 100]),
    top_k=st.sampled_from([0, 1, 2, 7, 19, 20, 64, 5000, 10**30]),
    top_p=st.sampled_from([1, 0.8137, 0.3719]),
    seed=st.integers(0, 2**70),
)
def test_every_path_gives_the_token_of_a_plain_sort(vocab_size, levels, top_k, top_p, seed):
    """Below zero, so that the padding would win, and with many ties."""
    logits = (-1 - np.random.default_rng(seed).integers(0, levels, vocab_size) / 8).astype("f")
    best = np.argsort(-logits, kind="stable")[: min(top_k, vocab_size) or None]
    shares = np.cumsum(softmax(logits[best].astype(float) / 0.7))
    kept = np.sort(best[: np.searchsorted(shares, top_p) + 1])
    edges = np.r_[0, np.cumsum(softmax(logits[kept].astype(float) / 0.7))]

    # Among so many equal logits, a token shows the position's random number to 1 in 2¹⁶.
    numbers = np.array(picks(Sampler(1, seed=seed), np.zeros(2**16, "f"), range(8))) / 2**16
    sampler = Sampler(0.7, top_p, seed, top_k)
    tokens = picks(sampler, logits, range(8))
    assert tokens == picks(sampler, logits, range(8), np.int16)
    assert set(tokens) <= set(kept)
    places = np.searchsorted(kept, tokens)
    assert (edges[places] < numbers + 2**-15).all() and (numbers < edges[places + 1] + 2**-15).all()
    assert picks(Sampler(top_k=top_k), logits, [0], np.int16) == [logits.argmax()]


@pytest.mark.parametrize(("sampler", "spans"), [(Sampler(), 1), (Sampler(1, top_k=5), 5)])
def test_only_the_best_spans_are_read(sampler, spans):
    logits = np.random.default_rng(0).normal(size=(40, SPAN)).astype("f")

    def spoil(row):
        row[: logits.size].reshape(-1, SPAN)[np.argsort(-logits.max(1))[spans:]] = 0x7F00_0000

    clean = picks(sampler, logits.ravel(), range(50))
    assert picks(sampler, logits.ravel(), range(50), spoil=spoil) == clean


def test_a_token_depends_on_seed_and_position_alone():
    flat = np.zeros(1000, np.float32)
    sampler = Sampler(1, seed=7)
    forward = picks(sampler, flat, range(20))
    assert picks(sampler, flat, reversed(range(20))) == forward[::-1]
    assert picks(Sampler(1, seed=8), flat, range(20)) != forward


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": it} for it in (-1, np.nan)),
        *({"top_p": it} for it in (0, 1.1)),
        *({"top_k": it} for it in (-1, 2.5)),
        {"seed": -1},
    ],
)
def test_an_impossible_setting_is_refused(settings):
    with pytest.raises(TwinmacError, match="must be"):
        Sampler(**settings)
