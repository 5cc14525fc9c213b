"""Keeping a control token in a message as text, while the template's own stay tokens.

A *control token* is a special one, or an added one that the chat template writes or that stands
round thoughts or calls. Before the template sees a message, a *mark* goes inside each of them
there. Afterwards the marks are taken out, and a control token that would span the place of one is
tokenised as ordinary text.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

from tokenizers import AddedToken, Tokenizer

from twinmac.models.text.formats import ANSWER_TOKENS

MARK = str(10**29 + secrets.randbelow(10**29))
"""Digits pass through all that templates do to a text, and nobody can know these."""


class Marker:
    """Marks some tokens, in either case, wherever they stand in the strings of JSON data."""

    def __init__(self, words: Iterable[str]) -> None:
        words = sorted({word.lower() for word in words if len(word) > 1})
        self._firsts = re.compile("|".join({re.escape(it[0]) for it in words}) or "(?!)", re.I)
        self._words, self._lengths = set(words), {len(word) for word in words}
        self._beginnings = {word[:end] for word in words for end in range(1, len(word))}

    def mark(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {self.mark(name): self.mark(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item, key) for item in value]
        if not isinstance(value, str):
            return value
        end, longest = len(value.rstrip()), max(self._lengths, default=0)

        def marked(first: re.Match[str]) -> str:
            rest = value[first.start() : min(first.start() + longest, end)].lower()
            # The template may join a text's end to the start of the next.
            is_open = key in ("content", "text") and rest in self._beginnings
            is_token = any(rest[:length] in self._words for length in self._lengths)
            return first[0] + MARK if is_token or is_open else first[0]

        return self._firsts.sub(marked, value)


def hidden_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Those that are no part of an answer's text."""
    added = tokenizer.get_added_tokens_decoder().items()
    return {at: it.content for at, it in added if it.special and it.content not in ANSWER_TOKENS}


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, templates: str) -> None:
        self._tokenizer: Any = tokenizer
        self._added: dict[int, AddedToken] = {
            index: token
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
            or token.content in ANSWER_TOKENS
            or (token.content.strip() and token.content in templates)
        }
        self.every = Marker(token.content for token in self._added.values())
        self._hidden = Marker(hidden_tokens(tokenizer).values())

    def mark_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """The assistant's text keeps as tokens those that decoding shows, as round its thoughts."""
        marked = self.every.mark(message)
        if message["role"] == "assistant" and "content" in message:
            marked["content"] = self._hidden.mark(message["content"], "content")
        return marked

    def encode(self, marked: str) -> list[int]:
        """The tokens of a text in which control tokens with a mark are ordinary text."""
        pieces = marked.split(MARK)
        text, marks = "".join(pieces), list(accumulate(map(len, pieces[:-1])))
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        found = [
            it for it in zip(encoding.ids, encoding.offsets, strict=True) if it[0] in self._added
        ]

        def is_meant(index: int, start: int, end: int) -> bool:
            # A normaliser can make a token of text that only looks like it.
            word = self._added[index].content
            at = text.find(word, start, end)
            return at >= 0 and bisect_right(marks, at) == bisect_right(marks, at + len(word) - 1)

        meant = [(index, span) for index, span in found if is_meant(index, *span)]
        if len(meant) == len(found):
            return encoding.ids
        edges = [0, *(edge for _, span in meant for edge in span), len(text)]
        between = (text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        controls, ids = (index for index, _ in meant), []
        for token in self._plain.encode(f"<{MARK}>".join(between), add_special_tokens=False).ids:
            word = self._plain.id_to_token(token)
            ids += [next(controls)] if word == f"<{MARK}>" else self._as_text(word)
        return ids

    def _as_text(self, word: str) -> list[int]:
        """A vocabulary may hold a control token as a word. It is then spelt out."""
        index = self._tokenizer.token_to_id(word)
        if index not in self._added or word == getattr(self._plain.model, "unk_token", None):
            return [index]
        return [token.id for letter in word for token in self._plain.model.tokenize(letter)]

    @cached_property
    def _plain(self) -> Any:
        """The tokenizer with one token in place of all its control tokens. Its ids may differ."""
        steps = json.loads(self._tokenizer.to_str())
        steps["added_tokens"] = [it for it in steps["added_tokens"] if it["id"] not in self._added]
        tokenizer = Tokenizer.from_str(json.dumps(steps))
        tokenizer.add_tokens([AddedToken(f"<{MARK}>", normalized=False)])
        return tokenizer
