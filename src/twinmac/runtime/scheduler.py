"""The passes of one device, for all its answers.

It has no thread of its own: whoever needs a token runs the next pass, for everyone. The device
waits from an interrupt to the next doorbell, so the next pass is planned while one is under way.
Only guesses, which follow from the new tokens, make it necessary to plan again.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, product
from threading import Condition, get_ident
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.batches import Batch, Engine, plan_batches
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.rows import text_rows
from twinmac.perf.usage import Usage
from twinmac.runtime.drafting import Drafter
from twinmac.runtime.guessing import Guesses
from twinmac.runtime.picking import Picker
from twinmac.runtime.planner import Planner
from twinmac.runtime.runner import Outcome, Runner
from twinmac.runtime.sampling import Chooser, Request
from twinmac.runtime.stream import Piece, Stream, batch_of, root_rows, tokens_of

MOST_GUESSERS = 8
"""More answers than this leave no cheap rows for guesses."""


def _never() -> bool:
    return False


@dataclass
class _Pass:
    pieces: list[Piece]
    batch: Batch
    plan: Any
    usages: list[Usage]
    """Each piece's phase."""
    roots: list[tuple[Piece, int]] = field(default_factory=list)
    scored: list[tuple[Piece, int]] = field(default_factory=list)
    """The pieces whose every row gives a score, and their first rows."""
    follows: bool = False
    """Whether it was started straight after another."""
    before: list[Outcome] = field(default_factory=list)
    """The runs that prepared it: a draft model's, and copies of pages."""


