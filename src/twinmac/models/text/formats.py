"""The marks round each family's thoughts and calls."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from twinmac.models.text import call_syntax as syntax
from twinmac.models.text.call_syntax import Call, Cursor


class CallFormat(NamedTuple):
    """A model may leave `end` out. Only one whose template may drop calls needs a `writer`."""

    start: str
    end: str
    readers: tuple[Callable[[Cursor], list[Call]], ...]
    writer: Callable[[Sequence[Call]], list[str]] = syntax.write_json

    def read(self, text: str) -> tuple[list[Call], int]:
        """The calls with which a text begins, if any, and their length."""
        for reader in self.readers:
            with suppress(ValueError, RecursionError):
                return reader(cursor := Cursor(text)), cursor.at
        return [], 0

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(self.start + it + self.end for it in self.writer(calls))


_JSON = (syntax.read_json,)
BARE = CallFormat("", "", _JSON)
"""Llama's: the whole answer is JSON."""
PLAIN = CallFormat("<tool_call>", "</tool_call>", _JSON)
"""What a model is taught if its template knows no tools."""

CALL_FORMATS = (
    # LFM2 and LFM2.5
    CallFormat(
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        (syntax.read_python, *_JSON),
        syntax.write_python,
    ),
    # Phi-4-mini, and the same under vLLM's template
    CallFormat("<|tool_call|>", "<|/tool_call|>", _JSON, syntax.write_json_list),
    CallFormat("functools[", "", (syntax.read_open_list,)),
    # Granite 3
    CallFormat("<|tool_call|>", "", _JSON, syntax.write_json_list),
    # Gemma 4
    CallFormat("<|tool_call>", "<tool_call|>", (syntax.read_gemma,)),
    # Mistral, and Ministral 3
    CallFormat("[TOOL_CALLS]", "", (*_JSON, syntax.read_mistral), syntax.write_json_list),
    # Qwen, SmolLM and Granite 4, and LFM3
    CallFormat("<tool_call>", "</tool_call>", (*_JSON, syntax.read_xml), syntax.write_json_lines),
)
"""Of two with one start, the first reads both."""

THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
RESPONSE_START, RESPONSE_END = "<response>", "</response>"
"""Granite 3.3 puts these round what follows its thoughts."""

ANSWER_TOKENS = frozenset(
    [mark for it in CALL_FORMATS for mark in (it.start, it.end) if mark]
    + [mark.removesuffix("thought") for pair in THOUGHTS.items() for mark in pair]
    + [syntax.GEMMA_QUOTE, syntax.MISTRAL_ARGUMENTS]
)
"""Tokens that belong to an answer's text, even where the tokenizer calls them special."""
