"""From what a caller gives as a prompt to token ids."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from twinmac.errors import TwinmacError, require_type
from twinmac.models.text import Text
from twinmac.models.text.messages import Messages, is_message, require_short

Prompt = str | Messages | Sequence[int]
Tools = Sequence[Mapping[str, Any]]


def encode_prompt(
    text: Text,
    prompt: Prompt,
    system: str | None,
    raw: bool,
    tools: Tools | None,
    template_vars: Mapping[str, Any] | None,
    continues: bool | None,
) -> list[Any]:
    """A text is the user's turn of a chat, unless it is `raw` or the model has no template."""
    require_type("system", system, str | None, "a text")
    require_type("raw", raw, int | bool, "True or False")
    settings = {"system message": system, "tools": tools or None}
    settings |= {"template variables": template_vars or None}
    settings |= {"message to continue": continues or None}
    for_template = [name for name, value in settings.items() if value is not None]
    if isinstance(prompt, str):
        if not prompt.strip():
            raise TwinmacError("the prompt is empty")
        require_short(len(prompt))
        items = [{"role": "user", "content": prompt}]
    else:
        items = _listed("prompt", prompt, "a text, a list of messages or a list of token ids")
    is_chat = any(map(is_message, items[:1]))
    if for_template and (raw or not is_chat):
        raise TwinmacError(f"a raw prompt has no {for_template[0]}: leave one of them out")
    if isinstance(prompt, str) and raw:
        return text.encode(prompt)
    if isinstance(prompt, str) and not (text.has_chat_template or for_template):
        return text.encode_plain(prompt)
    if not is_chat:
        return items
    opening = [] if system is None else [{"role": "system", "content": system}]
    return text.encode_chat(opening + items, tools, template_vars, continues)


def checked_ids(token_ids: object, vocab_size: int) -> list[int]:
    if not (ids := _listed("token_ids", token_ids, "a list of integers")):
        raise TwinmacError("the prompt is empty")
    for token in ids:
        is_integer = hasattr(token, "__index__") and not isinstance(token, bool)
        if not (
            is_integer and (type(token) is int or np.ndim(token) == 0) and 0 <= token < vocab_size
        ):
            raise TwinmacError(f"token ids must be a list of integers from 0 to {vocab_size - 1}")
    return list(map(int, ids))


def _listed(name: str, items: Any, wanted: str) -> list[Any]:
    """Bytes are neither text nor token ids, and a set or a lone message has no order."""
    is_scalar = not isinstance(items, Iterable) or getattr(items, "ndim", 1) == 0
    if is_scalar or isinstance(items, bytes | bytearray | memoryview | Mapping | Set):
        raise TwinmacError(f"{name} must be {wanted}, not {type(items).__name__}")
    return list(items)
