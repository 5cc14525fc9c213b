"""One step of the sum over K."""

from typing import Any

from amaranth import Module, Shape, Signal, signed
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.engine.tile_buffer import SUB_SCALE
from twinmac.rtl.interfaces import Word
from twinmac.rtl.primitives.dsp import ADD_LATENCY, MULTIPLY_LATENCY, P_BITS, Mode, dsp
from twinmac.spec.numbers import SUM_BITS

EXPONENT = Word["exponent"].shape
SUM = signed(SUM_BITS)


class ScaledSum(Component):
    """`total = previous + dot · (sub_scale << exponent)`, in one DSP, `latency` clocks on.

    `previous` comes `previous_delay` clocks after the rest, and counts as zero if `first` is high
    beside it.
    """

    latency = 1 + MULTIPLY_LATENCY
    previous_delay = latency - ADD_LATENCY

    def __init__(self, dot: Shape) -> None:
        super().__init__(
            {
                "dot": In(dot),
                "sub_scale": In(SUB_SCALE),
                "exponent": In(EXPONENT),
                "previous": In(SUM),
                "first": In(1),
                "total": Out(SUM),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        total = Signal(P_BITS)
        m.submodules.dsp = dsp(
            Mode.M_PLUS_C,
            a=delay(m, self.sub_scale << self.exponent, name="factor"),
            b=self.dot,
            b_registers=2,
            c=self.previous.as_unsigned(),
            clear_c=self.first,
            p=total,
        )
        m.d.comb += self.total.eq(total)
        return m
