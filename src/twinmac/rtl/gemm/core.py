"""The GEMM core: many rows of activations against each tile of weights."""

from typing import Any

from amaranth import Array, Cat, Module, Signal
from amaranth.lib import data, wiring

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.result_queue import ResultQueue
from twinmac.rtl.engine.tile_buffer import (
    ACTIVATION,
    CHANNEL_BITS,
    LINE_CHANNELS,
    WEIGHT_BITS,
    TileBuffer,
)
from twinmac.rtl.gemm.accumulator import ROW_WORDS, ResultAccumulator
from twinmac.rtl.gemm.array import PACKING, SystolicArray
from twinmac.rtl.gemm.sequencer import TILE_PLACES, Sequencer
from twinmac.rtl.interfaces import engine_signature
from twinmac.spec.config import ROWS_PER_ARRAY, GemmConfig

_FETCH_LATENCY = TileBuffer.latency + 1


class GemmCore(Component):
    """Computes whole matmuls on `arrays` systolic arrays; `engine_signature` gives the ports.

    Passes follow one another every `max(rows / arrays, width / 2)` clocks. A finished row leaves
    in four clocks. Up to `max_rows` of them wait for `sums`; only when those places are full does a
    block's last pass stall.
    """

    def __init__(self, config: GemmConfig) -> None:
        self.config = config
        super().__init__(engine_signature(config.max_rows, config.arrays))

    def _dispatch(self, m: Module, tiles: TileBuffer, fetch: Any) -> tuple[list[Any], Any]:
        """For each half, a column's weights and its sub-scales, `_FETCH_LATENCY` after `fetch`."""
        m.d.comb += [tiles.read_place.eq(fetch.place), tiles.read_line.eq(fetch.line)]
        part, height = delay(m, fetch.part, tiles.latency), self.config.height
        channels = [Signal(data.ArrayLayout(WEIGHT_BITS, height)) for _ in range(LINE_CHANNELS)]
        for index, channel in enumerate(channels):
            whole = tiles.weights.word_select(index, CHANNEL_BITS)
            m.d.comb += channel.eq(whole.word_select(part, height * WEIGHT_BITS))
        columns = [
            [delay(m, PACKING.store(high[row], low[row]), name="pair") for row in range(height)]
            for low, high in zip(channels[::2], channels[1::2], strict=True)
        ]
        return columns, delay(m, tiles.sub_scales, name="sub_scales")

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        m.submodules.tiles = tiles = TileBuffer(TILE_PLACES)
        m.submodules.queue = queue = ResultQueue(ROWS_PER_ARRAY, config.arrays, ROW_WORDS)
        m.submodules.sequencer = sequencer = Sequencer(
            config, self.job.payload.shape(), ResultAccumulator.revisit_clocks
        )
        wiring.connect(m, wiring.flipped(self.job), sequencer.job)
        wiring.connect(m, wiring.flipped(self.weights), tiles.lines)
        wiring.connect(m, tiles.tile, sequencer.tile)
        wiring.connect(m, queue.sums, wiring.flipped(self.sums))
        m.d.comb += [
            tiles.release.eq(sequencer.release),
            sequencer.room.eq(queue.room),
            queue.reserve.eq(sequencer.reserve),
            sequencer.present.eq(Cat(port.valid for port in self.activations)),
            Cat(port.ready for port in self.activations).eq(sequencer.take),
            self.working.eq(sequencer.step.valid),
            self.starved.eq(sequencer.starved),
        ]
        columns, sub_scales = self._dispatch(m, tiles, sequencer.fetch)

        # The arrays take a step a clock after the sequencer shows it, once its part is picked.
        arrays = [SystolicArray(config, _FETCH_LATENCY - 1) for _ in self.activations]
        accumulators = [ResultAccumulator(config) for _ in arrays]
        to_foot = 1 + arrays[0].latency
        load = delay(m, sequencer.step).load
        step = delay(m, sequencer.step, to_foot)
        sub_scales = delay(m, sub_scales, to_foot - _FETCH_LATENCY)
        for index, (array, accumulator) in enumerate(zip(arrays, accumulators, strict=True)):
            m.submodules[f"array_{index}"] = array
            m.submodules[f"accumulator_{index}"] = accumulator
            word = delay(m, self.activations[index].payload)
            part_bits = config.height * ACTIVATION.width
            part = delay(m, word.data.word_select(sequencer.step.part, part_bits), name="part")
            m.d.comb += [
                Cat(array.activations).eq(part),
                array.load.eq(load),
                Cat(array.weights).eq(Cat(columns)),
                *(port.eq(p) for port, p in zip(accumulator.p, array.p, strict=True)),
                accumulator.step.eq(step),
                accumulator.exponent.eq(
                    delay(m, delay(m, word.exponent, name="exponent"), to_foot - 1)
                ),
                Cat(accumulator.sub_scales).eq(sub_scales),
                accumulator.read_slot.eq(queue.read.slot),
                accumulator.read_word.eq(queue.read.index),
            ]

        to_stored = accumulators[0].latency
        fills = Signal()
        read = delay(m, queue.read, ResultAccumulator.read_latency)
        answer = Array(accumulator.sums.as_value() for accumulator in accumulators)[read.row]
        m.d.comb += [
            fills.eq(sequencer.step.valid & sequencer.step.fills),
            queue.filled.eq(delay(m, fills, to_foot + to_stored, reset=True)),
            queue.tag.last_row.eq(delay(m, step, to_stored).last_array),
            queue.answered.eq(delay(m, queue.reading, ResultAccumulator.read_latency, reset=True)),
            queue.answer.eq(answer),
        ]
        return m
