"""One sequence: which tokens its cache holds, so that only those which it lacks are run."""

from collections.abc import Callable, Iterator
from threading import RLock

import numpy as np

from twinmac.compiler.batches import Batch, Engine, plan_batches
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.rows import Logits, text_rows
from twinmac.perf.usage import Usage
from twinmac.runtime.runner import Runner


class Session:
    def __init__(self, runner: Runner, context: int, turn: "RLock | None" = None) -> None:
        self.runner = runner
        self.context = context
        self.cached: list[int] = []
        self.turn = turn or RLock()
        """A thread holds it for as long as it relies on what the cache holds."""
        self.closed = False

    def reusable(self, tokens: list[int]) -> int:
        """How many of the first tokens are in the cache."""
        shorter = min(len(tokens), len(self.cached))
        if tokens[:shorter] == self.cached[:shorter]:
            return shorter
        return next(index for index in range(shorter) if tokens[index] != self.cached[index])

    def last_logits(
        self,
        tokens: list[int],
        usage: Usage,
        rows: int = 1,
        advance: Callable[[int], object] = lambda tokens: None,
    ) -> Floats:
        """The logits after each of the last `rows` tokens of a text."""
        start = min(self.reusable(tokens), len(tokens) - rows)
        wanted = "last" if rows == 1 else "all"
        parts = []
        for batch in self._batches(tokens, start, wanted):
            parts.append(self._run(batch, usage))
            advance(len(batch.rows))
        return parts[-1] if len(parts) == 1 else np.concatenate(parts)[-rows:]

    def all_logits(self, tokens: list[int], engine: Engine) -> Iterator[Floats]:
        """The logits after every token, from an empty cache, a batch at a time."""
        for batch in self._batches(tokens, 0, "all", engine):
            yield self._run(batch, Usage())

    def _batches(
        self, tokens: list[int], start: int, logits: Logits, engine: Engine | None = None
    ) -> Iterator[Batch]:
        if self.closed:
            raise TwinmacError("the model was closed: read an answer to its end before that")
        return plan_batches(
            text_rows(tokens[start:], start, logits), self.runner.max_tokens, engine
        )

    def _run(self, batch: Batch, usage: Usage) -> Floats:
        del self.cached[batch.rows[0].slot :]  # First, in case the pass is interrupted.
        logits = self.runner.run(batch, usage)
        self.cached += [row.token for row in batch.rows]
        return logits
