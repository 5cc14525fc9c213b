"""The logits of a pass, where they lie: only what is asked for is read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import Floats
from twinmac.spec.layout import BLOCK, LANES, SPAN, logit_row_length, round_up


class LogitRows(NamedTuple):
    """They last until the next run starts."""

    bits: NDArray[Any]
    """From the batch's `first_logit_row` on, as signed integers, laid out as `layout.SPAN` says."""
    values: Callable[[], Floats]
    """Of the rows that wanted them, `[rows, vocab_size]`."""


def lay_out(values: Floats) -> NDArray[np.int32]:
    """The `bits` of float32 logits from the host."""
    rows, vocab_size = values.shape
    laid_out = np.zeros((rows, logit_row_length(vocab_size)), np.float32)
    maxima = np.maximum.reduceat(values, np.arange(0, vocab_size, SPAN), axis=1)
    laid_out[:, :vocab_size] = values
    laid_out[:, round_up(vocab_size, BLOCK) :: LANES][:, : maxima.shape[1]] = maxima
    return (laid_out + np.float32(0)).view(np.int32)  # The sum has no negative zero.


def widened(bits: NDArray[Any], vocab_size: int) -> Floats:
    """The values of one row of `bits`."""
    return (bits[:vocab_size].astype(np.int32) << 32 - 8 * bits.itemsize).view(np.float32)
