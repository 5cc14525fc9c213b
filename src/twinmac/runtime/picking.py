"""Choosing tokens where that takes all the logits: penalties, a schema, or log-probabilities.

The order is that of transformers: biases, the repetition penalty, and then the sampler.
Presence and frequency count only the answer, as in the OpenAI API.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import Floats
from twinmac.runtime.logits import LogitRows, lay_out, widened
from twinmac.runtime.sampling import Chooser, Request, Sampler

if TYPE_CHECKING:
    from twinmac.models.text.schemas import Matcher


class Score(NamedTuple):
    """In the model's own distribution, before penalties, schema and temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens in its place, from the best down."""


class Picker:
    """For one answer. `alternatives` asks for scores, with so many in `top`."""

    def __init__(
        self,
        sampler: Sampler,
        prompt_length: int,
        vocab_size: int,
        offset: Floats | None,
        matcher: "Matcher | None",
        alternatives: int | None,
        scores_prompt: bool,
    ) -> None:
        self._sampler, self._prompt_length, self._vocab_size = sampler, prompt_length, vocab_size
        self._offset, self._matcher, self._alternatives = offset, matcher, alternatives
        self._biased = np.array([token for token, _ in sampler.logit_bias], np.intp)
        self._biases = np.array([bias for _, bias in sampler.logit_bias], np.float32)
        self.scores: dict[int, Score] = {}
        """By position."""
        self.unscored = 1 if scores_prompt else prompt_length
        """The first position in the prompt that still lacks its score."""
        self.restart()

    def restart(self) -> None:
        """All that it keeps follows from the text."""
        self._text = np.zeros(0, np.intp)
        if self._matcher:
            self._matcher.restart()

    def forced(self, text: list[int]) -> list[int]:
        return self._matcher.forced(text[self._prompt_length :]) if self._matcher else []

    def score_prompt(self, bits: NDArray[Any], text: list[int], start: int) -> None:
        """From the rows of the text from `start` on."""
        for position in range(self.unscored, min(start + len(bits) + 1, self._prompt_length)):
            self._score(
                widened(bits[position - 1 - start], self._vocab_size), position, text[position]
            )
            self.unscored = position + 1

    def pick(self, bits: NDArray[Any], text: list[int], chooser: Chooser) -> int:
        """The token after a text, from its row. `chooser` takes float32."""
        row = widened(bits, self._vocab_size)
        chooser.expect([Request(self._sampler, len(text), 0)])
        adjusted = lay_out(self._adjusted(row, text)[None])
        (((token,), _),) = chooser.choose(LogitRows(adjusted, NotImplemented))
        if self._alternatives is not None:
            self._score(row, len(text), token)
        return token

    def _adjusted(self, logits: Floats, text: list[int]) -> Floats:
        sampler, row = self._sampler, logits.copy()
        self._text = np.append(self._text, np.array(text[len(self._text) :], np.intp))
        row[self._biased] += self._biases
        if (penalty := sampler.repetition_penalty) != 1:
            # It goes by a logit's sign, so it needs back what conversion took from all of them.
            weights = self._offset
            offset = (
                0
                if weights is None
                else (logits[: len(weights) - 1] * weights[1:]).sum() + weights[0]
            )
            seen = row[self._text] + offset
            row[self._text] = np.where(seen < 0, seen * penalty, seen / penalty) - offset
        if sampler.presence_penalty or sampler.frequency_penalty:
            tokens, counts = np.unique(self._text[self._prompt_length :], return_counts=True)
            row[tokens] -= sampler.presence_penalty + sampler.frequency_penalty * counts
        if self._matcher:
            allowed = self._matcher.allowed(text[self._prompt_length :])
            row = np.where(allowed[: len(row)], row, np.float32(-np.inf))
        return row

    def _score(self, logits: Floats, position: int, token: int) -> None:
        shifted, count = logits - logits.max(), min(self._alternatives or 0, len(logits))
        logprobs = shifted - np.log(np.exp(shifted).sum())
        best = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count]) if count else []
        top = sorted(((int(it), float(logprobs[it])) for it in best), key=lambda it: -it[1])
        self.scores[position] = Score(token, float(logprobs[token]), top[:count])
