"""The choice of a token from a row of logits, for `host.native`.

A candidate's *key* is its logit's bits, made to order as integers do, above its negated id. So of
two equal logits the lower id has the larger key. Weights are integers, and their sums are exact:
a span that is passed over changes nothing, and every host gives the same token.
"""

from typing import Any

import numpy as np

from twinmac.host.jit import inline, kernel
from twinmac.spec.layout import BLOCK, LANES, SPAN

_LOW_HALF = (1 << 32) - 1
_LEAST_KEY = -(1 << 63)
_WEIGHT_BITS = 40
_PIECE = 32


@inline
def _ordered(bits: int) -> Any:
    """Between the bits of a float32 and an integer that orders as it does, either way."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@inline
def _rank(row: Any, index: int) -> Any:
    return _ordered(np.int32(np.int32(row[np.uint64(index)]) << (32 - 8 * row.itemsize)))


@inline
def _key(rank: int, token: int) -> int:
    return np.int64(rank) << 32 | _LOW_HALF - token


@inline
def _logit(key: int) -> float:
    return np.float64(np.int32(_ordered(key >> 32)).view(np.float32))


@inline
def _weight(key: int, top: int, scale: float) -> int:
    """`2^(40 + scale · (logit − top logit))`, to a few parts in a million."""
    power = (_logit(key) - _logit(top)) * scale
    power = power if power > -_WEIGHT_BITS - 2 else -_WEIGHT_BITS - 2
    halvings = np.int32(0.5 - power)
    x = (power + halvings) * np.log(2.0)
    factor = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return np.int64(np.int32(factor * 2**30)) << _WEIGHT_BITS - 30 >> halvings


@kernel
def _cutoff(keys: Any, weights: Any, count: int, needed: int) -> int:
    """The least key of the fewest best ones whose weights reach `needed`. It spoils both arrays."""
    while count > 1:
        middle = count * 2654435761 // 128 % count
        pivot, own, above = keys[middle], weights[middle], 0
        for index in range(count):
            above += weights[index] if keys[index] > pivot else 0
        if above < needed <= above + own:
            return pivot
        looks_up, kept = above >= needed, 0
        needed -= 0 if looks_up else above + own
        for index in range(count):
            key, at = keys[index], np.uint64(kept)
            keys[at], weights[at] = key, weights[index]
            kept += key > pivot if looks_up else key < pivot
        count = kept
    return keys[0]


@inline
def _keep_best(scratch: Any, count: int, needed: int) -> int:
    """Of the candidates in its first two rows, in their order. Returns how many are left."""
    keys, weights, spare_keys, spare_weights = scratch[0], scratch[1], scratch[2], scratch[3]
    for index in range(count):
        spare_keys[index], spare_weights[index] = keys[index], weights[index]
    cutoff, kept = _cutoff(spare_keys, spare_weights, count, needed), 0
    for index in range(count):
        key, at = keys[index], np.uint64(kept)
        keys[at], weights[at] = key, weights[index]
        kept += key >= cutoff
    return kept


@inline
def _gather(row: Any, keys: Any, count: int, start: int, end: int, least: int) -> int:
    """Add the tokens from `start` to `end` whose keys are `least` or more."""
    for first in range(start, end, _PIECE):
        best = np.int32(least >> 32)
        reaches = False
        for index in range(_PIECE):
            reaches |= _rank(row, first + index) >= best
        if reaches:
            for token in range(first, min(first + _PIECE, end)):
                key = keys[np.uint64(count)] = _key(_rank(row, token), token)
                count += key >= least
    return count


@inline
def _uniform(seed: int, position: int) -> float:
    """From 0 up to 1: the generator SplitMix64, so many steps on."""
    x = np.uint64(seed) + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((x ^ x >> np.uint64(31)) >> np.uint64(11)) / 2.0**53


@kernel
def choose(scratch: Any, settings: Any, vocab_size: int, row: Any, position: int) -> int:
    """`row` has the bits of BF16 or float32 values. `scratch` is `[4, vocab_size + 1]`."""
    top_k, top_p, scale = settings[0].top_k, settings[0].top_p, settings[0].scale
    keys, weights = scratch[0], scratch[1]
    maxima, spans = -(-vocab_size // BLOCK) * BLOCK, -(-vocab_size // SPAN)

    # A span's key is the best that any of its tokens can have. The k best tokens lie in the k best
    # spans, and none is below the least of those spans' maxima.
    top = _LEAST_KEY
    for span in range(spans):
        keys[span], weights[span] = _key(_rank(row, maxima + LANES * span), span * SPAN), 1
        top = max(top, keys[span])
    least = _LEAST_KEY
    if top_k < spans:
        least = top if top_k == 1 else _cutoff(keys, weights, spans, top_k)
    count = 0
    for span in range(spans):
        best, start = _key(_rank(row, maxima + LANES * span), span * SPAN), span * SPAN
        if best >= least and (best == top or _weight(best, top, scale)):
            count = _gather(
                row, keys, count, start, min(start + SPAN, vocab_size), least >> 32 << 32
            )
    if count > top_k:
        weights[:count] = 1
        count = _keep_best(scratch, count, top_k)

    total = 0
    for index in range(count):
        weights[index] = _weight(keys[index], top, scale)
        total += weights[index]
    if top_p < 1 and total:
        needed = min(max(np.int64(np.ceil(top_p * total)), 1), total)
        count, total = _keep_best(scratch, count, needed), 0
        for index in range(count):
            total += weights[index]
    left, index = min(np.int64(_uniform(settings[0].seed, position) * total), total - 1), 0
    while index < count - 1 and left >= weights[index]:
        left -= weights[index]
        index += 1
    return _LOW_HALF - (keys[index] & _LOW_HALF) if count else 0
