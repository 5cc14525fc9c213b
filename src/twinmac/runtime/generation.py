"""An answer as it is written."""

from collections.abc import Callable
from typing import Any, Literal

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

    _expected_rows = 1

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
        self._session = session
        self._pick = sampler.picker(session.runner.vocab_size, session.runner.logit_bits)
        self._max_tokens = max_tokens
        self._most_tokens = min(max_tokens, session.context - len(prompt_ids))
        self._under_way: list[int] = []
        """The last token, and any guesses after it."""
        self._follows = False
        """Whether their pass was started straight after another."""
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
                self._step()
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

    def _step(self) -> None:
        """Finish a pass, take its tokens, and start the next pass.

        The device waits from `finish` to `start`, so all that can be is done before or after.
        """
        session, length = self._session, len(self.prompt_ids) + len(self.token_ids)
        is_decoding = bool(self.token_ids)
        usage = self.decode if is_decoding else self.prefill
        with usage.stopwatch():
            if session.under_way is not self._under_way:  # Not yet, or another answer came between.
                self._catch_up(usage)
            guesses, follows = self._under_way[1:], self._follows
            plan = self._prepare(length) if self._room() > 1 else None

            outcome = session.finish()
            for row, guess in enumerate([*guesses, None]):
                token = self._pick(outcome.logits, row, length + row)
                self._accept(token)
                usage.tokens += is_decoding
                if self.stop_reason or not self._confirms(token, guess):
                    break
            if not self.stop_reason:
                position, tokens = length + row, [token, *self._guess()]  # pyright: ignore
                if position != length or len(tokens) != self._expected_rows:
                    plan = session.prepare(position, len(tokens), self.decode)
                session.start(plan, position, tokens)
                self._under_way, self._follows = tokens, True
            outcome.add_to(usage, follows)

    def _catch_up(self, usage: Usage) -> None:
        session, text = self._session, self.prompt_ids + self.token_ids
        missing = len(text) - session.first_to_run(text)
        if usage is self.prefill:
            usage.tokens = missing
        with progress("Reading the prompt", missing) as advance:
            self._follows = session.catch_up(text, usage, advance)
        self._under_way = text[-1:]

    def _room(self) -> int:
        """How many more tokens the answer may have."""
        return self._most_tokens - len(self.token_ids)

    def _prepare(self, position: int) -> Any:
        """The likeliest next pass."""
        if self._guesser and self.token_ids:  # The first word should not wait for this.
            self._guesser.prepare(position)
        return self._session.prepare(position, self._expected_rows, self.decode)

    def _guess(self) -> list[int]:
        guesser = self._guesser if len(self.token_ids) > 1 else None
        return guesser.guess(self._room() - 1) if guesser else []

    def _confirms(self, token: int, guess: int | None) -> bool:
        return token == guess

    def _accept(self, token: int) -> None:
        self.token_ids.append(token)
        if token in self._stop_ids:
            self.stop_reason = "eos"
        elif len(self.token_ids) >= self._most_tokens:
            self.stop_reason = "length" if self._most_tokens == self._max_tokens else "context"
        elif self._guesser:
            self._guesser.append(token)
