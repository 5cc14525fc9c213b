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
from twinmac.rtl.control.decode import ArgumentLookup, Decoder, UnitCounts
from twinmac.rtl.control.queue import Queue
from twinmac.rtl.interfaces import INDEX_BITS, instruction_layout, of_weights
from twinmac.rtl.matrix.feed import FeedJob, Target
from twinmac.rtl.matrix.unit import MatrixInstruction
from twinmac.rtl.memory.stream import StreamJob
from twinmac.rtl.memory.weight_buffer import CheckedLine
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit
from twinmac.spec.isa import STORE, VECTOR, Opcode
from twinmac.spec.layout import LINE_BYTES
from twinmac.spec.weights import INT4

_UNIT_SHAPES = {
    "matrix": MatrixInstruction,
    "vector": instruction_layout(VECTOR),
    "store": instruction_layout(STORE),
}


class Dispatcher(Component):
    """An instruction every ten clocks or so, as long as its queue has room.

    A matrix instruction also gives a job to the weight stream and one to the feed, which both run
    ahead of it. `index` is the instruction in hand, and `malformed` or `unreadable` its fault.
    `complete` rises when `length` instructions have been dispatched and have finished.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        shapes = {**_UNIT_SHAPES, "stream": StreamJob, "feed": FeedJob}
        super().__init__(
            {
                "instructions": In(stream.Signature(CheckedLine)),
                "length": In(INDEX_BITS),
                "arguments": Out(ArgumentLookup).array(4),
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
        m.submodules.decoder = new = Decoder(self.hardware)
        for inner, outer in zip(new.arguments, self.arguments, strict=True):
            wiring.connect(m, inner, wiring.flipped(outer))
        m.d.comb += [new.bits.eq(self.instructions.payload.data), new.index.eq(self.index)]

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
        has_room = delay(m, Cat(queue.i.ready for queue in queues.values()).all())
        known = Cat(is_matrix, new.is_vector, new.is_store).any()
        error = delay(m, self.instructions.payload.error)
        at_end = delay(m, self.index == self.length, reset=True)

        age, takes = Signal(range(new.LATENCY + 1)), self.instructions.ready
        decoded = age == new.LATENCY
        accepts = decoded & known & ~error & has_room & ~at_end
        m.d.sync += [
            takes.eq(accepts),
            self.unreadable.eq(decoded & ~at_end & error),
            self.malformed.eq(decoded & ~at_end & ~error & ~known),
            *(queue.i.valid.eq(accepts & wanted[name]) for name, queue in queues.items()),
        ]
        with m.If(accepts | takes | ~self.instructions.valid):
            m.d.sync += age.eq(0)
        with m.Elif(~decoded):
            m.d.sync += age.eq(age + 1)
        with m.If(takes):
            m.d.sync += self.index.eq(self.index + 1)

        caught_up = Cat(delay(m, finished[unit] == new.dispatched[unit]) for unit in Unit)
        m.d.sync += self.complete.eq(at_end & caught_up.all())
        return m

    def _describe_reads(self, m: Module, new: Decoder, read: Any, feed: Any) -> None:
        """What a matrix instruction needs from DDR. A `LOAD`'s rows take the place of blocks."""
        matmul, load, extent = new.matmul, new.load, read.extent
        m.d.comb += [read.index.eq(self.index), feed.index.eq(self.index), feed.extent.eq(extent)]
        with m.If(new.is_load):
            m.d.comb += [
                extent.blocks.eq(load.rows),
                extent.groups.eq(1),
                extent.lines.eq(load.lines),
                read.segment.eq(load.segment),
                read.offset_lines.eq(load.ddr_offset[exact_log2(LINE_BYTES) :]),
                read.block_stride_lines.eq(load.ddr_pitch_lines),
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
                feed.target.eq(Mux(matmul.opcode == Opcode.GEMV, Target.GEMV, Target.GEMM)),
                feed.packed.eq(matmul.weights != INT4.code),
                feed.format.eq(of_weights(matmul, lambda form: 1 << form.code)),
            ]
