"""How the weight stream's lines are dealt to the ports."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.spec.layout import STRIPE_LINES

STRIPE_SHIFT = range(STRIPE_LINES.bit_length())
LEAD_LINES = range(512)


class Stripes(Component):
    """Line `i` of a run goes to port `(i >> shift) % ports`, wherever it lies in DDR.

    `port` is that of the present line, which `ends` its stripe or not. `step` moves to the next.
    """

    def __init__(self, ports: int) -> None:
        members = {"shift": In(STRIPE_SHIFT), "step": In(1)}
        super().__init__(members | {"port": Out(range(ports)), "ends": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        left = Signal(range(STRIPE_LINES), reset_less=True)
        fresh = Signal(init=1)
        more = delay(m, ((1 << self.shift) - 1)[: len(left)], name="more")
        m.d.sync += fresh.eq(0)
        with m.If(fresh | self.step & self.ends):
            m.d.sync += [left.eq(more), self.ends.eq(~more[0]), self.port.eq(self.port + ~fresh)]
        with m.Elif(self.step):
            m.d.sync += [left.eq(left - 1), self.ends.eq(left == 1)]
        return m