class Scheduler:
    def __init__(self, runner: Runner, streams: int, drafter: Drafter | None = None) -> None:
        self.runner, self.planner, self._drafter = runner, Planner(runner, streams), drafter
        self._chooser = Chooser(runner.vocab_size, runner.logit_bits, self.planner.rows)
        self._under_way: _Pass | None = None
        self._drafts: list[Outcome] = []
        self._changed = Condition()
        self._driver: int | None = None
        """The thread that has the device."""
        self._urgent: set[int] = set()
        self._is_closed = False
        self.usage = Usage()
        """Of all the passes for answers."""

    def submit(self, stream: Stream) -> Stream:
        self.planner.arrivals.append(stream)
        return stream

    def has_work(self) -> bool:
        return bool(self._under_way or self.planner.streams or self.planner.arrivals)

    def step(self, unless: Callable[[], bool] = _never) -> None:
        """Finish a pass and start the next, unless another thread's passes do what is wanted."""
        with self._turn(unless) as is_mine:
            if is_mine:
                self._step()

    def finish(self, stream: Stream) -> Stream:
        while not stream.has_ended():
            self.step(unless=stream.has_ended)
        return stream

    def all_logits(self, text: list[int], engine: Engine) -> Generator[Floats, None, None]:
        """The logits after every token, all computed anew, a batch at a time. Answers wait."""
        with self._turn():
            if self._under_way:
                self._step(goes_on=False)
            lease = self.planner.borrow(len(text))
            self.runner.copy_pages(self.planner.pool.copies)
            rows = text_rows(text, 0, "all", lease.pages, lease.is_long)
            for batch in plan_batches(rows, self.runner.max_tokens, engine):
                yield self.runner.run(batch).logits.values()
            self.planner.pool.release(lease, text)

    def forget(self) -> None:
        """Empty the pool. Any answers read their texts again."""
        with self._turn():
            self._forget()

    def close(self) -> None:
        if not self._is_closed:
            with self._turn():
                self._is_closed = True

    @contextmanager
    def _turn(self, unless: Callable[[], bool] | None = None) -> Iterator[bool]:
        """Those who come without an `unless` go first, or passes would never let them in.

        After an error or Ctrl-C, wherever it came, the streams go on from their texts alone.
        """
        me, is_needless = get_ident(), unless or _never

        def may_go() -> bool:
            return self._driver is None and not (unless and self._urgent)

        try:
            with self._changed:
                self._urgent |= set() if unless else {me}
                self._changed.wait_for(lambda: may_go() or is_needless())
                self._driver = me if may_go() and not is_needless() else self._driver
            if self._driver == me and self._is_closed:
                raise TwinmacError("the model was closed: read an answer to its end before that")
            yield self._driver == me
        except BaseException:
            if self._driver == me:
                self._forget()
            raise
        finally:
            with self._changed:
                if self._driver == me or me in self._urgent:
                    self._driver = None if self._driver == me else self._driver
                    self._urgent.discard(me)
                    self._changed.notify_all()

    def _forget(self) -> None:
        self._under_way, self._drafts = None, []
        self.planner.forget()
        if self._drafter:
            self._drafter.forget()
        for stream in self.planner.streams:
            stream.published, stream.guesser = len(stream.text), None
            if stream.picker:
                stream.picker.restart()

    def _step(self, goes_on: bool = True) -> None:
        started_s = time.perf_counter()
        if not self._under_way:
            self._start(self.planner.plan(), None, follows=False)
        if not (current := self._under_way):
            return
        self._note(current)
        ahead = self._look_ahead(current) if goes_on else None

        outcome, self._under_way = self.runner.finish(), None
        is_as_planned = self._take_tokens(current, outcome)
        if goes_on:
            self._start(ahead.pieces if ahead and is_as_planned else self.planner.plan(), ahead)

        seconds = time.perf_counter() - started_s
        for run, usage in product((*current.before, outcome), (self.usage, *current.usages)):
            run.add_to(usage, current.follows)
        self.usage.traces.clear()
        for (stream, _, start, end, *_), usage in zip(current.pieces, current.usages, strict=True):
            usage.seconds += seconds
            usage.tokens += (
                end - start if usage is stream.prefill else len(stream.text) - stream.published
            )
            stream.published = len(stream.text)

    def _start(self, pieces: list[Piece], ahead: _Pass | None, follows: bool = True) -> None:
        if not pieces:
            return
        pieces = self._with_guesses(pieces)
        following = ahead if ahead and pieces is ahead.pieces else self._prepare(pieces)
        following.before, self._drafts = self._drafts, []
        if copies := self.planner.pool.copies:
            following.before += self.runner.copy_pages(copies)
        self.runner.start(following.plan, tokens_of(pieces))
        self._under_way, following.follows = following, follows

    def _prepare(self, pieces: list[Piece]) -> _Pass:
        if self.planner.pool.copies:
            self.runner.prepare_copies()
        batch, usages = batch_of(pieces), [it.stream.phase() for it in pieces]
        return _Pass(pieces, batch, self.runner.prepare(batch, usages[0].trace), usages)

    def _note(self, current: _Pass) -> None:
        """Count a pass that is under way as done, as far as that is known."""
        pieces = current.pieces
        for (stream, lease, _, end, wants_token, _), usage in zip(
            pieces, current.usages, strict=True
        ):
            lease.filled, stream.awaited, stream.is_reading = end, int(wants_token), not wants_token
            self.planner.pool.note(lease, stream.text)
            if stream.new_guesser and len(pieces) > MOST_GUESSERS:
                stream.guesser = None
            elif stream.new_guesser and usage is stream.decode:
                # The first word should not wait for this, which may take compiling.
                stream.guesser = stream.guesser or stream.new_guesser(stream)
                stream.guesser.prepare(end)
        current.roots = list(root_rows(pieces, current.batch))
        firsts = accumulate((it.size for it in pieces), initial=-current.batch.first_logit_row)
        current.scored = [
            it for it in zip(pieces, firsts, strict=False) if it[0].stream.scores_prompt()
        ]
        self._chooser.expect(
            [
                Request(it.stream.sampler, it.end, row, *it.guesses)
                for it, row in current.roots
                if not it.stream.picker
            ]
        )

    def _look_ahead(self, current: _Pass) -> _Pass | None:
        """Not if all have guesses, since some would then be right."""
        streams = len(self.planner.streams) + len(self.planner.arrivals)
        if sum(bool(it.guesses.tokens) for it in current.pieces) == streams:
            return None
        pieces = self.planner.plan()
        return self._prepare(pieces) if pieces else None

    def _take_tokens(self, current: _Pass, outcome: Outcome) -> bool:
        """Returns whether each piece gave one token at most, and no answer stopped early."""
        is_as_planned, logits = True, outcome.logits
        paths = iter(self._chooser.choose(logits))
        for piece, row in current.scored:
            assert piece.stream.picker
            rows = logits.bits[row : row + piece.end - piece.start]
            piece.stream.picker.score_prompt(rows, piece.stream.text, piece.start)
        for piece, row in current.roots:
            stream = piece.stream
            if stream.guesser:
                stream.guesser.learn(logits, row, piece.end)
            if stream.picker:
                in_place = self._pick(piece, stream.picker, logits.bits, row)
            else:
                tokens, in_place = next(paths)
                stream.accept(tokens, logits.bits, row)
            count, stream.awaited = len(stream.text) - piece.end, 0
            if count != 1 or stream.text[-1] in stream.stop_ids:
                # A guess on a branch lies in another slot than its own, and is run again.
                piece.lease.filled += max(min(in_place, count - 1), 0)
                is_as_planned = False
        return is_as_planned

    def _pick(self, piece: Piece, picker: Picker, bits: NDArray[Any], root: int) -> int:
        """Walk down a tree, token by token. Returns how many guesses were right in their slots."""
        stream, node, in_place = piece.stream, 0, 0
        children = {it: index for index, it in enumerate(zip(*piece.guesses, strict=True), 1)}
        try:
            while node is not None and not stream.ends_at(len(stream.text)):
                in_place += node == len(stream.text) - piece.end > 0
                token = picker.pick(bits[root + node], stream.text, self._float_chooser)
                stream.text.append(token)
                node = children.get((token, node))
        except TwinmacError as error:
            stream.failure, stream.is_abandoned = error, True
        return in_place

    @cached_property
    def _float_chooser(self) -> Chooser:
        return Chooser(self.runner.vocab_size, np.int32, 1)

    def _with_guesses(self, pieces: list[Piece]) -> list[Piece]:
        """The same list, unless some guesses pay. Each answer has an equal share of the rows.

        Tokens that a schema forces are guesses that cannot fail.
        """
        guessing = []
        for piece in pieces:
            stream = piece.stream
            if piece.wants_token and (stream.guesser or stream.picker):
                forced = stream.picker.forced(stream.text) if stream.picker else []
                guessing += [(piece, forced)] if forced or stream.guesser else []
        if not (guessing or self._drafter):
            return pieces
        rows, chains, trees = sum(it.end - it.start for it in pieces), {}, {}
        for (stream, lease, _, end, *_), forced in guessing:
            limit = max(min((self.planner.rows - rows) // len(guessing), stream.end - end - 1), 0)
            if not lease.is_long:
                limit = min(limit, self.planner.pool.long_from - end)
            if not self.planner.has_room(lease, end + limit):
                limit = lease.slots - end
            if forced:
                chains[stream] = Guesses(forced[:limit], list(range(min(len(forced), limit))))
            elif stream.guesser:
                trees[stream] = stream.guesser.guess(limit, rows, len(guessing))
        if self._drafter:
            self._drafter.improve(trees, self.planner.streams, self._drafts)
        trees |= chains
        if not any(it.tokens for it in trees.values()):
            return pieces
        return [Piece(*it[:-1], trees.get(it.stream, it.guesses)) for it in pieces]
