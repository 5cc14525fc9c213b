"""The roundings of `spec.numbers`, sixteen at a time. A BF16 value is held as a float32.

Float32 is exact for a product of two such values. It rounds their sum, but keeps so many more bits
that rounding again gives `rn` of the exact sum.
"""

from numba import float32, float64, int16, int32, int64, uint16

from twinmac.devices.emulator.kernels.lanes import (
    Lanes,
    Vector,
    convert,
    full,
    largest,
    load,
    maximum,
    minimum,
    view,
    where,
)
from twinmac.host.jit import inline
from twinmac.spec.layout import LANES
from twinmac.spec.numbers import ALIGN_FRACTION_BITS, BF16_MAX, RESCALE_BITS, from_bf16

FLOATS, INTS, WORD = Lanes(float32, LANES), Lanes(int32, LANES), Lanes(uint16, LANES)

MAGNITUDE, EXPONENT = 2**31 - 1, 255 << 23
"""Fields of a float32."""
LARGEST = float(from_bf16(BF16_MAX))


@inline
def magnitude(x: Vector) -> Vector:
    """The bits of `|x|`, which order as the magnitudes do."""
    return view(x, int32) & MAGNITUDE


@inline
def ordered(bits: Vector) -> Vector:
    """Between the bits of floats and integers that order as they do, either way."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


@inline
def clamp(x: Vector, low: Vector, high: Vector) -> Vector:
    return minimum(maximum(x, low), high)


@inline
def from_bits(patterns: Vector) -> Vector:
    bits = convert(patterns, int16)
    size = bits & 0x7FFF
    finite = where(size < 0x80, 0, minimum(size, BF16_MAX) | bits & -0x8000)
    return view(convert(finite, int32) << 16, float32)


@inline
def to_bits(x: Vector) -> Vector:
    return convert(view(x, int32) >> 16, uint16)


@inline
def scalar(pattern: int) -> Vector:
    """One BF16 value in every lane."""
    return from_bits(full(pattern, INTS))


@inline
def row_scalar(address: int) -> Vector:
    return scalar(load(address, uint16))


@inline
def peak(magnitudes: Vector) -> Vector:
    """The largest of `magnitudes` as a value, in every lane."""
    return view(full(largest(magnitudes), INTS), float32)


@inline
def rn(x: Vector) -> Vector:
    bits = view(clamp(x, -LARGEST, LARGEST), int32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000
    return view(where(bits & EXPONENT == 0, 0, rounded), float32)


@inline
def rescale(n: Vector, s: Vector, t: Vector) -> Vector:
    """`n` is float64, in which the whole product is exact."""
    cut = view(view(n, int64) & -(1 << (53 - RESCALE_BITS)), float64)
    bits = view(cut * convert(s, float64) * convert(t, float64), int64)
    # Keep what float32 cannot hold as a sticky bit, so that `rn` alone rounds.
    lost = (1 << 36) - 1
    return rn(convert(view((bits | ((bits & lost) + lost)) & ~lost, float64), float32))


@inline
def power_of_two(exponent: Vector) -> Vector:
    """For exponents −126…127."""
    return view((exponent + 127) << 23, float32)


@inline
def align(x: Vector, e: Vector) -> Vector:
    shift = ALIGN_FRACTION_BITS + 127 - e
    limit = (2 << ALIGN_FRACTION_BITS) - 1
    scaled = x * power_of_two(shift >> 1) * power_of_two((shift + 1) >> 1)
    return convert(clamp(scaled, -limit, limit), int32)
