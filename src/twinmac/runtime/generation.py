"""An answer as it is written."""

from threading import Lock

from twinmac.host.progress import progress
from twinmac.models.text import Text
from twinmac.runtime.scheduler import Scheduler
from twinmac.runtime.stream import StopReason, Stream


class Generation:
    """Iterate over it for the text, a piece at a time. The attributes grow as you do.

    `token_ids` are the new tokens, a final stop token included. The pass over the prompt gives the
    first, so `decode` counts one fewer. `prefill` counts the tokens that were not in the KV pool.
    Both count the whole of each pass that the answer had rows in.
    """

    def __init__(self, scheduler: Scheduler, stream: Stream, text: Text, max_tokens: int) -> None:
        self._stream = stream
        self.prompt_ids = stream.text[:]
        self.token_ids: list[int] = []
        self.text = ""
        self.stop_reason: StopReason | None = None
        self.prefill, self.decode = stream.prefill, stream.decode
        self._scheduler, self._max_tokens = scheduler, max_tokens
        self._decoder, self._reading = text.stream(self.prompt_ids), Lock()
        scheduler.submit(stream)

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
                while not self._has_news():
                    self._scheduler.step(unless=self._has_news)
                piece = self._take_news()
                self.text += piece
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

    def _has_news(self) -> bool:
        stream = self._stream
        return stream.is_abandoned or stream.published > stream.prompt_length + len(self.token_ids)

    def _read_prompt(self) -> None:
        with progress("Reading the prompt", len(self.prompt_ids)) as advance:
            while not self._has_news():
                before = self.prefill.tokens
                self._scheduler.step(unless=self._has_news)
                advance(self.prefill.tokens - before)

    def _take_news(self) -> str:
        stream, length = self._stream, self._stream.published
        new = stream.text[stream.prompt_length + len(self.token_ids) : length]
        piece = "".join(self._decoder.push(it) for it in new if it not in stream.stop_ids)
        self.token_ids += new
        if new and new[-1] in stream.stop_ids:
            self.stop_reason = "eos"
        elif stream.ends_at(length):
            self.stop_reason = "length" if len(self.token_ids) == self._max_tokens else "context"
        elif stream.is_abandoned:
            self.stop_reason = "closed"
        return piece + (self._decoder.flush() if self.stop_reason else "")
