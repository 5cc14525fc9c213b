"""The GEMV cores: a few rows of activations against weights that are read once."""

from typing import Any

from amaranth import Array, Const, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.result_queue import ResultQueue
from twinmac.rtl.engine.tile_buffer import LINE_CHANNELS, TileBuffer
from twinmac.rtl.gemv.core import Core
from twinmac.rtl.gemv.sequencer import TILE_PLACES, Sequencer, Sharing
from twinmac.rtl.interfaces import Word, engine_signature
from twinmac.spec.config import GemvConfig
from twinmac.spec.layout import BLOCK, LANES

L1_WORDS = 32


class GemvCores(Component):
    """Computes whole matmuls of up to `max_rows` rows; `engine_signature` gives the ports.

    A job names its active `cores`; 0, or more than there are, means all. With 32 lanes a tile
    takes `16 · ceil(4 / cores)` clocks for each row, or with `head_parallel` 64 clocks for each
    `cores` rows. Fewer lanes take longer in proportion. Finished sums leave at one a clock, and
    eight passes' worth may wait for `sums` before a block's last tile stalls.
    """

    def __init__(self, config: GemvConfig) -> None:
        self.config = config
        fields = {"cores": range(LINE_CHANNELS + 1), "head_parallel": 1}
        super().__init__(engine_signature(config.max_rows, 1, **fields))

    def _gather(self, m: Module, queue: ResultQueue, cores: list[Core]) -> None:
        """Answers the queue's reads, each from the core that made that sum."""
        read, sharing = queue.read, queue.read.tag.sharing
        for core in cores:
            m.d.comb += [
                core.reading.eq(queue.reading),
                core.read_slot.eq(read.slot),
                core.read_channel.eq(read.index),
            ]
        channel = read.index[: exact_log2(LINE_CHANNELS)]
        in_turn = Array(
            Array(Const(c % active, len(channel)) for c in range(LINE_CHANNELS))[channel]
            for active in range(1, LINE_CHANNELS + 1)
        )[sharing.last_core]
        owner = delay(m, Mux(sharing.head_parallel, read.row, in_turn), name="owner")
        latency = cores[0].read_latency
        results: Any = Array(core.result for core in cores)
        value = delay(m, results[delay(m, owner, latency - 1)].as_value(), name="value")
        for lane in reversed(range(LANES)):
            m.d.comb += queue.answer[lane].eq(value)
            value = delay(m, value) if lane else value
        ends_word = Signal()
        m.d.comb += [
            ends_word.eq(queue.reading & read.index[: exact_log2(LANES)].all()),
            queue.answered.eq(delay(m, ends_word, latency + 1, name="answered", reset=True)),
        ]

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        config = self.config
        m.submodules.tiles = tiles = TileBuffer(TILE_PLACES)
        m.submodules.l1 = l1 = Fifo(Word, L1_WORDS)
        m.submodules.queue = queue = ResultQueue(
            config.max_rows, LINE_CHANNELS, BLOCK, sharing=Sharing
        )
        m.submodules.sequencer = sequencer = Sequencer(
            config, self.job.payload.shape(), hold_clocks=tiles.latency
        )
        wiring.connect(m, wiring.flipped(self.job), sequencer.job)
        wiring.connect(m, wiring.flipped(self.weights), tiles.lines)
        wiring.connect(m, wiring.flipped(self.activations[0]), l1.i)
        wiring.connect(m, tiles.tile, sequencer.tile)
        wiring.connect(m, queue.sums, wiring.flipped(self.sums))
        m.d.comb += [
            tiles.read_place.eq(sequencer.place),
            tiles.read_line.eq(sequencer.step.line),
            tiles.release.eq(sequencer.release),
            sequencer.room.eq(queue.room),
            queue.reserve.eq(sequencer.reserve),
            sequencer.present.eq(l1.o.valid),
            l1.o.ready.eq(sequencer.take),
            self.working.eq(sequencer.step.valid),
            self.starved.eq(sequencer.starved),
        ]

        word = delay(m, l1.o.payload, name="word")
        step = delay(m, sequencer.step, tiles.latency - 1)
        sharing = delay(m, sequencer.sharing, tiles.latency - 1)
        cores = [Core(config) for _ in range(config.cores)]
        for index, core in enumerate(cores):
            m.submodules[f"core_{index}"] = core
            own: Any = Signal.like(
                step, name=f"step_{index}", reset_less=True, attrs={"keep": "true"}
            )
            channel = step.channel + Mux(sharing.head_parallel, 0, index)
            active = (index <= sharing.last_core) & (channel < LINE_CHANNELS)
            m.d.sync += [own.eq(step), own.channel.eq(channel), own.valid.eq(step.valid & active)]
            m.d.comb += [
                core.stage.eq(sequencer.stage[index]),
                core.word.eq(word),
                core.next_load.eq(step.load),
                core.step.eq(own),
                core.weights.eq(tiles.weights),
                core.sub_scales.eq(tiles.sub_scales),
            ]

        to_stored = tiles.latency + cores[0].latency
        stored = delay(m, sequencer.sharing, to_stored, name="stored_sharing")
        m.d.comb += [
            queue.filled.eq(delay(m, sequencer.fills, to_stored, name="filled", reset=True)),
            queue.tag.sharing.eq(stored),
            queue.tag.last_row.eq(Mux(stored.head_parallel, stored.last_core, 0)),
        ]
        self._gather(m, queue, cores)
        return m
