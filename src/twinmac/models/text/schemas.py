"""Which tokens keep a text within a JSON schema. llguidance decides."""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from twinmac.errors import TwinmacError, require_type
from twinmac.models.text import TextSpec
from twinmac.models.text.messages import plain_data

MAX_SCHEMA_CHARACTERS = 65_536
_OPTIONS: Any = {
    # Given the choice, a small model writes white space for ever.
    **{"whitespace_flexible": False, "whitespace_pattern": None},
    **{"item_separator": ", ", "key_separator": ": "},
    # Either would let a text through that the schema does not allow.
    **{"lenient": False, "coerce_one_of": False},
}


class Vocabulary:
    """A tokenizer's tokens as bytes."""

    def __init__(self, spec: TextSpec, size: int) -> None:
        self._can_stop = bool(spec.stop_ids)
        try:
            self._tokens = LLTokenizer(spec.tokenizer, size, list(spec.stop_ids) or 0)
        except ValueError as error:
            raise TwinmacError(f"llguidance cannot read the tokenizer: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        raw = self._tokens.decode_bytes([token])
        return raw.removeprefix(b"\xff") if len(raw) > 1 else raw  # That marks a special token.

    def matcher(self, schema: Any) -> "Matcher":
        schema = plain_data("json_schema", schema)
        require_type("json_schema", schema, dict, "a JSON object")
        if len(text := json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
            raise TwinmacError(f"a JSON schema has at most {MAX_SCHEMA_CHARACTERS:,} characters")
        if not self._can_stop:
            raise TwinmacError("a JSON schema needs a model that has a stop token")
        try:
            grammar = LLMatcher.grammar_from_json_schema(text, overrides=_OPTIONS)
        except ValueError as error:
            raise TwinmacError(f"the JSON schema cannot be used: {error}") from None
        return Matcher(LLMatcher(self._tokens, grammar, log_level=0), self._tokens)


class Matcher:
    """Follows one answer, which may only grow."""

    def __init__(self, matcher: LLMatcher, tokens: LLTokenizer) -> None:
        self._start, self._tokens = matcher, tokens
        self.restart()
        self._require_sound("cannot be used")

    def restart(self) -> None:
        self._matcher, self._length = self._start.deep_copy(), 0

    def forced(self, answer: Sequence[int]) -> list[int]:
        """The tokens that must come next."""
        self._matcher.consume_tokens(list(answer[self._length :]))
        self._length = len(answer)
        tokens = self._matcher.compute_ff_tokens()
        plain = list(takewhile(lambda it: not self._tokens.is_special_token(it), tokens))
        if tokens and not plain:  # The schema spells a control token, which must stay text.
            text = self._matcher.compute_ff_bytes().decode(errors="ignore")
            return self._tokens.greedy_tokenize(text)[:1]
        return plain

    def allowed(self, answer: Sequence[int]) -> NDArray[np.bool_]:
        if forced := self.forced(answer):
            mask = np.zeros(self._tokens.vocab_size, np.bool_)
            mask[forced[0]] = True
            return mask
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._require_sound("became too complex")
        return mask

    def _require_sound(self, fault: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:300]
            raise TwinmacError(f"the JSON schema {fault}: {cause}")
