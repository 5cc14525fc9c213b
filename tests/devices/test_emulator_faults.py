"""The emulator refuses what the hardware refuses, and stays inside its memories."""

import ctypes
import mmap

import numpy as np
import pytest

from tests.random_programs import random_case
from twinmac.devices.emulator import Emulator
from twinmac.spec import isa
from twinmac.spec.config import GemvConfig, Hardware, MemoryConfig
from twinmac.spec.isa import (
    MatmulFlags,
    Opcode,
    Operand,
    Output,
    StoreFlags,
    VectorFlags,
    WeightCode,
)
from twinmac.spec.program import DeviceFaultError, Fault, Program

HARDWARE = Hardware(gemv=GemvConfig(cores=3), memory=MemoryConfig(l2_kib=256))
WORDS, SEGMENT_BYTES = HARDWARE.memory.l2_words, 64 * 1024

SMALLEST = {
    "matmul": {"rows": 1, "blocks": 1, "groups": 1, "parallel_lane": 1, "dest_reg": 100},
    "load": {"rows": 1, "lines": 1},
    "store": {"planes": 1, "rows": 1, "row_bytes": 2},
    "vector": {"tokens": 1, "heads": 1, "length": 64, "dest_reg": 100},
}
GEMM, GEMV, LOAD, STORE, ADD = Opcode.GEMM, Opcode.GEMV, Opcode.LOAD, Opcode.STORE, Opcode.CVO_ADD


def instruction(opcode, **fields):
    return isa.encode(opcode, **SMALLEST[isa.FORMATS[opcode].name] | fields)


@pytest.fixture(scope="module")
def outcome():
    """Runs instructions after one `LOAD`. Gives the fault and the culprit among them, or `None`."""
    emulator = Emulator(HARDWARE)
    emulator.allocate(0, SEGMENT_BYTES)
    emulator.attach(1, np.zeros(64, np.uint8))

    def run(*code, arguments=()):
        try:
            emulator.run(Program(instruction(LOAD) + b"".join(code), HARDWARE.hash), arguments)
        except DeviceFaultError as error:
            return error.fault, error.instruction - 1

    return run


def test_unknown_opcodes_are_malformed(outcome):
    for byte in set(range(256)) - set(Opcode):
        assert outcome(bytes([byte]) + instruction(ADD)[1:]) == (Fault.MALFORMED, 0)


