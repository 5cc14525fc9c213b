"""An answer as it is written."""

from collections.abc import Sequence
from threading import RLock

from twinmac.host.progress import progress
from twinmac.models.text import Text
from twinmac.models.text.marks import split_at_mark
from twinmac.runtime.picking import Score
from twinmac.runtime.scheduler import Scheduler
from twinmac.runtime.stream import StopReason, Stream


class Generation:
    """Iterate over it for the text, a piece at a time. The attributes grow as you do.

    `token_ids` are the new tokens, a final stop token included. The pass over the prompt gives the
    first, so `decode` counts one fewer. `prefill` counts the tokens that were not in the KV pool.
    Both count the whole of each pass that the answer had rows in.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        stream: Stream,
        text: Text,
        max_tokens: int,
        stop: Sequence[str] = (),
    ) -> None:
        self._stream = stream
        self.prompt_ids = stream.text[:]
        self.token_ids: list[int] = []
        self.text = ""
        self.stop_reason: StopReason | None = None
        self.logprobs: list[Score] = []
        self.prefill, self.decode = stream.prefill, stream.decode
        self._scheduler, self._max_tokens, self._stop = scheduler, max_tokens, stop
        self._decoder, self._held, self._reading = text.stream(self.prompt_ids), "", RLock()
        scheduler.submit(stream)

    @property
    def prompt_logprobs(self) -> list[Score]:
        """Of each token after the first, once the answer has begun."""
        scores = self._stream.picker.scores if self._stream.picker else {}
        return [scores[it] for it in range(1, len(self.prompt_ids)) if it in scores]

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> str:
        """After an error or Ctrl-C, the next call carries on where this one stopped."""
        piece = ""
        with self._reading:
            while not piece:
                if self.stop_reason:
                    raise StopIteration
                if not self.token_ids:
                    self._read_prompt()
                while not self.has_news():
                    self._scheduler.step(unless=self.has_news)
                piece = self.poll()
        return piece

    def finish(self) -> "Generation":
        """Write the rest of the answer."""
        for _ in self:
            pass
        return self

    def close(self) -> None:
        """Give the answer up, from any thread. Dropping it does the same."""
        self._stream.is_abandoned = True

    __del__ = close

    def has_news(self) -> bool:
        stream = self._stream
        return stream.is_abandoned or stream.published > stream.prompt_length + len(self.token_ids)

    def poll(self) -> str:
        """The text that other calls have written since the last piece. It runs no pass."""
        stream, start = self._stream, len(self.text)
        with self._reading:
            was_abandoned, first = stream.is_abandoned, stream.prompt_length + len(self.token_ids)
            for position in range(first, stream.published):
                if not self.stop_reason:
                    self._take(position)
            if stream.failure and not self.stop_reason:
                raise stream.failure
            if was_abandoned and not self.stop_reason:
                self._show("", "closed")
            return self.text[start:]

    def _read_prompt(self) -> None:
        with progress("Reading the prompt", len(self.prompt_ids)) as advance:
            while not self.has_news():
                before = self.prefill.tokens
                self._scheduler.step(unless=self.has_news)
                advance(self.prefill.tokens - before)

    def _take(self, position: int) -> None:
        stream, token = self._stream, self._stream.text[position]
        self.token_ids.append(token)
        if stream.picker and position in stream.picker.scores:
            self.logprobs.append(stream.picker.scores[position])
        if token in stream.stop_ids:
            self._show("", "eos")
        else:
            cut = "length" if len(self.token_ids) == self._max_tokens else "context"
            self._show(self._decoder.push(token), cut if position + 1 >= stream.end else None)

    def _show(self, piece: str, ending: StopReason | None) -> None:
        """What may be the start of a stop string is held back."""
        text = self._held + piece + (self._decoder.flush() if ending else "")
        shown, found, self._held = (
            split_at_mark(text, self._stop) if self._stop else (text, None, "")
        )
        self.text += shown + (self._held if ending and not found else "")
        self.stop_reason = "stop" if found else ending
        if found:
            self.close()
