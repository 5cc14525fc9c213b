"""The back half of `LOAD`: from the weight stream into L2."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import stream
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.choice import capture, choose
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.blocks.walker import Walker
from twinmac.rtl.interfaces import (
    L2_ADDRESS_BITS,
    LINE_BITS,
    WORD_BITS,
    L2Write,
    instruction_layout,
)
from twinmac.spec.isa import LOAD


class Loader(Component):
    """Writes a word a clock. Give it the next instruction, a clock old, only after `done`."""

    def __init__(self) -> None:
        super().__init__(
            {
                "instruction": In(stream.Signature(instruction_layout(LOAD), always_ready=True)),
                "lines": In(stream.Signature(LINE_BITS)),
                "write": Out(L2Write),
                "starved": Out(1),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        load = self.instruction.payload
        upper = Signal()
        line = Signal(LINE_BITS, reset_less=True)
        full = Signal()
        may_write = Signal()
        m.submodules.walker = walker = Walker((16, 16, 16), (L2_ADDRESS_BITS,))
        upper_next = upper ^ fire(walker.step)
        full_next = fire(self.lines) | full & ~(upper & may_write)
        ready_next = ~full_next | upper_next & self.write.room
        capture(m, "ready", ready_next, line, self.lines.payload)
        halves = [line[:WORD_BITS], line[WORD_BITS:]]
        m.d.sync += [upper.eq(upper_next), full.eq(full_next), may_write.eq(self.write.room)]
        m.d.sync += self.lines.ready.eq(ready_next)
        m.d.comb += [
            *walker.describe(
                (delay(m, load.more_planes + 1, name="planes"), load.rows, load.lines << 1),
                (load.dest_reg, (load.dest_plane, load.dest_pitch, 1)),
            ),
            walker.job.valid.eq(self.instruction.valid),
            walker.step.ready.eq(full & may_write),
            self.write.valid.eq(delay(m, fire(walker.step), name="writes", reset=True)),
            self.write.address.eq(delay(m, walker.address(), name="address")),
            self.write.word.data.eq(choose(m, "word", upper_next, halves)),
        ]

        finishing = Signal()
        m.d.sync += [
            self.starved.eq(walker.step.valid & ~full),
            self.done.eq(finishing & self.write.idle),
        ]
        with m.If(delay(m, fire(walker.step) & walker.last.all(), name="walked", reset=True)):
            m.d.sync += finishing.eq(1)
        with m.Elif(self.write.idle):
            m.d.sync += finishing.eq(0)
        return m
