"""The number formats, and the order of their roundings.

**BF16** has no infinity, NaN, subnormal or negative zero here. An input with exponent field 0 is
zero, and one with field 255 is the largest finite value of its sign. `rn(x)` gives +0 if
`|x| < 2⁻¹²⁶`; otherwise it rounds to nearest even and saturates. `E(x)` is the exponent field of
`x` after that clean-up, so 0 for zero and at most 254.

**Sums** of a matmul are exact integers of `SUM_BITS`.

**rescale(n, s, t)** is `rn(n′ · s · t)` for an integer `n` and BF16 `s` and `t`, where `n′` is `n`
cut toward zero to `RESCALE_BITS` significant bits. The product is exact: there is one rounding.

**align(x, e)** puts a BF16 value into fixed point under the reference exponent field `e`. It is
`x · 2^(ALIGN_FRACTION_BITS + 127 − e)` cut toward zero, with its magnitude saturated at
`2^(ALIGN_FRACTION_BITS + 1) − 1`, which happens exactly when `E(x) > e`.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

BF16_ONE = 0x3F80
BF16_MAX = 0x7F7F

SUM_BITS = 42
RESCALE_BITS = 16
ALIGN_FRACTION_BITS = 23

MAX_GROUP_EXPONENT = 7
ACTIVATION_LIMIT = 127
KV_LIMIT = 119

# The Scaler that requantises to INT8: a signed input, and two signed run-time scales.
REQUANT_INPUT_BITS = 16
REQUANT_S_BITS, REQUANT_S_FRACTION_BITS = 18, 12
REQUANT_R_BITS, REQUANT_R_FRACTION_BITS = 21, 20


def to_bf16(values: ArrayLike) -> NDArray[np.uint16]:
    """`rn` of each value, as bit patterns."""
    exact = np.asarray(values, np.float64)
    bits = np.abs(exact).view(np.int64)
    dropped_bits, half = 52 - 7, 1 << (52 - 7 - 1)
    is_odd = (bits >> dropped_bits) & 1
    rounded = ((bits + (half - 1) + is_odd) >> dropped_bits) - ((1023 - 127) << 7)
    signed = np.minimum(rounded, BF16_MAX) | np.where(exact < 0, 0x8000, 0)
    return np.where(np.abs(exact) < 2.0**-126, 0, signed).astype(np.uint16)


def from_bf16(bits: ArrayLike) -> NDArray[np.float32]:
    """The value of each bit pattern."""
    raw = np.asarray(bits, np.uint16)
    magnitude = np.minimum(raw & 0x7FFF, BF16_MAX)
    clean = np.where(magnitude < 0x80, 0, magnitude | raw & 0x8000)
    return np.asarray(clean.astype(np.uint32) << np.uint32(16)).view(np.float32)
