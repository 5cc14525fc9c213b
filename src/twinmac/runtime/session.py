"""A decoder that knows which tokens its KV cache holds, and runs only those that it lacks."""

from collections.abc import Callable, Iterator
from threading import RLock

import numpy as np

from twinmac.compiler.model import Engine
from twinmac.errors import TwinmacError
from twinmac.runtime.decoder import Batch, Decoder, Floats, plan_batches
from twinmac.runtime.usage import Usage


class Session:
    def __init__(self, decoder: Decoder, context: int, turn: "RLock | None" = None) -> None:
        self.decoder = decoder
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
        for batch in plan_batches(self.decoder.max_tokens, range(start, len(tokens)), wanted):
            parts.append(self._run(batch, tokens, usage))
            advance(batch.tokens)
        return parts[-1] if len(parts) == 1 else np.concatenate(parts)[-rows:]

    def all_logits(self, tokens: list[int], engine: Engine) -> Iterator[Floats]:
        """The logits after every token, from an empty cache, a batch at a time."""
        for batch in plan_batches(self.decoder.max_tokens, range(len(tokens)), "all", engine):
            yield self._run(batch, tokens, Usage())

    def _run(self, batch: Batch, tokens: list[int], usage: Usage) -> Floats:
        if self.closed:
            raise TwinmacError("the model was closed: read an answer to its end before that")
        new = tokens[batch.position : batch.position + batch.tokens]
        del self.cached[batch.position :]  # First, in case the pass is interrupted.
        logits = self.decoder.run(batch, new, usage)
        self.cached += new
        return logits
