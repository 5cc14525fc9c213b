"""Random programs on the emulator against the specification."""

from itertools import pairwise

import numpy as np
import pytest

from tests.random_programs import assert_same, random_case
from twinmac.devices.emulator import Emulator
from twinmac.host import native
from twinmac.spec import isa
from twinmac.spec.config import PRESETS, GemmConfig, Hardware
from twinmac.spec.interpreter import Interpreter
from twinmac.spec.isa import Opcode
from twinmac.spec.program import Program
from twinmac.spec.table import decode

TINY = PRESETS["tiny"]
HARDWARE = [TINY, PRESETS["kv260"], Hardware(GemmConfig(arrays=4))]

FEATURES = native.host().features.split(",")
OTHER_CPUS = {"portable": ("generic", "")} | {
    feature: ("haswell", f"+avx2,+{feature}")
    for feature in ("avx2", "avxvnni")
    if f"+{feature}" in FEATURES
}
"""The forms of the dot product that this host can run."""


def check(emulator, seeds, **options):
    rng = np.random.default_rng(0)
    for seed in seeds:
        case = random_case(emulator.hardware, seed, **options)
        emulator.l2[:] = rng.integers(0, 256, emulator.l2.shape, np.uint8)
        emulator.exponents[:] = rng.integers(0, 8, emulator.exponents.shape, np.uint8)
        assert_same(case.run(emulator), case.run(Interpreter(emulator.hardware)))


def instructions(case):
    return decode(case.program, case.arguments).view(np.recarray)


@pytest.mark.parametrize("index", range(len(HARDWARE)))
def test_random_programs_on_one_two_and_three_threads(index):
    check(Emulator(HARDWARE[index], threads=index + 1), range(40 * index, 40 * index + 40))


@pytest.mark.parametrize("form", OTHER_CPUS)
def test_other_processors_give_the_same_bits(form, monkeypatch):
    with monkeypatch.context() as environment:
        environment.setenv("NUMBA_CPU_NAME", OTHER_CPUS[form][0])
        environment.setenv("NUMBA_CPU_FEATURES", OTHER_CPUS[form][1])
        native._load.cache_clear()
        check(Emulator(TINY), range(20))
    native._load.cache_clear()


def test_threads_that_share_large_instructions_give_the_same_bits():
    """Random programs are over before a second thread has woken."""
    hardware, rng = PRESETS["kv260"], np.random.default_rng(0)
    layout = {"src_pitch": 16, "dest_reg": 2000, "dest_pitch": 65}
    matmul = {"rows": 50, "blocks": 16, "groups": 16, "e_max_reg": 1000, **layout}
    strides = {"block_stride_lines": 272, "group_stride_lines": 17}
    quant = {"tokens": 50, "heads": 1, "length": 512, "operand": isa.Operand.ROW, "b_pitch": 1}
    quant |= {"src_reg": 2000, "src_pitch": 65, "dest_pitch": 16, "b_reg": 1000}
    code = isa.encode(Opcode.GEMM, flags=isa.MatmulFlags.findemax, **matmul, **strides)
    program = Program((code + isa.encode(Opcode.CVO_QUANT, **quant)) * 500, hardware.hash)
    weights = rng.integers(0, 256, 16 * 272 * 64, np.uint8)
    alone, team = Emulator(hardware, threads=1), Emulator(hardware, threads=4)
    alone.l2[:] = team.l2[:] = rng.integers(0, 256, alone.l2.shape, np.uint8)
    for emulator in (alone, team):
        emulator.attach(0, weights)
        emulator.run(program)
    assert len(np.unique(alone.l2[:800])) > 200
    np.testing.assert_array_equal(team.l2, alone.l2)


def test_random_programs_cover_the_instruction_set():
    ops = [op for seed in range(40) for op in instructions(random_case(TINY, seed))]
    assert {op.opcode for op in ops} == set(Opcode) - {Opcode.LOOP}
    assert any(a.instruction > b.instruction for a, b in pairwise(ops) if b.instruction)
    for opcode, form in isa.FORMATS.items():
        ours = [op for op in ops if op.opcode == opcode]
        assert any(op.argument_1 for op in ours) or form is isa.LOOP
        for field in (field for field in form.offsets if field.names):
            seen = {int(op[field.name]) for op in ops if isa.FORMATS[op.opcode] is form}
            if field.name == "flags":
                assert all({flags & bit for flags in seen} == {0, bit} for bit in field.names)
            else:
                assert seen == set(field.names)
    for weights in isa.WeightCode:
        matmuls = [op for op in ops if op.blocks and op.weights == weights]
        assert {bool(op.list_limit) for op in matmuls} == {False, True}
    lanes = {op.parallel_lane for op in ops if op.opcode == Opcode.GEMV}
    assert lanes == {mode + cores for mode in (0, isa.HEAD_PARALLEL) for cores in (1, 2, 3, 4)}


def test_random_programs_keep_to_the_opcodes_asked_for():
    case = random_case(TINY, 0, opcodes=[Opcode.GEMM, Opcode.CVO_QUANT])
    used = {op.opcode for op in instructions(case)}
    assert used == {Opcode.LOAD, Opcode.GEMM, Opcode.CVO_QUANT, Opcode.STORE}


def test_random_programs_show_a_wrong_group_exponent_in_ddr():
    class Forgetful(Interpreter):
        def _put(self, addresses, data, exponents=0):
            super()._put(addresses, data)

    case = random_case(TINY, 0, opcodes=[Opcode.CVO_QUANT])
    with pytest.raises(AssertionError):
        assert_same(case.run(Forgetful(TINY)), case.run(Emulator(TINY)))
