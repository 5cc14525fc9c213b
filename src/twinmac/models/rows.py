"""A pass over the weights is a list of rows."""

from collections.abc import Sequence
from itertools import islice
from typing import Literal, NamedTuple

from twinmac.errors import TwinmacError
from twinmac.spec.layout import GROUP, PAGE_SLOTS, POOL_PAGES

Logits = Literal["none", "last", "all"]
"""Which of some rows give logits."""

IN_ORDER = range(POOL_PAGES)
"""The page table of a sequence that has the pool to itself."""


class Row(NamedTuple):
    """One token on its way through the model. It attends to its sequence's slots up to its own."""

    token: int
    position: int
    """In its text, which sets its RoPE angle or its learned position."""
    slot: int
    """Where its keys and values go in its sequence. Only in a tree is that not its position."""
    hidden: int = 0
    """Bit `j` hides slot `j` of its own group of 32 from it: a guess on another branch."""
    pages: Sequence[int] = IN_ORDER
    """Its sequence: the page of the pool that holds each 64 slots."""
    wants_logits: bool = False
    is_long: bool = False
    """Whether its text has passed the graph's `long_from`."""

    def place(self, slot: int) -> int:
        """In the pool, of one of its sequence's slots."""
        return self.pages[slot // PAGE_SLOTS] * PAGE_SLOTS + slot % PAGE_SLOTS

    def earlier_places(self, most: int) -> list[int]:
        """Those of the tokens before it in its own text, from the nearest back."""
        group, slots = self.slot // GROUP * GROUP, reversed(range(self.slot))
        seen = (it for it in slots if it < group or not self.hidden >> it - group & 1)
        return list(map(self.place, islice(seen, most)))

    def adjoins(self, other: "Row") -> bool:
        """Whether it has the next slot of the same sequence."""
        return self.slot == other.slot + 1 and self.pages is other.pages

    def follows(self, other: "Row") -> bool:
        """Whether it is also the next token of a plain text."""
        is_plain = not (self.hidden or other.hidden)
        return self.adjoins(other) and self.position == other.position + 1 and is_plain


def text_rows(
    tokens: Sequence[int],
    start: int,
    logits: Logits,
    pages: Sequence[int] = IN_ORDER,
    is_long: bool = False,
) -> list[Row]:
    """Tokens from position `start` on, each in the slot of its position, seeing all so far."""
    end = start + len(tokens)
    first_wanted = {"none": end, "last": end - 1, "all": start}[logits]
    return [
        Row(token, at, at, 0, pages, at >= first_wanted, is_long)
        for at, token in enumerate(tokens, start)
    ]


def tree_rows(
    tokens: Sequence[int],
    parents: Sequence[int],
    start: int,
    pages: Sequence[int] = IN_ORDER,
    is_long: bool = False,
) -> list[Row]:
    """A token at position `start` and guesses after it, each following the one at `parents`.

    They take the next slots in turn. Probabilities share an exponent in each group of 32 slots, so
    a guess must lie in the group of its position: only the last group may branch. A branch must
    also be shorter than any sliding window.
    """
    rows = [Row(tokens[0], start, start, 0, pages, True, is_long)]
    for slot, (token, index) in enumerate(zip(tokens[1:], parents, strict=True), start + 1):
        parent, group = rows[index], slot // GROUP * GROUP
        if parent.position + 1 < group:
            raise TwinmacError(f"a guess at position {parent.position + 1} cannot have slot {slot}")
        between = (1 << slot - group) - (1 << parent.slot + 1 - group)
        hidden = parent.hidden | between
        rows.append(Row(token, parent.position + 1, slot, hidden, pages, True, is_long))
    return rows
