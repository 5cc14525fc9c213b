from decimal import Decimal, localcontext

import numpy as np
import pytest

from twinmac.spec.functions import TABLED_EXPONENTS, Function, table
from twinmac.spec.numbers import BF16_MAX, from_bf16, to_bf16

PATTERNS = np.arange(1 << 16)
X = from_bf16(PATTERNS).astype(np.float64)
LARGEST = float(from_bf16(BF16_MAX))
ROOT_TWO_OVER_PI = Decimal("0.79788456080286535587989211986876")


def exp(x):
    """Far outside BF16's range only the side matters."""
    return max(min(x, Decimal(400)), Decimal(-400)).exp()


def gelu(x):
    rising = exp(2 * ROOT_TWO_OVER_PI * (x + Decimal("0.044715") * x**3))
    return x * rising / (1 + rising)


DEFINITIONS = {
    Function.IDENTITY: lambda x: x,
    Function.EXP: exp,
    Function.GELU: gelu,
    Function.SILU: lambda x: x / (1 + exp(-x)),
    Function.RECIP: lambda x: 1 / x if x else LARGEST,
    Function.RSQRT: lambda x: 1 / abs(x).sqrt() if x else LARGEST,
    Function.TANH: lambda x: x if abs(x) < 1e-6 else 1 - 2 / (1 + exp(2 * x)),
}


@pytest.mark.parametrize("function", Function, ids=lambda function: function.name)
def test_a_table_is_the_rounded_function_on_all_inputs(function):
    with localcontext() as context:
        context.prec = 24
        results = [float(DEFINITIONS[function](+Decimal(x))) for x in X.tolist()]
    np.testing.assert_array_equal(table(function), to_bf16(results))


@pytest.mark.parametrize("function", TABLED_EXPONENTS, ids=lambda function: function.name)
def test_outside_the_tabled_exponents_no_table_is_needed(function):
    small, large = {
        Function.EXP: (1, from_bf16(BF16_MAX) * (X > 0)),
        Function.TANH: (X, np.sign(X)),
    }.get(function, (X / 2, np.maximum(X, 0)))
    positive, negative = (np.isin(PATTERNS >> 7 & 255, it) for it in TABLED_EXPONENTS[function])
    outside = ~np.where(PATTERNS >> 15, negative, positive)
    expected = to_bf16(np.where(np.abs(X) < 1, small, large))
    np.testing.assert_array_equal(table(function)[outside], expected[outside])


@pytest.mark.parametrize(("function", "period"), [(Function.RECIP, 1), (Function.RSQRT, 2)])
def test_reciprocals_repeat_with_the_exponent(function, period):
    results = table(function)[: 253 << 7].reshape(-1, 128)[1:].astype(int)
    assert (results[:-period] - results[period:] == 1 << 7).all()
