"""How well the compiled model predicts a text, beside the float model that it was made from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from twinmac.errors import TwinmacError, require_count
from twinmac.host.progress import progress
from twinmac.models.blocks.block import Floats
from twinmac.models.divergence import divergence, log_softmax
from twinmac.runtime.model import Model

POSITIONS_PER_BAND = 512


def evaluate(model: Model, text: str, max_tokens: int | None = None) -> dict[str, Any]:
    """Score the text in windows of the model's context, each from an empty cache.

    KL is that of the model from the float model, in nats, averaged over the predicted tokens.
    """
    if max_tokens is not None:
        require_count("max-tokens", max_tokens, least=2)
    windows = _windows(model, text, max_tokens)
    reference = Model(model.source, "float", context=model.context)
    schedulers = reference.scheduler, model.scheduler
    scores = []
    with progress("Scoring", sum(len(window) - 1 for window in windows)) as advance:
        for window in windows:
            rows = (_rows(it.all_logits(window[:-1], "gemm")) for it in schedulers)
            for position, (target, *logits) in enumerate(zip(window[1:], *rows, strict=True)):
                scores.append((position // POSITIONS_PER_BAND, *_score(target, *logits)))
                advance(1)

    bands, float_loss, loss, kl, agrees = np.array(scores).T
    return {
        "tokens": len(scores),
        "perplexity": float(np.exp(loss.mean())),
        "float_perplexity": float(np.exp(float_loss.mean())),
        "kl": float(kl.mean()),
        "top1_agreement": float(agrees.mean()),
        "kl_by_position": [
            {"from": int(band) * POSITIONS_PER_BAND, "kl": float(kl[bands == band].mean())}
            for band in np.unique(bands)
        ],
    }


def _windows(model: Model, text: str, max_tokens: int | None) -> list[list[int]]:
    """Each begins with what the tokenizer puts before any text, such as a BOS token."""
    opening = model.text.encode("")[:1]
    tokens = model.text.encode(text, special_tokens=False)[:max_tokens]
    size = max(model.context - len(opening), 1)
    windows = [opening + tokens[start : start + size] for start in range(0, len(tokens), size)]
    if not (windows := [window for window in windows if len(window) > 1]):
        raise TwinmacError("there is nothing to predict: the text and the context need two tokens")
    return windows


def _rows(batches: Iterator[Floats]) -> Iterator[Floats]:
    for batch in batches:
        yield from batch


def _score(target: int, float_logits: Floats, logits: Floats) -> tuple[float, float, float, bool]:
    exact, ours = log_softmax(float_logits), log_softmax(logits)
    agrees = bool(exact.argmax() == ours.argmax())
    return -exact[target], -ours[target], divergence(exact, ours), agrees
