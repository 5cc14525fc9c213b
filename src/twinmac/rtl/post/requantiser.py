"""From a BF16 result to INT8, through the Scaler."""

from typing import Any

from amaranth import Module, signed
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks import bf16
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline
from twinmac.rtl.blocks.rounding import RoundSaturate
from twinmac.rtl.blocks.scaler import Scaler, ScalerConfig
from twinmac.rtl.blocks.streams import delay
from twinmac.spec import numbers

_SCALER = ScalerConfig(
    input_bits=numbers.REQUANT_INPUT_BITS,
    s_bits=numbers.REQUANT_S_BITS,
    s_fraction_bits=numbers.REQUANT_S_FRACTION_BITS,
    r_bits=numbers.REQUANT_R_BITS,
    r_fraction_bits=numbers.REQUANT_R_FRACTION_BITS,
    live=True,
    low=-128,
    high=127,
)


class Requantiser(Component):
    """`o` is the Scaler's result for `y · 2^shift`, rounded and saturated to its input.

    One value a clock. `shift`, `s` and `r` are held while values are in flight.
    """

    def __init__(self) -> None:
        self._scaler = Scaler(_SCALER)
        self.latency = bf16.Align.latency + RoundSaturate.latency + self._scaler.latency
        super().__init__(
            {
                "y": In(bf16.BITS),
                "shift": In(signed(8)),
                "s": In(signed(_SCALER.s_bits)),
                "r": In(signed(_SCALER.r_bits)),
                "o": Out(signed(8)),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        p = Pipeline(m)
        # Aligning cuts bits off only below one half, which rounds to zero either way.
        fraction_bits = bf16.MANTISSA_BITS
        unshifted = bf16.BIAS + numbers.ALIGN_FRACTION_BITS - fraction_bits
        e = delay(m, (unshifted - self.shift)[:9], name="e")
        p.through(bf16.Align(len(e)), "aligned", x=self.y, e=e)
        limit = 1 << _SCALER.input_bits - 1
        p.through(RoundSaturate(len(p.aligned), fraction_bits, -limit, limit - 1), "x", i=p.aligned)

        m.submodules.scaler = scaler = self._scaler
        m.d.comb += [scaler.data_in.eq(p.x), scaler.s.eq(self.s), scaler.r.eq(self.r)]
        p.wait(scaler.latency)
        p.finish(self.latency, (self.o, scaler.data_out))
        return m
