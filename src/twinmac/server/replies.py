"""An assistant's text as it arrives, parted into its thinking, its answer and its calls.

Qwen and SmolLM2 put a call between tags. Llama writes its JSON and nothing else.
"""

import re
import secrets
from typing import Any

from twinmac.models.text.marks import split_at_mark
from twinmac.server.tools import CALL_END, CALL_START, Calling

THINKING_START, THINKING_END = "<think>", "</think>"

_MAY_BE_A_CALL = re.compile(r'[\s\[]*($|{\s*($|"))')

Delta = dict[str, Any]


class Reply:
    """`feed` gives deltas. Whatever looked like a call and was none comes out as content."""

    def __init__(self, calling: Calling, prompt_ending: str) -> None:
        self._calling, self._held, self.calls = calling, "", 0
        is_thinking = prompt_ending.rstrip().endswith(THINKING_START) and calling.schema is None
        self._state = (
            self._arguments if calling.named else self._thinking if is_thinking else self._opening
        )
        self._is_fresh, self._is_last = is_thinking, False
        """White space that follows a tag is dropped."""

    @property
    def has_enough(self) -> bool:
        return bool(self.calls and not self._calling.is_parallel and not self._calling.named)

    def feed(self, piece: str, is_last: bool) -> list[Delta]:
        self._held, self._is_last, deltas = self._held + piece, is_last, []
        state = None
        while state != self._state and not self.has_enough:
            if self._is_fresh and (text := self._held.lstrip()) != self._held:
                self._held = text
            self._is_fresh &= not self._held
            deltas += (state := self._state)()
        return deltas

    def _until(self, mark: str) -> tuple[str, bool]:
        before, found, self._held = split_at_mark(self._held, [mark])
        if self._is_last and not found:
            before, self._held = before + self._held, ""
        return before, bool(found)

    def _opening(self) -> list[Delta]:
        text, calling = self._held.lstrip(), self._calling
        if text.startswith(THINKING_START):
            self._held, self._state, self._is_fresh = (
                text[len(THINKING_START) :],
                self._thinking,
                True,
            )
        elif calling.functions and text.startswith(("{", "[")):
            self._state = self._bare_call
        elif self._is_last or not THINKING_START.startswith(text):
            self._state = self._content
        return []

    def _thinking(self) -> list[Delta]:
        text, is_over = self._until(THINKING_END)
        if is_over:
            self._state, self._is_fresh = self._opening, True
        return [{"reasoning_content": text}] if text else []

    def _content(self) -> list[Delta]:
        if self._calling.functions and self._calling.schema is None:
            text, is_call = self._until(CALL_START)
            self._state = self._tagged_call if is_call else self._content
        else:
            text, self._held = self._held, ""
        return [{"content": text}] if text else []

    def _tagged_call(self) -> list[Delta]:
        # The tag may also stand inside a string of the arguments.
        parts = self._held.split(CALL_END)
        for count in range(1, len(parts) + self._is_last):
            if calls := self._calling.calls_in(CALL_END.join(parts[:count])):
                self._held, self._state, self._is_fresh = (
                    CALL_END.join(parts[count:]),
                    self._content,
                    True,
                )
                return self._deltas(calls)
        spoilt, _, rest = self._held.partition(CALL_END)
        if rest.lstrip().startswith(CALL_START):
            self._held, self._state = rest, self._content
            return [{"content": CALL_START + spoilt + CALL_END}]
        return [{"content": CALL_START + self._held}] if self._is_last else []

    def _bare_call(self) -> list[Delta]:
        if self._is_last and (calls := self._calling.calls_in(self._held)):
            return self._deltas(calls)
        if self._is_last or not _MAY_BE_A_CALL.match(self._held):
            self._state = self._content
        return []

    def _arguments(self) -> list[Delta]:
        text, self._held = self._held, ""
        if not self.calls:
            return self._deltas([(self._calling.named or "", text)])
        return [{"tool_calls": [{"index": 0, "function": {"arguments": text}}]}] if text else []

    def _deltas(self, calls: list[tuple[str, str]]) -> list[Delta]:
        deltas = []
        for name, arguments in calls if self._calling.is_parallel else calls[:1]:
            call = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            deltas.append(
                {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]}
            )
            self.calls += 1
        return deltas


def whole_message(deltas: list[Delta]) -> dict[str, Any]:
    def joined(key: str) -> str:
        return "".join(it.get(key) or "" for it in deltas)

    calls: dict[int, Any] = {}
    for part in (call for it in deltas for call in it.get("tool_calls", ())):
        if (call := calls.setdefault(part.pop("index"), part)) is not part:
            call["function"]["arguments"] += part["function"]["arguments"]
    message: dict[str, Any] = {"role": "assistant", "content": joined("content"), "refusal": None}
    if thinking := joined("reasoning_content"):
        message["reasoning_content"] = thinking
    if calls:
        message |= {"content": message["content"].strip() or None, "tool_calls": [*calls.values()]}
    return message
