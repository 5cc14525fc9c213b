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

_LINE_NIBBLES = 2 * LINE_BYTES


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
    fill_clocks: int
    """What an instruction takes more, since the next one's units wait until its last has left."""

    @property
    def levels(self) -> range:
        """The weights that it holds."""
        return range(-(1 << self.bits - 1), 1 << self.bits - 1)

    @property
    def steps(self) -> tuple[int, int]:
        """`u` and `v`: with the sub-scale `m · v`, a weight `w` counts exactly `w · m · u`."""
        return 1 << max(4 - self.bits, 0), 1 << max(self.bits - 4, 0)

    @property
    def unit_bytes(self) -> int:
        return self.lines * LINE_BYTES

    @property
    def mean_bits(self) -> float:
        """Of a weight with its share of the sub-scale."""
        return 8 * self.unit_bytes / (BLOCK * GROUP)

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
        """What multiplies the activations, sub-scales included, `[N, K]`, padding included."""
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
        return _join(sub_scales, weights)

    def _unpack(self, units: Bytes) -> NDArray[np.int16]:
        sub_scales, nibbles = _split(units)
        return _scaled(nibbles, sub_scales)


class _ThreeBits(WeightFormat):
    """A tile of the even nibbles `2w`, without every fourth line of weights.

    Bits 1, 2 and 3 of each nibble of that line are bit 0 of the same nibble in the three before.
    """

    def _pack(self, weights: Bytes, sub_scales: Bytes) -> Bytes:
        lines = weights.reshape(*weights.shape[:2], -1, 4, _LINE_NIBBLES)
        lent = lines[..., 3:, :] >> np.arange(3, dtype=np.uint8)[:, None] & 1
        return _join(sub_scales, lines[..., :3, :] << 1 | lent)

    def _unpack(self, units: Bytes) -> NDArray[np.int16]:
        sub_scales, nibbles = _split(units)
        lines = nibbles.reshape(*units.shape[:2], -1, 3, _LINE_NIBBLES)
        fourth = ((lines & 1) * np.array([[2], [4], [-8]], np.int8)).sum(axis=-2, keepdims=True)
        return _scaled(np.concatenate([lines & -2, fourth], axis=-2), sub_scales)


class _TwoPlanes(WeightFormat):
    """`w = 2ᵏ·hi + lo`, with a signed nibble `hi` and a signed `lo` of k = 2 or 4 bits.

    A tile of `hi` comes first, and then the lines of `lo`, whose sub-scales are the tile's shifted
    right by k. So a weight counts as about `w / 2ᵏ` sub-scales. Where k is 2, two lines share one:
    the first has the low half of each nibble.
    """

    @property
    def levels(self) -> range:
        half = 1 << self.bits - 5
        return range(max(-(1 << self.bits - 1) - half, -128), (1 << self.bits - 1) - half)

    def _pack(self, weights: Bytes, sub_scales: Bytes) -> Bytes:
        low_bits = self.bits - 4
        high, low = (weights + (1 << low_bits - 1)) >> low_bits, weights & (1 << low_bits) - 1
        if low_bits == 2:
            lines = low.reshape(*low.shape[:2], -1, 2, _LINE_NIBBLES)
            low = lines[..., 0, :] | lines[..., 1, :] << 2
        return _join(_join(sub_scales, high), low)

    def _unpack(self, units: Bytes) -> NDArray[np.int16]:
        sub_scales, nibbles = _split(units)
        high, low = np.split(nibbles, [BLOCK * GROUP], axis=-1)
        if self.bits == 6:
            lines = low.reshape(*low.shape[:2], -1, 1, _LINE_NIBBLES)
            low = np.concatenate([lines << 6 >> 6, lines >> 2], axis=-2)
        return _scaled(high, sub_scales) + _scaled(low, sub_scales >> self.bits - 4)


def _join(first: Bytes, nibbles: NDArray[np.integer]) -> Bytes:
    pairs = nibbles[..., 0::2] & 15 | nibbles[..., 1::2] << 4
    return np.concatenate([first, pairs.reshape(*pairs.shape[:2], -1)], -1, dtype=np.uint8)


def _split(units: Bytes) -> tuple[Integers, Integers]:
    """The line of sub-scales, and all the rest as signed nibbles."""
    sub_scales, pairs = np.split(units.view(np.int8), [BLOCK], axis=-1)
    return sub_scales, np.stack([pairs << 4, pairs], axis=-1).reshape(*units.shape[:2], -1) >> 4


def _scaled(nibbles: Integers, sub_scales: Integers) -> NDArray[np.int16]:
    by_channel = nibbles.reshape(*sub_scales.shape, GROUP)
    return np.multiply(by_channel, sub_scales[..., None], dtype=np.int16)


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


INT4 = _Tiles("INT4", 0, bits=4, lines=17, tiles=1, feed_clocks=17, fill_clocks=2)
KEYS = _Pages(
    "KEYS", 1, bits=8, lines=32, tiles=2, feed_clocks=34, fill_clocks=43, transposed=False
)
"""A page of 64 positions × 32 dimensions. Its channels are the positions."""
VALUES = _Pages(
    "VALUES", 2, bits=8, lines=32, tiles=2, feed_clocks=64, fill_clocks=133, transposed=True
)
"""A page of 32 positions × 64 dimensions. Its channels are the dimensions."""
INT3 = _ThreeBits("INT3", 3, bits=3, lines=13, tiles=1, feed_clocks=17, fill_clocks=5)
INT6 = _TwoPlanes("INT6", 4, bits=6, lines=25, tiles=2, feed_clocks=34, fill_clocks=5)
INT8 = _TwoPlanes("INT8", 5, bits=8, lines=33, tiles=2, feed_clocks=34, fill_clocks=5)

WEIGHT_FORMATS: tuple[WeightFormat, ...] = (INT4, KEYS, VALUES, INT3, INT6, INT8)
"""By code."""
MATRIX_FORMATS: tuple[WeightFormat, ...] = (INT3, INT4, INT6, INT8)
"""Those for a model's matrices, from the narrowest."""
