"""One sequence: which tokens its cache holds, so that only those which it lacks are run."""

from collections.abc import Callable, Iterator
from threading import RLock
from typing import Any

from twinmac.compiler.batches import Batch, Engine, checking_batch, plan_batches
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.rows import Logits, text_rows
from twinmac.perf.usage import Usage
from twinmac.runtime.logits import LogitRows
from twinmac.runtime.runner import Outcome, Runner

Advance = Callable[[int], object]
"""Is told of tokens as they are run."""


def _ignore(tokens: int) -> None:
    pass


class Session:
    def __init__(self, runner: Runner, context: int, turn: "RLock | None" = None) -> None:
        self.runner = runner
        self.context = context
        self.cached: list[int] = []
        self.turn = turn or RLock()
        """A thread holds it for as long as it relies on what the cache holds."""
        self.under_way: list[int] | None = None
        """The very list that the pass under way was started with."""
        self.closed = False

    def first_to_run(self, text: list[int]) -> int:
        """The first token that the cache lacks, or else the last, whose logits are wanted."""
        shorter = min(len(text) - 1, len(self.cached))
        if text[:shorter] == self.cached[:shorter]:
            return shorter
        return next(index for index in range(shorter) if text[index] != self.cached[index])

    def prepare(self, position: int, tokens: int, usage: Usage) -> Any:
        """The plan of one pass in which every row gives logits."""
        self._require_open()
        return self.runner.prepare(checking_batch(position, tokens), usage.trace)

    def start(self, plan: Any, position: int, tokens: list[int]) -> None:
        """Any pass that is under way is given up."""
        self.under_way = None
        del self.cached[position:]
        self.runner.start(plan, tokens)
        self.under_way = tokens

    def finish(self) -> Outcome:
        tokens, self.under_way = self.under_way, None
        assert tokens
        outcome = self.runner.finish()
        self.cached += tokens
        return outcome

    def catch_up(self, text: list[int], usage: Usage, advance: Advance = _ignore) -> bool:
        """Run what the cache lacks of a text, but leave the last pass under way.

        That one gives the logits after the text. Returns whether another came before it.
        """
        start, number = self.first_to_run(text), 0
        for number, batch in enumerate(self._batches(text, start, "last")):
            plan = self.runner.prepare(batch, usage.trace)
            before = self.finish() if number else None
            self.start(plan, batch.rows[0].slot, batch.tokens)
            if before:
                before.add_to(usage, follows=number > 1)
            advance(len(batch.rows))
        return number > 0

    def last_logits(self, text: list[int], usage: Usage, advance: Advance = _ignore) -> LogitRows:
        follows = self.catch_up(text, usage, advance)
        outcome = self.finish()
        outcome.add_to(usage, follows)
        return outcome.logits

    def all_logits(self, text: list[int], engine: Engine) -> Iterator[Floats]:
        """The logits after every token, from an empty cache, a batch at a time."""
        for batch in self._batches(text, 0, "all", engine):
            self.start(self.runner.prepare(batch), batch.rows[0].slot, batch.tokens)
            yield self.finish().logits.values()

    def _batches(
        self, text: list[int], start: int, logits: Logits, engine: Engine | None = None
    ) -> Iterator[Batch]:
        self._require_open()
        return plan_batches(text_rows(text[start:], start, logits), self.runner.max_tokens, engine)

    def _require_open(self) -> None:
        if self.closed:
            raise TwinmacError("the model was closed: read an answer to its end before that")
