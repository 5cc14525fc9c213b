"""Guessing the next tokens from the text so far.

The guess is whatever followed the longest earlier occurrence of the text's ending. The array
checks it in one batch, so a guess changes how long a token takes and never which token it is.

How far a match of each length can be trusted is learnt as the text grows, at no cost: every new
token shows whether the guess would have been right, checked or not.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from twinmac.compiler.batches import ANYWHERE, checking_batch
from twinmac.compiler.model import CHECKING_TOKENS, CompiledModel

EMULATOR_GUESS_COST = 0.6
"""The most wall time that a guess adds to a pass of the emulator, as a share of a plain pass."""

_PRIOR_ODDS = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.9)
"""That a match of each length goes on for one more token, before anything is known of the text."""
_PRIOR_WEIGHT = 6
_LONGEST = len(_PRIOR_ODDS) - 1
_MEMORY = 64
"""Matches are told apart by their length up to here."""
_MARGIN = 1.05
_COST_POSITIONS = 256


class CheckingCost:
    """What a pass that checks guesses takes, as a multiple of a plain pass at that position.

    It lies on lines between a few runs of the cycle model, and is at least `floor` a guess.
    """

    def __init__(self, compiled: CompiledModel, floor: float = 0.0) -> None:
        self._compiled = compiled
        self._floor = floor
        self._costs: dict[int, list[float]] = {}

    def __call__(self, position: int, guesses: int) -> float:
        position -= position % _COST_POSITIONS
        if position not in self._costs:
            most = min(map(self._compiled.max_tokens, (ANYWHERE, position)))
            sizes = sorted({min(size, most) for size in (1, *CHECKING_TOKENS)})
            cycles = [
                self._compiled.predict(checking_batch(position, it))[1].cycles for it in sizes
            ]
            costs = np.interp(np.arange(most) + 1, sizes, cycles) / cycles[0]
            self._costs[position] = np.maximum(costs, 1 + self._floor * np.arange(most)).tolist()
        costs = self._costs[position]
        return costs[guesses] if guesses < len(costs) else math.inf


class Guesser:
    def __init__(
        self, tokens: Sequence[int], context: int, cost: Callable[[int, int], float]
    ) -> None:
        self._cost = cost
        self._tokens = np.zeros(context + 1, np.int32)
        # `_matches[i]` tokens before position i equal those before the end of the text.
        self._matches = np.zeros(context + 2, np.int32)
        self._length = max(len(tokens) - _MEMORY, 0)
        self._tokens[: self._length] = tokens[: self._length]
        for token in tokens[self._length :]:
            self._extend(token)
        self._right = np.array(_PRIOR_ODDS) * _PRIOR_WEIGHT
        self._tried = np.full(len(_PRIOR_ODDS), float(_PRIOR_WEIGHT))

    def append(self, token: int) -> None:
        source, matched = self._best_match()
        if matched:
            self._tried[matched] += 1
            self._right[matched] += self._tokens[source] == token
        self._extend(token)

    def prepare(self, position: int) -> None:
        """Have the costs ready, which may take compiling, for guesses after a token there."""
        self._cost(position, 1)

    def guess(self, limit: int) -> list[int]:
        """At most `limit` tokens: as many as promise the best rate, and none unless that pays."""
        source, matched = self._best_match()
        if not matched:
            return []
        odds = (self._right / self._tried).tolist()
        best_count, best_rate = 0, _MARGIN
        chance = expected_tokens = 1.0
        for count in range(1, min(limit, CHECKING_TOKENS[-1] - 1) + 1):
            chance *= odds[min(matched + count - 1, _LONGEST)]
            expected_tokens += chance
            rate = expected_tokens / self._cost(self._length - 1, count)
            if rate > best_rate:
                best_count, best_rate = count, rate
        # A match close to the end is a loop: the guess goes round it.
        return np.resize(self._tokens[source : self._length], best_count).tolist()

    def _extend(self, token: int) -> None:
        length = self._length
        same = self._tokens[:length] == token
        self._matches[1 : length + 1] = same * np.minimum(self._matches[:length] + 1, _MEMORY)
        self._tokens[length] = token
        self._length += 1

    def _best_match(self) -> tuple[int, int]:
        """What follows the latest of the longest matches, and its length up to `_LONGEST`."""
        source = self._length - 1 - int(self._matches[: self._length][::-1].argmax())
        return source, min(int(self._matches[source]), _LONGEST)
