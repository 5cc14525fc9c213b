"""Which instruction comes next."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.control.decode import UnitCounts
from twinmac.rtl.interfaces import INDEX_BITS, instruction_layout
from twinmac.spec.instruction import ARGUMENTS, Unit
from twinmac.spec.isa import LOOP, MAX_BODY


class ProgramCounter(Component):
    """`index` moves on, or back to the start of a body, `latency` clocks after `advance`.

    With `advance` comes `enters` if the instruction was `loop`, and `given` for any unit that it
    went to. `may_enter` says whether `loop` could begin here.
    """

    latency = 2

    def __init__(self) -> None:
        super().__init__(
            {
                "length": In(INDEX_BITS),
                "loop": In(instruction_layout(LOOP)),
                **dict.fromkeys(("advance", "enters"), In(1)),
                "given": In(len(Unit)),
                "may_enter": Out(1),
                "index": Out(INDEX_BITS),
                "frame": Out(range(ARGUMENTS)),
                "repeated": Out(UnitCounts),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m, new = Module(), self.loop
        loop: Any = Signal.like(new, reset_less=True)
        inside = Signal()
        is_first = Signal()
        last = Signal(INDEX_BITS, reset_less=True)
        new_last = delay(m, self.index + new.body, name="new_last")
        m.d.sync += self.may_enter.eq(~inside & (new_last < self.length))

        in_body = [Signal(range(MAX_BODY + 1), name=f"{it.name.lower()}_in_body") for it in Unit]
        with m.If(self.advance & self.enters):
            m.d.sync += [loop.eq(new), last.eq(new_last), self.frame.eq(new.frame)]
            m.d.sync += [inside.eq(1), is_first.eq(1), *(count.eq(0) for count in in_body)]
        for count, given in zip(in_body, self.given, strict=True):
            with m.If(given & is_first):
                m.d.sync += count.eq(count + 1)

        ends_round = delay(m, inside & (self.index == last), name="ends_round", reset=True)
        has_more = delay(m, loop.rounds != 1, name="has_more")
        with m.If(delay(m, self.advance, reset=True)):
            m.d.sync += self.index.eq(self.index + 1)
            with m.If(ends_round):
                m.d.sync += [inside.eq(has_more), is_first.eq(0), self.frame.eq(0)]
            with m.If(ends_round & has_more):
                m.d.sync += [
                    self.index.eq(loop.index + 1),
                    loop.rounds.eq(loop.rounds - 1),
                    self.frame.eq(self.frame + loop.frame_step),
                    *(it.eq(it + count) for it, count in zip(self.repeated, in_body, strict=True)),
                ]
        return m
