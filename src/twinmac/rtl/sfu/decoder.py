"""From a vector instruction to the SFU's controls, by the table in `spec.isa`."""

from typing import Any

from amaranth import Module, Mux, Signal
from amaranth.lib import data

from twinmac.rtl.interfaces import flag
from twinmac.rtl.sfu.lanes import Path
from twinmac.rtl.sfu.reducer import Reduction
from twinmac.spec.functions import Function
from twinmac.spec.isa import (
    MAX_COUNT,
    VECTOR_OPS,
    Opcode,
    Operand,
    Result,
    Role,
    RowResult,
    VectorFlags,
)
from twinmac.spec.layout import ceil_div

_OPCODE_BITS = (max(VECTOR_OPS) ^ min(VECTOR_OPS)).bit_length()
"""The low bits, which tell one vector opcode from another."""


def decoded_layout(lanes: int) -> data.StructLayout:
    words = range(ceil_div(MAX_COUNT, lanes) + 1)
    return data.StructLayout(
        {
            "path": Path,
            "reduction": Reduction,
            "writes_bf16": 1,
            "read_words": words,
            "b_words": words,
            "written_words": words,
        }
    )


def decode(m: Module, op: Any, lanes: int) -> Any:
    """The controls of a valid instruction, without a clock."""
    how: Any = Signal(decoded_layout(lanes), name="decoded")
    path, reduction = how.path, how.reduction
    uses_b = Signal()
    int8 = Signal()
    finds_max = Signal()
    with m.Switch(op.opcode[:_OPCODE_BITS]):
        for opcode, kind in VECTOR_OPS.items():
            with m.Case(opcode % (1 << _OPCODE_BITS)):
                m.d.comb += [
                    uses_b.eq(kind.role != Role.UNUSED),
                    int8.eq(kind.result == Result.INT8),
                    finds_max.eq(kind.reduction == RowResult.MAX),
                    how.writes_bf16.eq(kind.result == Result.BF16),
                    path.b_adds.eq(kind.role == Role.ADD),
                    path.b_multiplies.eq(kind.role == Role.MULTIPLY),
                    path.shifts.eq(opcode == Opcode.CVO_EXP_SCALE),
                    path.squares.eq(opcode == Opcode.CVO_REDUCE_SQUARES),
                    path.function.eq(kind.function),
                    reduction.quantises.eq(opcode == Opcode.CVO_QUANT),
                    reduction.squares.eq(opcode == Opcode.CVO_REDUCE_SQUARES),
                    reduction.exponentials.eq(kind.function == Function.EXP),
                    reduction.row_result.eq(kind.reduction),
                ]

    def pieces(size: int) -> Any:
        return (op.length + (size - 1)).shift_right(size.bit_length() - 1)

    words, groups = pieces(lanes), pieces(2 * lanes)
    read_words = Mux(int8, groups.shift_left(1), words)
    m.d.comb += [
        path.from_engine.eq(flag(op, VectorFlags.from_engine)),
        path.swap_pairs.eq(flag(op, VectorFlags.swap_pairs)),
        path.b_in_l2.eq(uses_b & (op.operand != Operand.IMMEDIATE)),
        path.b_is_matrix.eq(op.operand == Operand.MATRIX),
        path.immediate.eq(op.immediate),
        path.addend.eq(op.addend),
        reduction.int8.eq(int8),
        reduction.has_floor.eq(finds_max & (op.operand == Operand.ROW)),
        reduction.has_row_result.eq(flag(op, VectorFlags.row_result)),
        reduction.row_factor.eq(op.row_factor),
        how.read_words.eq(read_words),
        how.b_words.eq(Mux(op.operand == Operand.MATRIX, read_words, 1)),
        how.written_words.eq(Mux(int8, groups, words)),
    ]
    return how
