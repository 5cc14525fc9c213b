"""The emulator's arithmetic at its edges, against exact integers and fractions."""

from fractions import Fraction

import numpy as np
import pytest

from tests import fractions_bf16 as exact
from twinmac.devices.emulator import Emulator
from twinmac.spec import isa
from twinmac.spec.config import Hardware
from twinmac.spec.functions import table
from twinmac.spec.isa import MatmulFlags, Opcode, Operand, Output, VectorFlags, WeightCode
from twinmac.spec.numbers import BF16_MAX, BF16_ONE, from_bf16, to_bf16
from twinmac.spec.program import Program
from twinmac.spec.weights import INT4

A, B, C, Y, ROW = 0, 5000, 10_000, 15_000, 20_000
"""Places in L2."""


class Bench(Emulator):
    def put(self, reg, values):
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self.l2[reg:].reshape(-1)[: raw.size] = raw

    def get(self, reg, count, dtype=np.uint16):
        return self.l2[reg:].reshape(-1).view(dtype)[:count].tolist()

    def execute(self, opcode, **fields):
        self.run(Program(isa.encode(opcode, **fields), self.hardware.hash))

    def vector(self, opcode, length, **fields):
        usual = {"tokens": 1, "heads": 1, "src_reg": A, "b_reg": B, "dest_reg": Y, "row_reg": ROW}
        usual |= {"flags": VectorFlags.row_result, "immediate": BF16_ONE, "row_factor": BF16_ONE}
        self.execute(opcode, length=length, **usual | fields)

    def matmul(self, **fields):
        usual = {"rows": 1, "blocks": 1, "groups": 1, "src_reg": A, "dest_reg": Y}
        self.execute(Opcode.GEMM, **usual | fields)


@pytest.fixture
def bench():
    return Bench(Hardware())


def patterns(rng, count, *exponents):
    """Any sign and fraction, with exponent fields near those given."""
    fields = np.clip(rng.choice(exponents, count) + rng.integers(-9, 10, count), 0, 255)
    return (rng.integers(0, 1 << 16, count) & 0x807F | fields << 7).astype(np.uint16)


@pytest.mark.parametrize(
    "opcode",
    [Opcode.CVO_EXP, Opcode.CVO_GELU, Opcode.CVO_SILU, Opcode.CVO_RECIP, Opcode.CVO_RSQRT],
)
def test_each_function_on_all_inputs(bench, opcode):
    bench.put(A, np.arange(1 << 16, dtype=np.uint16))
    neutral = 0 if opcode == Opcode.CVO_EXP else BF16_ONE
    bench.vector(
        opcode, 1 << 15, heads=2, src_step=2048, dest_step=2048, immediate=neutral, flags=0
    )
    assert bench.get(Y, 1 << 16) == table(isa.VECTOR_OPS[opcode].function).tolist()


@pytest.mark.parametrize("opcode", [Opcode.CVO_ADD, Opcode.CVO_SCALE])
def test_sums_and_products_round_once(bench, opcode):
    rng = np.random.default_rng(opcode)
    a, b = (patterns(rng, 8000, 0, 64, 127, 191, 255) for _ in range(2))
    bench.put(A, a)
    bench.put(B, b)
    bench.vector(opcode, a.size, operand=Operand.MATRIX)
    operation = Fraction.__add__ if opcode == Opcode.CVO_ADD else Fraction.__mul__
    expected = map(operation, map(exact.value, a), map(exact.value, b))
    assert bench.get(Y, a.size) == [exact.rn(x) for x in expected]


@pytest.mark.parametrize(("activation", "sub_scale"), [(-128, -128), (-128, 127), (127, 1)])
def test_the_largest_sums_are_exact(bench, activation, sub_scale):
    weights = np.arange(64, dtype=np.int8) % 16 - 8
    tile = INT4.pack(weights[:, None].repeat(32, axis=1), np.full((64, 1), sub_scale, np.int8))
    bench.attach(0, tile)
    bench.put(A, np.full(32 * isa.MAX_GROUPS, activation, np.int8))
    bench.exponents[:] = 7
    bench.matmul(groups=isa.MAX_GROUPS, output=Output.RAW)
    factor = 32 * isa.MAX_GROUPS * activation * sub_scale << 7
    assert bench.get(Y, 64, np.int64) == [factor * int(weight) for weight in weights]


@pytest.mark.parametrize("weights", [WeightCode.KEYS, WeightCode.VALUES])
def test_every_byte_of_a_page_is_its_two_nibbles(bench, weights):
    x = np.arange(2048).reshape(64, 32) * 37 % 256 - 128
    high = ((x + 8 >> 4) + 8) % 16 - 8
    low = (x + 8) % 16 - 8
    bench.attach(0, (x if weights == WeightCode.KEYS else x.T).astype(np.int8))
    bench.put(A, -128 * np.eye(32, dtype=np.int8))
    bench.matmul(rows=32, src_pitch=1, dest_pitch=16, weights=weights, output=Output.RAW)
    assert bench.get(Y, 2048, np.int64) == (-128 * (16 * high + low)).T.ravel().tolist()


