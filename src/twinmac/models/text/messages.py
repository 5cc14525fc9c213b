"""A chat as the plain data that transformers' `apply_chat_template` gives a template."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np

from twinmac.errors import TwinmacError

Messages = Sequence[Any]
"""Mappings, or the dataclasses or pydantic models of a client library."""
Message = dict[str, Any]

MAX_PROMPT_CHARACTERS = 1_000_000
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) or is_dataclass(value) or hasattr(value, "model_dump")


def plain_data(name: str, value: Any) -> Any:
    """A copy in JSON's types."""

    def convert(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if not is_message(item):
            raise TypeError(f"a {type(item).__name__} is no JSON")
        if isinstance(item, Mapping):
            return dict(item)
        return item.model_dump() if hasattr(item, "model_dump") else asdict(item)

    try:
        copy = json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError, RecursionError) as error:
        raise TwinmacError(f"{name} must be plain data: {error}") from None
    require_short(_characters(copy))
    return copy


def require_short(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise TwinmacError(
            f"the prompt is longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters"
        )


def read_messages(messages: Messages) -> list[Message]:
    """Checked, without their null fields, and with reasoning under the names that templates use."""
    chat = plain_data("messages", messages)
    if not (isinstance(chat, list) and chat and all(isinstance(it, dict) for it in chat)):
        raise _malformed()
    chat = [{key: it for key, it in message.items() if it is not None} for message in chat]
    for number, message in enumerate(chat):
        needs_content = message.get("role") != "assistant"
        content = message.get("content", None if needs_content else "")
        if not isinstance(message.get("role"), str) or not isinstance(content, str | list | dict):
            raise _malformed()
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
            if not is_text and message["role"] != "tool":
                raise TwinmacError(f"message {number} has a part of type {kind}: give only text")
        if reasoning := [message[key] for key in _REASONING_KEYS if key in message]:
            chat[number] = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if not any(str(it).strip() for message in chat for key, it in message.items() if key != "role"):
        raise TwinmacError("the prompt is empty")
    return chat


def text_parts(message: Message) -> list[dict[str, str]]:
    """The parts of a content that is a list of texts."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return (
        parts if all(isinstance(it, dict) and type(it.get("text")) is str for it in parts) else []
    )


def joined(message: Message) -> Message:
    """The message with one text in place of its parts."""
    parts = text_parts(message)
    return message | {"content": "\n".join(it["text"] for it in parts)} if parts else message


def _characters(value: Any) -> int:
    """Of the texts in some data, but for its roles. Anything else counts as one."""
    if isinstance(value, dict):
        return sum(_characters(item) for key, item in value.items() if key != "role")
    if isinstance(value, list):
        return sum(map(_characters, value))
    return max(len(value), 1) if isinstance(value, str) else 1


def _malformed() -> TwinmacError:
    return TwinmacError("a chat is a list of messages, each with a role and a content")
