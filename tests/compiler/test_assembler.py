from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
import pytest

from tests.compiler.harness import Harness
from tests.random_programs import assert_same, random_case
from twinmac.compiler.assembler import Assembler
from twinmac.compiler.expression import POSITION, ROUNDS, TOKENS, Runs
from twinmac.devices.emulator import Emulator
from twinmac.errors import TwinmacError
from twinmac.spec.config import PRESETS
from twinmac.spec.instruction import Unit
from twinmac.spec.isa import FORMATS, LOAD, MATMUL, MatmulFlags, Opcode, VectorFlags
from twinmac.spec.program import Label, Program
from twinmac.spec.table import decode, flatten

KV260, TINY = PRESETS["kv260"], PRESETS["tiny"]
WAITS = ["wait_matrix", "wait_vector", "wait_store", "stream_after"]
ONE_TILE = {"rows": 1, "blocks": 1, "groups": 1}
ONE_ROW = {"tokens": 1, "heads": 1, "length": 64}
STORE_ROW = {"planes": 1, "rows": 1, "row_bytes": 128}


def waits(program):
    return np.frombuffer(program.code, LOAD.dtype)[WAITS].tolist()


def test_an_instruction_waits_for_what_it_conflicts_with_and_nothing_else():
    out = Assembler(KV260)
    out.emit(Opcode.LOAD, rows=1, lines=1, dest_reg=0)
    out.emit(Opcode.GEMM, **ONE_TILE, src_reg=0, dest_reg=10)  # reads what its own unit wrote
    out.emit(Opcode.GEMM, **ONE_TILE, src_reg=50, dest_reg=10)  # its own unit writes in order
    out.emit(Opcode.CVO_EXP, **ONE_ROW, src_reg=13, dest_reg=20)
    out.emit(Opcode.CVO_EXP, **ONE_ROW, src_reg=14, dest_reg=30)  # just past the matmul's result
    out.emit(Opcode.STORE, **STORE_ROW, src_reg=20, segment=1)
    out.emit(Opcode.GEMM, **ONE_TILE, src_reg=50, dest_reg=14, segment=1, ddr_offset=64)
    out.emit(Opcode.LOAD, rows=1, lines=1, dest_reg=20, segment=1, ddr_offset=128)
    out.emit(Opcode.STORE, **STORE_ROW, src_reg=60, segment=1, ddr_offset=1024)
    assert waits(out.routine().program) == [
        (0, 0, 0, 0),
        (1, 0, 0, 0),
        (0, 0, 0, 0),
        (3, 0, 0, 0),
        (0, 0, 0, 0),
        (0, 1, 0, 0),
        (0, 2, 0, 1),
        (0, 1, 1, 0),
        (4, 0, 0, 0),
    ]


def test_waits_and_bounds_hold_for_every_run():
    def assemble(runs):
        out = Assembler(TINY, runs, {0: 64 * 100})
        out.emit(Opcode.LOAD, rows=TOKENS, lines=1, dest_pitch=100, ddr_offset=POSITION * 64)
        out.emit(Opcode.CVO_EXP, **ONE_ROW, src_reg=700, dest_reg=5000)
        return out.routine().program

    assert waits(assemble(Runs(range(1, 8), 0, 100)))[1] == (0, 0, 0, 0)
    assert waits(assemble(Runs(range(1, 9), 0, 100)))[1] == (1, 0, 0, 0)
    with pytest.raises(TwinmacError, match="reaches byte 6464 of segment 0"):
        assemble(Runs(range(1, 8), 0, 101))
    with pytest.raises(TwinmacError, match="end of L2"):
        assemble(Runs(range(1, 84), 0, 100))
    with pytest.raises(TwinmacError, match="rows = 0"):
        assemble(Runs(range(8), 0, 100))


def test_a_round_waits_for_the_one_before_and_not_for_what_came_before_the_loop():
    out = Assembler(KV260, Runs(range(1, 9), 0, 8))
    for reg in (0, 2, 4):
        out.emit(Opcode.LOAD, rows=1, lines=1, dest_reg=reg)
    for reg in (100, 200):
        out.emit(Opcode.CVO_EXP, **ONE_ROW, src_reg=2, dest_reg=reg)
    with out.loop(ROUNDS, Runs()):
        out.emit(Opcode.CVO_EXP, **ONE_ROW, src_reg=2, dest_reg=10)  # its unit has seen the loads
        out.emit(Opcode.GEMM, **ONE_TILE, src_reg=10, dest_reg=20)
        out.emit(Opcode.GEMM, **ONE_TILE, src_reg=50, dest_reg=30)
    routine = out.routine()
    table = decode(routine.program, routine.arguments(0, 3, rounds=3))
    assert table["instruction"].tolist() == [*range(5), *[6, 7, 8] * 3]
    assert table["wait_matrix"][5::3].tolist() == [2, 4, 6]  # the first matmul, which read word 10
    assert table["wait_vector"][6::3].tolist() == [3, 4, 5]


