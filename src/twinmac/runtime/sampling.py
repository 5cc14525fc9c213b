"""From logits to a token.

The random numbers are keyed by seed, position and token, not drawn from a running generator. So a
token depends neither on how the text before it was cut into batches nor on rejected guesses.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError, require_count, require_number, require_range
from twinmac.host.native import Kernel
from twinmac.runtime.logits import LogitRows

_REQUEST = np.dtype(
    [
        *zip(
            ("top_k", "top_p", "scale", "seed", "min_p"),
            ("i8", "f8", "f8", "u8", "f8"),
            strict=True,
        ),
        *((name, "i8") for name in ("position", "row", "guesses", "length", "in_place")),
    ]
)
_choose = Kernel("runtime/kernels.py", "choose", vectorise=True)


@dataclass(frozen=True)
class Sampler:
    """`top_k`, then `top_p` among what it leaves, then `min_p`. Ties go to the lowest id.

    The penalties and biases come before all that, in `picking`.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    """0 is no limit."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature)
        require_number("top-p", self.top_p)
        if not 0 <= self.temperature < math.inf:
            raise TwinmacError(f"temperature {self.temperature} must be 0 or more")
        if not 0 < self.top_p <= 1:
            raise TwinmacError(f"top-p {self.top_p} must be above 0 and at most 1")
        require_count("seed", self.seed, least=0)
        require_count("top-k", self.top_k, least=0)
        require_range("min-p", self.min_p, 0, 1, whole=False)
        require_range("repetition-penalty", self.repetition_penalty, 0.01, 100, whole=False)
        require_range("presence-penalty", self.presence_penalty, -2, 2, whole=False)
        require_range("frequency-penalty", self.frequency_penalty, -2, 2, whole=False)
        for _, bias in self.logit_bias:
            require_range("a logit's bias", bias, -100, 100, whole=False)

    @property
    def changes_logits(self) -> bool:
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty - 1
        return bool(self.logit_bias) or any(penalties)

    @cached_property
    def key(self) -> int:
        return int(np.random.SeedSequence(self.seed).generate_state(1, np.uint64)[0])

    @cached_property
    def settings(self) -> tuple[int, float, float, int, float]:
        top_k = min(self.top_k or 2**62, 2**62) if self.temperature else 1
        return (
            top_k,
            self.top_p,
            1 / math.log(2) / max(self.temperature, 1e-200),
            self.key,
            self.min_p,
        )


class Request(NamedTuple):
    """For the token at a position, from a row of logits. The rows of any guesses follow that."""

    sampler: Sampler
    position: int
    row: int
    guesses: Sequence[int] = ()
    parents: Sequence[int] = ()


def new_scratch(vocab_size: int) -> NDArray[np.int64]:
    return np.empty((5, vocab_size + 1), np.int64)


class Chooser:
    """All the tokens of a pass in one call, for one thread at a time."""

    def __init__(self, vocab_size: int, logit_bits: type, most_rows: int) -> None:
        self._requests, self._rows = np.zeros(most_rows, _REQUEST), np.zeros((3, most_rows), "i8")
        self._results = self._requests.view(np.int64).reshape(most_rows, -1)[:, -2:]
        self._choose = _choose.with_arguments(
            new_scratch(vocab_size), vocab_size, self._requests, self._rows
        )
        self._choose(np.zeros((0, 0), logit_bits), 0)  # Loads it.
        self.expect([])

    def expect(self, requests: list[Request]) -> None:
        """What can be done before the logits are there."""
        self.requests, self._end = requests, 0
        for index, (sampler, position, row, guesses, parents) in enumerate(requests):
            self._requests[index] = *sampler.settings, position, row, len(guesses), 0, 0
            self._end = row + 1 + len(guesses)
            if guesses:
                self._rows[:2, row + 1 : self._end] = guesses, parents

    def choose(self, logits: LogitRows) -> list[tuple[list[int], int]]:
        """Each request's tokens, and how many of them were its first guesses in turn."""
        requests = self.requests
        self._choose(logits.bits, len(requests))
        tokens, results = (
            self._rows[2, : self._end].tolist(),
            self._results[: len(requests)].tolist(),
        )
        return [
            (tokens[it.row : it.row + length], in_place)
            for it, (length, in_place) in zip(requests, results, strict=True)
        ]
