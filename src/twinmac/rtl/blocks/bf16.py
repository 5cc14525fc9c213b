"""BF16 arithmetic, as `spec.numbers` defines it. Each block takes one value a clock.

`Clean` brings any bit pattern to its one meaning. The other blocks take what `Clean` gives, and
give the same. `Multiply` also takes any pattern whose exponent is 0 as zero.
"""

from typing import Any

from amaranth import Cat, Const, Module, Mux, Value, signed
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.pipeline import Pipeline
from twinmac.rtl.blocks.rounding import round_half_even
from twinmac.rtl.primitives.dsp import Multiplier
from twinmac.spec.numbers import ALIGN_FRACTION_BITS, BF16_MAX, RESCALE_BITS, SUM_BITS

BITS = 16
FRACTION_BITS = 7
MANTISSA_BITS = FRACTION_BITS + 1
BIAS = 127
MAX_EXPONENT = BF16_MAX >> FRACTION_BITS
LEAST = BF16_MAX | 1 << BITS - 1
"""The most negative finite value."""

_ROUND_LATENCY = 2
_PRODUCT_LATENCY = Multiplier.latency + 1 + _ROUND_LATENCY


def sign(x: Any) -> Value:
    return x[BITS - 1]


def magnitude(x: Any) -> Value:
    return x[: BITS - 1]


def exponent(x: Any) -> Value:
    return x[FRACTION_BITS : BITS - 1]


def fraction(x: Any) -> Value:
    return x[:FRACTION_BITS]


def _mantissa(x: Any) -> Value:
    return Cat(fraction(x), exponent(x).any())


def _negated_if(negative: Any, value: Any) -> Value:
    return ((value ^ negative.replicate(len(value))) + negative)[: len(value)]


def _shift_out_zeros(value: Any, step: int, ways: int, keep: int) -> tuple[Value, Value]:
    """Drop up to `ways − 1` leading groups of `step` zeros: how many, and the top `keep` bits."""
    count: Any = Const(ways - 1, 2)
    for way in reversed(range(ways - 1)):
        count = Mux(value[-step * (way + 1) :][:step].any(), way, count)
    shifted: Any = value.shift_left(step * (ways - 1))[: len(value)][-keep:]
    for way in range(ways - 1):
        shifted = Mux(count == way, value.shift_left(step * way)[: len(value)][-keep:], shifted)
    return count, shifted


