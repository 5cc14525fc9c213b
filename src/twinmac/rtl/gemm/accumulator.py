"""The result accumulator at the foot of an array."""

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import lut_memory
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.scaled_sum import EXPONENT, SUM, ScaledSum
from twinmac.rtl.engine.tile_buffer import SUB_SCALE
from twinmac.rtl.gemm.array import PACKING, along_buses
from twinmac.rtl.gemm.sequencer import PAIRS, step_layout
from twinmac.rtl.interfaces import Sums
from twinmac.rtl.primitives.dsp import P_BITS
from twinmac.rtl.primitives.ram import WIDTH, BlockRam
from twinmac.spec.config import HALVES, ROWS_PER_ARRAY, GemmConfig
from twinmac.spec.latencies import column_skew
from twinmac.spec.layout import BLOCK, LANES

WORD_PAIRS = LANES // 2
ROW_WORDS = BLOCK // LANES


def _banks(config: GemmConfig) -> int:
    """Result memories in a column: a narrow array needs several to give a whole word at once."""
    return max(WORD_PAIRS // config.width, 1)


def _result_depth(config: GemmConfig) -> int:
    return ROWS_PER_ARRAY * PAIRS // config.width // _banks(config)


class ColumnAccumulator(Component):
    """Separates a column's two channels, scales each, and adds it to its row's sum.

    `load` takes new sub-scales for the `p` of that clock. The same step comes three times, at the
    delays after `p` that the class names. `results[2 · bank + channel]` follows `read_address` by
    `read_latency` clocks.
    """

    exponent_delay = 1
    recall_delay = exponent_delay + ScaledSum.previous_delay
    store_delay = exponent_delay + ScaledSum.latency
    read_latency = 1 + BlockRam.primitive_latency

    def __init__(self, config: GemmConfig) -> None:
        self.config = config
        super().__init__(
            {
                "p": In(P_BITS),
                "load": In(1),
                "sub_scales": In(2 * SUB_SCALE.width),
                "exponent": In(EXPONENT),
                "recall": In(step_layout(config)),
                "store": In(step_layout(config)),
                "read_address": In(range(_result_depth(config))),
                "results": Out(SUM).array(2 * _banks(config)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, recall, store = self.config, self.recall, self.store
        banks = _banks(config)
        bank, stripe = store.stripe[: exact_log2(banks)], store.stripe[exact_log2(banks) :]
        dot = PACKING.sum_shape(config.height)
        sub_scales = Signal.like(self.sub_scales, reset_less=True)
        with m.If(self.load):
            m.d.sync += sub_scales.eq(self.sub_scales)
        read_address = delay(m, self.read_address)

        totals = []
        high, low = PACKING.separate(self.p)
        for channel, lane in enumerate((low, high)):
            m.submodules[f"sum_{channel}"] = adder = ScaledSum(dot)
            write, read = lut_memory(m, SUM, ROWS_PER_ARRAY * PAIRS // config.width)
            m.d.comb += [
                adder.dot.eq(delay(m, lane[: dot.width], name="dot")),
                adder.sub_scale.eq(sub_scales.word_select(channel, SUB_SCALE.width)),
                adder.exponent.eq(self.exponent),
                read.addr.eq(Cat(recall.index, recall.stripe)),
                adder.previous.eq(read.data),
                adder.first.eq(recall.first),
                write.en.eq(store.valid),
                write.addr.eq(Cat(store.index, store.stripe)),
                write.data.eq(adder.total),
            ]
            totals.append(adder.total)

        # Two sums are a little wider than a block RAM, so LUT memory has the rest.
        pair, depth = Cat(totals), _result_depth(config)
        for index in range(banks):
            m.submodules[f"results_{index}"] = block = BlockRam(WIDTH, depth)
            write, read = lut_memory(m, len(pair) - WIDTH, depth)
            rest = delay(m, read.data, block.latency, name="rest")
            m.d.comb += [
                *(
                    it.eq(store.valid & store.last & (bank == index))
                    for it in (write.en, block.write_enable)
                ),
                *(it.eq(Cat(store.slot, stripe)) for it in (write.addr, block.write_address)),
                *(it.eq(read_address) for it in (read.addr, block.read_address)),
                Cat(block.write_data, write.data).eq(pair),
                block.read_enable.eq(1),
                Cat(self.results[2 * index : 2 * index + 2]).eq(Cat(block.read_data, rest)),
            ]
        return m


class ResultAccumulator(Component):
    """Sums an array's output over K, and keeps finished sums until they are read.

    `step` and `exponent` come with `p[0]`, and `sub_scales` along buses like the array's weights.
    A step's sums are all stored `latency` clocks on. `sums` is word `read_word` of the row in
    `read_slot`, `read_latency` clocks on.
    """

    revisit_clocks = ColumnAccumulator.store_delay - ColumnAccumulator.recall_delay + 1
    read_latency = ColumnAccumulator.read_latency + 1

    def __init__(self, config: GemmConfig) -> None:
        self.config = config
        self.latency = column_skew(config.width - 1) + ColumnAccumulator.store_delay
        super().__init__(
            {
                "p": In(P_BITS).array(config.width),
                "step": In(step_layout(config)),
                "exponent": In(EXPONENT),
                "sub_scales": In(2 * SUB_SCALE.width).array(HALVES),
                "read_slot": In(range(ROWS_PER_ARRAY)),
                "read_word": In(range(ROW_WORDS)),
                "sums": Out(Sums),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        steps, exponents = [self.step], [self.exponent]
        for _ in range(self.latency):
            steps.append(delay(m, steps[-1]))
            exponents.append(delay(m, exponents[-1]))
        words = max(config.width // WORD_PAIRS, 1)  # that the columns give side by side
        stripe = self.read_word[exact_log2(words) :]

        columns = []
        for index, bus in enumerate(along_buses(m, self.sub_scales, config.width)):
            m.submodules[f"column_{index}"] = column = ColumnAccumulator(config)
            columns.append(column)
            skew = column_skew(index)
            m.d.comb += [
                column.p.eq(self.p[index]),
                column.load.eq(steps[skew].load),
                column.sub_scales.eq(bus),
                column.exponent.eq(exponents[skew + column.exponent_delay]),
                column.recall.eq(steps[skew + column.recall_delay]),
                column.store.eq(steps[skew + column.store_delay]),
                column.read_address.eq(Cat(self.read_slot, stripe)),
            ]

        channels = [
            column.results[2 * bank + channel]
            for bank in range(_banks(config))
            for column in columns
            for channel in range(2)
        ]
        options = [Cat(channels[first : first + LANES]) for first in range(0, len(channels), LANES)]
        word = delay(m, self.read_word, ColumnAccumulator.read_latency - 1)
        m.d.comb += self.sums.eq(choose(m, "sums", word & words - 1, options))
        return m
