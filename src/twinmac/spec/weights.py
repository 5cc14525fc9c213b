"""The forms in which a matmul finds its weights in DDR.

A *block* is 64 output channels and a *group* 32 values of the reduction. A format says how one
group of one block, a *unit*, is packed. The engines take only *tiles*, the units of `INT4`; the
unpacker turns any other unit into one or more of those.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from twinmac.spec.layout import BLOCK, GROUP, LINE_BYTES, ceil_div
from twinmac.spec.numbers import KV_LIMIT

Bytes = NDArray[np.uint8]
Integers = NDArray[np.signedinteger]


@dataclass(frozen=True)
class WeightFormat(ABC):
    name: str
    code: int
    """In the `weights` field of a matmul."""
    bits: int
    """Of a weight, without its share of the sub-scale."""
    lines: int
    """Of a unit in DDR."""
    tiles: int
    """That the engines see for a unit."""
    feed_clocks: int
    """The least that a unit takes on its way to them."""

    @property
    def unit_bytes(self) -> int:
        return self.lines * LINE_BYTES

    def size_bytes(self, channels: int, depth: int) -> int:
        return ceil_div(channels, BLOCK) * ceil_div(depth, GROUP) * self.unit_bytes

    def pack(self, weights: Integers, sub_scales: Integers) -> Bytes:
        """Units `[blocks, groups, unit_bytes]` of `weights [N, K]` and `sub_scales [N, groups]`.

        Both are padded with zeros to whole blocks and groups.
        """
        spare = (0, -len(weights) % BLOCK)
        weights = np.pad(weights, (spare, (0, -weights.shape[1] % GROUP)))
        shape = (len(weights) // BLOCK, BLOCK, weights.shape[1] // GROUP)
        by_unit = weights.reshape(*shape, GROUP), np.pad(sub_scales, (spare, (0, 0))).reshape(shape)
        return self._pack(*(it.swapaxes(1, 2).astype(np.uint8) for it in by_unit))

    def unpack(self, units: Bytes) -> NDArray[np.int16]:
        """Each weight times its sub-scale, `[N, K]`, padding included."""
        return self._unpack(units).swapaxes(1, 2).reshape(len(units) * BLOCK, -1)

    @abstractmethod
    def _pack(self, weights: Bytes, sub_scales: Bytes) -> Bytes:
        """From two's complement `[blocks, groups, channel, value]` and `[…, channel]`."""

    @abstractmethod
    def _unpack(self, units: Bytes) -> NDArray[np.int16]:
        """To `[blocks, groups, channel, value]`."""


class _Tiles(WeightFormat):
    """A line of 64 INT8 sub-scales, then 16 bytes for each channel, low nibble first."""

    def _pack(self, weights: Bytes, sub_scales: Bytes) -> Bytes:
        pairs = weights[..., 0::2] & 15 | weights[..., 1::2] << 4
        return np.concatenate([sub_scales, pairs.reshape(*pairs.shape[:2], -1)], -1, dtype=np.uint8)

    def _unpack(self, units: Bytes) -> NDArray[np.int16]:
        sub_scales, pairs = np.split(units.view(np.int8), [BLOCK], axis=-1)
        nibbles = np.stack([pairs << 4, pairs], axis=-1).reshape(*sub_scales.shape, GROUP) >> 4
        return np.multiply(nibbles, sub_scales[..., None], dtype=np.int16)


@dataclass(frozen=True)
class _Pages(WeightFormat):
    """Plain INT8 of the KV cache, without sub-scales: `[channel][value]`, or `transposed`.

    The engines see two tiles, `hi = (x + 8) >> 4` with sub-scales 16 and `lo = x − 16·hi` with
    sub-scales 1. `hi` is a nibble, so a byte above 119 counts as 256 less.
    """

    transposed: bool

    def _pack(self, weights: Bytes, sub_scales: Bytes) -> Bytes:
        return (weights.mT if self.transposed else weights).reshape(*weights.shape[:2], -1)

    def _unpack(self, units: Bytes) -> NDArray[np.int16]:
        values = units.astype(np.int16)
        values[values > KV_LIMIT] -= 256
        if self.transposed:
            return values.reshape(*units.shape[:2], GROUP, BLOCK).mT
        return values.reshape(*units.shape[:2], BLOCK, GROUP)


INT4 = _Tiles("INT4", 0, bits=4, lines=17, tiles=1, feed_clocks=17)
KEYS = _Pages("KEYS", 1, bits=8, lines=32, tiles=2, feed_clocks=64, transposed=False)
"""A page of 64 positions × 32 dimensions. Its channels are the positions."""
VALUES = _Pages("VALUES", 2, bits=8, lines=32, tiles=2, feed_clocks=64, transposed=True)
"""A page of 32 positions × 64 dimensions. Its channels are the dimensions."""

WEIGHT_FORMATS: tuple[WeightFormat, ...] = (INT4, KEYS, VALUES)
"""By code."""
