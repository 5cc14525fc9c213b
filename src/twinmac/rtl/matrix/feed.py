"""The feed: hands the weight buffer's lines to the instruction that they were read for."""

from typing import Any

from amaranth import Array, Module, Mux, Signal
from amaranth.lib import data, enum, stream
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import INDEX_BITS, LINE_BITS, Faulting
from twinmac.rtl.matrix.unpacker import FORMAT_BITS, Unpacker
from twinmac.rtl.memory.stream import Extent, extent_walker
from twinmac.rtl.memory.weight_buffer import CheckedLine
from twinmac.rtl.primitives.clock_gate import add_gated


class Target(enum.IntEnum, shape=2):
    GEMM = 0
    GEMV = 1
    L2 = 2


FeedJob = data.StructLayout(
    {"extent": Extent, "target": Target, "packed": 1, "format": FORMAT_BITS, "index": INDEX_BITS}
)


class Feed(Component):
    """A line a clock, in order, with every `packed` format turned into tiles on the way.

    It needs nothing from L2, so it runs ahead of the instructions as far as the engines' tile
    buffers let it. A line that DDR answered with an error is a fault of its instruction.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(stream.Signature(FeedJob)),
                "lines": In(stream.Signature(CheckedLine)),
                "targets": Out(stream.Signature(LINE_BITS)).array(len(Target)),
                "clearing": In(1),
                "fault": Out(Faulting),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        job: Any = Signal.like(self.job.payload, reset_less=True)
        unpacker, unpacking = Unpacker(), Signal()
        awake = add_gated(m, "unpacker", unpacker, unpacking, self.clearing)
        m.submodules.walker = walker = extent_walker()
        m.submodules.out = out = Fifo(
            data.StructLayout({"line": LINE_BITS, "target": Target}), 16, unpacker.LATENCY + 2
        )

        extent, busy = self.job.payload.extent, Signal()
        m.d.comb += [
            *walker.describe((extent.blocks, extent.groups, extent.lines)),
            walker.job.valid.eq(fire(self.job)),
            self.job.ready.eq(~busy),
            unpacking.eq(busy & job.packed),
        ]
        with m.If(~busy):
            m.d.sync += [job.eq(self.job.payload), busy.eq(self.job.valid)]
        with m.Elif(~walker.step.valid & (unpacker.idle | ~job.packed)):
            m.d.sync += busy.eq(0)

        offered = self.lines.valid & walker.step.valid
        taken = Mux(job.packed, unpacker.units.ready, out.has_slack)
        m.d.comb += [
            self.lines.ready.eq(walker.step.valid & taken),
            walker.step.ready.eq(self.lines.valid & taken),
            unpacker.units.valid.eq(offered & job.packed & awake),
            unpacker.units.payload.eq(self.lines.payload.data),
            unpacker.format.eq(job.format),
            unpacker.room.eq(out.has_slack),
            self.fault.index.eq(job.index),
        ]
        m.d.sync += self.fault.valid.eq(offered & self.lines.payload.error)

        valid = Mux(job.packed, unpacker.tiles.valid, offered & out.has_slack)
        packed_next = Mux(busy, job.packed, self.job.payload.packed)
        line = choose(m, "line", packed_next, [self.lines.payload.data, unpacker.tiles.payload])
        m.d.comb += [
            out.i.valid.eq(delay(m, valid, reset=True)),
            out.i.payload.line.eq(line),
            out.i.payload.target.eq(delay(m, job.target)),
            out.o.ready.eq(Array(port.ready for port in self.targets)[out.o.payload.target]),
        ]
        for target, port in zip(Target, self.targets, strict=True):
            m.d.comb += [
                port.valid.eq(out.o.valid & (out.o.payload.target == target)),
                port.payload.eq(out.o.payload.line),
            ]
        return m
