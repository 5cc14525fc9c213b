"""From logits to a token.

The random numbers are keyed by the seed and the position, not drawn from a running generator. So a
token depends neither on how the text before it was cut into batches nor on rejected guesses.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError, require_count, require_number

_BLOCK_TOKENS = 256


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature)
        require_number("top-p", self.top_p)
        if not 0 <= self.temperature < math.inf:
            raise TwinmacError(f"temperature {self.temperature} must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise TwinmacError(f"top-p {self.top_p} must be above 0 and at most 1")
        require_count("seed", self.seed, least=0)

    def pick(self, logits: NDArray[np.float32], position: int) -> int:
        """The token for `position`."""
        if self.temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits.max()) * np.float32(min(1 / self.temperature, 1e30)))
        if self.top_p < 1:
            _keep_nucleus(weights, self.top_p)
        # A running sum is slow, so first a block of tokens is drawn and then a token within it.
        starts = np.arange(0, len(weights), _BLOCK_TOKENS)
        first, second = np.random.default_rng([self.seed, position]).random(2)
        start = int(starts[_draw(np.add.reduceat(weights, starts), first)])
        return start + _draw(weights[start : start + _BLOCK_TOKENS], second)


def _keep_nucleus(weights: NDArray[np.float32], top_p: float) -> None:
    """Zero all but the fewest likeliest tokens that hold `top_p` of the weight."""
    total = float(weights.sum())
    # Tokens below this floor hold less than 1 − top_p between them, so need no sorting.
    floor = min((1 - top_p) * total / len(weights), 1)
    ranked = np.sort(weights[weights >= floor])[::-1]
    kept = ranked[: np.searchsorted(np.cumsum(ranked, dtype=np.float64), top_p * total) + 1]
    ties = np.flatnonzero(weights == kept[-1])
    weights *= weights >= kept[-1]
    weights[ties[np.count_nonzero(kept == kept[-1]) :]] = 0


def _draw(weights: NDArray[np.float32], share: float) -> int:
    running = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(running, share * running[-1], side="right"))
