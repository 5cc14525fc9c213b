"""From a list in the argument registers to distances in DDR."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.blocks.streams import fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.interfaces import ArgumentRead
from twinmac.rtl.primitives.dsp import Multiplier
from twinmac.spec.instruction import ARGUMENTS

ListJob = data.StructLayout(
    {"repeats": 16, "count": 16, "at": range(ARGUMENTS), "limit": 16, "stride": 16, "paired": 1}
)
"""`count` indices, `repeats` times over. Where they are `paired`, an entry gives two."""


class ListReader(Component):
    """Gives each index times the stride, one a clock. Start it only when the last has been taken.

    A distance that does not fit `bits`, or whose entry is not below the limit, becomes the greatest
    that there is. No segment is so long, so the burst maker refuses it.
    """

    def __init__(self, bits: int) -> None:
        super().__init__(
            {
                "job": In(ListJob),
                "start": In(1),
                "arguments": Out(ArgumentRead),
                "distances": Out(stream.Signature(bits)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, number, value = Module(), self.arguments.number, self.arguments.value
        job: Any = Signal.like(self.job, reset_less=True)
        with m.If(self.start):
            m.d.sync += job.eq(self.job)

        # Half-entries are counted, so that a pair asks for its entry twice.
        m.submodules.walker = walker = Walker((16, 16), (len(number.payload) + 1,))
        m.submodules.halves = halves = Fifo(1, 32)
        halfway = (Cat(0, job.at), (0, Mux(job.paired, 1, 2)))
        m.d.sync += walker.job.valid.eq(self.start)
        m.d.comb += [
            *walker.describe((job.repeats, job.count), halfway),
            number.valid.eq(walker.step.valid),
            number.payload.eq(walker.address()[1:]),
            walker.step.ready.eq(number.ready),
            halves.i.valid.eq(fire(number)),
            halves.i.payload.eq(walker.address()[0]),
            halves.o.ready.eq(fire(value)),
        ]

        bits, entry_bits = len(self.distances.payload), len(job.limit)
        m.submodules.out = out = Fifo(bits, 16, slack=Multiplier.latency + 3)
        wiring.connect(m, out.o, wiring.flipped(self.distances))
        m.d.comb += value.ready.eq(out.has_slack)
        p = Pipeline(m)
        p.clock(valid=WithReset(fire(value)), entry=value.payload, half=halves.o.payload)
        index = Mux(job.paired, Cat(p.half, p.entry[:entry_bits]), p.entry[:entry_bits])
        p.clock(index=index, is_outside=p.entry >= job.limit)
        p.through(Multiplier(len(index), len(job.stride)), "distance", a=p.index, b=job.stride)
        p.clock(distance=Mux(p.is_outside | p.distance[bits:].any(), -1, p.distance)[:bits])
        m.d.comb += [out.i.valid.eq(p.valid), out.i.payload.eq(p.distance)]
        return m
