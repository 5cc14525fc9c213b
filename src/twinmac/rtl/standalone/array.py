"""The systolic array on its own."""

from dataclasses import dataclass
from typing import Any

from amaranth import Cat, Module
from amaranth.lib.wiring import In, Out

from twinmac.errors import TwinmacError
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.dual_mac import Packing
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.gemm.array import SystolicArray
from twinmac.spec.config import HALVES, GemmConfig
from twinmac.spec.latencies import column_skew


@dataclass(frozen=True)
class ArrayConfig(Packing):
    """`height` × `width` DSPs. A column's sum is `height` deep, which limits the operands."""

    width: int = GemmConfig.width
    height: int = GemmConfig.height
    cascade: int = GemmConfig.cascade

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.geometry.height > self.max_depth:
            fits = 1 << self.max_depth.bit_length() - 1
            cure = f"a height of {fits} or less, or " if fits > 1 else ""
            raise TwinmacError(
                f"a sum of height = {self.height} products of {self.weight_bits}-bit weights and "
                f"{self.activation_bits}-bit activations could overflow: use {cure}fewer bits"
            )

    @property
    def geometry(self) -> GemmConfig:
        return GemmConfig(self.width, self.height, self.cascade)

    @property
    def sum_bits(self) -> int:
        return self.sum_shape(self.height).width


class BareArray(Component):
    """`sums[n] = Σ activations[k] · w[n, k]` for a row a clock, `latency` clocks on.

    The array holds the weights `w` of two channels in each column. `load` comes with the first row
    that is to meet new ones. From that clock on, `weights` brings four channels a clock for
    `load_clocks` clocks, and then `load` may come again. Rows need no gap, and nothing stalls.

    All values are signed, and the first of a port is in its lowest bits.
    """

    def __init__(self, config: ArrayConfig | None = None) -> None:
        self.config = config = config or ArrayConfig()
        self._array = SystolicArray(config.geometry, packing=config)
        self.latency = self._array.latency + column_skew(config.width - 1) + 1
        self.load_clocks = config.geometry.load_clocks
        super().__init__(
            {
                "activations": In(config.height * config.activation_bits),
                "valid_in": In(1),
                "load": In(1),
                "weights": In(HALVES * 2 * config.height * config.weight_bits),
                "sums": Out(2 * config.width * config.sum_bits),
                "valid_out": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, config = Module(), self.config
        m.submodules.array = array = self._array

        def weight(channel: int, row: int) -> Any:
            return self.weights.word_select(channel * config.height + row, config.weight_bits)

        m.d.comb += [Cat(array.activations).eq(self.activations), array.load.eq(self.load)]
        for half, pairs in enumerate(array.weights):
            for row, pair in enumerate(pairs):
                m.d.comb += pair.eq(config.store(weight(2 * half + 1, row), weight(2 * half, row)))

        # The columns finish one after another, and wait here for the last.
        sums = []
        for column, p in enumerate(array.p):
            high, low = (lane[: config.sum_bits] for lane in config.separate(p))
            wait = self.latency - array.latency - column_skew(column)
            sums.append(delay(m, Cat(low, high), wait, name=f"sums_of_column_{column}"))
        m.d.comb += [
            self.sums.eq(Cat(sums)),
            self.valid_out.eq(delay(m, self.valid_in, self.latency, reset=True)),
        ]
        return m
