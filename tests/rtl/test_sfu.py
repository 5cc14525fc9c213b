"""The SFU against the definitions of its operations."""

from contextlib import closing
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from tests.fractions_bf16 import rn, value
from tests.icarus import Design
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.export.bundles.testbench import Stream, StreamTest, split
from twinmac.perf.costs import sfu_latency
from twinmac.rtl.interfaces import Word, instruction_layout
from twinmac.rtl.sfu.unit import Sfu
from twinmac.spec.config import PRESETS
from twinmac.spec.functions import Function, table
from twinmac.spec.isa import VECTOR, VECTOR_OPS, Opcode, Operand, Role, VectorFlags, encode
from twinmac.spec.layout import LANES, LINE_BYTES, WORD_BYTES
from twinmac.spec.numbers import BF16_ONE, from_bf16, to_bf16
from twinmac.spec.program import Program

TINY = PRESETS["tiny"]
WORDS = 4096
ROW = WORDS - 8
"""The words that the tests load and store, and where among them row results go."""
USUAL = {"tokens": 1, "heads": 1, "immediate": BF16_ONE, "row_factor": BF16_ONE, "row_reg": ROW}
ROW_RESULT = {"flags": VectorFlags.row_result}
FROM_ROW = {"operand": Operand.ROW, "b_reg": ROW}


@pytest.fixture(scope="module")
def device():
    with closing(Simulator(TINY, Conditions(0, 0, state_noise=True, ddr_noise=True))) as device:
        yield device


