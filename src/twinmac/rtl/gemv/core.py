"""One GEMV core."""

from typing import Any

from amaranth import Array, Cat, Module, Signal
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import capture
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.scaled_sum import EXPONENT, SUM, ScaledSum
from twinmac.rtl.engine.tile_buffer import CHANNEL_BITS, LINE_CHANNELS, SUB_SCALE
from twinmac.rtl.gemv.dot_product import DotProduct
from twinmac.rtl.gemv.sequencer import step_layout
from twinmac.rtl.interfaces import LINE_BITS, Word
from twinmac.rtl.primitives.ram import BlockRam
from twinmac.spec.config import GEMV_MAX_ROWS, GemvConfig
from twinmac.spec.layout import BLOCK


class Core(Component):
    """Adds one channel's scaled dot product a clock to its sum, and keeps finished sums.

    A clock after `stage` it takes the `word` that the next pass will use. A `step` comes with its
    line's `weights` and `sub_scales`, and its sum is stored `latency` clocks on; `next_load` is its
    `load`, a clock early. `result` follows `read_slot` and `read_channel` by `read_latency` clocks.
    """

    def __init__(self, config: GemvConfig) -> None:
        self._dot = DotProduct(config.lanes, config.adders == "dsp")
        self._sums, self._results = (BlockRam(SUM, GEMV_MAX_ROWS * BLOCK) for _ in range(2))
        self._to_dot = 1 + self._dot.latency
        self.latency = self._to_dot + ScaledSum.latency
        self.read_latency = self._results.latency
        super().__init__(
            {
                "stage": In(1),
                "word": In(Word),
                "next_load": In(1),
                "step": In(step_layout(config)),
                "weights": In(LINE_BITS),
                "sub_scales": In(LINE_CHANNELS * SUB_SCALE.width),
                "reading": In(1),
                "read_slot": In(range(GEMV_MAX_ROWS)),
                "read_channel": In(range(BLOCK)),
                "result": Out(SUM),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        step = self.step
        m.submodules.dot_product = dot = self._dot
        m.submodules.adder = adder = ScaledSum(dot.dot.shape())
        m.submodules.sums = sums = self._sums
        m.submodules.results = results = self._results

        staged = Signal(len(self.word.data), reset_less=True)
        staged_exponent = Signal(EXPONENT, reset_less=True)
        exponent = Signal(EXPONENT, reset_less=True)
        capture(m, "stage", self.stage, Cat(staged, staged_exponent), self.word.as_value())
        with m.If(step.load):
            m.d.sync += exponent.eq(staged_exponent)
        channels = Array(self.weights.word_select(c, CHANNEL_BITS) for c in range(LINE_CHANNELS))
        weights = channels[step.channel].word_select(step.part, len(dot.weights))
        sub_scale = self.sub_scales.word_select(step.channel, SUB_SCALE.width)
        m.d.comb += [
            dot.activations.eq(staged.word_select(step.part, len(dot.activations))),
            dot.load.eq(self.next_load),
            dot.weights.eq(delay(m, weights, name="own_weights")),
            adder.dot.eq(dot.dot),
            adder.sub_scale.eq(delay(m, delay(m, sub_scale, name="sub_scale"), dot.latency)),
            adder.exponent.eq(delay(m, exponent, dot.latency)),
        ]

        recall = delay(m, step, self._to_dot + adder.previous_delay - sums.latency, name="recall")
        add = delay(m, recall, sums.latency, name="add")
        store = delay(m, add, adder.latency - adder.previous_delay, name="store")
        m.d.comb += [
            sums.read_enable.eq(recall.valid),
            sums.read_address.eq(Cat(recall.channel, recall.line, recall.index)),
            adder.previous.eq(sums.read_data),
            adder.first.eq(add.first),
            sums.write_enable.eq(store.valid),
            sums.write_address.eq(Cat(store.channel, store.line, store.index)),
            sums.write_data.eq(adder.total),
            results.write_enable.eq(store.valid & store.last),
            results.write_address.eq(Cat(store.channel, store.line, store.slot)),
            results.write_data.eq(adder.total),
            results.read_enable.eq(self.reading),
            results.read_address.eq(Cat(self.read_channel, self.read_slot)),
            self.result.eq(results.read_data),
        ]
        return m
