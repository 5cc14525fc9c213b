"""Rounding a matrix to integers with a sub-scale for each group and a scale for each channel.

The aim is the least `e·H·eᵀ` for each channel's error `e`, where `H` is the mean of `xᵀx` over the
calibration inputs. With `H = M·D·Mᵀ`, `M` unit upper triangular, that is `Σ D[k] · (e·M)[k]²`, so
each weight in turn is moved by the errors before it and then rounded. This is GPTQ, in the form
that needs no inverse (LDLQ). Each group is rounded under every candidate sub-scale, error feedback
included, and keeps the best.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky

from twinmac.host.native import Kernel
from twinmac.models.device_graph import PEAK_UNITS
from twinmac.quantize import CANDIDATES, KERNEL_CHANNELS
from twinmac.spec.layout import GROUP, round_up
from twinmac.spec.numbers import from_bf16, to_bf16

DAMPING = 0.1
"""How far the Hessian is drawn toward its diagonal: it is an estimate, from other text."""

_PEAK_LEVELS = np.concatenate([np.linspace(-9.8, -6.6, 20), np.linspace(6.2, 8.4, CANDIDATES - 20)])
"""The candidates: where a group's largest weight lands on INT4's scale of −8…7, before clipping."""
_round_group = Kernel("quantize/kernels.py", "round_group", vectorise=True)


@dataclass(frozen=True)
class Quantized:
    weights: NDArray[np.int8]
    """`[channels, inputs]`, padded to whole groups."""
    sub_scales: NDArray[np.int8]
    channel_scales: NDArray[np.float32]
    """Each exactly a BF16."""


class Rounder:
    """Rounds any matrix, or part of one, that reads the inputs which `hessian` describes."""

    def __init__(self, hessian: NDArray[np.float32]) -> None:
        diagonal = hessian.diagonal()
        self._padding = (0, round_up(len(hessian), GROUP) - len(hessian))
        # The floor covers inputs that calibration never woke, and keeps the factors finite.
        floor = np.median(diagonal[diagonal > 0]) if diagonal.any() else 1
        damped = np.pad(hessian[::-1, ::-1], self._padding[::-1])
        damped[np.diag_indices_from(damped)] += DAMPING * (damped.diagonal() + floor)
        factor = cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False)
        roots = factor.diagonal().copy()
        factor /= roots
        self._costs = np.square(roots[::-1] / roots.max())
        self._feedback = np.ascontiguousarray(factor.T[::-1, ::-1])
        """`Mᵀ`: row `k` says how the errors before weight `k` move it."""

    def round(self, matrix: NDArray[np.float32], bits: int = 4) -> Quantized:
        finer = 2.0 ** (bits - 4)
        steps = (1 / (_PEAK_LEVELS * finer)).astype(np.float32)
        scratch = np.ones((4 + GROUP, KERNEL_CHANNELS * CANDIDATES), np.float32)
        scales = from_bf16(to_bf16(np.abs(matrix).max(axis=1) / (PEAK_UNITS * finer)))
        units = np.pad(matrix / np.where(scales > 0, scales, 1)[:, None], ((0, 0), self._padding))
        errors = np.ascontiguousarray(units.T, np.float32)  # each group's weights, until its turn
        weights = np.empty(errors.shape, np.int8)
        sub_scales = np.empty((len(errors) // GROUP, len(matrix)), np.int8)
        for index, start in enumerate(range(0, len(errors), GROUP)):
            group = slice(start, start + GROUP)
            within = self._feedback[group, group]
            # Where earlier groups' errors move the whole group: its sub-scale must fit that.
            push = self._feedback[group, :start] @ errors[:start]
            moved = np.add(errors[group], np.linalg.inv(within) @ push, dtype=np.float32)
            given = moved, within.copy(), self._costs[group], steps, bits
            _round_group(*given, weights[group], sub_scales[index], scratch)
            errors[group] -= weights[group] * sub_scales[index].astype(np.float32)
        return Quantized(weights.T.copy(), sub_scales.T.copy(), scales)