@pytest.mark.parametrize("opcode", [GEMM, LOAD, STORE, ADD])
def test_a_field_just_outside_its_limits_is_malformed(outcome, opcode):
    for field in isa.FORMATS[opcode].offsets:
        low, high = field.valid
        for value in (low - 1, high + 1, *[field.multiple // 2] * (field.multiple > 1)):
            if 0 <= value < 256**field.size_bytes:
                bad = instruction(opcode, **{field.name: value})
                assert outcome(bad) == (Fault.MALFORMED, 0), (field.name, value)


def test_limits_apply_after_the_argument_is_added(outcome):
    code = instruction(GEMM, rows=2**16 - 5, argument_1=2)
    assert outcome(code, arguments=[0, 6]) is None
    assert outcome(code, arguments=[0, 5]) == (Fault.MALFORMED, 0)
    assert outcome(instruction(GEMM, rows=1, argument_1=2)) is None


TO_SFU, ROW_RESULT = {"flags": MatmulFlags.to_sfu}, {"flags": VectorFlags.row_result}
MALFORMED_EDGES = [
    (GEMM, {}, "rows", 64, 65),
    (GEMV, {}, "rows", 8, 9),
    (GEMV, {}, "parallel_lane", 3, 4),
    (GEMV, {}, "parallel_lane", 17, 16),
    (ADD, {}, "wait_matrix", 1, 2),
    (GEMM, {}, "wait_matrix", 1, 2),
    (ADD, {}, "wait_vector", 0, 1),
    (STORE, {}, "wait_store", 0, 1),
    (LOAD, {}, "stream_after", 0, 1),
    (Opcode.CVO_QUANT, {}, "operand", Operand.ROW, Operand.MATRIX),
    (STORE, {}, "ddr_offset", 32, 16),
    (STORE, {}, "ddr_pitch_bytes", 32, 2),
    (STORE, {}, "ddr_plane_bytes", 32, 2),
    (STORE, {"flags": StoreFlags.scalar, "ddr_offset": 6}, "row_bytes", 2, 4),
]

TWO_BY_TWO = {"blocks": 2, "block_stride_lines": 100, "groups": 2, "group_stride_lines": 40}
TWO_PLANES = {"planes": 2, "rows": 2, "ddr_plane_bytes": 640, "ddr_pitch_bytes": 64}
DDR_EXTENTS = [
    (GEMM, TWO_BY_TWO, 64 * 157),
    (GEMV, TWO_BY_TWO | {"weights": WeightCode.KEYS}, 64 * 172),
    (LOAD, {"rows": 3, "lines": 2, "ddr_pitch_lines": 5}, 64 * 12),
    (STORE, TWO_PLANES | {"row_bytes": 64}, 768),
]

ROWS = {"tokens": 2, "heads": 3, "length": 33}
L2_EXTENTS = [
    (GEMM, {"rows": 3, "src_pitch": 7, "groups": 2}, "src_reg", 16),
    (GEMM, {"rows": 3, "dest_pitch": 20, "output": Output.RAW}, "dest_reg", 56),
    (GEMM, {"blocks": 2, "output": Output.INT8}, "dest_reg", 4),
    (GEMM, {"blocks": 2, "flags": MatmulFlags.w_scale}, "w_scale_reg", 8),
    (GEMM, {"blocks": 2, "flags": MatmulFlags.bias}, "bias_reg", 8),
    (GEMM, {"rows": 3, "flags": MatmulFlags.a_scale}, "a_scale_reg", 3),
    (GEMM, {"rows": 3, "flags": MatmulFlags.findemax}, "e_max_reg", 3),
    (LOAD, {"rows": 3, "lines": 2, "dest_pitch": 5}, "dest_reg", 14),
    (STORE, TWO_PLANES | {"row_bytes": 33, "src_plane": 9, "src_pitch": 3}, "src_reg", 14),
    (ADD, ROWS | {"src_pitch": 20, "src_step": 5}, "src_reg", 33),
    (ADD, ROWS | {"dest_pitch": 20, "dest_step": 5}, "dest_reg", 33),
    (ADD, ROWS | {"b_pitch": 20, "b_step": 5, "operand": Operand.MATRIX}, "b_reg", 33),
    (ADD, ROWS | {"b_pitch": 20, "b_step": 5, "operand": Operand.ROW}, "b_reg", 31),
    (ADD, ROWS | ROW_RESULT | {"row_pitch": 20, "row_step": 5}, "row_reg", 31),
    (Opcode.CVO_PACK, {"length": 33}, "src_reg", 4),
    (Opcode.CVO_PACK, {"length": 33}, "dest_reg", 2),
]

EDGES = [
    *((*edge, Fault.MALFORMED) for edge in MALFORMED_EDGES),
    *(
        (
            op,
            fields,
            "ddr_offset",
            SEGMENT_BYTES - size,
            SEGMENT_BYTES - size + 64,
            Fault.DDR_BOUNDS,
        )
        for op, fields, size in DDR_EXTENTS
    ),
    (LOAD, {}, "segment", 1, 2, Fault.DDR_BOUNDS),
    (LOAD, {}, "ddr_offset", 0, 2**32 - 64, Fault.DDR_BOUNDS),
    (STORE, {"rows": 3}, "ddr_pitch_bytes", 32, 2**31, Fault.DDR_BOUNDS),
    (STORE, {}, "segment", 0, 1, Fault.AXI_WRITE),
    *(
        (op, fields, name, WORDS - words, WORDS - words + 1, Fault.L2_BOUNDS)
        for op, fields, name, words in L2_EXTENTS
    ),
]


@pytest.mark.parametrize(("opcode", "fields", "name", "good", "bad", "fault"), EDGES)
def test_each_limit_is_exact(outcome, opcode, fields, name, good, bad, fault):
    assert outcome(instruction(opcode, **fields | {name: bad})) == (fault, 0)
    assert outcome(instruction(opcode, **fields | {name: good})) is None


def test_the_direct_fifo_must_be_paired(outcome):
    def send(**fields):
        return instruction(GEMV, **TO_SFU | fields)

    def take(**fields):
        return instruction(ADD, flags=VectorFlags.from_engine, **fields)

    assert outcome(send(), take(), send(blocks=2), take(length=128)) is None
    assert outcome(send()) == (Fault.STALL, 0)
    assert outcome(take()) == (Fault.STALL, 0)
    assert outcome(send(), instruction(ADD), take()) == (Fault.STALL, 0)
    assert outcome(send(), take(length=63)) == (Fault.STALL, 1)
    assert outcome(send(), take(), take()) == (Fault.STALL, 2)
    assert outcome(send(rows=2), take()) == (Fault.MALFORMED, 0)
    assert outcome(send(output=Output.INT8), take()) == (Fault.MALFORMED, 0)
    assert outcome(send(), take(heads=2)) == (Fault.MALFORMED, 1)


def fenced(contents):
    """A copy that ends where a page begins that nothing may touch."""
    page = mmap.PAGESIZE
    size = -(-contents.size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), page, 0) == 0
    memory[size - contents.size : size] = contents
    return memory[size - contents.size : size]


def test_damaged_programs_run_or_fault_but_stay_inside_their_memories():
    emulator, rng, faults = Emulator(HARDWARE), np.random.default_rng(0), set()
    beyond = [memory.base[-64:] for memory in (emulator.l2, emulator.exponents)]
    for seed in range(10):
        case = random_case(HARDWARE, seed, steps=8)
        case.load(emulator)
        for segment, contents in case.constants.items():
            emulator.attach(segment, fenced(contents))
        for _ in range(100):
            code = bytearray(case.program.code)
            for at in rng.integers(0, len(code), 3):
                code[at] ^= 1 << int(rng.integers(0, 8))
            try:
                emulator.run(Program(bytes(code), HARDWARE.hash), case.arguments)
            except DeviceFaultError as error:
                faults.add(error.fault)
    assert faults >= {Fault.MALFORMED, Fault.DDR_BOUNDS, Fault.L2_BOUNDS}
    assert not np.any(beyond)
