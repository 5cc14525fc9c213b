"""The logits of a pass, where they lie: only what is asked for is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import Floats
from twinmac.spec.layout import BLOCK, LANES, SPAN, logit_row_length, round_up


class LogitRows(NamedTuple):
    """They last until the next pass starts."""

    row: Callable[[int], NDArray[Any]]
    """The bits of one row as signed integers, laid out as `spec.layout.SPAN` says."""
    values: Callable[[], Floats]
    """All of them, `[rows, vocab_size]`."""

    @staticmethod
    def of(values: Floats) -> "LogitRows":
        """Float32 logits from the host."""
        vocab_size = values.shape[1]

        def row(index: int) -> NDArray[np.int32]:
            laid_out = np.zeros(logit_row_length(vocab_size), np.float32)
            maxima = np.maximum.reduceat(values[index], np.arange(0, vocab_size, SPAN))
            laid_out[:vocab_size] = values[index]
            laid_out[round_up(vocab_size, BLOCK) :: LANES][: len(maxima)] = maxima
            return (laid_out + np.float32(0)).view(np.int32)  # The sum has no negative zero.

        return LogitRows(row, lambda: values)
