"""From logits to a token.

The random numbers are keyed by the seed and the position, not drawn from a running generator. So a
token depends neither on how the text before it was cut into batches nor on rejected guesses.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from twinmac.errors import TwinmacError, require_count, require_number
from twinmac.host.native import Kernel
from twinmac.runtime.logits import LogitRows
from twinmac.spec.layout import logit_row_length

_SETTINGS = np.dtype([("top_k", "i8"), ("top_p", "f8"), ("scale", "f8"), ("seed", "u8")])
_choose = Kernel("runtime/kernels.py", "choose", vectorise=True)

Picker = Callable[[LogitRows, int, int], int]
"""The token that one of some rows gives for a position."""


@dataclass(frozen=True)
class Sampler:
    """`top_k` comes first, then `top_p` among what it leaves. Ties go to the lowest id."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    """0 is no limit."""

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature)
        require_number("top-p", self.top_p)
        if not 0 <= self.temperature < math.inf:
            raise TwinmacError(f"temperature {self.temperature} must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise TwinmacError(f"top-p {self.top_p} must be above 0 and at most 1")
        require_count("seed", self.seed, least=0)
        require_count("top-k", self.top_k, least=0)

    def picker(self, vocab_size: int, logit_bits: type) -> Picker:
        """It has memory of its own, so it is for one thread at a time."""
        top_k = min(self.top_k or vocab_size, vocab_size) if self.temperature else 1
        scale = 1 / math.log(2) / max(self.temperature, 1e-200)
        (seed,) = np.random.SeedSequence(self.seed).generate_state(1, np.uint64)
        settings = np.array([(top_k, self.top_p, scale, seed)], _SETTINGS)
        choose = _choose.with_arguments(
            np.empty((4, vocab_size + 1), np.int64), settings, vocab_size
        )
        choose(np.zeros(logit_row_length(vocab_size), logit_bits), 0)  # Loads it.
        return lambda logits, row, position: choose(logits.row(row), position)
