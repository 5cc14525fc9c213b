"""The store unit: from L2 to DDR."""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.interfaces import L2_ADDRESS_BITS, ArgumentRead, L2Read, flag, instruction_layout
from twinmac.rtl.memory.axi import WriteBurst, WriteWord
from twinmac.rtl.memory.bursts import BurstMaker, SegmentLookup
from twinmac.rtl.memory.lists import ListReader
from twinmac.rtl.memory.ports import DdrWrite
from twinmac.spec.isa import STORE, StoreFlags
from twinmac.spec.layout import LANES, WORD_BYTES

_OFFSET_BITS = 33
_WORD_SHIFT = exact_log2(WORD_BYTES)
_Bytes = data.StructLayout({"first": _WORD_SHIFT, "last": _WORD_SHIFT})
"""The bytes of a word that are written."""


class StoreUnit(Component):
    """Runs one `STORE` at a time, at a word a clock. `done` pulses after DDR's last answer."""

    def __init__(self) -> None:
        super().__init__(
            {
                "instruction": In(stream.Signature(instruction_layout(STORE))),
                "segments": Out(SegmentLookup),
                "arguments": Out(ArgumentRead),
                "read": Out(L2Read),
                "ddr": Out(DdrWrite),
                "done": Out(1),
                "outside": Out(1),
                "refused": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        store: Any = Signal.like(self.instruction.payload, name="op", reset_less=True)
        scalar = flag(store, StoreFlags.scalar)
        last_byte = delay(m, (store.row_bytes - 1)[: len(store.row_bytes)], name="last_byte")
        listed = delay(m, store.list_limit != 0, name="listed")
        is_ragged = delay(m, store.row_bytes[:_WORD_SHIFT].any(), name="is_ragged")
        words = delay(m, last_byte[_WORD_SHIFT:] + 1, name="words")

        m.submodules.walker = walker = Walker((16, 16, 16), (L2_ADDRESS_BITS, _OFFSET_BITS))
        m.submodules.maker = maker = BurstMaker(WORD_BYTES, _OFFSET_BITS + 1 - _WORD_SHIFT)
        m.submodules.bursts = bursts = Fifo(WriteBurst, 16, slack=maker.LATENCY + 3)
        m.submodules.spans = spans = Fifo(_Bytes, 32, slack=3)
        m.submodules.unanswered = unanswered = Level(128)
        m.d.comb += walker.describe(
            (store.planes, store.rows, words),
            (store.src_reg, (store.src_plane, store.src_pitch, 1)),
            (
                store.ddr_offset,
                (store.ddr_plane_bytes, Mux(listed, 0, store.ddr_pitch_bytes), WORD_BYTES),
            ),
        )
        m.submodules.lists = lists = ListReader(_OFFSET_BITS)
        wiring.connect(m, lists.arguments, wiring.flipped(self.arguments))
        m.d.comb += [
            lists.start.eq(walker.job.valid & listed),
            lists.job.repeats.eq(store.planes),
            lists.job.count.eq(store.rows),
            lists.job.stride.eq(store.ddr_pitch_bytes),
            lists.job.at.eq(store.list_at),
            lists.job.limit.eq(store.list_limit),
        ]

        # Addresses: a read of L2, a note of the bytes to write, and a burst now and then.
        has_slack, distances = (
            delay(m, bursts.has_slack & spans.has_slack, name="has_slack"),
            lists.distances,
        )
        may_go, row_ends = has_slack & (distances.valid | ~listed), walker.last[2]
        m.d.sync += maker.segment.eq(self.segments.segment)
        m.d.comb += [
            self.segments.number.eq(store.segment),
            self.read.address.payload.eq(walker.address(0)),
            self.read.address.valid.eq(walker.step.valid & may_go),
            walker.step.ready.eq(self.read.address.ready & may_go),
            distances.ready.eq(self.read.address.ready & has_slack & row_ends),
        ]
        p = Pipeline(m, valid=WithReset(fire(walker.step)), row_ends=row_ends)
        p.clock(
            offset=walker.address(1) + Mux(listed, distances.payload, 0),
            ends=walker.last.all() | row_ends & is_ragged,
        )
        first = p.offset[:_WORD_SHIFT]
        m.d.comb += [
            spans.i.valid.eq(delay(m, p.valid, name="has_span", reset=True)),
            spans.i.payload.first.eq(delay(m, first, name="first_byte")),
            spans.i.payload.last.eq(
                delay(m, Mux(p.row_ends, first | last_byte[:_WORD_SHIFT], -1), name="span_last")
            ),
            maker.valid.eq(p.valid),
            maker.offset.eq(p.offset[_WORD_SHIFT:]),
            maker.ends.eq(p.ends),
            self.outside.eq(maker.outside),
            bursts.i.valid.eq(maker.burst_valid),
            bursts.i.payload.eq(Cat(maker.address, maker.more)),
        ]
        wiring.connect(m, bursts.o, wiring.flipped(self.ddr.bursts))

        # Data. A scalar goes out in every lane, and the strobes pick its place.
        m.submodules.out = out = Fifo(WriteWord, 8, slack=1)
        word, span = self.read.word.payload.data, spans.o.payload
        strobes = Cat((span.first <= byte) & (span.last >= byte) for byte in range(WORD_BYTES))
        m.d.comb += [
            self.read.word.ready.eq(out.has_slack),
            spans.o.ready.eq(fire(self.read.word)),
            out.i.valid.eq(delay(m, fire(self.read.word), name="has_word", reset=True)),
            out.i.payload.data.eq(choose(m, "word", scalar, [word, word[:16].replicate(LANES)])),
            out.i.payload.strobes.eq(delay(m, strobes, name="strobes")),
        ]
        wiring.connect(m, out.o, wiring.flipped(self.ddr.words))

        answers = self.ddr.answers
        m.d.comb += [
            answers.ready.eq(Const(1)),
            unanswered.push.eq(maker.burst_valid),
            unanswered.pop.eq(answers.valid),
        ]
        m.d.sync += [self.refused.eq(answers.valid & answers.payload), self.done.eq(0)]

        prepared = delay(m, fire(self.instruction), 3, name="prepared", reset=True)
        walked = delay(
            m, fire(walker.step) & walker.last.all(), 1 + maker.LATENCY, name="walked", reset=True
        )
        finishing = Signal()
        m.d.comb += walker.job.valid.eq(prepared)
        busy = Signal()
        m.d.comb += self.instruction.ready.eq(~busy)
        with m.If(~busy):
            m.d.sync += [store.eq(self.instruction.payload), busy.eq(self.instruction.valid)]
        with m.If(walked):
            m.d.sync += finishing.eq(1)
        with m.If(finishing & ~unanswered.any & ~spans.o.valid):
            m.d.sync += [finishing.eq(0), busy.eq(0), self.done.eq(1)]
        return m
