"""The KV pool: which pages each stream holds, and what the others still remember.

A page lists its tokens and the page before it, so the pages make a tree of texts. Whole pages are
shared. Part of one is copied, because its next slots are about to be written.
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from twinmac.models.settings import MAX_SIZE
from twinmac.spec.layout import PAGE_SLOTS, ceil_div

_NONE, _LONG = -1, -2
"""What comes before a text's first page. A long text shares no page with a short one."""


@dataclass(eq=False)
class Lease:
    """A sequence's pages. Its first `filled` slots hold its text, or will when a pass has ended."""

    pages: list[int]
    filled: int = 0
    noted: int = 0
    """How much of that the pool knows."""
    is_long: bool = False

    @property
    def slots(self) -> int:
        return len(self.pages) * PAGE_SLOTS


class Copy(NamedTuple):
    source: int
    target: int


class Pool:
    """`copies` must be made, in order, before the next pass that is started."""

    def __init__(self, pages: int, long_from: int = MAX_SIZE) -> None:
        self.size = self.free = pages
        self.long_from = long_from
        """A lease is for texts of at most so many tokens, or for longer ones."""
        self.copies: list[Copy] = []
        self._tokens = np.full((pages, PAGE_SLOTS), _NONE, np.int32)
        self._parents = np.full(pages, _NONE)
        self._users = np.zeros(pages, np.int32)
        self._used_at = np.zeros(pages, np.int64)
        """A page is let go of after those that follow it, so it is also reused after them."""
        self._clock = count(1)

    def claim(self, text: list[int], slots: int, spare_pages: int = 0) -> Lease | None:
        """Room for `slots`, filled with as much of `text` as is known, if there is room."""
        is_long = slots > self.long_from
        shared, partial, tokens = self._match(text, _LONG if is_long else _NONE)
        unused = int((self._users[shared] == 0).sum())
        if ceil_div(slots, PAGE_SLOTS) - len(shared) + unused + spare_pages > self.free:
            return None
        self._users[shared] += 1
        self.free -= unused
        lease = Lease(shared, len(shared) * PAGE_SLOTS + tokens, len(shared) * PAGE_SLOTS, is_long)
        if tokens:
            if self._tokens[partial, tokens] == _NONE and not self._users[partial]:
                self._used_at[partial] = _NONE  # Nothing is lost if it is taken as it is.
            self._add_page(lease)
            self.copies += [Copy(partial, lease.pages[-1])] * (partial != lease.pages[-1])
            self.note(lease, text)
        self.extend(lease, slots)
        return lease

    def suits(self, lease: Lease, length: int) -> bool:
        """If not, a text that has grown so far must be read again."""
        return lease.is_long or length <= self.long_from

    def extend(self, lease: Lease, slots: int) -> bool:
        """Says whether there was room."""
        while lease.slots < slots:
            if not self.free:
                return False
            self._add_page(lease)
        return True

    def note(self, lease: Lease, text: list[int]) -> None:
        """Let others reuse what has been filled."""
        while lease.noted < lease.filled:
            index, first = divmod(lease.noted, PAGE_SLOTS)
            end = min(lease.filled, (index + 1) * PAGE_SLOTS)
            self._tokens[lease.pages[index], first : first + end - lease.noted] = text[
                lease.noted : end
            ]
            lease.noted = end

    def release(self, lease: Lease, text: list[int]) -> None:
        """Its pages are free, but keep their tokens until they are needed."""
        self.note(lease, text)
        for page in reversed(lease.pages):
            self._users[page] -= 1
            self._used_at[page] = 0 if self._tokens[page, 0] == _NONE else next(self._clock)
            self.free += not self._users[page]

    def _add_page(self, lease: Lease) -> None:
        page = int(np.where(self._users, np.inf, self._used_at).argmin())
        self._tokens[page], self._users[page] = _NONE, 1
        self._parents[page] = lease.pages[-1] if lease.pages else _LONG if lease.is_long else _NONE
        self.free -= 1
        lease.pages.append(page)

    def _match(self, text: list[int], root: int) -> tuple[list[int], int, int]:
        """The whole pages with which a text begins, a page that has more of it, and how much."""
        ends, last, partial, tokens = np.array([root]), root, _NONE, 0
        for start in range(0, len(text), PAGE_SLOTS):
            part = text[start : start + PAGE_SLOTS]
            (pages,) = np.isin(self._parents, ends).nonzero()
            lengths = (self._tokens[pages, : len(part)] == part).cumprod(axis=1).sum(axis=1)
            if lengths.max(initial=0) < PAGE_SLOTS:
                if lengths.any():
                    partial, tokens = int(pages[lengths.argmax()]), int(lengths.max())
                    last = self._parents[partial]
                break
            ends = pages[lengths == PAGE_SLOTS]  # Two streams may have computed the same.
            last = ends[0]
        shared = []
        while last != root:
            shared.append(int(last))
            last = self._parents[last]
        return shared[::-1], partial, tokens
