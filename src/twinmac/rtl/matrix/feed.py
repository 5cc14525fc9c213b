"""The feed: hands the weight buffer's lines to the instruction that they were read for."""

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal
from amaranth.lib import data, enum, stream
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import INDEX_BITS, LINE_BITS, Faulting
from twinmac.rtl.matrix.unpacker import Unpacker
from twinmac.rtl.matrix.widener import Widener
from twinmac.rtl.memory.stream import Extent, extent_walker
from twinmac.rtl.memory.weight_buffer import CheckedLine
from twinmac.rtl.primitives.clock_gate import add_idling
from twinmac.spec.weights import WEIGHT_FORMATS


class Target(enum.IntEnum, shape=2):
    GEMM = 0
    GEMV = 1
    L2 = 2


FeedJob = data.StructLayout(
    {"extent": Extent, "target": Target, "format": len(WEIGHT_FORMATS), "index": INDEX_BITS}
)
"""`format` has a bit for each code, and none for a `LOAD`."""


class Feed(Component):
    """A line a clock, in order, with every other format turned into tiles on the way.

    It needs nothing from L2, so it runs ahead of the instructions as far as the engines' tile
    buffers let it. A line that DDR answered with an error is a fault of its instruction.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "job": In(stream.Signature(FeedJob)),
                "lines": In(stream.Signature(CheckedLine)),
                "targets": Out(stream.Signature(LINE_BITS)).array(len(Target)),
                "fault": Out(Faulting),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        job: Any = Signal.like(self.job.payload, reset_less=True)
        m.submodules.walker = walker = extent_walker()
        unpackers = {"unpacker": Unpacker(), "widener": Widener()}
        slack = max(it.LATENCY for it in unpackers.values()) + 2
        layout = data.StructLayout({"line": LINE_BITS, "target": Target})
        m.submodules.out = out = Fifo(layout, 16, slack)

        # A bit for each unpacker, and none for lines that pass as they are.
        new = self.job.payload
        busy = Signal()
        way = Signal(len(unpackers))
        new_way = Cat(
            Cat(new.format[form.code] for form in it.FORMATS).any() for it in unpackers.values()
        )
        m.d.comb += [
            *walker.describe((new.extent.blocks, new.extent.groups, new.extent.lines)),
            walker.job.valid.eq(fire(self.job)),
            self.job.ready.eq(~busy),
        ]
        drained = (Cat(it.idle for it in unpackers.values()) | ~way).all()
        with m.If(~busy):
            m.d.sync += [job.eq(new), way.eq(Mux(self.job.valid, new_way, 0))]
            m.d.sync += busy.eq(self.job.valid)
        with m.Elif(~walker.step.valid & drained):
            m.d.sync += busy.eq(0)

        offered = self.lines.valid & walker.step.valid
        taken, valid = out.has_slack, offered & out.has_slack
        for chosen, (name, unit) in zip(way, unpackers.items(), strict=True):
            add_idling(m, platform, name, unit, chosen)
            m.d.comb += [
                unit.units.valid.eq(offered & chosen),
                unit.units.payload.eq(self.lines.payload.data),
                unit.format.eq(job.format),
                unit.room.eq(out.has_slack),
            ]
            taken = Mux(chosen, unit.units.ready, taken)
            valid = Mux(chosen, unit.tiles.valid, valid)
        m.d.comb += [
            self.lines.ready.eq(walker.step.valid & taken),
            walker.step.ready.eq(self.lines.valid & taken),
            self.fault.index.eq(job.index),
        ]
        m.d.sync += self.fault.valid.eq(offered & self.lines.payload.error)

        sources = [self.lines.payload.data, *(it.tiles.payload for it in unpackers.values())]
        line = choose(m, "line", Mux(busy, way, new_way), sources)
        m.d.comb += [
            out.i.valid.eq(delay(m, valid, name="gives", reset=True)),
            out.i.payload.line.eq(line),
            out.i.payload.target.eq(delay(m, job.target, name="target")),
            out.o.ready.eq(Array(port.ready for port in self.targets)[out.o.payload.target]),
        ]
        for target, port in zip(Target, self.targets, strict=True):
            m.d.comb += [
                port.valid.eq(out.o.valid & (out.o.payload.target == target)),
                port.payload.eq(out.o.payload.line),
            ]
        return m
