"""An assistant's text as it arrives, parted into its thinking, its answer and its calls."""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from twinmac.models.text.formats import BARE, CALL_FORMATS, RESPONSE_END, RESPONSE_START, THOUGHTS
from twinmac.models.text.marks import split_at_mark
from twinmac.server.tools import Calling

MAX_CALL_STARTS = 256
"""In one answer. Any more are content."""
MAX_READINGS = 16
"""Of one call. It is read again at each mark, since that may stand inside one of its strings."""

_FORMATS = {it.start: it for it in reversed(CALL_FORMATS)}
_MAY_BE_BARE = re.compile(r'[\s\[]*($|{\s*($|"))')

Delta = dict[str, Any]


class Reply:
    """`feed` gives deltas. Whatever looked like a call and was none comes out as content.

    The prompt's ending may have opened a thought. A model that `wraps` puts tags round what follows
    one. Each state takes what it can of the text that is held, and says whether to go on.
    """

    def __init__(self, calling: Calling, prompt_ending: str, wraps: bool = False) -> None:
        self._calling, self._wraps, self.calls = calling, wraps, 0
        self._held, self._is_last, self._deltas = "", False, list[Delta]()
        self._starts_left = MAX_CALL_STARTS if calling.functions and calling.schema is None else 0
        self._thought_end, self._response_ends = "", list[str]()
        self._enter(self._arguments if calling.named else self._opening)
        for start, end in THOUGHTS.items() if calling.schema is None else ():
            if prompt_ending.rstrip().endswith(start):
                self._thought_end = end
                self._enter(self._thinking, strips=True)

    @property
    def has_enough(self) -> bool:
        return bool(self.calls and not self._calling.is_parallel and not self._calling.named)

    def feed(self, piece: str, is_last: bool) -> list[Delta]:
        self._held, self._is_last, self._deltas = self._held + piece, is_last, []
        while not self.has_enough:
            if self._strips:
                self._held = self._held.lstrip()
                self._strips = not self._held
            if not self._state():
                break
        return self._deltas

    def _enter(self, state: Callable[[], bool], strips: bool = False) -> bool:
        """White space that follows a mark is stripped."""
        self._state, self._strips = state, strips
        return True

    def _until(self, marks: Sequence[str]) -> tuple[str, str]:
        """The text up to the first mark, and that mark if it has come."""
        first = re.search("|".join(map(re.escape, marks)), self._held) if marks else None
        end = first.end() if first else len(self._held)
        before, mark, rest = split_at_mark(self._held[:end], marks)
        self._held = rest + self._held[end:]
        if self._is_last and not mark:
            before, self._held = before + self._held, ""
        return before, mark or ""

    def _opening(self) -> bool:
        text = self._held.lstrip()
        starts = [*THOUGHTS, *[RESPONSE_START] * bool(self._wraps and self._thought_end)]
        if start := next(filter(text.startswith, starts), None):
            self._held = text[len(start) :]
            if start == RESPONSE_START:
                self._response_ends = [RESPONSE_END]
                return self._enter(self._content, strips=True)
            self._thought_end = THOUGHTS[start]
            return self._enter(self._thinking, strips=True)
        if not self._is_last and any(it.startswith(text) for it in starts):
            return False
        return self._enter(self._bare_call if self._calling.functions else self._content)

    def _thinking(self) -> bool:
        text, mark = self._until([self._thought_end])
        self._say("reasoning_content", text)
        return bool(mark) and self._enter(self._opening, strips=True)

    def _content(self) -> bool:
        text, mark = self._until([*(_FORMATS if self._starts_left else ()), *self._response_ends])
        self._say("content", text)
        if mark in _FORMATS:
            self._format, self._body, self._readings = _FORMATS[mark], "", 0
            self._starts_left -= 1
            self._enter(self._marked_call)
        elif mark:
            self._response_ends = []
        return bool(mark)

    def _marked_call(self) -> bool:
        form = self._format
        text, mark = self._until([*_FORMATS, form.end or form.start])
        self._body += text
        if not (mark or self._is_last):
            return False
        found, length = form.read(self._body)
        self._readings += 1
        if not length and mark and self._readings < MAX_READINGS:
            self._body += mark
            return True
        rest, is_closed = self._body[length:], bool(mark) and mark == form.end
        calls = [] if is_closed and rest.strip() else self._calling.checked(found)
        self._held = self._held if calls and is_closed else rest + mark + self._held
        self._say("content", "" if calls else form.start + self._body[:length])
        self._call(calls)
        return self._enter(self._content, strips=bool(calls))

    def _bare_call(self) -> bool:
        if not self._is_last:
            return not _MAY_BE_BARE.match(self._held) and self._enter(self._content)
        found, length = BARE.read(self._held)
        if not self._held[length:].strip() and (calls := self._calling.checked(found)):
            self._call(calls)
            return False
        return self._enter(self._content)

    def _arguments(self) -> bool:
        text, self._held = self._held, ""
        if not self.calls:
            self._call([(self._calling.named or "", text)])
        elif text:
            self._deltas.append({"tool_calls": [{"index": 0, "function": {"arguments": text}}]})
        return False

    def _say(self, key: str, text: str) -> None:
        self._deltas += [{key: text}] if text else []

    def _call(self, calls: list[tuple[str, str]]) -> None:
        for name, arguments in calls if self._calling.is_parallel else calls[:1]:
            call = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            self._deltas.append(
                {"tool_calls": [call | {"function": {"name": name, "arguments": arguments}}]}
            )
            self.calls += 1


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
