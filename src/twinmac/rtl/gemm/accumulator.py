"""The result accumulator at the foot of an array."""

from typing import Any

from amaranth import Cat, Module, Signal, Value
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


class _PairRam(Component):
    """Pairs of sums. They are a little wider than a block RAM, so LUT memory has the rest.

    `read_data` follows `read_enable` and `read_address` by `latency` clocks.
    """

    def __init__(self, depth: int) -> None:
        self.depth, self._block = depth, BlockRam(WIDTH, depth)
        self.latency = self._block.latency
        pair = {"write_data": In(2 * SUM.width), "read_data": Out(2 * SUM.width)}
        super().__init__({**self._block.signature.members, **pair})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.block = block = self._block
        write, read = lut_memory(m, "top_bits", len(self.write_data) - WIDTH, self.depth)
        m.d.comb += [
            *(it.eq(self.write_enable) for it in (write.en, block.write_enable)),
            *(it.eq(self.write_address) for it in (write.addr, block.write_address)),
            *(it.eq(self.read_address) for it in (read.addr, block.read_address)),
            Cat(block.write_data, write.data).eq(self.write_data),
            block.read_enable.eq(self.read_enable),
            self.read_data.eq(Cat(block.read_data, delay(m, read.data, self.latency, name="rest"))),
        ]
        return m


class ColumnAccumulator(Component):
    """Separates a column's two channels, scales each, and adds it to its row's sum.

    `load` takes new sub-scales for the `p` of that clock. The step's `exponent`, and the step as
    `recall` and as `store`, follow `p` by `exponent_delay`, `recall_delay` and `store_delay`.
    `results[2 · bank + channel]` follows `read_address` by `read_latency` clocks.
    """

    exponent_delay = 1
    add_delay = exponent_delay + ScaledSum.previous_delay
    store_delay = exponent_delay + ScaledSum.latency
    read_latency = 1 + BlockRam.primitive_latency

    def __init__(self, config: GemmConfig) -> None:
        self.config, self._depth = config, ROWS_PER_ARRAY * PAIRS // config.width
        # Every array keeps as many running sums, so a narrow one's are too deep for LUT memory.
        self._ram = _PairRam(self._depth) if config.width < PAIRS else None
        self.recall_delay = self.add_delay - (self._ram.latency if self._ram else 0)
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

    def _running_sums(self, m: Module, totals: list[Value]) -> list[Value]:
        """Stores both channels' `totals`, and gives their sums so far, `add_delay` after `p`."""
        recall, store = self.recall, self.store
        recalled, stored = Cat(recall.index, recall.stripe), Cat(store.index, store.stripe)
        if ram := self._ram:
            m.submodules.running = ram
            m.d.comb += [
                ram.write_enable.eq(store.valid),
                ram.write_address.eq(stored),
                ram.write_data.eq(Cat(totals)),
                ram.read_enable.eq(recall.valid),
                ram.read_address.eq(recalled),
            ]
            return [ram.read_data.word_select(channel, SUM.width) for channel in range(2)]
        sums = []
        for channel, total in enumerate(totals):
            write, read = lut_memory(m, f"running_{channel}", SUM, self._depth)
            m.d.comb += [write.en.eq(store.valid), write.addr.eq(stored), write.data.eq(total)]
            m.d.comb += read.addr.eq(recalled)
            sums.append(read.data)
        return sums

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config, store = self.config, self.store
        dot = PACKING.sum_shape(config.height)
        sub_scales = Signal.like(self.sub_scales, name="held_sub_scales", reset_less=True)
        with m.If(self.load):
            m.d.sync += sub_scales.eq(self.sub_scales)

        adders = [ScaledSum(dot) for _ in range(2)]
        totals = [adder.total for adder in adders]
        previous = self._running_sums(m, totals)
        first = delay(m, self.recall.first, self.add_delay - self.recall_delay, name="first")
        high, low = PACKING.separate(self.p)
        for channel, (adder, lane) in enumerate(zip(adders, (low, high), strict=True)):
            m.submodules[f"sum_{channel}"] = adder
            m.d.comb += [
                adder.dot.eq(delay(m, lane[: dot.width], name=f"dot_{channel}")),
                adder.sub_scale.eq(sub_scales.word_select(channel, SUB_SCALE.width)),
                adder.exponent.eq(self.exponent),
                adder.previous.eq(previous[channel]),
                adder.first.eq(first),
            ]

        banks, read_address = _banks(config), delay(m, self.read_address)
        bank, stripe = store.stripe[: exact_log2(banks)], store.stripe[exact_log2(banks) :]
        for index in range(banks):
            m.submodules[f"finished_{index}"] = ram = _PairRam(_result_depth(config))
            m.d.comb += [
                ram.write_enable.eq(store.valid & store.last & (bank == index)),
                ram.write_address.eq(Cat(store.slot, stripe)),
                ram.write_data.eq(Cat(totals)),
                ram.read_enable.eq(1),
                ram.read_address.eq(read_address),
                Cat(self.results[2 * index : 2 * index + 2]).eq(ram.read_data),
            ]
        return m


class ResultAccumulator(Component):
    """Sums an array's output over K, and keeps finished sums until they are read.

    `step` and `exponent` come with `p[0]`, and `sub_scales` along buses like the array's weights.
    A step's sums are all stored `latency` clocks on. `sums` is word `read_word` of the row in
    `read_slot`, `read_latency` clocks on.
    """

    revisit_clocks = ColumnAccumulator.store_delay - ColumnAccumulator.add_delay + 1
    """Block RAM adds up to three, but a narrow array's other stripes take eight or more."""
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
