"""A conversation that may outgrow the context."""

from functools import partial
from typing import Any

from twinmac.errors import TwinmacError, require_count
from twinmac.runtime.model import Model


class Conversation:
    """Alternate `ask`, which gives the prompt to answer, and `record`.

    A quarter of the context, or `max_tokens` if that is less, is kept for the answer. To make that
    room, the older half of the exchanges is forgotten, as often as it takes; forgetting just one
    would mean reading the whole conversation again at every turn. The system message stays.
    """

    def __init__(
        self,
        model: Model,
        system: str | None,
        max_tokens: int,
        template_vars: dict[str, Any] | None = None,
    ) -> None:
        require_count("max-tokens", max_tokens)
        if not model.text.has_chat_template:
            raise TwinmacError(f"{model.source.name} has no chat template: use `twinmac run`")
        self.messages: list[dict[str, str]] = []
        self.system = system
        self._encode = partial(model.encode, template_vars=template_vars)
        self._prompt_limit = model.context - max(min(max_tokens, model.context // 4), 1)

    def ask(self, question: str) -> tuple[list[int], int]:
        """The prompt, and how many exchanges were forgotten for it. An error forgets nothing."""
        kept = self.messages
        while True:
            messages = [*kept, {"role": "user", "content": question}]
            prompt_ids = self._encode(messages, self.system)
            if len(prompt_ids) <= self._prompt_limit:
                break
            if not kept:
                raise TwinmacError(
                    f"that message makes a prompt of {len(prompt_ids):,} tokens, and at most "
                    f"{self._prompt_limit:,} leave room for an answer: shorten it"
                )
            kept = kept[len(kept) - len(kept) // 4 * 2 :]
        forgotten = (len(self.messages) - len(kept)) // 2
        self.messages = messages
        return prompt_ids, forgotten

    def record(self, answer: str) -> None:
        """A template may refuse an empty answer, so its question is forgotten instead."""
        if answer:
            self.messages.append({"role": "assistant", "content": answer})
        else:
            self.messages.pop()
