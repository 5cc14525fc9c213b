"""The choice of tokens from rows of logits, for `host.native`.

A candidate's *key* is its logit's bits, made to order as integers do, above its negated id. So of
two equal logits the lower id has the larger key. Weights are integers, and their sums are exact:
a span that is passed over changes nothing, and every host gives the same token.

Sampling is a race. Each token has a random wait, divided by its weight, and the shortest wins. So
a guesser that knows the waits and roughly knows the weights can tell who will.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from twinmac.host.jit import Record, inline, kernel
from twinmac.spec.layout import BLOCK, LANES, SPAN

_LOW_HALF = (1 << 32) - 1
_LEAST_KEY = -(1 << 63)
_WEIGHT_BITS = 40
_PIECE = 32
_ROOT_OF_A_HALF = int(np.sqrt(0.5).view(np.int64))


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
def token_of(key: int) -> int:
    return _LOW_HALF - (key & _LOW_HALF)


@inline
def _small_exp(x: float) -> float:
    """To a few parts in a million, for `|x|` up to half of ln 2."""
    return 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))


@inline
def exp(x: float) -> float:
    """For `|x|` below 80. A kernel cannot call the C library's."""
    x = min(max(x, -80.0), 80.0)
    doublings = np.int64(x / np.log(2.0) + 1024.5) - 1024
    power = np.int64((doublings + 1023) << 52).view(np.float64)
    return _small_exp(x - doublings * np.log(2.0)) * power


@inline
def log(x: float) -> float:
    """To a few parts in 10¹¹, also close to 1."""
    bits = np.float64(x).view(np.int64)
    doublings = (bits - _ROOT_OF_A_HALF) >> 52
    near_one = np.int64(bits - (doublings << 52)).view(np.float64)
    z = (near_one - 1) / (near_one + 1)
    w = z * z
    series = 1 + w * (1 / 3 + w * (1 / 5 + w * (1 / 7 + w * (1 / 9 + w * (1 / 11)))))
    return doublings * np.log(2.0) + 2 * z * series


@inline
def _weight(key: int, top: int, scale: float) -> int:
    """`2^(40 + scale · (logit − top logit))`."""
    power = (_logit(key) - _logit(top)) * scale
    power = power if power > -_WEIGHT_BITS - 2 else -_WEIGHT_BITS - 2
    halvings = np.int32(0.5 - power)
    factor = _small_exp((power + halvings) * np.log(2.0))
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
    """Add the tokens from `start` to `end` whose logits reach that of `least`."""
    best = np.int32(least >> 32)
    for first in range(start, end, _PIECE):
        reaching = np.uint32(0)
        for index in range(_PIECE):
            reaching |= np.uint32(np.uint32(_rank(row, first + index) >= best) << np.uint32(index))
        while reaching:
            token = first + np.int64(trailing_zeros(reaching))  # pyright: ignore[reportCallIssue]
            keys[np.uint64(count)] = _key(_rank(row, token), token)
            count += token < end
            reaching &= reaching - np.uint32(1)
    return count


@inline
def stream_key(seed: int, index: int) -> Any:
    """The generator SplitMix64, so many steps on."""
    x = np.uint64(seed) + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@inline
def _uniform(key: int, token: int) -> float:
    return (np.int64(stream_key(key, token) >> np.uint64(12)) + 0.5) / 2.0**52


@inline
def wait(key: int, token: int) -> float:
    """An exponential random number, which is more than its uniform one. `key` is the position's."""
    return -log(1 - _uniform(key, token))


@kernel
def weigh_best(
    scratch: Any, vocab_size: int, row: Any, top_k: int, scale: float, bits: int
) -> tuple[int, int]:
    """Leave the best tokens' keys and weights in `scratch`. Returns their count and sum.

    None is taken whose weight lies more than so many `bits` below the top one's.
    """
    keys, weights, bests = scratch[0], scratch[1], scratch[4]
    maxima, spans = -(-vocab_size // BLOCK) * BLOCK, -(-vocab_size // SPAN)

    # A span's key is the best that any of its tokens can have. The k best tokens lie in the k best
    # spans, and none is below the least of those spans' maxima.
    top = _LEAST_KEY
    for span in range(spans):
        bests[span] = _key(_rank(row, maxima + LANES * span), span * SPAN)
        top = max(top, bests[span])
    least, count = top, 1
    if top_k > 1:
        floor = np.float32(max(_logit(top) - bits / scale, -3e38)).view(np.int32)
        least, count = np.int64(_ordered(floor) - 1) << 32, 0
        for span in range(spans):
            bests[np.uint64(count)] = keys[np.uint64(count)] = best = bests[span]
            count += best >= least
    else:
        bests[0] = top
    if count > top_k:
        weights[:count] = 1
        least = _cutoff(keys, weights, count, top_k)
    spans, count = count, 0
    for best in bests[:spans]:
        if best >= least:
            start = token_of(best)
            count = _gather(row, keys, count, start, min(start + SPAN, vocab_size), least)
    if count > top_k:
        weights[:count] = 1
        count = _keep_best(scratch, count, top_k)

    total = 0
    for index in range(count):
        weights[index] = _weight(keys[index], top, scale)
        total += weights[index]
    return count, total


@inline
def _choose(scratch: Any, vocab_size: int, row: Any, request: Record, position: int) -> int:
    keys, weights = scratch[0], scratch[1]
    top_k, least = min(request.top_k, vocab_size), request.min_p * 2.0**_WEIGHT_BITS
    bits = _WEIGHT_BITS + 1
    if least > 2 and request.top_p == 1:  # No sum is needed, so no less likely token is.
        bits = 1 - np.int64(log(request.min_p) / np.log(2.0) - 1)
    count, total = weigh_best(scratch, vocab_size, row, top_k, request.scale, bits)
    if request.top_p < 1 and total:
        needed = min(max(np.int64(np.ceil(request.top_p * total)), 1), total)
        count = _keep_best(scratch, count, needed)
    key, winner, shortest = stream_key(request.seed, position), 0, 2.0**64
    for index in range(count if count > 1 else 0):
        token = token_of(keys[index])
        reach = shortest * weights[index] * (weights[index] >= least)
        if _uniform(key, token) < reach and wait(key, token) < reach:
            winner, shortest = index, wait(key, token) / weights[index]
    return token_of(keys[winner]) if count else 0


@kernel
def choose(scratch: Any, vocab_size: int, requests: Any, rows: Any, bits: Any, count: int) -> int:
    """Walk down each request's tree for as long as a guess is the token that is chosen.

    `bits` are of BF16 or float32 values. `rows` has each row's guess and the row that it follows,
    and gets the tokens on the path, from the root's row on.
    """
    for index in range(count):
        request = requests[index]
        row, depth, request.in_place = request.row, 0, 0
        while row >= 0:
            token = _choose(scratch, vocab_size, bits[row], request, request.position + depth)
            request.in_place += depth > 0 and row == request.row + depth
            rows[2, request.row + depth], parent, row = token, row, -1
            depth += 1
            for child in range(parent + 1, request.row + 1 + request.guesses):
                if rows[0, child] == token and rows[1, child] + request.row == parent:
                    row = child
                    break
        request.length = depth
    return 0
