"""A request's messages and tools, in a form of which the chat template loses nothing."""

import json
from contextlib import suppress
from hashlib import sha256
from itertools import groupby
from typing import Any

from twinmac.models.text.call_syntax import Call
from twinmac.models.text.formats import PLAIN
from twinmac.models.text.messages import Message, joined, text_parts
from twinmac.server.errors import ApiError
from twinmac.server.habits import Habits

_RESULT = "<tool_response>{}</tool_response>"
_INSTRUCTIONS = (
    "You may call these functions:\n{}\n"
    f'To call one, write {PLAIN.start}{{{{"name": NAME, "arguments": ARGUMENTS}}}}{PLAIN.end}.'
)


def for_template(
    messages: list[Message], tools: list[Any] | None, habits: Habits
) -> tuple[list[Message], list[Any] | None]:
    """What the template has no place for goes into the messages' text."""
    chat = [_adapted(it, habits) for it in messages]
    has_results = any(it.get("role") == "tool" for it in chat)
    if has_results and not (habits.knows_tools and habits.shows_results):
        chat = _with_results_in_words(chat)
    if tools and not habits.lists_tools:
        chat, tools = _with_tools_listed(chat, [it["function"] for it in tools], habits), None
    if chat[0].get("role") == "system":
        chat = _with_system_kept(chat, habits)
    return chat, tools or None


def _adapted(given: Message, habits: Habits) -> Message:
    message = {key: it for key, it in given.items() if key != "tool_calls"}
    if message.get("role") == "developer":
        message["role"] = "system"
    if text_parts(message) and (message.get("role") == "tool" or habits.dumps_parts):
        message = joined(message)
    if "tool_call_id" in message and habits.needs_short_ids:
        message["tool_call_id"] = _short(message["tool_call_id"])
    if not given.get("tool_calls"):
        return message
    try:
        calls = [it | {"function": _with_objects(it["function"])} for it in given["tool_calls"]]
    except (TypeError, KeyError):
        raise ApiError(400, "each of tool_calls needs a function with a name", "messages") from None
    if not habits.shows_calls:
        words = habits.call_format.write([Call(**it["function"]) for it in calls])
        return message | {"content": _text(message) + words}
    if habits.needs_short_ids:
        calls = [it | {"id": _short(it.get("id"))} for it in calls]
    return message | {"content": message.get("content") or "", "tool_calls": calls}


def _with_objects(function: dict[str, Any]) -> dict[str, Any]:
    name, arguments = function["name"], function.get("arguments") or "{}"
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(arguments)
    return {"name": name, "arguments": arguments}


def _short(call_id: object) -> str:
    """Nine letters and digits, as Mistral's template demands."""
    return sha256(ascii(call_id).encode()).hexdigest()[:9]


def _with_results_in_words(messages: list[Message]) -> list[Message]:
    """Turns may have to alternate, so results share one with the user's messages beside them."""
    chat: list[Message] = []
    for _, group in groupby(messages, lambda it: it.get("role") in ("tool", "user")):
        turn = list(group)
        if any(it.get("role") == "tool" for it in turn):
            texts = (
                _RESULT.format(_text(it)) if it["role"] == "tool" else _text(it) for it in turn
            )
            turn = [{"role": "user", "content": "\n".join(texts)}]
        chat += turn
    return chat


def _with_tools_listed(chat: list[Message], functions: list[Any], habits: Habits) -> list[Message]:
    own = [_text(it) for it in chat[:1] if it.get("role") == "system"]
    if habits.lists_systems_tools:
        fields = {"content": "".join(own), "tools": json.dumps(functions, ensure_ascii=False)}
    else:
        listed = _INSTRUCTIONS.format("\n".join(map(json.dumps, functions)))
        fields = {"content": "\n\n".join([*own, listed])}
    return [{"role": "system", **fields}, *chat[len(own) :]]


def _with_system_kept(chat: list[Message], habits: Habits) -> list[Message]:
    """Where the template would not show it, the system message opens one of the user's."""
    system, *rest = chat
    users = [at for at, it in enumerate(rest) if it.get("role") == "user"]
    if users and habits.lacks_system:
        at = users[0]
    elif users and users[-1] < len(rest) - 1 and habits.forgets_system:
        at = users[-1]
    else:
        return chat
    rest[at] = rest[at] | {"content": f"{_text(system)}\n\n{_text(rest[at])}"}
    return rest


def _text(message: Message) -> str:
    content = joined(message).get("content") or ""
    if not isinstance(content, str):
        raise ApiError(400, "a message's content must be text", "messages")
    return content
