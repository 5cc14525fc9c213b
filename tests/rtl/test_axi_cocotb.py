"""The exported top in a four-state simulator, against an independent AXI master and memory."""

import pickle

import numpy as np
import pytest
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from tests.random_programs import Case, assert_same
from twinmac.compiler.assembler import Assembler
from twinmac.devices.emulator import Emulator
from twinmac.export.npu import write_npu
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import MatmulFlags, Opcode
from twinmac.spec.numbers import to_bf16
from twinmac.spec.weights import INT4

TINY = PRESETS["tiny"]
SOURCE, TARGET = 0, 1


def every_unit():
    """A short program whose load, tile and first store each lie across 4 KiB."""
    assembler = Assembler(TINY)
    emit = assembler.emit
    emit(Opcode.LOAD, segment=SOURCE, ddr_offset=0xF80, rows=1, lines=70)
    emit(Opcode.STORE, segment=TARGET, ddr_offset=0xFE0, planes=1, rows=1, row_bytes=64)
    matmul = {"segment": SOURCE, "ddr_offset": 0x2000 - 64 * (INT4.lines // 2)}
    matmul |= {"flags": MatmulFlags.w_scale, "blocks": 1, "groups": 1}
    matmul |= {"src_pitch": 1, "dest_pitch": 4, "w_scale_reg": 130}
    emit(Opcode.GEMM, rows=2, dest_reg=200, **matmul)
    emit(Opcode.GEMV, rows=1, dest_reg=208, parallel_lane=4, **matmul)
    emit(Opcode.CVO_EXP, tokens=1, heads=1, length=40, src_reg=136, dest_reg=212)
    emit(Opcode.STORE, segment=TARGET, src_reg=200, planes=1, rows=1, row_bytes=15 * 32 - 3)
    noise = to_bf16(np.random.default_rng(0).normal(size=(2, 6144))).view(np.uint8)
    return Case(assembler.routine().program, [], {SOURCE: noise[0]}, {TARGET: noise[1]})


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    folder, case = tmp_path_factory.mktemp("cocotb"), every_unit()
    write_npu(TINY, folder)
    exchange = folder / "exchange.pickle"
    exchange.write_bytes(pickle.dumps((TINY, case)))
    runner = get_runner("icarus")
    runner.build(
        sources=sorted(folder.glob("*/*.v")),
        hdl_toplevel="npu",
        build_dir=folder / "build",
        timescale=("1ps", "1ps"),
    )
    report = runner.test("tests.rtl.cocotb_npu", "npu", extra_env={"EXCHANGE": str(exchange)})
    assert get_results(report) == (1, 0)
    return case, *pickle.loads(exchange.read_bytes())


def test_under_random_pauses_it_leaves_the_emulators_bits_and_no_x(simulation):
    case, results, _ = simulation
    assert_same(results, case.run(Emulator(TINY)))


def test_a_transfer_across_4_kib_becomes_two_legal_bursts(simulation):
    *_, bursts = simulation
    offsets = [(channel, address % 2**24, size) for channel, address, size in bursts]
    assert {("aw", 0xFE0, 32), ("aw", 0x1000, 32), ("ar", 0xF80, 128)} <= set(offsets)
    assert all(start % 4096 + size <= 4096 and size <= 256 for _, start, size in offsets)
