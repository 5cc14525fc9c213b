"""Dispatch: from fetched instructions to each unit's queue, and out of it in dependency order."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.resets import add_with_own_reset
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.control.decode import Decoder, UnitCounts
from twinmac.rtl.control.fetch import Fetch, ProgramPort
from twinmac.rtl.control.loop import ProgramCounter
from twinmac.rtl.control.queue import Queue
from twinmac.rtl.interfaces import INDEX_BITS, ArgumentRead, instruction_layout, of_weights
from twinmac.rtl.matrix.feed import FeedJob, Target
from twinmac.rtl.matrix.unit import MatrixInstruction
from twinmac.rtl.memory.stream import StreamJob
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit
from twinmac.spec.isa import STORE, VECTOR, Opcode
from twinmac.spec.layout import LINE_BYTES
from twinmac.spec.weights import VALUES

_UNIT_SHAPES = {
    "matrix": MatrixInstruction,
    "vector": instruction_layout(VECTOR),
    "store": instruction_layout(STORE),
}


class Dispatcher(Component):
    """An instruction every 25 clocks or so, as long as its queue has room.

    A matrix instruction also gives a job to the weight stream and one to the feed, which both run
    ahead of it. `index` is the instruction in hand, and `malformed` or `unreadable` its fault.
    `complete` rises when all `length` instructions have been dispatched and have finished.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        shapes = {**_UNIT_SHAPES, "stream": StreamJob, "feed": FeedJob}
        super().__init__(
            {
                "program": In(ProgramPort),
                "length": In(INDEX_BITS),
                "arguments": Out(ArgumentRead),
                **{name: Out(stream.Signature(shape)) for name, shape in shapes.items()},
                "done": In(len(Unit)),
                "blocked": Out(len(Unit)),
                "stream_blocked": Out(1),
                "index": Out(INDEX_BITS),
                "malformed": Out(1),
                "unreadable": Out(1),
                "complete": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        add_with_own_reset(m, "decoder", new := Decoder(self.hardware))
        add_with_own_reset(m, "counter", counter := ProgramCounter())
        wiring.connect(m, new.arguments, wiring.flipped(self.arguments))
        m.d.comb += [
            *(it.eq(counter.index) for it in (self.index, self.program.index, new.index)),
            new.bits.eq(self.program.instruction.data),
            new.frame.eq(counter.frame),
            new.repeated.eq(counter.repeated),
            counter.length.eq(self.length),
            counter.loop.eq(new.loop),
            counter.enters.eq(new.is_loop),
        ]

        queues = {name: Queue(shape, len(Unit)) for name, shape in _UNIT_SHAPES.items()}
        queues |= {"stream": Queue(StreamJob, 1), "feed": Queue(FeedJob, 0)}
        for name, queue in queues.items():
            add_with_own_reset(m, f"{name}_queue", queue)
            wiring.connect(m, queue.o, wiring.flipped(getattr(self, name)))

        finished: Any = Signal(UnitCounts)
        for unit, name in zip(Unit, _UNIT_SHAPES, strict=True):
            queue = queues[name]
            m.d.comb += [
                queue.waits.eq(new.waits),
                queue.finished.eq(finished),
                self.blocked[unit].eq(queue.blocked),
                counter.given[unit].eq(queue.i.valid),
            ]
            with m.If(queue.i.valid):
                m.d.sync += new.dispatched[unit].eq(new.dispatched[unit] + 1)
            with m.If(self.done[unit]):
                m.d.sync += finished[unit].eq(finished[unit] + 1)
        m.d.comb += [
            queues["stream"].waits.eq(new.stream_after),
            queues["stream"].finished.eq(finished[Unit.STORE]),
            self.stream_blocked.eq(queues["stream"].blocked),
            queues["matrix"].i.payload.matmul.eq(new.matmul),
            queues["vector"].i.payload.eq(new.vector),
            queues["store"].i.payload.eq(new.store),
        ]
        with m.If(local_copy(m, new.is_load)):
            m.d.comb += queues["matrix"].i.payload.load.eq(new.load)
        self._describe_reads(m, new, queues["stream"].i.payload, queues["feed"].i.payload)

        is_matrix = new.is_matmul | new.is_load
        wanted = dict.fromkeys(("matrix", "stream", "feed"), is_matrix)
        wanted |= {"vector": new.is_vector, "store": new.is_store}
        has_room = delay(m, Cat(queue.i.ready for queue in queues.values()).all(), name="has_room")
        known = Cat(is_matrix, new.is_vector, new.is_store, new.is_loop & counter.may_enter).any()
        error = delay(m, self.program.instruction.error, name="error")
        at_end = delay(m, self.index == self.length, name="at_end", reset=True)

        waiting = Signal(init=1)
        decoded = Signal()
        read = self.program.read
        accepts = decoded & known & ~error & has_room
        m.d.comb += new.start.eq(delay(m, read, Fetch.latency - 1, name="start", reset=True))
        m.d.sync += [
            read.eq(waiting & self.program.present & ~at_end),
            waiting.eq(
                waiting & ~(self.program.present & ~at_end)
                | delay(m, counter.advance, counter.latency, name="advanced", reset=True)
            ),
            decoded.eq(new.done | decoded & ~accepts),
            counter.advance.eq(accepts),
            self.unreadable.eq(decoded & error),
            self.malformed.eq(decoded & ~error & ~known),
            *(queue.i.valid.eq(accepts & wanted[name]) for name, queue in queues.items()),
        ]

        caught_up = Cat(
            delay(m, finished[unit] == new.dispatched[unit], name=f"{unit.name.lower()}_caught_up")
            for unit in Unit
        )
        m.d.sync += self.complete.eq(at_end & caught_up.all())
        return m

    def _describe_reads(self, m: Module, new: Decoder, read: Any, feed: Any) -> None:
        """What a matrix instruction needs from DDR. A `LOAD`'s planes and rows take the places of
        blocks and groups."""
        matmul, load, extent = new.matmul, new.load, read.extent
        m.d.comb += [read.index.eq(self.index), feed.index.eq(self.index), feed.extent.eq(extent)]
        planes = delay(m, load.more_planes + 1, name="planes")
        with m.If(new.is_load):
            m.d.comb += [
                extent.blocks.eq(planes),
                extent.groups.eq(load.rows),
                extent.lines.eq(load.lines),
                read.segment.eq(load.segment),
                read.offset_lines.eq(load.ddr_offset[exact_log2(LINE_BYTES) :]),
                read.block_stride_lines.eq(load.ddr_plane_lines),
                read.group_stride_lines.eq(load.ddr_pitch_lines),
                read.list_at.eq(load.list_at),
                read.list_limit.eq(load.list_limit),
                read.lists_groups.eq(1),
                feed.target.eq(Target.L2),
            ]
        with m.Else():
            m.d.comb += [
                extent.blocks.eq(matmul.blocks),
                extent.groups.eq(matmul.groups),
                extent.lines.eq(of_weights(matmul, lambda form: form.lines)),
                read.segment.eq(matmul.segment),
                read.offset_lines.eq(matmul.ddr_offset[exact_log2(LINE_BYTES) :]),
                read.block_stride_lines.eq(matmul.block_stride_lines),
                read.group_stride_lines.eq(matmul.group_stride_lines),
                read.list_at.eq(matmul.list_at),
                read.list_limit.eq(matmul.list_limit),
                *(it.eq(matmul.weights == VALUES.code) for it in (read.lists_groups, read.paired)),
                feed.target.eq(Mux(matmul.opcode == Opcode.GEMV, Target.GEMV, Target.GEMM)),
                feed.format.eq(of_weights(matmul, lambda form: 1 << form.code)),
            ]
