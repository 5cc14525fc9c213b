"""The tokens that calibration runs on: the user's text, or text that the float model writes."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.models.graph import Graph
from twinmac.models.reference import FloatModel
from twinmac.models.text import Text
from twinmac.quantize import openers
from twinmac.spec.layout import ceil_div

MAX_SEQUENCES = 128
MAX_LENGTH = 128
TOKENS_AN_INPUT = 32
"""Tokens for each input of the widest matrix. Only a toy model stays under the two limits."""
CACHE_BYTES = 768 << 20
"""The KV cache of one batch. A larger model writes its text in more batches."""
SEED = 0

_CHARACTERS_A_TOKEN = 16


def calibration_shape(graph: Graph) -> tuple[int, int]:
    """How many sequences there are, and their length."""
    widest = max(it.inputs.length for block in graph.blocks for it in graph.linears(block).values())
    length = min(MAX_LENGTH, widest, graph.max_positions)
    return min(MAX_SEQUENCES, ceil_div(TOKENS_AN_INPUT * widest, length)), length


def calibration_tokens(
    model: FloatModel, text: Text, source: str | None, advance: Callable[[float], None]
) -> NDArray[np.intp]:
    """Sequences cut from `source`; the model writes whatever that leaves short.

    `advance` is told each share of the work as it is done.
    """
    graph = model.graph
    count, length = calibration_shape(graph)
    given = [] if source is None else _cut(text, source, count, length)
    done = [sequence for sequence in given if len(sequence) == length]
    advance(len(done) / count)
    if len(done) < count:
        starts = cycle(given[len(done) :] + openers.for_calibration(text))
        random = np.random.default_rng(SEED)
        kept_values = sum(math.prod(block.state_shape(length)) for block in graph.blocks)
        cache_bytes = 2 * (count - len(done)) * kept_values
        for batch in np.array_split(range(len(done), count), ceil_div(cache_bytes, CACHE_BYTES)):
            steps = []
            for tokens in _write(model, text.stop_ids, starts, len(batch), length, random):
                steps.append(tokens)
                advance(len(batch) / (count * length))
            done += np.transpose(steps).tolist()
    return _cover_positions(graph, np.array(done, np.intp))


def _cover_positions(graph: Graph, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    """Join the sequences if positions are learned: rounding puts its error on any left unseen."""
    if not graph.learned_positions:
        return tokens
    length = min(graph.max_positions, tokens.size)
    return tokens.ravel()[: tokens.size // length * length].reshape(-1, length)


def _cut(text: Text, source: str, count: int, length: int) -> list[list[int]]:
    """At most `count` sequences from all over `source`. Only the last may be short."""
    span = _CHARACTERS_A_TOKEN * length
    starts = range(0, len(source), max(span, len(source) // count))
    tokens = text.encode("".join(source[at : at + span] for at in starts), special_tokens=False)
    if not source.strip() or not tokens:
        raise TwinmacError("the calibration text is empty")
    begin = text.encode("")[:1]
    room = length - len(begin)
    starts = range(0, len(tokens), max(room, len(tokens) // count))
    return [begin + tokens[at : at + room] for at in starts[:count]]


def _write(
    model: FloatModel,
    stop_ids: frozenset[int],
    starts: Iterator[Sequence[int]],
    batch: int,
    length: int,
    random: np.random.Generator,
) -> Iterator[list[int]]:
    """Yield a token for each sequence, `length` times. After a stop token a new text starts."""
    cache = model.new_cache(batch, length, ml_dtypes.bfloat16)
    forced = [deque(next(starts)) for _ in range(batch)]
    tokens = [queue.popleft() for queue in forced]
    yield tokens
    for _ in range(length - 1):
        logits = model.logits(model.forward(np.array(tokens)[:, None], cache))[:, 0]
        tokens = []
        for queue, row in zip(forced, logits, strict=True):
            if not queue:
                queue.append(_sample(row, random))
                if queue[0] in stop_ids:
                    queue.extend(next(starts))
            tokens.append(queue.popleft())
        yield tokens


def _sample(logits: NDArray[np.float32], random: np.random.Generator) -> int:
    totals = np.exp(logits - logits.max()).cumsum(dtype=np.float64)
    if np.isnan(totals[-1]):
        raise TwinmacError("the float model overflows on its calibration text: check its weights")
    return int(totals.searchsorted(random.random() * totals[-1]))
