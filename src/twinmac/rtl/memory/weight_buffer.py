"""The weight buffer: a ring in URAM for each port, read in the stream's order."""

from typing import Any

from amaranth import Array, Cat, Module, Signal, Value
from amaranth.lib import data, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import LINE_BITS
from twinmac.rtl.memory.ports import Line
from twinmac.rtl.memory.stripes import STRIPE_SHIFT, Stripes
from twinmac.rtl.primitives.ram import UltraRam
from twinmac.spec.config import MemoryConfig

CheckedLine = data.StructLayout({"data": LINE_BITS, "error": 1})
"""A line, and whether DDR answered it with an error."""


class WeightBuffer(Component):
    """Takes a line a clock from the ports in turn, and gives a line a clock in order.

    The stream has reserved each line's place, so the ports never wait for room. Instructions come
    by the same way, and leave through `fetched`, which cannot stall either. `landed` pulses
    for each other line, by port.
    """

    def __init__(self, config: MemoryConfig) -> None:
        self.config = config
        super().__init__(
            {
                "ports": In(stream.Signature(Line)).array(config.ports),
                "lines": Out(stream.Signature(CheckedLine)),
                "fetched": Out(stream.Signature(CheckedLine, always_ready=True)),
                "stripe_shift": In(STRIPE_SHIFT),
                "arrived": Out(1),
                "landed": Out(config.ports),
                "freed": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        depth, ports = self.config.weight_buffer_lines, self.config.ports
        port_bits = exact_log2(ports)
        m.submodules.ring = ring = UltraRam(CheckedLine, depth)
        m.submodules.out = out = Fifo(CheckedLine, 16, slack=ring.latency + 1)
        wiring.connect(m, out.o, wiring.flipped(self.lines))

        turn = Signal(port_bits)
        line: Any = Signal(Line)
        m.d.sync += [turn.eq(turn + 1), self.arrived.eq(Cat(map(fire, self.ports)).any())]
        for number, port in enumerate(self.ports):
            m.d.comb += port.ready.eq(turn == number)
        offered = [Value.cast(port.payload) for port in self.ports]
        m.d.comb += line.eq(choose(m, "line", Cat((turn + 1)[:port_bits], 0), offered))
        source = delay(m, turn, name="source")

        m.submodules.stripes = stripes = Stripes(ports)
        pops, tails, heads = [], [], []
        for number in range(ports):
            m.submodules[f"level_{number}"] = level = Level(depth // ports)
            tail, head = (
                Signal(range(depth // ports), name=f"{it}_{number}") for it in ("tail", "head")
            )
            written = ring.write_enable & (source == number)
            with m.If(written):
                m.d.sync += tail.eq(tail + 1)
            with m.If(level.pop):
                m.d.sync += head.eq(head + 1)
            m.d.sync += self.landed[number].eq(written)
            m.d.comb += [
                level.push.eq(self.landed[number]),
                level.pop.eq(out.has_slack & level.any & (stripes.port == number)),
            ]
            pops, tails, heads = [*pops, level.pop], [*tails, tail], [*heads, head]

        m.d.sync += self.freed.eq(stripes.step)
        m.d.comb += [
            stripes.shift.eq(self.stripe_shift),
            stripes.step.eq(Cat(pops).any()),
            self.fetched.valid.eq(self.arrived & line.is_fetch),
            self.fetched.payload.eq(Cat(line.data, line.error)),
            ring.write_enable.eq(self.arrived & ~line.is_fetch),
            ring.write_address.eq(Cat(Array(tails)[source], source)),
            ring.write_data.eq(delay(m, self.fetched.payload, ring.data_lag, name="to_write")),
            ring.read_enable.eq(self.freed),
            ring.read_address.eq(
                delay(m, Cat(Array(heads)[stripes.port], stripes.port), name="read_address")
            ),
            out.i.valid.eq(delay(m, self.freed, ring.latency, name="has_read", reset=True)),
            out.i.payload.eq(ring.read_data),
        ]
        return m
