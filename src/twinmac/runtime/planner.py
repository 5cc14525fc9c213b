"""Who gets the rows of a pass, and the pages of the pool.

Streams rank by their arrival. When pages run out the last one is paused, and when it resumes it
finds whatever is left of its text. The pool holds a whole context, so the first always gets on.
"""

from collections import deque

from twinmac.compiler.batches import ANYWHERE, next_batch_size
from twinmac.compiler.memory.lists import TABLE_ENTRIES
from twinmac.runtime.pool import Lease
from twinmac.runtime.runner import Runner
from twinmac.runtime.stream import Piece, Stream
from twinmac.spec.layout import PAGE_SLOTS, ceil_div


class Planner:
    """It may plan the next pass while one is under way, and plan it again afterwards."""

    def __init__(self, runner: Runner, streams: int) -> None:
        self._runner = runner
        self.rows = runner.max_tokens(ANYWHERE)
        self._most_running = min(streams, self.rows)
        self.pool = runner.new_pool()
        self.arrivals: deque[Stream] = deque()
        """Any thread may add to these."""
        self.streams: list[Stream] = []

    def plan(self) -> list[Piece]:
        """The answers that are being written come first, and prompts get the rows that are left."""
        while self.arrivals:  # Ctrl-C between the two steps must neither lose one nor double it.
            if self.streams[-1:] != [self.arrivals[0]]:
                self.streams.append(self.arrivals[0])
            self.arrivals.popleft()
        pieces, readers = [], []
        for stream in list(self.streams):
            length = len(stream.text) + stream.awaited
            if stream.is_over():
                self._retire(stream)
            elif stream.lease and not self.pool.suits(stream.lease, length):
                self._pause(stream)
            elif (lease := stream.lease) and self._make_room(stream, lease, length):
                if stream.is_reading:
                    readers.append(stream)
                else:
                    pieces.append(Piece(stream, lease, lease.filled, length))
        return self._add_prompts(pieces, readers)

    def has_room(self, lease: Lease, slots: int) -> bool:
        """Give a lease so many slots, if that needs nobody to be paused."""
        pages = ceil_div(slots, PAGE_SLOTS) - len(lease.pages)
        return pages <= 0 or (pages <= self._table_room() and self.pool.extend(lease, slots))

    def borrow(self, slots: int) -> Lease:
        """Empty pages, for use between two plans."""
        while not (lease := self.pool.claim([], slots)):
            self._pause(self._running()[-1])
        return lease

    def forget(self) -> None:
        """Trust no page, and no plan."""
        self.pool = self._runner.new_pool()
        for stream in self.streams:
            stream.lease, stream.awaited = None, 0

    def _add_prompts(self, pieces: list[Piece], readers: list[Stream]) -> list[Piece]:
        room = self.rows - sum(it.end - it.start for it in pieces)
        read = 0
        while room > 0 and (stream := readers.pop(0) if readers else self._admit()):
            lease, length = stream.lease, len(stream.text) + stream.awaited
            assert lease
            count = missing = length - lease.filled
            if not pieces and missing > 1:
                count, room = next_batch_size(missing, self._runner.max_tokens(lease.filled)), 0
            elif missing > 1:
                most = self._runner.prompt_rows(lease.filled + room) - read
                if (count := min(missing, room, most)) < 1:
                    break
                read += count
            pieces.append(
                Piece(stream, lease, lease.filled, lease.filled + count, count == missing)
            )
            room -= count
            if count < missing:  # The next may find its own beginning in this one.
                break
        return pieces

    def _admit(self) -> Stream | None:
        """The first that waits, if a page is then left for each of the others to grow into."""
        running = len(self._running())
        stream = next((it for it in self.streams if not (it.lease or it.is_over())), None)
        if not stream or running >= self._most_running or stream.awaited:
            return None
        if ceil_div(len(stream.text), PAGE_SLOTS) + running <= self._table_room():
            stream.lease = self.pool.claim(stream.known_text(), len(stream.text), running)
        stream.is_reading = True
        return stream if stream.lease else None

    def _make_room(self, stream: Stream, lease: Lease, slots: int) -> bool:
        while stream.lease and not self.has_room(lease, slots):
            self._pause(self._running()[-1])
        return bool(stream.lease)

    def _running(self) -> list[Stream]:
        return [it for it in self.streams if it.lease]

    def _table_room(self) -> int:
        """A page that is shared is in each of its sharers' tables."""
        return TABLE_ENTRIES - sum(len(it.lease.pages) for it in self.streams if it.lease)

    def _pause(self, stream: Stream) -> None:
        if lease := stream.lease:
            stream.lease = None
            self.pool.release(lease, stream.text)

    def _retire(self, stream: Stream) -> None:
        self._pause(stream)
        # Until its last token is out, an error would have to find it here.
        if not stream.awaited and stream.published == len(stream.text):
            self.streams.remove(stream)
            stream.guesser = None