def test_a_loop_cannot_hold_another_or_end_in_the_direct_fifo():
    out = Assembler(KV260)
    with out.loop(2, Runs()):
        out.emit(Opcode.GEMM, **ONE_TILE, flags=MatmulFlags.to_sfu)
        with pytest.raises(TwinmacError, match="cannot hold another"), out.loop(2, Runs()):
            pass
    out.emit(Opcode.CVO_EXP, **ONE_ROW, dest_reg=50, flags=VectorFlags.from_engine)
    with pytest.raises(TwinmacError, match="direct FIFO at the end of a loop"):
        out.routine()


def test_expressions_that_differ_by_a_constant_share_a_register():
    out = Assembler(KV260, Runs(range(1, 2), 1, 9))
    for offset in (-64, 640):
        out.emit(Opcode.LOAD, rows=1, lines=1, ddr_offset=POSITION * 64 + offset, label="fetch")
    routine = out.routine()
    assert routine.arguments(3, 1) == [192]
    assert routine.program.labels == (Label("fetch"),) * 2


@pytest.mark.parametrize(
    "fields", [{"dest_reg": 65_536}, {"dest_reg": -1}, {"dest_pitch": TOKENS}, {"colour": 1}]
)
def test_a_field_that_cannot_be_encoded_is_named(fields):
    with pytest.raises(TwinmacError, match=rf"instruction 0 \(LOAD\).*{next(iter(fields))}"):
        Assembler(KV260).emit(Opcode.LOAD, rows=1, lines=1, **fields)


def test_too_many_arguments_are_refused():
    out = Assembler(KV260)
    with pytest.raises(TwinmacError, match="more than 63 arguments"):
        for factor in range(1, 65):
            out.emit(Opcode.LOAD, rows=1, lines=TOKENS * factor)


def hurried(program, arguments, priority):
    """The program as it would run if units earlier in `priority` were infinitely faster."""
    program = flatten(program, arguments)
    records = np.frombuffer(program.code, MATMUL.dtype)
    units = [FORMATS[Opcode(opcode)].unit for opcode in records["opcode"]]
    queues = [[index for index, unit in enumerate(units) if unit == own] for own in Unit]
    sends = (np.array(units) == Unit.MATRIX) & (records["flags"] & MatmulFlags.to_sfu != 0)
    needs, done, order = waits(program), [0, 0, 0], []

    def may_run(index):
        *counts, stream_after = needs[index]
        is_next = queues[units[index]][done[units[index]]] == index
        met = all(have >= need for have, need in zip(done, counts, strict=True))
        return is_next and met and done[Unit.STORE] >= stream_after

    while len(order) < len(program):
        heads = [queues[unit][done[unit]] for unit in priority if done[unit] < len(queues[unit])]
        steps = [[i, i + 1] if sends[i] else [i] for i in heads if i == 0 or not sends[i - 1]]
        for index in next(step for step in steps if all(map(may_run, step))):
            order.append(index)
            done[units[index]] += 1
    return Program(b"".join(program.code[64 * i :][:64] for i in order), program.hardware_hash)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_give_one_result_whichever_unit_runs_ahead(seed):
    case = random_case(TINY, seed, steps=40)
    expected = case.run(Emulator(TINY))
    for priority in permutations(Unit):
        other = replace(case, program=hurried(case.program, case.arguments, priority))
        assert_same(other.run(Emulator(TINY)), expected)


@pytest.mark.parametrize("name", ["gemma3", "blocks"])
def test_models_give_one_result_whichever_unit_runs_ahead(converted, name):
    ids = np.random.default_rng(1).integers(0, 300, 151)

    def logits(harness):
        prompt = harness.logits(ids[:150], [120])
        return np.concatenate([prompt, harness.run(ids[150:], 150, "gemv")])

    harness = Harness(converted(name), KV260, 200)
    expected = logits(harness)
    for priority in permutations(Unit):
        harness = Harness(converted(name), KV260, 200)
        harness.rewrite = partial(hurried, priority=priority)
        np.testing.assert_array_equal(logits(harness), expected)