@pytest.mark.parametrize("exponent", [1, 55, 117, 180])
def test_the_post_process_rounds_in_the_specified_order(bench, exponent):
    rng, rows, depth = np.random.default_rng(exponent), 32, 96
    a, w = rng.integers(-128, 128, (rows, depth)), rng.integers(-8, 8, (64, depth))
    sub_scales, shifts = rng.integers(-128, 128, (64, 3)), rng.integers(0, 8, (rows, 3))
    s, bias = patterns(rng, 64, exponent), patterns(rng, 64, 0, 2 * exponent - 105)
    t = patterns(rng, 16 * rows, exponent if exponent > 1 else 105)
    bench.attach(0, INT4.pack(w.astype(np.int8), sub_scales.astype(np.int8)))
    for reg, values in ((A, a.astype(np.int8)), (B, s), (B + 4, bias), (C, t)):
        bench.put(reg, values)
    bench.exponents[: shifts.size] = shifts.ravel()
    fields = {"rows": rows, "groups": 3, "src_pitch": 3, "group_stride_lines": INT4.lines}
    fields |= {"w_scale_reg": B, "bias_reg": B + 4, "a_scale_reg": C, "e_max_reg": ROW}
    fields["flags"] = sum(MatmulFlags) - MatmulFlags.to_sfu - MatmulFlags.settled

    sums = (a << shifts.repeat(32, axis=1)) @ (w * sub_scales.repeat(32, axis=1)).T
    y = [
        exact.rn(exact.value(scaled) + exact.value(bias[n]))
        for (m, n), total in np.ndenumerate(sums)
        for scaled in [exact.rescale(int(total), exact.value(s[n]), exact.value(t[16 * m]))]
    ]
    bench.matmul(**fields, dest_pitch=4)
    assert bench.get(Y, len(y)) == y
    assert bench.get(ROW, 16 * rows)[::16] == (np.reshape(y, (rows, 64)) & 0x7FFF).max(1).tolist()

    shift, first, second = max(min(242 - 2 * exponent, 127), -128), -3 * 2048, 9000
    scaler = {"requant_shift": shift % 256, "requant_s": first % 2**18, "requant_r": second}
    bench.matmul(**fields, **scaler, dest_pitch=2, output=Output.INT8)
    x = np.clip([round(exact.value(bits) * Fraction(2) ** shift) for bits in y], -32768, 32767)
    scaled = [round(Fraction(round(Fraction(int(i) * first, 2**12)) * second, 2**20)) for i in x]
    assert bench.get(Y, len(y), np.int8) == np.clip(scaled, -128, 127).tolist()


def test_rescale_flushes_what_is_below_the_smallest_value_before_it_rounds(bench):
    weights = np.zeros((64, 64), np.int8)
    weights[:3, 0], weights[:3, 32] = 4, [-1, 0, 1]
    sub_scales = np.full((64, 2), [2, 1], np.int8)
    bench.attach(0, INT4.pack(weights, sub_scales))
    bench.put(A, np.array([32, *[0] * 31, 1], np.int8))
    bench.exponents[A] = 7
    bench.put(B, to_bf16(np.full(64, 2.0**-100)))
    bench.put(C, to_bf16([2.0**-41]))
    flags = MatmulFlags.w_scale | MatmulFlags.a_scale
    bench.matmul(flags=flags, groups=2, group_stride_lines=INT4.lines, w_scale_reg=B, a_scale_reg=C)
    assert bench.get(Y, 3) == [0, 0x80, 0x80]


@pytest.mark.parametrize("exponent", [3, 127, 250])
def test_quantising_errs_by_at_most_half_a_step(bench, exponent):
    rng = np.random.default_rng(exponent)
    x = np.concatenate([patterns(rng, 32, exponent - 2 * group) for group in range(8)])
    largest = min(int((x & 0x7FFF).max()), BF16_MAX)
    bench.put(A, x)
    bench.vector(Opcode.CVO_QUANT, x.size, immediate=largest, row_factor=int(to_bf16(2.0**8)))
    scale = Fraction(2) ** ((largest >> 7) - 140)
    assert bench.get(ROW, 1) == [exact.rn(scale * 2**8)]
    for i, found in enumerate(bench.get(Y, x.size, np.int8)):
        step = scale * 2 ** int(bench.exponents[Y + i // 32])
        assert found == max(min(round(exact.value(x[i]) / step), 127), -127)
        assert abs(exact.value(x[i]) / step) < 128


SCORES = {
    "equal": np.full(100, 3.0),
    "one far above": np.where(np.arange(100) == 37, 1e4, 0.0),
    "one position": np.array([-55.0]),
    "8192 equal positions": np.zeros(8192),
    "8192 positions": np.random.default_rng(0).normal(0, 4, 8192),
}


@pytest.mark.parametrize("scores", SCORES.values(), ids=SCORES)
def test_softmax_sums_to_one(bench, scores):
    bench.l2[:] = 0xFF
    bench.put(A, to_bf16(scores))
    length = scores.size
    bench.vector(Opcode.CVO_REDUCE_MAX, length, row_reg=B, row_factor=BF16_ONE | 0x8000)
    bench.vector(Opcode.CVO_EXP, length, operand=Operand.ROW)
    bench.vector(Opcode.CVO_RECIP, 1, src_reg=ROW, dest_reg=B, flags=0)
    bench.vector(Opcode.CVO_SCALE, length, src_reg=Y, operand=Operand.ROW)
    probabilities = from_bf16(bench.get(Y, length)).astype(np.float64)
    assert probabilities.sum() == pytest.approx(1, abs=3 * 2**-8)
    weights = np.exp(from_bf16(to_bf16(scores)) - scores.max(), dtype=np.float64)
    np.testing.assert_allclose(probabilities, weights / weights.sum(), rtol=0.05, atol=1e-6)
