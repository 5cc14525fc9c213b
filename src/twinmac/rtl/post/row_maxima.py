"""`flags.findemax`: the largest magnitude or value in each row of a matmul's result."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.post.constant_cache import BEATS_PER_ROW
from twinmac.spec.isa import MAX_COUNT, OPEN_BLOCKS


class RowMaxima(Component):
    """Takes each beat's largest value; after the last block, gives each row's, in order.

    The rows' maxima so far go round a FIFO, once for each block. `start` takes `blocks` and `rows`.
    While `settled` is held, the last blocks do not count.
    """

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        super().__init__(
            {
                "start": In(1),
                "settled": In(1),
                "blocks": In(range(MAX_COUNT + 1)),
                "rows": In(range(max_rows + 1)),
                "beats": In(stream.Signature(bf16.BITS, always_ready=True)),
                "maxima": Out(stream.Signature(bf16.BITS)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.walk = walk = Walker([len(self.blocks), len(self.rows)])
        m.submodules.ring = ring = Fifo(bf16.BITS, 1 << max(ceil_log2(self.max_rows), 1))
        m.d.comb += [*walk.describe([self.blocks, self.rows]), walk.job.valid.eq(self.start)]

        beat = Signal(range(BEATS_PER_ROW))
        in_row = Signal(bf16.BITS, reset_less=True)
        with m.If(self.beats.valid):
            m.d.sync += beat.eq(beat + 1)
            with m.If((beat == 0) | bf16.exceeds(self.beats.payload, in_row)):
                m.d.sync += in_row.eq(self.beats.payload)
        p = Pipeline(m)
        p.clock(valid=WithReset(self.beats.valid & beat.all()))

        first_block = Signal()
        finished = Signal()
        blocks_left = Signal.like(self.blocks, reset_less=True)
        is_open = delay(m, self.settled & (blocks_left <= OPEN_BLOCKS), name="is_open")
        with m.If(self.start):
            m.d.sync += [first_block.eq(1), finished.eq(0), blocks_left.eq(self.blocks)]
        with m.If(fire(walk.step)):
            m.d.sync += [first_block.eq(first_block & ~walk.last[1]), finished.eq(walk.last.all())]
            m.d.sync += blocks_left.eq(blocks_left - walk.last[1])
        m.d.comb += [
            walk.step.ready.eq(p.valid),
            ring.o.ready.eq(Mux(finished, self.maxima.ready, p.valid & ~first_block)),
            self.maxima.valid.eq(finished & ring.o.valid),
            self.maxima.payload.eq(ring.o.payload),
        ]
        p.clock(
            now=Mux(is_open, bf16.LEAST, in_row),
            before=Mux(first_block, bf16.LEAST, ring.o.payload),
        )
        p.clock(so_far=bf16.larger(p.now, p.before))
        m.d.comb += [ring.i.valid.eq(p.valid), ring.i.payload.eq(p.so_far)]
        return m
