"""How far one model's predictions are from another's."""

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import Floats


def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(exact: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """KL in nats, of two rows of log-probabilities."""
    return float(np.einsum("i,i", np.exp(exact), exact - other))


def compare(exact: Floats, other: Floats) -> tuple[float, float]:
    """Of rows of logits: the mean KL, and how often the likeliest token is the same."""
    losses = [divergence(*map(log_softmax, rows)) for rows in zip(exact, other, strict=True)]
    return float(np.mean(losses)), float(np.mean(exact.argmax(axis=1) == other.argmax(axis=1)))
