import pytest

from tests.compiler.harness import check_run
from twinmac.errors import TwinmacError
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import MatmulFlags, Opcode, Operand, Output, StoreFlags, VectorFlags, encode
from twinmac.spec.program import Program

TINY = PRESETS["tiny"]
SEGMENT_BYTES = {0: 4096, 1: 256}
ROWS = {"tokens": 2, "heads": 1, "length": 64, "src_pitch": 4, "dest_pitch": 4}
TILE = {"rows": 1, "blocks": 1, "groups": 1, "parallel_lane": 4}
VALID = [
    (Opcode.LOAD, {"rows": 2, "lines": 1, "ddr_pitch_lines": 1, "dest_pitch": 2}),
    (
        Opcode.GEMV,
        TILE | {"rows": 2, "src_pitch": 2, "dest_reg": 8, "dest_pitch": 4, "wait_matrix": 1},
    ),
    (Opcode.CVO_EXP, ROWS | {"src_reg": 8, "dest_reg": 8, "wait_matrix": 2}),
    (
        Opcode.STORE,
        {"segment": 1, "planes": 1, "rows": 2, "row_bytes": 128, "ddr_pitch_bytes": 128}
        | {"src_reg": 8, "src_pitch": 4, "wait_matrix": 2, "wait_vector": 1},
    ),
    (Opcode.LOAD, {"segment": 1, "rows": 1, "lines": 1, "dest_reg": 30, "stream_after": 1}),
    (Opcode.GEMV, TILE | {"flags": MatmulFlags.to_sfu}),
    (Opcode.CVO_ADD, ROWS | {"tokens": 1, "flags": VectorFlags.from_engine, "dest_reg": 40}),
]


def check(index=None, arguments=(), opcode=None, **changes):
    code = b"".join(
        encode(opcode or own, **fields | changes) if number == index else encode(own, **fields)
        for number, (own, fields) in enumerate(VALID)
    )
    check_run(Program(code, TINY.hash), arguments, TINY, SEGMENT_BYTES)


@pytest.mark.parametrize(
    ("index", "changes"),
    [
        (None, {}),
        (2, {"opcode": Opcode.CVO_QUANT}),
        (2, {"length": 32, "dest_reg": 10}),  # in the gaps between the source's rows
        (4, {"dest_reg": 8190}),
        (4, {"ddr_offset": 192}),
        (4, {"ddr_offset": 2**32 - 64, "argument_0": 1, "arguments": [128]}),
    ],
)
def test_a_valid_program_passes(index, changes):
    check(index, **changes)


@pytest.mark.parametrize(
    ("index", "changes", "cause"),
    [
        (0, {"rows": 0}, "rows = 0 is outside"),
        (0, {"argument_1": 1, "arguments": [65_534]}, "rows = 0 is outside"),
        (0, {"argument_1": 128}, "argument_1 = 128"),
        (0, {"ddr_offset": 32}, "no multiple of 64"),
        (0, {"segment": 16}, "segment = 16"),
        (0, {"segment": 2}, "segment 2, which has 0"),
        (0, {"dest_pitch": 1}, "rows of its destination overlap"),
        (1, {"rows": 9}, "the engine takes 8"),
        (1, {"rows": 65, "opcode": Opcode.GEMM}, "the engine takes 64"),
        (1, {"parallel_lane": 16}, "1 to 4 cores"),
        (1, {"parallel_lane": 5}, "1 to 4 cores"),
        (1, {"weights": 6}, "weights = 6"),
        (1, {"ddr_offset": 3072}, "reaches byte 4160"),
        (1, {"dest_reg": 0, "dest_pitch": 4, "src_pitch": 4, "groups": 4}, "and source overlap"),
        (1, {"flags": MatmulFlags.w_scale, "w_scale_reg": 15}, "and channel scales overlap"),
        (1, {"flags": MatmulFlags.bias, "bias_reg": 8189}, "biases would pass the end of L2"),
        (1, {"wait_matrix": 0}, "wait_matrix = 0 leaves a race: it needs 1"),
        (1, {"wait_matrix": 2}, "would hang"),
        (2, {"dest_reg": 9}, "destination and source overlap"),
        (2, {"dest_pitch": 5}, "destination and source overlap"),
        (2, {"flags": VectorFlags.row_result, "row_reg": 8, "row_pitch": 4}, "results overlap"),
        (2, {"opcode": Opcode.CVO_QUANT, "operand": Operand.MATRIX}, "cannot be a matrix"),
        (2, {"wait_matrix": 1}, "it needs 2"),
        (2, {"wait_store": 1}, "would hang"),
        (3, {"wait_vector": 0}, "wait_vector = 0 leaves a race"),
        (3, {"ddr_offset": 32}, "reaches byte 288"),
        (3, {"ddr_offset": 2}, "multiples of 32"),
        (3, {"ddr_pitch_bytes": 96}, "rows of its DDR destination overlap"),
        (3, {"flags": StoreFlags.scalar}, "has 2 bytes"),
        (4, {"dest_reg": 8191}, "destination would pass the end of L2"),
        (4, {"stream_after": 0}, "stream_after = 0 leaves a race"),
        (4, {"dest_reg": 15, "wait_vector": 1}, "wait_store = 0 leaves a race"),
        (5, {"output": Output.RAW}, "one row of BF16"),
        (6, {"length": 32}, "one row of 64 values"),
        (6, {"dest_reg": 0}, "conflicts with the matmul that feeds it"),
        (6, {"wait_matrix": 4}, "would hang"),
        (2, {"flags": VectorFlags.from_engine}, "brings one row"),
        (2, {"flags": VectorFlags.from_engine, "tokens": 1}, "nothing has just fed"),
        (1, {"flags": MatmulFlags.to_sfu, "rows": 1}, "nothing takes"),
    ],
)
def test_a_fault_names_its_instruction_and_cause(index, changes, cause):
    with pytest.raises(TwinmacError, match=rf"^instruction {index} .*{cause}"):
        check(index, **changes)


def test_other_hardware_an_unknown_opcode_and_an_overlong_program_are_refused():
    load = encode(VALID[0][0], **VALID[0][1])
    for code, hardware, cause in [
        (load, PRESETS["kv260"], "other hardware"),
        (load + bytes(64), TINY, "instruction 1: 0x0 is no opcode"),
        (load * 65_536, TINY, "holds 65,535"),
    ]:
        with pytest.raises(TwinmacError, match=cause):
            check_run(Program(code, TINY.hash), [], hardware)
