import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from twinmac.errors import TwinmacError
from twinmac.runtime.logits import LogitRows, lay_out
from twinmac.runtime.sampling import Chooser, Request, Sampler
from twinmac.spec.layout import SPAN

SHARES = np.array([0.05, 0.5, 0.001, 0.15, 0.299])
TOKENS = [0, 255, 256, 300, 699]
LOGITS = np.full(700, -1000, np.float32)
LOGITS[TOKENS] = np.log(SHARES) + 70


def picks(sampler, logits, positions, bits=np.int32, spoil=lambda row: None):
    """As `np.int16`, they are BF16 as the device leaves them."""
    rows = lay_out(logits[None])
    rows = (rows >> 16).astype(bits) if bits == np.int16 else rows
    spoil(rows[0])
    chooser, tokens = Chooser(len(logits), bits, 1), []
    for position in positions:
        chooser.expect([Request(sampler, position, 0)])
        tokens += chooser.choose(LogitRows(rows, None))[0][0]
    return tokens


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


def split_mix(seed, steps):
    x = np.uint64(seed) + (steps + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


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
    sampler = Sampler(0.7, top_p, seed, top_k)
    tokens = picks(sampler, logits, range(4))
    assert tokens == picks(sampler, logits, range(4), np.int16)
    for position, token in enumerate(tokens):
        numbers = split_mix(split_mix(sampler.key, np.uint64([position])), kept.astype(np.uint64))
        times = -np.log1p(-((numbers >> 12) + 0.5) / 2**52) / np.exp(logits[kept] / 0.7)
        # The weights are good to a few parts in a million, and none is below 2⁻²⁶ of the top.
        assert token in kept[times <= times.min() * (1 + 2**-13)]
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
