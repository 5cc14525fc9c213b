"""Drains an engine's finished sums while it works on the next block."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import fire
from twinmac.rtl.interfaces import Sums
from twinmac.spec.layout import BLOCK, LANES

_OUTPUT_DEPTH = 16
"""More words than can be on their way from an engine's result memories."""


class ResultQueue(Component):
    """Runs an engine's result memories as a ring of `slots`, each of up to `rows` rows.

    The engine raises `reserve`, if there is `room`, before it starts to fill the next slot, and
    `filled` when it has. The `tag` beside that gives the slot's `last_row`, and any `tag_fields`.
    Each row is then asked for in `reads` steps, one a clock, on `reading` and `read`. The reads of
    one word of `Sums` follow without a gap, and the engine answers with it on `answered` and
    `answer`, after any fixed delay. A stall on `sums` stops the reads, never the answers.
    """

    def __init__(self, slots: int, rows: int, reads: int, **tag_fields: Any) -> None:
        self.slots, self.reads = slots, reads
        tag = data.StructLayout({"last_row": range(max(rows, 2)), **tag_fields})  # never empty
        read = {"slot": range(slots), "row": range(rows), "index": range(reads), "tag": tag}
        super().__init__(
            {
                "reserve": In(1),
                "room": Out(1),
                "filled": In(1),
                "tag": In(tag),
                "reading": Out(1),
                "read": Out(data.StructLayout(read)),
                "answered": In(1),
                "answer": In(Sums),
                "sums": Out(stream.Signature(Sums)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.reserved = reserved = Level(self.slots)
        m.submodules.tags = tags = Fifo(self.tag.shape(), self.slots)
        m.submodules.promised = promised = Level(_OUTPUT_DEPTH)
        m.submodules.words = words = Fifo(Sums, _OUTPUT_DEPTH)

        position: Any = Signal.like(self.read)
        ends_row = Signal()
        in_last_row = Signal()
        ends_word = position.index[: exact_log2(self.reads * LANES // BLOCK)].all()
        step = tags.o.valid & promised.room
        m.d.comb += [
            reserved.push.eq(self.reserve),
            self.room.eq(reserved.room),
            tags.i.valid.eq(self.filled),
            tags.i.payload.eq(self.tag),
            tags.o.ready.eq(promised.room & ends_row & in_last_row),
            reserved.pop.eq(fire(tags.o)),
            promised.push.eq(step & ends_word),
            promised.pop.eq(fire(self.sums)),
            words.i.valid.eq(self.answered),
            words.i.payload.eq(self.answer),
        ]
        wiring.connect(m, words.o, wiring.flipped(self.sums))

        # A row takes several clocks, so this is settled by its last.
        m.d.sync += in_last_row.eq(position.row == tags.o.payload.last_row)
        with m.If(step):
            m.d.sync += position.index.eq(position.index + 1)
            m.d.sync += ends_row.eq(position.index == self.reads - 2)
            with m.If(ends_row & in_last_row):
                m.d.sync += [position.row.eq(0), position.slot.eq(position.slot + 1)]
            with m.Elif(ends_row):
                m.d.sync += position.row.eq(position.row + 1)
        m.d.sync += [
            self.reading.eq(step),
            self.read.eq(position),
            self.read.tag.eq(tags.o.payload),
        ]
        return m
