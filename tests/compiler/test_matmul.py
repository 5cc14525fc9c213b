import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.compiler.harness import run_product
from twinmac.compiler.matmul import CompiledMatmul
from twinmac.devices.backends import ModelledDevice
from twinmac.errors import TwinmacError
from twinmac.spec import isa
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import Output

KV260, TINY = PRESETS["kv260"], PRESETS["tiny"]
ENGINES = ["gemm", "gemv"]


def operands(rows, depth, channels):
    rng = np.random.default_rng([rows, depth, channels])
    return rng.integers(-128, 128, (rows, depth), np.int8), rng.integers(
        -8, 8, (depth, channels), np.int8
    )


def assert_exact(a, w, engine, hardware):
    compiled = CompiledMatmul(*a.shape, w.shape[1], engine, hardware)
    values, _ = run_product(ModelledDevice(hardware), compiled, a, w)
    np.testing.assert_array_equal(values, a.astype(np.float64) @ w.astype(np.float64))
    return compiled


@given(
    st.tuples(st.integers(1, 140), st.integers(1, 2500), st.integers(1, 400)),
    st.sampled_from(ENGINES),
    st.sampled_from([KV260, TINY]),
)
def test_any_shape_is_exact(sizes, engine, hardware):
    assert_exact(*operands(*sizes), engine, hardware)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 45, 70), (70, 20_000, 65), (2, 70_001, 3)])
def test_the_smallest_the_ragged_and_the_split_are_exact(sizes, engine):
    assert_exact(*operands(*sizes), engine, KV260)


@pytest.mark.parametrize("depth", [4095, 4096, 20_000])
def test_the_largest_sums_are_exact(depth):
    assert_exact(np.full((2, depth), -128, np.int8), np.full((depth, 2), -8, np.int8), "gemm", TINY)


def test_a_product_too_long_for_one_program_takes_several(monkeypatch):
    monkeypatch.setattr(isa, "MAX_INSTRUCTIONS", 8)
    assert len(assert_exact(*operands(20, 100, 900), "gemv", TINY).programs) > 3


def test_bf16_results_are_the_rounded_product():
    a, w = operands(70, 60, 300)  # Sums below 2¹⁶ are not cut before they are rounded.
    compiled = CompiledMatmul(70, 60, 300, "gemm", KV260, Output.BF16)
    expected = (a.astype(np.float32) @ w.astype(np.float32)).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(run_product(ModelledDevice(KV260), compiled, a, w)[0], expected)


@pytest.mark.parametrize(
    ("sizes", "output", "cause"),
    [
        ((0, 1, 1), Output.RAW, "is empty"),
        ((1, 1, 1), Output.INT8, "RAW or BF16"),
        ((64, 20_000, 1), Output.BF16, "too long for BF16"),
        ((20_000, 1, 20_000), Output.RAW, "more than 2 GiB"),
    ],
)
def test_what_cannot_work_is_refused(sizes, output, cause):
    with pytest.raises(TwinmacError, match=cause):
        CompiledMatmul(*sizes, "gemm", KV260, output)
