"""The GEMM core: many rows of activations against each tile of weights."""

from typing import Any

from amaranth import Array, Cat, DomainRenamer, Module, Signal
from amaranth.lib import data, wiring

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.result_queue import ResultQueue
from twinmac.rtl.engine.tile_buffer import (
    CHANNEL_BITS,
    LINE_CHANNELS,
    WEIGHT_BITS,
    TileBuffer,
)
from twinmac.rtl.gemm.accumulator import ROW_WORDS, ResultAccumulator
from twinmac.rtl.gemm.array import PACKING
from twinmac.rtl.gemm.datapath import Datapath
from twinmac.rtl.gemm.sequencer import TILE_PLACES, Sequencer
from twinmac.rtl.interfaces import engine_signature
from twinmac.spec.config import ROWS_PER_ARRAY, GemmConfig

_FETCH_LATENCY = TileBuffer.latency + 1


class GemmCore(Component):
    """Computes whole matmuls on `arrays` systolic arrays; `engine_signature` gives the ports.

    Passes follow one another every `max(rows / arrays, width / 2)` clocks. A finished row leaves
    in four clocks. Up to `max_rows` of them wait for `sums`; only when those places are full does a
    block's last pass stall.

    The arrays and their accumulators are in `array_domain`: the same clock, which may stop between
    jobs. Every wire to and from them runs straight from one register to another.
    """

    def __init__(self, config: GemmConfig, array_domain: str = "sync") -> None:
        self.config, self.array_domain = config, array_domain
        super().__init__(engine_signature(config.max_rows, config.arrays))

    def _dispatch(self, m: Module, tiles: TileBuffer, fetch: Any) -> tuple[list[Any], Any]:
        """For each half, a column's weights and its sub-scales, `_FETCH_LATENCY` after `fetch`."""
        m.d.comb += [tiles.read_place.eq(fetch.place), tiles.read_line.eq(fetch.line)]
        part, height = delay(m, fetch.part, tiles.latency, name="fetched_part"), self.config.height
        channels = [
            Signal(data.ArrayLayout(WEIGHT_BITS, height), name=f"channel_{index}")
            for index in range(LINE_CHANNELS)
        ]
        for index, channel in enumerate(channels):
            whole = tiles.weights.word_select(index, CHANNEL_BITS)
            m.d.comb += channel.eq(whole.word_select(part, height * WEIGHT_BITS))
        columns = [
            [
                delay(m, PACKING.store(high[row], low[row]), name=f"pair_{half}_{row}")
                for row in range(height)
            ]
            for half, (low, high) in enumerate(zip(channels[::2], channels[1::2], strict=True))
        ]
        return columns, local_copy(m, tiles.sub_scales)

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
        paths = [Datapath(config, _FETCH_LATENCY - 1) for _ in self.activations]
        step, answers = delay(m, sequencer.step), []
        for index, path in enumerate(paths):
            m.submodules[f"datapath_{index}"] = DomainRenamer(self.array_domain)(path)
            word = delay(m, self.activations[index].payload, name=f"word_{index}")
            part = word.data.word_select(sequencer.step.part, len(path.activations))
            m.d.comb += [
                path.step.eq(step),
                path.activations.eq(delay(m, part, name=f"part_{index}")),
                path.exponent.eq(local_copy(m, word.exponent, f"exponent_{index}")),
                path.weights.eq(Cat(columns)),
                path.sub_scales.eq(sub_scales),
                path.read_slot.eq(queue.read.slot),
                path.read_word.eq(queue.read.index),
            ]
            answers.append(delay(m, path.sums.as_value(), name=f"answer_{index}"))

        to_stored, to_answer = 1 + paths[0].latency, Datapath.read_latency + 1
        fills = sequencer.step.valid & sequencer.step.fills
        m.d.comb += [
            queue.filled.eq(delay(m, fills, to_stored, name="filled", reset=True)),
            queue.tag.last_row.eq(delay(m, sequencer.step.last_array, to_stored, name="last_row")),
            queue.answered.eq(delay(m, queue.reading, to_answer, name="answered", reset=True)),
            queue.answer.eq(Array(answers)[delay(m, queue.read.row, to_answer, name="answer_row")]),
        ]
        return m
