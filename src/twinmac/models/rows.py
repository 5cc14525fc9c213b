"""A pass over the weights is a list of rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Logits = Literal["none", "last", "all"]
"""Which of some rows give logits."""


class Row(NamedTuple):
    """One token on its way through the model."""

    token: int
    position: int
    """In its text, which sets its RoPE angle or its learned position."""
    slot: int
    """Where its keys and values go in the cache."""
    visible: int
    """It attends to the slots before this one, or to a window that ends there."""
    sequence: int = 0
    """Whose cache it uses."""
    wants_logits: bool = False

    def follows(self, other: "Row") -> bool:
        """Whether it is the next token of the same sequence, one further on in every way."""
        return self.sequence == other.sequence and (
            (self.position - 1, self.slot - 1, self.visible - 1)
            == (other.position, other.slot, other.visible)
        )


def text_rows(tokens: Sequence[int], start: int, logits: Logits, sequence: int = 0) -> list[Row]:
    """Tokens from position `start` on, each in the slot of its position, seeing all so far."""
    end = start + len(tokens)
    first_wanted = {"none": end, "last": end - 1, "all": start}[logits]
    return [
        Row(token, at, at, at + 1, sequence, at >= first_wanted)
        for at, token in enumerate(tokens, start)
    ]
