"""Attention's tables by position: RoPE's, and the part of the keys that their bias makes.

A large bias on K, times a large one on Q, adds a huge and nearly constant term to every score, and
BF16 scores then lose what matters. Softmax ignores any fixed vector that is taken from all keys.
So the cache holds `RoPE(W·x) + T[position]`, where `T` is the rotated bias less its mean.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.lower.block import Bf16, TableRows
from twinmac.models.blocks.attention import Attention, Rope
from twinmac.models.device_graph import PEAK_UNITS
from twinmac.spec.layout import BLOCK, round_up
from twinmac.spec.numbers import from_bf16, to_bf16

MEAN_POSITIONS = 4096
"""The mean is over so many whatever the context, so that no logit depends on that."""


class RopeTable(NamedTuple):
    """Each pair's `(cos, cos)`, and then each pair's `(−sin, sin)`."""

    rope: Rope
    width: int

    @property
    def length(self) -> int:
        return 2 * self.width

    def rows(self, positions: TableRows) -> Bf16:
        turns = _turns(self, positions)
        parts = [[turns.real, turns.real], [-turns.imag, turns.imag]]
        return np.ascontiguousarray(to_bf16(parts).transpose(2, 0, 3, 1))


def has_key_offsets(block: Attention) -> bool:
    """A norm after the bias would leave nothing to take out, and without RoPE conversion has."""
    is_plain = not (block.qk_norm or block.score_cap or block.packed)
    return "k" in block.biases and block.rope is not None and is_plain


def key_offsets(
    block: Attention, vectors: dict[str, Bf16], hidden_size: int, positions: TableRows
) -> Bf16:
    """`T` for each position and KV head. It takes the place of K's bias in `vectors`.

    Conversion shared each pair's size between Q and K with the bias counted in, which made Q
    large. Now that K has shrunk, a power of two moves back from Q to K.
    """
    from ml_dtypes import bfloat16  # Slow to import, but quicker than `to_bf16` on so many.

    assert block.rope
    table = RopeTable(block.rope.for_keys, round_up(block.head_size, BLOCK))

    def pairs(name: str, heads: int) -> Bf16:
        own = vectors.get(name, np.zeros(heads * table.width, np.uint16))[: heads * table.width]
        return own.reshape(block.kv_heads, -1, table.width // 2, 2)

    def size(scales: Bf16, biases: NDArray[np.floating]) -> NDArray[np.floating]:
        """Roughly the largest value of each pair, by KV head."""
        from_weights = from_bf16(scales).max(axis=(1, 3)) * PEAK_UNITS * hidden_size**0.5
        return from_weights + biases + np.finfo(np.float32).tiny

    q_scales, q_biases = (pairs(f"q.{it}", block.heads) for it in ("scale", "bias"))
    k_scales, k_biases = (pairs(f"kv.{it}", block.kv_heads) for it in ("scale", "bias"))
    bias = from_bf16(k_biases).view(np.complex64)[:, 0, :, 0]
    centred, reach = _centred_turns(table, positions)
    q_size = size(q_scales, np.abs(from_bf16(q_biases)).max(axis=(1, 3)))
    k_size, k_before = (size(k_scales, np.abs(bias) * it) for it in (reach, 1))
    ratio = np.minimum(np.sqrt(q_size / k_size), k_before / k_size)
    factors = np.exp2(np.rint(np.log2(np.maximum(ratio, 1)))).astype(np.float32)
    for values, power in ((q_scales, -1), (q_biases, -1), (k_scales, 1)):
        values[:] = to_bf16(from_bf16(values) * factors[:, None, :, None] ** power)
    k_biases[:] = 0
    return (centred[:, None] * (bias * factors)).view(np.float32).astype(bfloat16).view(np.uint16)


def _turns(table: RopeTable, positions: TableRows) -> NDArray[np.complexfloating]:
    """What multiplies each pair, taken as a complex number. Those past RoPE's get 1."""
    turns = np.concatenate(
        [
            table.rope.turns(np.arange(count), bool(is_long))
            for is_long, count in enumerate(positions)
        ]
    )
    return np.pad(turns, ((0, 0), (0, table.width // 2 - turns.shape[1])), constant_values=1)


@lru_cache(maxsize=2)
def _centred_turns(table: RopeTable, positions: TableRows) -> tuple[NDArray[Any], Any]:
    """The turns less their mean, and how far from it each pair gets."""
    first = _turns(table, (MEAN_POSITIONS,))
    turns, mean = _turns(table, positions), first.mean(axis=0)
    return (turns - mean).astype(np.complex64), np.abs(first - mean).max(axis=0)
