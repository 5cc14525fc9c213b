"""An answer as it is written."""

from collections.abc import Callable
from typing import Literal

from twinmac.host.progress import progress
from twinmac.models.text import Text
from twinmac.perf.usage import Usage
from twinmac.runtime.guessing import Guesser
from twinmac.runtime.sampling import Sampler
from twinmac.runtime.session import Session

StopReason = Literal["eos", "length", "context"]


class Generation:
    """Iterate over it for the text, a piece at a time. The attributes grow as you do.

    `token_ids` are the new tokens, a final stop token included. The pass over the prompt gives the
    first, so `decode` counts one fewer. `prefill` counts the tokens that were not in the KV cache.
    """

    def __init__(
        self,
        session: Session,
        text: Text,
        prompt_ids: list[int],
        sampler: Sampler,
        max_tokens: int,
        checking_cost: Callable[[int, int], float] | None,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.token_ids: list[int] = []
        self.text = ""
        self.stop_reason: StopReason | None = None
        self.prefill, self.decode = Usage(), Usage()
        self._session, self._sampler, self._max_tokens = session, sampler, max_tokens
        self._stop_ids = text.stop_ids
        self._guesser = checking_cost and Guesser(prompt_ids, session.context, checking_cost)
        self._stream = text.stream(prompt_ids)
        self._decoded = 0

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        """After an error or Ctrl-C, the next call carries on where this one stopped."""
        piece = ""
        while not piece:
            with self._session.turn:
                if self.stop_reason:
                    raise StopIteration
                self._decode_pass() if self.token_ids else self._prefill()
                new, self._decoded = self.token_ids[self._decoded :], len(self.token_ids)
                piece = "".join(self._stream.push(it) for it in new if it not in self._stop_ids)
                piece += self._stream.flush() if self.stop_reason else ""
                self.text += piece
        return piece

    def finish(self) -> "Generation":
        """Write the rest of the answer. Other threads wait, and so leave its cache alone."""
        with self._session.turn:
            for _ in self:
                pass
        return self

    def _prefill(self) -> None:
        prompt, usage = self.prompt_ids, self.prefill
        usage.tokens = len(prompt) - min(self._session.reusable(prompt), len(prompt) - 1)
        with progress("Reading the prompt", usage.tokens) as advance, usage.stopwatch():
            (logits,) = self._session.last_logits(prompt, usage, advance=advance)
            self._accept(self._sampler.pick(logits, len(prompt)))

    def _decode_pass(self) -> None:
        """The next token, and one more for each guess in a row that proves right."""
        with self.decode.stopwatch():
            tokens = self.prompt_ids + self.token_ids
            room = min(self._max_tokens - len(self.token_ids), self._session.context - len(tokens))
            guesses = self._guesser.guess(room - 1) if self._guesser else []
            rows = self._session.last_logits(tokens + guesses, self.decode, len(guesses) + 1)
            for index, (logits, guess) in enumerate(zip(rows, [*guesses, None], strict=True)):
                token = self._sampler.pick(logits, len(tokens) + index)
                self._accept(token)
                self.decode.tokens += 1
                if self.stop_reason or token != guess:
                    break

    def _accept(self, token: int) -> None:
        self.token_ids.append(token)
        if self._guesser:
            self._guesser.append(token)
        if token in self._stop_ids:
            self.stop_reason = "eos"
        elif len(self.token_ids) >= self._max_tokens:
            self.stop_reason = "length"
        elif len(self.prompt_ids) + len(self.token_ids) == self._session.context:
            self.stop_reason = "context"
