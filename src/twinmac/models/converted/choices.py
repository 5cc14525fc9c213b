"""The tensor `choices`: text that the model wrote, and its top choices after each token."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHOICES = 7
_RECORD = np.dtype([("token", "<i4"), ("choices", "<i4", CHOICES), ("shares", "<f2", CHOICES)])


class TopChoices(NamedTuple):
    text: NDArray[np.int32]
    tokens: NDArray[np.int32]
    """`[len(text), CHOICES]`"""
    shares: NDArray[np.float32]
    """Likewise. Each row adds up to 1, or to 0 within a prompt."""

    def part(self, places: slice) -> "TopChoices":
        return TopChoices(self.text[places], self.tokens[places], self.shares[places])

    def to_bytes(self) -> bytes:
        return np.rec.fromarrays(self, dtype=_RECORD).tobytes()

    @staticmethod
    def from_bytes(data: NDArray[np.uint8], vocab_size: int) -> "TopChoices":
        records = data[: len(data) - len(data) % _RECORD.itemsize].view(_RECORD)
        tokens, shares = records["choices"].clip(0, vocab_size - 1), records["shares"].astype("f")
        return TopChoices(records["token"].copy(), tokens, np.nan_to_num(shares).clip(0, 1))
