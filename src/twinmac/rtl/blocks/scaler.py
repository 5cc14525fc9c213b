"""The Scaler: two fixed-point scales, each followed by a rounding, and a clamp."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from amaranth import Array, Const, Module, signed
from amaranth.lib.wiring import In, Out

from twinmac.errors import require_range
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline, WithReset
from twinmac.rtl.blocks.rounding import RoundSaturate, shape_of
from twinmac.rtl.primitives.dsp import A_BITS, B_BITS, Multiplier

_TABLE_BITS = 6
"""So many bits times a constant are one level of LUTs."""


def _signed_bits(*values: int) -> int:
    return max(Const(min(value, ~value)).shape().width for value in values)


def _signed_range(bits: int) -> tuple[int, int]:
    return -(1 << bits - 1), (1 << bits - 1) - 1


@dataclass(frozen=True)
class ScalerConfig:
    """Word lengths count the sign. `s` and `r` are integers with their `*_fraction_bits`.

    With `live`, the scales are input ports and the fields `s` and `r` are ignored.
    """

    input_bits: int = 16
    s_bits: int = 18
    s_fraction_bits: int = 12
    r_bits: int = 21
    r_fraction_bits: int = 20
    s: int = 65551
    r: int = 0xFF69B
    live: bool = False
    low: int = 0
    high: int = 65535

    def __post_init__(self) -> None:
        for name in ("s", "r"):
            bits, fraction = getattr(self, f"{name}_bits"), f"{name}_fraction_bits"
            require_range(f"{name}_bits", bits, 2, A_BITS)
            require_range(fraction, getattr(self, fraction), 0, bits)
            if not self.live:
                require_range(name, getattr(self, name), *_signed_range(bits))
        require_range("low", self.low, -(2**47), 2**47)
        require_range("high", self.high, self.low + 1, 2**48)
        spare = B_BITS - 1 if self.live else _TABLE_BITS
        widest = max(
            bits
            for bits in range(2, self.dsp_bits_beside(self.s_bits) + 1)
            if _signed_bits(*self.middle_range(bits)) <= self.dsp_bits_beside(self.r_bits) + spare
            or bits == 2
        )
        require_range("input_bits", self.input_bits, 2, widest)

    @staticmethod
    def dsp_bits_beside(bits: int) -> int:
        """The widest operand that one DSP multiplies by one of `bits`."""
        return A_BITS if bits <= B_BITS else B_BITS

    def middle_range(self, input_bits: int) -> tuple[int, int]:
        """Where `round(x · s)` can be clamped without changing any result."""
        scales = _signed_range(self.s_bits) if self.live else (self.s,)
        ends = [
            round(Fraction(x * s, 1 << self.s_fraction_bits))
            for x in _signed_range(input_bits)
            for s in scales
        ]
        low, high = min(-1, *ends), max(1, *ends)
        if not self.live and self.r:
            r = Fraction(self.r, 1 << self.r_fraction_bits)
            first, last = sorted((self.low / r, self.high / r))
            low, high = max(low, min(int(first), 0) - 1), min(high, max(int(last), 0) + 1)
        return low, high


class Scaler(Component):
    """`data_out = clamp(round(round(data_in · s) · r), low, high)`, with ties to even.

    One value a clock, `latency` clocks on, with no back-pressure. Live scales `s` and `r` are taken
    in the same clock as the value that they scale. `data_out` is signed if `low` is negative.

    Each product is one DSP. Where the second is too wide for that, its low bits go through a table
    if `r` is a constant, and through a third DSP if it is live.
    """

    def __init__(self, config: ScalerConfig | None = None) -> None:
        self.config = config = config or ScalerConfig()
        self._middle_range = config.middle_range(config.input_bits)
        middle_bits = _signed_bits(*self._middle_range)
        self._low_bits = max(middle_bits - config.dsp_bits_beside(config.r_bits), 0)
        self.latency = 2 * (Multiplier.latency + RoundSaturate.latency) + bool(self._low_bits)
        scales = {"s": In(signed(config.s_bits)), "r": In(signed(config.r_bits))}
        super().__init__(
            {
                "data_in": In(signed(config.input_bits)),
                **(scales if config.live else {}),
                "valid_in": In(1),
                "data_out": Out(shape_of(config.low, config.high)),
                "valid_out": Out(1),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        config, split = self.config, self._low_bits
        p = Pipeline(Module(), valid=WithReset(self.valid_in))

        def multiply(name: str, a: Any, b: Any) -> None:
            p.beside(Multiplier(a.shape(), b.shape()), name, a=a, b=b)

        if config.live:
            p.put(r=self.r)
        s = self.s if config.live else Const(config.s, signed(config.s_bits))
        multiply("times_s", self.data_in, s)
        p.wait(Multiplier.latency)
        first = RoundSaturate(len(p.times_s), config.s_fraction_bits, *self._middle_range)
        p.through(first, "middle", i=p.times_s)

        r = p.r if config.live else Const(config.r, signed(config.r_bits))
        multiply("times_r", p.middle.shift_right(split), r)
        if split and config.live:
            multiply("low_times_r", p.middle[:split], r)
        elif split:
            multiples = Array(low * config.r for low in range(1 << split))
            p.put(low_times_r=multiples[p.middle[:split]].as_value())
        p.wait(Multiplier.latency)
        if split:
            p.clock(times_r=p.times_r.shift_left(split) + p.low_times_r)

        second = RoundSaturate(len(p.times_r), config.r_fraction_bits, config.low, config.high)
        p.through(second, "result", i=p.times_r)
        p.finish(self.latency, (self.data_out, p.result), (self.valid_out, p.valid))
        return p.m
