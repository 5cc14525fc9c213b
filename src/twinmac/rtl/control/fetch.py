"""Instruction fetch."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.fifo import Fifo, Level
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import INDEX_BITS
from twinmac.rtl.memory.axi import LINE_ADDRESS_BITS, ReadBurst
from twinmac.rtl.memory.weight_buffer import CheckedLine
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.layout import BURST_BYTES

_PER_BURST = BURST_BYTES // INSTRUCTION_BYTES
_BUFFERED = 32


class Fetch(Component):
    """Reads the program in whole bursts, which it slips in among the weight stream's on one port.

    An instruction is one line. The last burst may bring up to three lines too many.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "address_lines": In(LINE_ADDRESS_BITS),
                "length": In(INDEX_BITS),
                "weight_bursts": In(stream.Signature(ReadBurst)),
                "bursts": Out(stream.Signature(ReadBurst)),
                "fetched": In(stream.Signature(CheckedLine, always_ready=True)),
                "instructions": Out(stream.Signature(CheckedLine)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.buffer = buffer = Fifo(CheckedLine, _BUFFERED)
        m.submodules.reserved = reserved = Level(_BUFFERED // _PER_BURST)
        wiring.connect(m, buffer.o, wiring.flipped(self.instructions))
        given = Signal(exact_log2(_PER_BURST))
        with m.If(fire(buffer.o)):
            m.d.sync += given.eq(given + 1)
        m.d.sync += reserved.pop.eq(fire(buffer.o) & given.all())

        asked, asking = Signal(INDEX_BITS + 1), Signal()
        address = delay(m, self.address_lines + asked)
        has_more = delay(m, asked < self.length, reset=True)
        sent = asking & self.bursts.ready
        just_sent = delay(m, sent, reset=True)
        with m.If(sent):
            m.d.sync += [asked.eq(asked + _PER_BURST), asking.eq(0)]
        with m.Elif(has_more & reserved.room & ~just_sent):
            m.d.sync += asking.eq(1)

        m.d.comb += [
            buffer.i.valid.eq(self.fetched.valid),
            buffer.i.payload.eq(self.fetched.payload),
            reserved.push.eq(sent),
            self.bursts.valid.eq(asking | self.weight_bursts.valid),
            self.bursts.payload.eq(self.weight_bursts.payload),
            self.weight_bursts.ready.eq(self.bursts.ready & ~asking),
        ]
        with m.If(asking):
            m.d.comb += [
                self.bursts.payload.address.eq(address),
                self.bursts.payload.more.eq(_PER_BURST - 1),
                self.bursts.payload.is_fetch.eq(1),
            ]
        return m
