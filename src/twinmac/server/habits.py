"""What a chat template does with the parts of a chat, found by rendering it with and without."""

from functools import cached_property, lru_cache
from typing import Any

from twinmac.errors import TwinmacError
from twinmac.models.text import Text
from twinmac.models.text.chat_template import render
from twinmac.models.text.formats import CALL_FORMATS, PLAIN, RESPONSE_START, CallFormat
from twinmac.models.text.messages import Message

_SYSTEM, _USER = {"role": "system", "content": "S"}, {"role": "user", "content": "U"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}
]


def _exchange(call_id: str = "a" * 9, result: str = "R") -> list[Message]:
    call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
    return [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "f", "tool_call_id": call_id, "content": result},
    ]


class Habits:
    """Each is tried at its first use."""

    def __init__(self, text: Text, has_tools: bool) -> None:
        self._text, spec = text, text.spec
        self._template = (has_tools and spec.tool_template) or spec.chat_template or ""
        self.wraps_answers = RESPONSE_START in self._template

    @cached_property
    def lists_tools(self) -> bool:
        chats = [_USER], _exchange()
        return any(self._render(it) != self._render(it, tools=None) for it in chats)

    @cached_property
    def lists_systems_tools(self) -> bool:
        """Phi-4-mini's takes them as a text in the system message."""
        return self._render([_SYSTEM | {"tools": "T"}, _USER]) != self._render([_SYSTEM, _USER])

    @cached_property
    def shows_calls(self) -> bool:
        silent = {"role": "assistant", "content": ""}
        return self._render(_exchange()[:2]) != self._render([_USER, silent])

    @cached_property
    def shows_results(self) -> bool:
        return self._render(_exchange()) != self._render(_exchange(result="Q"))

    @cached_property
    def needs_short_ids(self) -> bool:
        return not self._render(_exchange("a" * 29)) and bool(self._render(_exchange()))

    @cached_property
    def lacks_system(self) -> bool:
        return self._loses_system([_USER])

    @cached_property
    def forgets_system(self) -> bool:
        """Mistral's shows it only if the last message is the user's."""
        return self._loses_system([_USER, {"role": "assistant", "content": "A"}])

    @cached_property
    def dumps_parts(self) -> bool:
        """It prints a list of text parts as data."""
        parts = [{"type": "text", "text": "U", "TwinmacKey": 0}]
        return "TwinmacKey" in (self._render([_USER | {"content": parts}]) or "")

    @cached_property
    def knows_tools(self) -> bool:
        return self.lists_tools or self.lists_systems_tools

    @cached_property
    def call_format(self) -> CallFormat:
        """The first whose marks the template or the tokenizer has."""

        def is_known(mark: str) -> bool:
            return mark in self._template or self._text.has_token(mark)

        own = (it for it in CALL_FORMATS if is_known(it.start) and is_known(it.end))
        return next(own, PLAIN) if self.knows_tools else PLAIN

    def _loses_system(self, chat: list[Message]) -> bool:
        without = self._render(chat)
        return bool(without) and self._render([_SYSTEM, *chat]) in (None, without)

    def _render(self, chat: list[Message], tools: Any = _TOOLS) -> str | None:
        context = {"messages": chat, "tools": tools, "add_generation_prompt": False}
        try:
            return render(self._template, [self._text.spec.special_tokens | context])[0]
        except TwinmacError:
            return None


habits_of = lru_cache(maxsize=2)(Habits)
