"""The tokens that calibration runs on: the user's text, or text that the model writes.

What it writes also gives the table from which it guesses.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, cycle, islice, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.converted.choices import TopChoices
from twinmac.models.graph import Graph
from twinmac.models.text import Text
from twinmac.quantize import Recipe, openers
from twinmac.quantize.openers import Opener
from twinmac.spec.layout import ceil_div

MAX_SEQUENCES = 96
MAX_LENGTH = 128
TOKENS_AN_INPUT = 32
"""Tokens for each input of the widest matrix. Only a toy model stays under the two limits."""
EFFORT = 4
"""Times as many sequences."""
LEAST_IMPORTANCE = 0.25
"""A token's is this and the model's doubt about the next: where it is sure, errors cost little."""

_CHARACTERS_A_TOKEN = 16
_LAST_OF_PREAMBLE = 6
_WHOLE_ONE_IN = 7

Writer = Callable[[Sequence[tuple[Opener, int]]], Iterator[TopChoices]]
"""Continues each opener by at most so many tokens, and gives each whole text."""


class Calibration(NamedTuple):
    tokens: NDArray[np.intp]
    importance: Floats
    choices: TopChoices


def calibration_shape(graph: Graph, effort: bool = False) -> tuple[int, int]:
    """How many sequences there are, and their length."""
    widest = max(it.inputs.length for block in graph.blocks for it in graph.linears(block).values())
    length = min(MAX_LENGTH, widest, graph.max_positions)
    count = min(MAX_SEQUENCES, ceil_div(TOKENS_AN_INPUT * widest, length))
    return count * (EFFORT if effort else 1), length


def opening_tokens(graph: Graph, text: Text, count: int) -> NDArray[np.intp]:
    """Sequences that need no model: the openers, one after another."""
    length, begin = calibration_shape(graph)[1], text.encode("")[:1]
    tokens = cycle(chain.from_iterable(it.tokens[-length // 4 :] for it in openers.in_turn(text)))
    return np.array([[*begin, *islice(tokens, length - len(begin))] for _ in range(count)], np.intp)


def given_sequences(graph: Graph, text: Text, recipe: Recipe) -> list[list[int]]:
    """From all over the user's text. Only the last may be short."""
    if (source := recipe.calibration) is None:
        return []
    count, length = calibration_shape(graph, recipe.effort)
    span = _CHARACTERS_A_TOKEN * length
    starts = range(0, len(source), max(span, len(source) // count))
    tokens = text.encode("".join(source[at : at + span] for at in starts), special_tokens=False)
    if not source.strip() or not tokens:
        raise TwinmacError("the calibration text is empty")
    begin = text.encode("")[:1]
    room = length - len(begin)
    starts = range(0, len(tokens), max(room, len(tokens) // count))
    return [begin + tokens[at : at + room] for at in starts[:count]]


def calibrate(
    graph: Graph, text: Text, recipe: Recipe, write: Writer, advance: Callable[[float], None]
) -> Calibration:
    """The model writes whatever the user's text leaves short. `advance` is told each share."""
    count, length = calibration_shape(graph, recipe.effort)
    tokens, importance = np.zeros((count, length), np.intp), np.ones((count, length), np.float32)
    is_open, written = np.ones((count, length), bool), list[TopChoices]()
    queue = _shortened(openers.in_turn(text), length)
    while missing := int(is_open.sum()):
        # Each sequence begins with a text. Later texts fill what those leave open.
        batch = list(islice(queue, ceil_div(missing, length)))
        orders = [(opener, length - len(opener.tokens) + len(cut)) for opener, cut in batch]
        for (opener, cut), found in zip(batch, write(orders), strict=True):
            kept = np.delete(np.arange(len(found.text)), cut)
            start = len(written) * length if len(written) < count else 0
            places = start + np.flatnonzero(is_open.flat[start:])[: len(kept)]
            kept, doubts = kept[: len(places)], 1 - np.square(found.shares).sum(axis=1)
            tokens.flat[places], is_open.flat[places] = found.text[kept], False
            importance.flat[places] = LEAST_IMPORTANCE + doubts[kept]
            written.append(_after_opener(opener, found))
            advance(len(places) / tokens.size)

    for index, sequence in enumerate(given_sequences(graph, text, recipe)):
        tokens[index, : len(sequence)], importance[index, : len(sequence)] = sequence, 1
    choices = _joined(written)
    return Calibration(
        _cover_positions(graph, tokens), _cover_positions(graph, importance), choices
    )


def answer_choices(graph: Graph, text: Text, write: Writer) -> TopChoices:
    """More for the table of guesses: as many answers as calibration has sequences."""
    count, length = calibration_shape(graph)
    listed = openers.in_turn(text)
    asked = _shortened([it for it in listed if it.is_question] or listed, length)
    orders = [(opener, length) for opener, _ in islice(asked, count)]
    return _joined(map(_after_opener, (it for it, _ in orders), write(orders)))


def _after_opener(opener: Opener, found: TopChoices) -> TopChoices:
    return found.part(slice(max(len(opener.tokens) - 3, 0), -1))


def _joined(parts: Iterable[TopChoices]) -> TopChoices:
    return TopChoices(*map(np.concatenate, zip(*parts, strict=True)))


def _shortened(listed: list[Opener], length: int) -> Iterator[tuple[Opener, range]]:
    """Round and round, each with the tokens to leave out of calibration.

    What all questions begin with, such as a system prompt, need not be there every time.
    """
    questions = zip(*(it.tokens for it in listed if it.is_question), strict=False)
    preamble = sum(1 for _ in takewhile(lambda it: len(set(it)) == 1, questions))
    for index, opener in enumerate(cycle(listed)):
        is_cut = opener.is_question and index % _WHOLE_ONE_IN and preamble > 2 * _LAST_OF_PREAMBLE
        end = preamble - _LAST_OF_PREAMBLE if is_cut else 0
        excess = max(len(opener.tokens) - length + 1, 0)
        opener = opener._replace(tokens=opener.tokens[:1] + opener.tokens[1 + excess :])
        yield opener, range(1, max(end - excess, len(opener.tokens) - length // 2 + 1))


def _cover_positions(graph: Graph, tokens: NDArray[Any]) -> NDArray[Any]:
    """Join the sequences if positions are learned: rounding puts its error on any left unseen."""
    if not graph.learned_positions:
        return tokens
    length = min(graph.max_positions, tokens.size)
    return tokens.ravel()[: tokens.size // length * length].reshape(-1, length)
