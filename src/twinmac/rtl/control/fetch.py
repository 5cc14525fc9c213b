"""Instruction fetch."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.interfaces import INDEX_BITS
from twinmac.rtl.memory.axi import LINE_ADDRESS_BITS, ReadBurst
from twinmac.rtl.memory.weight_buffer import CheckedLine
from twinmac.rtl.primitives.ram import BlockRam
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.isa import MAX_BODY
from twinmac.spec.layout import BURST_BYTES

_PER_BURST = BURST_BYTES // INSTRUCTION_BYTES
AHEAD = 32
_KEPT = 512
assert MAX_BODY + AHEAD + _PER_BURST <= _KEPT

ProgramPort = wiring.Signature(
    {"index": In(INDEX_BITS), "present": Out(1), "read": In(1), "instruction": Out(CheckedLine)}
)


class Fetch(Component):
    """Reads the program in whole bursts, which it slips in among the weight stream's on one port.

    An instruction is one line. The last burst may bring up to three lines too many. A ring of block
    RAM holds those up to `AHEAD` of `index`, and enough before it to run any loop again.
    `present` is a clock behind `index`, and `instruction` comes `latency` after `read`.
    """

    latency = 2

    def __init__(self) -> None:
        super().__init__(
            {
                "address_lines": In(LINE_ADDRESS_BITS),
                "length": In(INDEX_BITS),
                "weight_bursts": In(stream.Signature(ReadBurst)),
                "bursts": Out(stream.Signature(ReadBurst)),
                "fetched": In(stream.Signature(CheckedLine, always_ready=True)),
                "program": Out(ProgramPort),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, program = Module(), self.program
        m.submodules.ring = ring = BlockRam(CheckedLine, _KEPT)
        arrived = Signal(INDEX_BITS + 1)
        with m.If(self.fetched.valid):
            m.d.sync += arrived.eq(arrived + 1)
        m.d.sync += program.present.eq(program.index < arrived)
        m.d.comb += [
            ring.write_enable.eq(self.fetched.valid),
            ring.write_address.eq(arrived),
            ring.write_data.eq(self.fetched.payload),
            ring.read_enable.eq(program.read),
            ring.read_address.eq(program.index),
            program.instruction.eq(ring.read_data),
        ]

        asked = Signal(INDEX_BITS + 1)
        asking = Signal()
        limit = delay(m, program.index + (AHEAD - _PER_BURST), name="limit")
        address = delay(m, self.address_lines + asked, name="address")
        has_more = delay(m, (asked < self.length) & (asked <= limit), name="has_more", reset=True)
        sent = asking & self.bursts.ready
        just_sent = delay(m, sent, name="just_sent", reset=True)
        with m.If(sent):
            m.d.sync += [asked.eq(asked + _PER_BURST), asking.eq(0)]
        with m.Elif(has_more & ~just_sent):
            m.d.sync += asking.eq(1)

        m.d.comb += [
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