def run(device, values, *steps, words=WORDS):
    """Load `values` before the largest BF16 there is, and run each step. Gives L2 and the spans."""
    l2 = np.full(words * LANES, 0x7FFF, np.uint16)
    l2[: len(values)] = values
    device.attach(0, l2.view(np.uint8))
    device.allocate(1, l2.nbytes)
    code = [
        encode(Opcode.LOAD, rows=1, lines=l2.nbytes // LINE_BYTES),
        *(encode(opcode, **USUAL | fields, wait_matrix=1) for opcode, fields in steps),
        encode(
            Opcode.STORE, segment=1, planes=1, rows=1, row_bytes=l2.nbytes, wait_vector=len(steps)
        ),
    ]
    report = device.run(Program(b"".join(code), TINY.hash), trace=True)
    spans = sorted(report.spans, key=lambda span: span.instruction)[1:-1]
    clocks = [span.end_cycle - span.start_cycle for span in spans]
    return device.read(1, 0, words * WORD_BYTES).view(np.uint16), clocks


FUNCTIONS = [code for code, op in VECTOR_OPS.items() if op.function != Function.IDENTITY]
FUNCTIONS.remove(Opcode.CVO_EXP_SCALE)


@pytest.mark.parametrize("opcode", [Opcode.CVO_SCALE, *FUNCTIONS], ids=lambda code: code.name)
def test_v9_each_function_is_its_table_on_all_65536_inputs(device, opcode):
    operation = VECTOR_OPS[opcode]
    inputs = np.random.default_rng(0).permutation(1 << 16)
    fields = {"tokens": 2, "length": 1 << 15, "src_pitch": WORDS // 2, "dest_pitch": WORDS // 2}
    fields["immediate"] = 0 if operation.role == Role.ADD else BF16_ONE
    results, _ = run(device, inputs, (opcode, fields))
    np.testing.assert_array_equal(results, table(operation.function)[inputs])


@pytest.mark.parametrize(
    "scores",
    [[-7.0] * 333, [0.0] * 40 + [1e4, 0.0], [2.5], [1.0] * 8192, 9 * np.sin(np.arange(8192))],
    ids=["equal", "one 10,000 above", "one position", "8,192 equal", "8,192 positions"],
)
def test_v9_softmax_sums_to_one(device, scores):
    row = {"length": len(scores)}
    l2, _ = run(
        device,
        to_bf16(scores),
        (Opcode.CVO_REDUCE_MAX, row | ROW_RESULT | {"row_factor": rn(-1)}),
        (Opcode.CVO_EXP, row | ROW_RESULT | FROM_ROW | {"row_reg": ROW + 1}),
        (Opcode.CVO_RECIP, {"length": 1, "src_reg": ROW + 1, "dest_reg": ROW}),
        (Opcode.CVO_SCALE, row | FROM_ROW),
    )
    found = from_bf16(l2[: len(scores)]).astype(np.float64)
    assert abs(found.sum() - 1) <= 3 * 2**-8  # the sum, its reciprocal and each product round
    exact = np.exp(from_bf16(to_bf16(scores)).astype(np.float64) - max(scores))
    np.testing.assert_allclose(found, exact / exact.sum(), rtol=0.07)


@pytest.mark.parametrize("length", [1, 16, 45])
def test_exp_scale_is_exp_and_then_scale(device, length):
    values = to_bf16(np.random.default_rng(length).normal(0, 3, 25 * LANES))
    rows = {"length": length, "tokens": 7, "src_pitch": 3, "dest_pitch": 3, "row_pitch": 1}
    rows |= {"flags": VectorFlags.row_result | VectorFlags.causal, "visible": length // 2}
    negated_max = Opcode.CVO_REDUCE_MAX, rows | {"row_factor": rn(-1)}
    scales = rows | {"operand": Operand.MATRIX, "b_reg": 22}
    exp = Opcode.CVO_EXP, rows | FROM_ROW | {"b_pitch": 1, "row_reg": 30}
    apart, _ = run(device, values, negated_max, exp, (Opcode.CVO_SCALE, scales))
    fused, _ = run(device, values, negated_max, (Opcode.CVO_EXP_SCALE, scales))
    apart, fused = apart.reshape(-1, LANES), fused.reshape(-1, LANES)
    apart[ROW : ROW + 7, 1] = apart[30:37, 0]
    np.testing.assert_array_equal(fused[np.r_[:25, ROW:WORDS]], apart[np.r_[:25, ROW:WORDS]])


@pytest.mark.parametrize("sign", [1, -1])
def test_v9_the_longest_row_of_the_largest_values_sums_without_overflow(device, sign):
    x = rn(sign * Fraction(255, 128))
    fields = {"length": 65_535, "immediate": x, "row_reg": 0, **ROW_RESULT}
    l2, _ = run(device, np.full(1 << 16, x), (Opcode.CVO_REDUCE_SUM, fields))
    assert l2[:LANES].tolist() == [rn(65_535 * value(x)), *[0] * (LANES - 1)]


def test_v9_each_token_sums_its_own_window_and_nothing_else(device):
    x = np.arange(1, 49)
    fields = {"length": 45, "tokens": 8, "row_pitch": 1, "immediate": rn(48), "window": 3}
    fields["flags"] = VectorFlags.row_result | VectorFlags.causal
    for visible in (0, 13, 42):
        l2, _ = run(device, to_bf16(x), (Opcode.CVO_REDUCE_SUM, fields | {"visible": visible}))
        windows = (x[:45][max(end - 3, 0) : end] for end in range(visible, visible + 8))
        assert l2[ROW * LANES :: LANES].tolist() == [rn(int(w.sum())) for w in windows]


def has_a_result(opcode, flags):
    return flags or (VECTOR_OPS[opcode].result and opcode != Opcode.CVO_EXP_SCALE)


@pytest.mark.parametrize(
    ("opcode", "flags"), [it for it in product(VECTOR_OPS, (0, 1)) if has_a_result(*it)]
)
def test_v9_a_word_takes_a_clock_and_a_row_result_one_more(device, opcode, flags):
    fields = {"length": 160, "src_pitch": 10, "dest_reg": 1024, "dest_pitch": 10, "flags": flags}
    fields |= {"row_reg": 2040}
    steps = [(opcode, fields | {"tokens": tokens}) for tokens in (1, 101)]
    _, (short, long) = run(device, [], *steps, words=2048)
    assert short - (10 + flags) == sfu_latency(opcode, flags)
    assert long - short == 100 * (10 + flags)


def test_no_x_comes_from_idle_ports_and_nothing_is_left_over_between_instructions(tmp_path):
    """In four-state simulation, where the testbench drives X whenever a stream pauses."""
    layout, x = instruction_layout(VECTOR), np.arange(-20, 12)
    usual = USUAL | {"length": x.size, "dest_reg": 8, "operand": Operand.ROW}
    steps = [
        (Opcode.CVO_REDUCE_SUM, 0),
        (Opcode.CVO_PACK, VectorFlags.row_result),
        (Opcode.CVO_SILU, 0),
        (Opcode.CVO_EXP_SCALE, VectorFlags.row_result),
        (Opcode.CVO_REDUCE_SQUARES, VectorFlags.row_result),
    ]
    silu = to_bf16(from_bf16(table(Function.SILU)[to_bf16(x)]) * 2)
    exps = from_bf16(to_bf16(np.exp(x - 11.0)))
    writes = [
        (8, *split((2 * x).astype(np.int8).tobytes(), WORD_BYTES)),
        (ROW, rn(40)),
        *enumerate(split(silu.tobytes(), WORD_BYTES), 8),
        *enumerate(split(to_bf16(2 * exps).tobytes(), WORD_BYTES), 8),
        (ROW, rn(2) | int(to_bf16(exps.sum())) << 16),
        (ROW, rn(int((x * x).sum()))),
    ]

    def stream(name, bits, values):
        ports = {f"{name}__payload": bits}, [[v] for v in values]
        return Stream(name, *ports, f"{name}__valid", f"{name}__ready")

    instructions = [layout.const(usual | {"opcode": o, "flags": f}).as_bits() for o, f in steps]
    always = ["write__room", "write__idle", "a__address__ready", "b__address__ready"]
    always.append("shift__address__ready")
    sources = [
        stream("instruction", layout.size, instructions),
        stream("a__word", Word.size, split(to_bf16(x).tobytes(), WORD_BYTES) * len(steps)),
        stream("b__word", Word.size, [rn(32), rn(2), rn(2), rn(2), rn(32)]),
        stream("shift__word", Word.size, [rn(-11)] * len(steps)),
        Stream("l2", dict.fromkeys(always, 1), [[1] * len(always)] * 600),
    ]
    sink = Stream("write", {"write__address": 16, "write__word": Word.size}, writes, "write__valid")
    Design(Sfu(), tmp_path).run(StreamTest(sources, [sink]), stalls=50)
