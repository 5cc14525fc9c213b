"""The argument registers, which hold dynamic fields' terms, descriptors and lists."""

from typing import Any

from amaranth import Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import ARGUMENT_BITS, ArgumentRead
from twinmac.rtl.memory.l2 import BankArbiter
from twinmac.rtl.primitives.rom import BlockRom, crossing_ram
from twinmac.spec.instruction import ARGUMENTS

READS_IN_FLIGHT = 16

ArgumentWrite = wiring.Signature(
    {
        "enable": Out(1),
        "number": Out(range(ARGUMENTS)),
        "value": Out(ARGUMENT_BITS),
        "last": Out(range(ARGUMENTS)),
    }
)
"""In the AXI clock, and still during a run."""


class Arguments(Component):
    """Block RAM with one read a clock, for which earlier ports come first.

    Register 0 and those after `last` read as zero, so the host never has to clear any.
    """

    def __init__(self, ports: int) -> None:
        super().__init__({"write": In(ArgumentWrite), "reads": In(ArgumentRead).array(ports)})

    def elaborate(self, platform: Any) -> Module:
        m, write = Module(), self.write
        m.submodules.arbiter = arbiter = BankArbiter(len(self.reads), banks=1)
        number = arbiter.row[0][: len(write.number)]
        stored = crossing_ram(m, "axi", write.enable, write.number, write.value, number)
        counts = delay(
            m, number.any() & (number <= delay(m, write.last)), BlockRom.latency, name="counts"
        )
        value = delay(m, Mux(counts, stored, 0), name="value")

        for index, (port, asking) in enumerate(zip(self.reads, arbiter.addresses, strict=True)):
            m.submodules[f"numbers_{index}"] = numbers = Fifo(len(number), READS_IN_FLIGHT)
            m.submodules[f"values_{index}"] = values = Fifo(ARGUMENT_BITS, READS_IN_FLIGHT)
            m.submodules[f"credits_{index}"] = in_flight = Level(READS_IN_FLIGHT)
            wiring.connect(m, values.o, wiring.flipped(port.value))
            m.d.sync += in_flight.pop.eq(fire(port.value))
            m.d.comb += [
                port.number.ready.eq(in_flight.room),
                in_flight.push.eq(fire(port.number)),
                numbers.i.valid.eq(fire(port.number)),
                numbers.i.payload.eq(port.number.payload),
                asking.valid.eq(numbers.o.valid),
                asking.payload.eq(numbers.o.payload),
                numbers.o.ready.eq(asking.ready),
                values.i.valid.eq(
                    delay(
                        m,
                        arbiter.granted[index],
                        2 + BlockRom.latency,
                        name=f"answered_{index}",
                        reset=True,
                    )
                ),
                values.i.payload.eq(value),
            ]
        return m
