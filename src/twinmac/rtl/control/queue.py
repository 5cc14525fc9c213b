"""An instruction queue, which also holds each instruction back until its turn has come."""

from typing import Any

from amaranth import Cat, Module, Signal
from amaranth.lib import data, stream
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import COUNT_BITS
from twinmac.rtl.primitives.ram import BlockRam

DEPTH = 512


class Queue(Component):
    """`DEPTH` entries in block RAM, each with `conditions` counts that it waits for.

    The first entry is offered once every `finished[i]` has reached its `waits[i]`. Its payload is
    steady from two clocks before that. An entry can leave every six clocks.
    """

    def __init__(self, shape: Any, conditions: int) -> None:
        counts = data.ArrayLayout(COUNT_BITS, conditions)
        self.entry = data.StructLayout({"payload": shape, "waits": counts})
        super().__init__(
            {
                "i": In(stream.Signature(shape)),
                "waits": In(counts),
                "o": Out(stream.Signature(shape)),
                "finished": In(counts),
                "blocked": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.ram = ram = BlockRam(self.entry, DEPTH)
        m.submodules.level = level = Level(DEPTH)
        first = ram.read_data
        has_first = Signal()
        m.d.comb += [
            self.i.ready.eq(level.room),
            ram.write_enable.eq(fire(self.i)),
            ram.write_data.eq(Cat(self.i.payload, self.waits)),
            ram.read_enable.eq(level.any & ~has_first),
            level.push.eq(ram.write_enable),
            level.pop.eq(ram.read_enable),
            self.o.payload.eq(first.payload),
        ]
        with m.If(ram.write_enable):
            m.d.sync += ram.write_address.eq(ram.write_address + 1)
        with m.If(ram.read_enable):
            m.d.sync += [ram.read_address.eq(ram.read_address + 1), has_first.eq(1)]

        pairs = zip(self.finished, first.waits, strict=True)
        met = Cat(
            delay(m, finished >= wait, name=f"met_{n}") for n, (finished, wait) in enumerate(pairs)
        ).all()
        waiting = Signal()
        with m.If(delay(m, ram.read_enable, ram.latency, name="fetched", reset=True)):
            m.d.sync += waiting.eq(1)
        with m.If(waiting):
            m.d.sync += [waiting.eq(~met), self.o.valid.eq(met), self.blocked.eq(~met)]
        with m.If(fire(self.o)):
            m.d.sync += [self.o.valid.eq(0), has_first.eq(0)]
        return m
