"""The post-process inside the NPU, behind each engine, against exact integers and fractions."""

from contextlib import closing
from fractions import Fraction

import numpy as np
import pytest

from tests.fractions_bf16 import rescale, rn, value
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import BLOCK_WORDS, MatmulFlags, Opcode, Output, VectorFlags, encode
from twinmac.spec.layout import BLOCK, GROUP, LANES, LINE_BYTES, WORD_BYTES
from twinmac.spec.numbers import BF16_ONE, to_bf16
from twinmac.spec.program import Program
from twinmac.spec.weights import INT4

TINY = PRESETS["tiny"]
ROWS, BLOCKS = 3, 11
"""More blocks than the constant cache holds."""
CHANNELS = BLOCKS * BLOCK
PLACES = {"w_scale_reg": 10, "bias_reg": 60, "a_scale_reg": 110, "e_max_reg": 120, "dest_reg": 130}
WORDS = 700
SCALED = MatmulFlags.w_scale | MatmulFlags.a_scale | MatmulFlags.bias

RNG = np.random.default_rng(0)
A, W = RNG.integers(-128, 128, (ROWS, GROUP)), RNG.integers(-8, 8, (CHANNELS, GROUP))
SUB_SCALES = RNG.integers(-128, 128, (CHANNELS, 1))
SUMS = A @ (W * SUB_SCALES).T
SCALES, BIASES = to_bf16(RNG.normal(0, 2**-12, CHANNELS)), to_bf16(RNG.normal(0, 2, CHANNELS))
TOKEN_WORDS = to_bf16(RNG.normal(0, 2**-4, (ROWS, LANES)))

engines = pytest.mark.parametrize("engine", [Opcode.GEMM, Opcode.GEMV], ids=lambda e: e.name)


@pytest.fixture(scope="module")
def device():
    with closing(Simulator(TINY, Conditions(0, 0.2, state_noise=True, ddr_noise=True))) as device:
        yield device


def exact(flags):
    """`y`, by row and channel."""
    y = np.zeros(SUMS.shape, np.uint16)
    for (m, n), total in np.ndenumerate(SUMS):
        s = value(SCALES[n]) if flags & MatmulFlags.w_scale else 1
        t = value(TOKEN_WORDS[m, 0]) if flags & MatmulFlags.a_scale else 1
        bias = value(BIASES[n]) if flags & MatmulFlags.bias else 0
        y[m, n] = rn(value(rescale(int(total), s, t)) + bias)
    return y


def run(device, engine, *following, output=Output.BF16, **fields):
    """L2 after one matmul and the vector instructions that follow it, as bytes by word."""
    l2 = np.full((WORDS, WORD_BYTES), 0xA5, np.uint8)
    tables = {0: A.astype(np.int8), PLACES["a_scale_reg"]: TOKEN_WORDS}
    for reg, table in (
        tables | {PLACES["w_scale_reg"]: SCALES, PLACES["bias_reg"]: BIASES}
    ).items():
        l2[reg:].reshape(-1)[: table.nbytes] = table.view(np.uint8).ravel()
    device.attach(0, l2.ravel())
    device.attach(1, INT4.pack(W.astype(np.int8), SUB_SCALES.astype(np.int8)).ravel())
    device.allocate(2, l2.size)
    usual = {"segment": 1, "rows": ROWS, "blocks": BLOCKS, "groups": 1, "parallel_lane": 4}
    usual |= {"block_stride_lines": INT4.lines, "src_pitch": 1, "output": output, **PLACES}
    usual |= {"dest_pitch": BLOCKS * BLOCK_WORDS[output], "wait_matrix": 1}
    waits = {"wait_matrix": 2, "wait_vector": len(following)}
    code = [
        encode(Opcode.LOAD, rows=1, lines=l2.size // LINE_BYTES),
        encode(engine, **usual | fields),
        *following,
        encode(Opcode.STORE, segment=2, planes=1, rows=1, row_bytes=l2.size, **waits),
    ]
    device.run(Program(b"".join(code), TINY.hash))
    return device.read(2, 0, l2.size).reshape(l2.shape)


def assert_written(l2, place, expected):
    """`expected` is there, and the word after it is untouched."""
    found = l2[PLACES[place] :].ravel()[: expected.nbytes + WORD_BYTES]
    np.testing.assert_array_equal(found[:-WORD_BYTES].view(expected.dtype), expected.ravel())
    assert (found[-WORD_BYTES:] == 0xA5).all()


@engines
@pytest.mark.parametrize("flags", range(SCALED + 1))
def test_m7_and_v6_scales_and_bias_come_from_the_constant_cache_as_flagged(device, engine, flags):
    unused = {f"{f.name}_reg": 65_535 for f in MatmulFlags if f & SCALED and not f & flags}
    assert_written(run(device, engine, flags=flags, **unused), "dest_reg", exact(flags))


@engines
def test_m7_and_v6_int8_goes_through_the_scaler(device, engine):
    shift, s, r = 6, -5000, 300_000
    scaler = {"requant_shift": shift, "requant_s": s % 2**18, "requant_r": r}
    l2 = run(device, engine, flags=SCALED, output=Output.INT8, **scaler)
    x = np.clip([round(value(y) * 2**shift) for y in exact(SCALED).ravel()], -32768, 32767)
    scaled = [round(round(i * Fraction(s, 2**12)) * Fraction(r, 2**20)) for i in x.tolist()]
    assert min(scaled) < -128 and max(scaled) > 127
    assert_written(l2, "dest_reg", np.clip(scaled, -128, 127).astype(np.int8))


@engines
@pytest.mark.parametrize("output", Output, ids=lambda output: output.name)
def test_m7_findemax_gives_each_rows_largest_magnitude_in_any_format(device, engine, output):
    l2 = run(device, engine, flags=SCALED | MatmulFlags.findemax, output=output)
    scalars = np.zeros((ROWS, LANES), np.uint16)
    scalars[:, 0] = (exact(SCALED) & 0x7FFF).max(axis=1)
    assert_written(l2, "e_max_reg", scalars)
    if output == Output.RAW:
        assert_written(l2, "dest_reg", SUMS)


@engines
def test_v8_the_direct_fifo_feeds_the_sfu_without_touching_l2(device, engine):
    fields = {"tokens": 1, "heads": 1, "length": CHANNELS, "dest_reg": PLACES["dest_reg"]}
    copy = encode(Opcode.CVO_SCALE, flags=VectorFlags.from_engine, immediate=BF16_ONE, **fields)
    l2 = run(device, engine, copy, flags=SCALED | MatmulFlags.to_sfu, rows=1, dest_reg=300)
    assert_written(l2, "dest_reg", exact(SCALED)[0])
    assert (l2[300:] == 0xA5).all()