def _normalising_steps(bits: int) -> list[int]:
    return [4**digit for digit in reversed(range(((bits - 1).bit_length() + 1) // 2))]


def _normalise(p: Pipeline, keep: int) -> None:
    """Shift `p.mantissa` left by `p.zeros` until its top bit is set, and keep the top bits."""
    p.put(zeros=Cat())
    for step in _normalising_steps(len(p.mantissa)):
        bits = len(p.mantissa)
        ways = min(-(-bits // step), 4)
        count, shifted = _shift_out_zeros(p.mantissa, step, ways, min(keep + step - 1, bits))
        p.clock(mantissa=shifted, zeros=Cat(count, p.zeros))


def _round(p: Pipeline, zero: Any) -> None:
    """`p.result` is `rn` of `p.negative` and `p.mantissa`, which was normalised by `p.zeros`.

    Before that, its top bit had the biased exponent `p.biased + 1`.
    """
    rounded = round_half_even(p.mantissa, len(p.mantissa) - MANTISSA_BITS)
    p.clock(rounded=rounded, field=p.biased - p.zeros, zero=zero)
    # The leading one adds 1 to the field again, or 2 where the rounding carried.
    field, carried = p.field, p.rounded[-1]
    packed = Cat(fraction(p.rounded), field + p.rounded[FRACTION_BITS:])
    too_large = field[8:].any() | field[1:8].all() | (field[:8] == MAX_EXPONENT - 1) & carried
    finite = Cat(Mux(too_large, BF16_MAX, magnitude(packed)), p.negative)
    p.clock(result=Mux(p.zero | field[-1], 0, finite))


def _multiply(p: Pipeline, name: str, a: Any, b: Any) -> None:
    p.beside(Multiplier(len(a), len(b)), name, a=a, b=b)


def _round_product(p: Pipeline, factors: int, bias: int) -> None:
    """Wait for `p.product`, of so many normalised mantissas, and round it.

    It was begun a clock ago, and its exponent is `p.biased − bias`.
    """
    # Half way, so that the exponent never waits long enough to become shift LUTs.
    p.wait(Multiplier.latency - 2)
    p.clock(biased=p.biased - (bias - factors + 2))
    kept = MANTISSA_BITS + factors
    sticky = Cat(p.product[:-kept].any(), p.product[-kept:])
    zeros, mantissa = _shift_out_zeros(sticky, 1, factors, len(sticky))
    p.clock(mantissa=mantissa, zeros=zeros)
    _round(p, p.zero)


def exceeds(a: Any, b: Any) -> Value:
    """`a > b`, or either answer if they are equal."""
    return Mux(sign(a) ^ sign(b), sign(b), (magnitude(a) > magnitude(b)) ^ sign(a))


def larger(a: Any, b: Any) -> Value:
    return Mux(exceeds(a, b), a, b)


def signed_if(condition: Any, x: Any) -> Value:
    """`x`, or else its magnitude."""
    return Cat(magnitude(x), sign(x) & condition)


class Clean(Component):
    """Exponent 0 becomes +0, and exponent 255 the largest finite value of its sign."""

    latency = 1

    def __init__(self) -> None:
        super().__init__({"i": In(BITS), "o": Out(BITS)})

    def elaborate(self, platform: Any) -> Module:
        p = Pipeline(Module())
        finite = Cat(Mux(exponent(self.i).all(), BF16_MAX, magnitude(self.i)), sign(self.i))
        p.clock(clean=Mux(exponent(self.i).any(), finite, 0))
        p.finish(self.latency, (self.o, p.clean))
        return p.m


class Add(Component):
    """`o = rn(a + b)`."""

    _GUARD_BITS = 3
    _SUM_BITS = _GUARD_BITS + MANTISSA_BITS + 1
    latency = 4 + len(_normalising_steps(_SUM_BITS)) + _ROUND_LATENCY

    def __init__(self) -> None:
        super().__init__({"a": In(BITS), "b": In(BITS), "o": Out(BITS)})

    def elaborate(self, platform: Any) -> Module:
        p, a, b = Pipeline(Module()), self.a, self.b
        swap = magnitude(b) > magnitude(a)
        p.clock(large=Mux(swap, b, a), small=magnitude(Mux(swap, a, b)), differ=sign(a) ^ sign(b))
        p.put(negative=sign(p.large), biased=exponent(p.large))
        distance = (p.biased - exponent(p.small))[:8]
        p.clock(large=_mantissa(p.large), small=_mantissa(p.small), distance=distance)

        # What falls off the end of the sticky bits is too small to move the result.
        shifted = p.small.shift_left(MANTISSA_BITS + self._GUARD_BITS - 1) >> p.distance[:4]
        aligned = Cat(shifted[:MANTISSA_BITS].any(), shifted[MANTISSA_BITS:])
        p.clock(small=Mux(p.distance[4:].any(), 0, aligned))

        small = Cat(p.small, Const(0)) ^ p.differ.replicate(self._SUM_BITS)
        # The carry enters through an extra low bit, so that this is one adder.
        total = Cat(Const(1), p.large.shift_left(self._GUARD_BITS)) + Cat(p.differ, small)
        p.clock(mantissa=total[1:][: self._SUM_BITS])
        _normalise(p, self._SUM_BITS)
        _round(p, ~p.mantissa[-1])
        p.finish(self.latency, (self.o, p.result))
        return p.m


class Multiply(Component):
    """`o = rn(a · b)`, in one DSP."""

    latency = _PRODUCT_LATENCY

    def __init__(self) -> None:
        super().__init__({"a": In(BITS), "b": In(BITS), "o": Out(BITS)})

    def elaborate(self, platform: Any) -> Module:
        p, a, b = Pipeline(Module()), self.a, self.b
        _multiply(p, "product", Cat(fraction(a), 1), Cat(fraction(b), 1))
        zero = (exponent(a) == 0) | (exponent(b) == 0)
        p.clock(negative=sign(a) ^ sign(b), biased=exponent(a) + exponent(b), zero=zero)
        _round_product(p, 2, BIAS)
        p.finish(self.latency, (self.o, p.result))
        return p.m


class Rescale(Component):
    """`o = rescale(n / 2^fraction_bits, s, t)`, in two DSPs."""

    latency = 1 + len(_normalising_steps(SUM_BITS)) + _PRODUCT_LATENCY

    def __init__(self, fraction_bits: int = 0) -> None:
        self.fraction_bits = fraction_bits
        super().__init__({"n": In(signed(SUM_BITS)), "s": In(BITS), "t": In(BITS), "o": Out(BITS)})

    def elaborate(self, platform: Any) -> Module:
        p, n, s, t = Pipeline(Module()), self.n, self.s, self.t
        _multiply(p, "scales", Cat(fraction(s), 1), Cat(fraction(t), 1))
        p.clock(
            mantissa=_negated_if(n[-1], n.as_unsigned()),
            negative=n[-1] ^ sign(s) ^ sign(t),
            biased=exponent(s) + exponent(t),
            zero=(exponent(s) == 0) | (exponent(t) == 0),
        )
        _normalise(p, RESCALE_BITS)

        _multiply(p, "product", p.mantissa, p.scales)
        p.clock(biased=p.biased - p.zeros, zero=p.zero | ~p.mantissa[-1])
        _round_product(p, 3, BIAS - (SUM_BITS - 1 - self.fraction_bits))
        p.finish(self.latency, (self.o, p.result))
        return p.m


class Align(Component):
    """`o = align(x, e)`, in two's complement."""

    _MAGNITUDE_BITS = ALIGN_FRACTION_BITS + 1
    latency = 4

    def __init__(self, e_bits: int = 8) -> None:
        super().__init__(
            {"x": In(BITS), "e": In(e_bits), "o": Out(signed(self._MAGNITUDE_BITS + 1))}
        )

    def elaborate(self, platform: Any) -> Module:
        p, bits = Pipeline(Module(), negative=sign(self.x)), self._MAGNITUDE_BITS
        p.clock(mantissa=_mantissa(self.x), distance=self.e - exponent(self.x))
        fine = Mux(p.distance[5:].any(), 0, p.mantissa.shift_left(3) >> p.distance[:2])
        p.clock(mantissa=fine, nibbles=p.distance[2:5], saturate=p.distance[-1])
        coarse = p.mantissa.shift_left(bits - len(p.mantissa)) >> p.nibbles.shift_left(2)
        p.clock(mantissa=Mux(p.saturate, (1 << bits) - 1, coarse))
        p.clock(aligned=_negated_if(p.negative, Cat(p.mantissa, Const(0))))
        p.finish(self.latency, (self.o, p.aligned))
        return p.m
