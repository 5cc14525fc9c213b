"""What a model run hardly touches, on the whole NPU and against NumPy integers and fractions."""

from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from twinmac.compiler.assembler import Assembler
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import HEAD_PARALLEL, MatmulFlags, Opcode, Output, VectorFlags, WeightCode
from twinmac.spec.numbers import from_bf16, to_bf16
from twinmac.spec.weights import INT4, KEYS

TINY = PRESETS["tiny"]
ENGINES = pytest.mark.parametrize("engine", [Opcode.GEMM, Opcode.GEMV], ids=["gemm", "gemv"])
INPUT, OUTPUT = 0, 1
DEST = 4000
GUARD = 0xA5


@pytest.fixture(scope="module")
def device():
    with closing(Simulator(TINY, Conditions(seed=2, state_noise=True))) as simulator:
        yield simulator


class Bench:
    """Builds a program from NumPy arrays, and reads L2 back through a store."""

    def __init__(self, device, seed=0):
        self.device, self.random = device, np.random.default_rng(seed)
        self.assembler, self.image, self.free = Assembler(device.hardware), bytearray(), 0

    def in_ddr(self, array):
        offset = len(self.image)
        self.image += array.tobytes() + bytes(-array.nbytes % 64)
        return {"segment": INPUT, "ddr_offset": offset}

    def in_l2(self, array):
        reg, lines = self.free, -(-array.nbytes // 64)
        self.assembler.emit(Opcode.LOAD, rows=1, lines=lines, dest_reg=reg, **self.in_ddr(array))
        self.free += 2 * lines
        return reg

    def row_scalars(self, values):
        return self.in_l2(np.pad(to_bf16(values)[:, None], ((0, 0), (0, 15))))

    def operands(self, rows, depth, channels):
        """Fields for a random product, and that product."""
        a = self.random.integers(-128, 128, (rows, depth), np.int8)
        w = self.random.integers(-8, 8, (channels, depth), np.int8)
        groups = depth // 32
        tiles = INT4.pack(w, np.ones((channels, groups), np.int8))
        fields = {"rows": rows, "blocks": len(tiles), "groups": groups, **self.in_ddr(tiles)}
        fields |= {"group_stride_lines": INT4.lines, "block_stride_lines": groups * INT4.lines}
        fields |= {"src_reg": self.in_l2(a), "src_pitch": groups, "parallel_lane": 4}
        return fields, a.astype(np.int64) @ w.T.astype(np.int64)

    def run(self, dtype, shape, offset=0, pitch_bytes=None, **store):
        """Rows of `dtype` from `DEST`. `self.memory` is the whole output segment."""
        rows, row_bytes = shape[0], shape[1] * np.dtype(dtype).itemsize
        pitch_bytes = pitch_bytes or -(-row_bytes // 32) * 32
        store = {"src_reg": DEST, "src_pitch": -(-row_bytes // 32), "planes": 1} | store
        store |= {"rows": rows, "row_bytes": row_bytes, "ddr_pitch_bytes": pitch_bytes}
        self.assembler.emit(Opcode.STORE, segment=OUTPUT, ddr_offset=offset, **store)
        self.device.attach(INPUT, np.frombuffer(bytes(self.image), np.uint8))
        self.device.allocate(OUTPUT, 1 << 16)
        self.device.write(OUTPUT, 0, np.full(1 << 16, GUARD, np.uint8))
        self.report = self.device.run(self.assembler.routine().program)
        self.memory = self.device.read(OUTPUT, 0, 1 << 16)
        self.written = offset + pitch_bytes * np.arange(rows)[:, None] + np.arange(row_bytes)
        return self.memory[self.written].view(dtype)


def bf16(values):
    return from_bf16(to_bf16(values)).astype(np.float64)


@ENGINES
def test_m7_v6_weight_scale_activation_scale_and_bias_come_from_the_constant_cache(device, engine):
    bench = Bench(device)
    fields, sums = bench.operands(5, 32, 192)  # below 2¹⁶, so `rescale` cuts nothing
    channel, token, bias = (bf16(bench.random.normal(size=n)) for n in (192, 5, 192))
    fields |= {
        "w_scale_reg": bench.in_l2(to_bf16(channel)),
        "a_scale_reg": bench.row_scalars(token),
    }
    fields |= {"bias_reg": bench.in_l2(to_bf16(bias * 1024)), "dest_reg": DEST, "dest_pitch": 12}
    flags = MatmulFlags.w_scale | MatmulFlags.a_scale | MatmulFlags.bias
    bench.assembler.emit(engine, flags=flags, **fields)
    expected = to_bf16(bf16(sums * channel * token[:, None]) + bias * 1024)
    np.testing.assert_array_equal(bench.run(np.uint16, sums.shape), expected)


@ENGINES
def test_m7_findemax_keeps_each_rows_largest_magnitude(device, engine):
    bench = Bench(device)
    fields, sums = bench.operands(7, 32, 192)
    fields |= {"dest_reg": 3000, "dest_pitch": 12, "e_max_reg": DEST}
    bench.assembler.emit(engine, flags=MatmulFlags.findemax, **fields)
    largest = bench.run(np.uint16, (7, 1))[:, 0]
    np.testing.assert_array_equal(largest, to_bf16(np.abs(sums).max(axis=1)))


@ENGINES
def test_m7_v6_int8_requantisation_goes_through_the_scaler(device, engine):
    bench = Bench(device)
    fields, sums = bench.operands(3, 32, 128)
    s, r = Fraction(-2731, 2**12), Fraction(600_001, 2**20)
    fields |= {"requant_s": int(s * 2**12) % 2**18, "requant_r": int(r * 2**20)}
    fields |= {"requant_shift": -3 % 256, "dest_reg": DEST, "dest_pitch": 4}
    bench.assembler.emit(engine, output=Output.INT8, **fields)
    scaled = [round(round(round(Fraction(y) / 8) * s) * r) for y in bf16(sums).flat]
    assert min(scaled) < -128 < 127 < max(scaled)
    expected = np.clip(scaled, -128, 127).reshape(sums.shape)
    np.testing.assert_array_equal(bench.run(np.int8, sums.shape), expected)


@pytest.mark.parametrize("mode", [0, HEAD_PARALLEL], ids=["row", "head"])
def test_v7_parallel_lane_gives_the_mode_and_one_to_four_cores(device, mode):
    busy = []
    for cores in (1, 2, 3, 4):
        bench = Bench(device, cores)
        fields, sums = bench.operands(4, 64, 64)
        fields |= {"parallel_lane": mode | cores, "dest_reg": DEST, "dest_pitch": 16}
        bench.assembler.emit(Opcode.GEMV, output=Output.RAW, **fields)
        np.testing.assert_array_equal(bench.run(np.int64, sums.shape), sums)
        busy.append(bench.report.counters["gemv_busy"])
    assert busy[0] == 2 * busy[1] == 4 * busy[3]


def test_v8_the_direct_fifo_reaches_the_sfu_without_touching_l2(device):
    bench = Bench(device)
    fields, sums = bench.operands(1, 32, 1024)
    marks = np.full(1024, 0x1234, np.uint16)
    unused = bench.in_l2(marks)
    bench.assembler.emit(Opcode.GEMV, flags=MatmulFlags.to_sfu, dest_reg=unused, **fields)
    double = {"tokens": 1, "heads": 1, "length": 1024, "immediate": int(to_bf16(2))}
    bench.assembler.emit(Opcode.CVO_SCALE, flags=VectorFlags.from_engine, dest_reg=DEST, **double)
    untouched, result = bench.run(np.uint16, (2, 1024), src_reg=unused, src_pitch=DEST - unused)
    np.testing.assert_array_equal(result, to_bf16(2 * sums[0]))
    np.testing.assert_array_equal(untouched, marks)


def test_v1_gemm_and_gemv_are_busy_at_once_on_one_l2(device):
    def run(*engines):
        bench = Bench(device)
        products = [bench.operands(rows, 64, 64) for rows in (64, 8)]
        for engine, (fields, _), first_row in zip(engines, products, (0, 64), strict=True):
            if engine:
                fields |= {"dest_reg": DEST + 16 * first_row, "dest_pitch": 16}
                bench.assembler.emit(engine, output=Output.RAW, **fields)
        values = bench.run(np.int64, (72, 64))
        return bench.report.counters, values, np.concatenate([sums for _, sums in products])

    counters, values, expected = run(Opcode.GEMM, Opcode.GEMV)
    np.testing.assert_array_equal(values, expected)
    # All the GEMV's arithmetic hides under the GEMM's.
    alone = run(Opcode.GEMM, None)[0]
    assert counters["matrix_active"] - alone["matrix_active"] < counters["gemv_busy"] / 2
    assert counters["both_engines"] > counters["gemv_busy"]


@ENGINES
@pytest.mark.parametrize("pages", [WeightCode.KEYS, WeightCode.VALUES], ids=["keys", "values"])
def test_m9_v4_attention_runs_on_the_engines_and_reads_each_page_once(device, engine, pages):
    bench = Bench(device)
    queries = bench.random.integers(-128, 128, (7, 96), np.int8)
    cache = bench.random.integers(-119, 120, (2, 3, 64, 32), np.int8)
    stored = cache if pages == WeightCode.KEYS else cache.swapaxes(2, 3)
    fields = {"rows": 7, "blocks": 2, "groups": 3, "weights": pages, **bench.in_ddr(stored)}
    fields |= {"group_stride_lines": KEYS.lines, "block_stride_lines": 3 * KEYS.lines}
    fields |= {"src_reg": bench.in_l2(queries), "src_pitch": 3, "parallel_lane": 4}
    bench.assembler.emit(engine, output=Output.RAW, dest_reg=DEST, dest_pitch=32, **fields)
    expected = queries.astype(np.int64) @ cache.swapaxes(1, 2).reshape(128, 96).T.astype(np.int64)
    np.testing.assert_array_equal(bench.run(np.int64, expected.shape), expected)
    program_lines = 4
    assert bench.report.counters["read_lines"] == len(bench.image) // 64 + program_lines


def test_correction_5_the_weight_stream_draws_on_all_four_ports():
    fast = replace(TINY, clocks=replace(TINY.clocks, core_mhz=800))  # so that L2 is no limit
    with closing(Simulator(fast)) as simulator:
        bench = Bench(simulator)
        bench.in_l2(np.zeros(250_000, np.uint8))
        bench.run(np.uint8, (1, 1))
    gb_per_s = 250_000 / bench.report.cycles * 0.8
    assert TINY.ddr.gb_per_s[2] < gb_per_s < TINY.ddr.gb_per_s[3]


@ENGINES
def test_a_ragged_result_leaves_the_guard_bytes_round_it(device, engine):
    bench = Bench(device)
    a = np.pad(bench.random.integers(-128, 128, (3, 45), np.int8), ((0, 0), (0, 19)))
    w = bench.random.integers(-8, 8, (70, 45), np.int8)
    fields = {"rows": 3, "blocks": 2, "groups": 2, "src_reg": bench.in_l2(a), "src_pitch": 2}
    fields |= bench.in_ddr(INT4.pack(w, np.ones((70, 2), np.int8)))
    fields |= {"group_stride_lines": INT4.lines, "block_stride_lines": 2 * INT4.lines}
    fields |= {"dest_reg": DEST, "dest_pitch": 32, "parallel_lane": 4}
    bench.assembler.emit(engine, output=Output.RAW, **fields)
    # The first row straddles a 4 KiB boundary, which the harness lets no burst cross.
    values = bench.run(np.int64, (3, 70), offset=0xFE0, pitch_bytes=608, src_pitch=32)
    np.testing.assert_array_equal(values, a[:, :45].astype(np.int64) @ w.T.astype(np.int64))
    assert (np.delete(bench.memory, bench.written.ravel()) == GUARD).all()
