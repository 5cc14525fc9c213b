"""The SFU's unary functions. Each is `rn` of its float64 value, on all 65,536 inputs.

The emulator looks results up in `table`. The RTL's ROMs are slices of the same table: outside
`TABLED_EXPONENTS` a function is a constant, `x` or `x / 2`, or repeats with the exponent.
"""

import enum
from functools import cache

import numpy as np
from numpy.typing import NDArray

from twinmac.spec.numbers import from_bf16, to_bf16


class Function(enum.IntEnum):
    IDENTITY = 0
    EXP = 1
    GELU = 2
    """The tanh form."""
    SILU = 3
    RECIP = 4
    """1 / 0 is the largest finite value."""
    RSQRT = 5
    """Of the magnitude; of 0 it is the largest finite value."""
    TANH = 6


TABLED_EXPONENTS = {
    Function.EXP: (range(118, 134), range(118, 134)),
    Function.GELU: (range(118, 129), range(118, 131)),
    Function.SILU: (range(118, 130), range(118, 134)),
    Function.TANH: (range(123, 129), range(123, 129)),
}
"""The exponent fields of positive and of negative inputs."""


def evaluate(function: Function, x: NDArray[np.floating]) -> NDArray[np.floating]:
    """The function in the precision of `x`."""
    with np.errstate(over="ignore", divide="ignore"):
        match function:
            case Function.IDENTITY:
                return x
            case Function.EXP:
                return np.exp(x)
            case Function.GELU:
                # (1 + tanh u) / 2 as a logistic function, which keeps the negative tail exact.
                return x / (1 + np.exp(-((8 / np.pi) ** 0.5) * (x + 0.044715 * x * x * x)))
            case Function.SILU:
                return x / (1 + np.exp(-x))
            case Function.RECIP:
                return 1 / x
            case Function.RSQRT:
                return 1 / np.sqrt(np.abs(x))
            case Function.TANH:
                return np.tanh(x)


@cache
def table(function: Function) -> NDArray[np.uint16]:
    """The result for each BF16 bit pattern."""
    inputs = from_bf16(np.arange(1 << 16)).astype(np.float64)
    return to_bf16(evaluate(function, inputs))
