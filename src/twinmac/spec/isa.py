"""The instruction set: one table of fields, operands and rules, from which all else follows.

An instruction is 64 bytes, little-endian. A program is a list of them, with loops and no branches;
its result is that of running them one after another.

**Units.** The matrix, vector and store units each run their own instructions in order, beside one
another. An instruction starts once each unit has finished as many instructions as its `wait_*`
field says. The vector and store units finish one instruction before they start the next. The
matrix unit overlaps them but writes in order, so it waits for itself only to read what it wrote.
It reads DDR far ahead of all that, held back by `stream_after` alone.

**Arguments.** Up to seven fields of each format are dynamic: the argument register that
`argument_i` names is added to the i-th, which wraps at its size. Register 0 is always zero. So one
program serves any batch size and position.

**Lists.** A list is consecutive argument registers, the *entries*, from `list_at` on. Register
numbers wrap at 4,096. Where `list_limit` is not 0, one axis of an operand in DDR is *listed*: its
i-th index is the i-th entry instead of i. That is how a cache lies in pages anywhere in a pool, and
how each row has its own position and slot. An entry that is not below `list_limit` is outside the
segment, and every index below it must be inside.

**Addresses.** `*_reg` fields are L2 word addresses, and pitches and steps count words. A *row
scalar* is the first BF16 value of a word; writing one clears the rest of the word. `ddr_offset` is
in bytes from the base of `segment`.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from twinmac.spec.functions import Function
from twinmac.spec.instruction import (
    ARGUMENTS,
    NO_UNIT,
    Access,
    Box,
    Field,
    Format,
    Place,
    Rule,
    Unit,
    select,
)
from twinmac.spec.layout import BLOCK, GROUP, LANES, LINE_BYTES, WORD_BYTES, ceil_div
from twinmac.spec.weights import VALUES, WEIGHT_FORMATS

ARCHITECTURE_VERSION = 2
"""Part of the configuration hash. Raise it when an instruction or a register changes meaning."""

MAX_INSTRUCTIONS = 65_535
SEGMENTS = 16
MAX_GROUPS = 2048
MAX_COUNT = 65_535
MAX_ROUNDS = 255
MAX_BODY = 448


class Opcode(enum.IntEnum):
    GEMM = 0x01
    GEMV = 0x02
    LOAD = 0x03
    STORE = 0x08
    LOOP = 0x0C
    CVO_ADD = 0x10
    CVO_SCALE = 0x11
    CVO_EXP = 0x12
    CVO_GELU = 0x13
    CVO_SILU = 0x14
    CVO_RECIP = 0x15
    CVO_RSQRT = 0x16
    CVO_EXP_SCALE = 0x17
    CVO_REDUCE_SUM = 0x18
    CVO_REDUCE_SQUARES = 0x19
    CVO_REDUCE_MAX = 0x1A
    CVO_REDUCE_ABSMAX = 0x1B
    CVO_QUANT = 0x1C
    CVO_PACK = 0x1D
    CVO_TANH = 0x1E


class MatmulFlags(enum.IntFlag):
    w_scale = 1
    a_scale = 2
    bias = 4
    findemax = 8
    to_sfu = 16
    settled = 32


class StoreFlags(enum.IntFlag):
    scalar = 1


class VectorFlags(enum.IntFlag):
    row_result = 1
    causal = 2
    swap_pairs = 4
    from_engine = 8
    tree = 16


WeightCode = enum.IntEnum("WeightCode", {form.name: form.code for form in WEIGHT_FORMATS})


class Output(enum.IntEnum):
    BF16 = 0
    INT8 = 1
    RAW = 2


BLOCK_WORDS = {Output.BF16: 4, Output.INT8: 2, Output.RAW: 16}
"""Words that a matmul writes for each row of each block."""

OPEN_BLOCKS = 2
"""The last blocks of a row, which `flags.settled` leaves out."""

HEAD_PARALLEL = 16
"""The mode bit of `parallel_lane`. The four bits below it count the active cores."""


class Operand(enum.IntEnum):
    """Where a vector instruction finds `b`."""

    IMMEDIATE = 0
    ROW = 1
    MATRIX = 2


class Role(enum.IntEnum):
    """What a vector operation does with `b`."""

    UNUSED = 0
    ADD = 1
    MULTIPLY = 2
    REFERENCE = 3


class Result(enum.IntEnum):
    """What it writes to `dest_reg`."""

    NONE = 0
    BF16 = 1
    INT8 = 2


class RowResult(enum.IntEnum):
    ABSMAX = 0
    MAX = 1
    SUM = 2
    TOKEN_SCALE = 3
    PEAK_AND_SUM = 4


SUMS = (RowResult.SUM, RowResult.PEAK_AND_SUM)


class VectorOp(NamedTuple):
    function: Function
    role: Role
    result: Result
    reduction: RowResult


_F, _B, _Y, _R = Function, Role, Result, RowResult
VECTOR_OPS = {
    Opcode.CVO_ADD: VectorOp(_F.IDENTITY, _B.ADD, _Y.BF16, _R.ABSMAX),
    Opcode.CVO_SCALE: VectorOp(_F.IDENTITY, _B.MULTIPLY, _Y.BF16, _R.ABSMAX),
    Opcode.CVO_EXP: VectorOp(_F.EXP, _B.ADD, _Y.BF16, _R.SUM),
    Opcode.CVO_GELU: VectorOp(_F.GELU, _B.MULTIPLY, _Y.BF16, _R.ABSMAX),
    Opcode.CVO_SILU: VectorOp(_F.SILU, _B.MULTIPLY, _Y.BF16, _R.ABSMAX),
    Opcode.CVO_RECIP: VectorOp(_F.RECIP, _B.MULTIPLY, _Y.BF16, _R.ABSMAX),
    Opcode.CVO_RSQRT: VectorOp(_F.RSQRT, _B.MULTIPLY, _Y.BF16, _R.ABSMAX),
    Opcode.CVO_EXP_SCALE: VectorOp(_F.EXP, _B.MULTIPLY, _Y.BF16, _R.PEAK_AND_SUM),
    Opcode.CVO_REDUCE_SUM: VectorOp(_F.IDENTITY, _B.REFERENCE, _Y.NONE, _R.SUM),
    Opcode.CVO_REDUCE_SQUARES: VectorOp(_F.IDENTITY, _B.REFERENCE, _Y.NONE, _R.SUM),
    Opcode.CVO_REDUCE_MAX: VectorOp(_F.IDENTITY, _B.REFERENCE, _Y.NONE, _R.MAX),
    Opcode.CVO_REDUCE_ABSMAX: VectorOp(_F.IDENTITY, _B.UNUSED, _Y.NONE, _R.ABSMAX),
    Opcode.CVO_QUANT: VectorOp(_F.IDENTITY, _B.REFERENCE, _Y.INT8, _R.TOKEN_SCALE),
    Opcode.CVO_PACK: VectorOp(_F.IDENTITY, _B.MULTIPLY, _Y.INT8, _R.ABSMAX),
    Opcode.CVO_TANH: VectorOp(_F.TANH, _B.MULTIPLY, _Y.BF16, _R.ABSMAX),
}

_COUNT = (1, MAX_COUNT)
_SEGMENT = Field("segment", 1, "The DDR segment", (0, SEGMENTS - 1))
_NO_FLAGS = Field("flags", 1, "None", (0, 0))
_LIST_AT = Field("list_at", 2, "The register of the list's first entry")
_LIST_LIMIT = Field("list_limit", 2, "Every entry is below this; 0 for no list")
_VECTOR_WORDS = BLOCK // LANES


def _l2(box: Any, writes: bool = False) -> Place:
    return Place(Access.WRITES_L2 if writes else Access.READS_L2, box)


def _listed_rows(f: Any) -> Any:
    return (f.list_limit != 0) * f.rows


MATMUL = Format(
    "matmul",
    Unit.MATRIX,
    """For each row `m` and channel `n` of `blocks` whole blocks,

    sum = Σ_g dot32(a[m, g], w[n, g]) · sub_scale[n, g] << exponent[m, g]
    y   = rescale(sum, channel_scale[n], token_scale[m]), then rn(y + bias[n])

where `a[m, g]` is the word at `src_reg + m · src_pitch + g`, and the tile or page of block `b` and
group `g` starts `b · block_stride_lines + g · group_stride_lines` lines after `ddr_offset`. A scale
whose flag is clear is 1, and such a bias 0. Row `m` goes to `dest_reg + m · dest_pitch` as:

- `BF16`: `y`.
- `INT8`: the Scaler's `clamp(round(round(x · s) · r), −128, 127)`, where `x` is
  `y · 2^requant_shift` rounded to nearest even and saturated to −32,768…32,767.
- `RAW`: `sum` as a 64-bit integer.

Without a list, `b` and `g` count from 0. With one, `b` is listed; but for `VALUES` an entry `e`
gives the two groups `2e` and `2e + 1`. Either way an entry is a page of 64 slots.

`flags.findemax` writes each row's largest `|y|`, whose exponent is the row's `e_max`, as the row
scalar at `e_max_reg + m`. With `flags.settled` that is instead the largest `y` outside the last two
blocks, counting from the most negative finite value: a causal mask hides none of those scores.

`flags.to_sfu` needs one row and `BF16`, and sends `y` down the direct FIFO in place of L2; the next
instruction must take all of it with `flags.from_engine`.""",
    modes=(
        Field("flags", 1, "What the post-process applies", names=MatmulFlags),
        _SEGMENT,
        Field("weights", 1, "The layout in DDR", names=WeightCode),
    ),
    dynamic=(
        Field("ddr_offset", 4, "The first tile or page", multiple=64),
        Field("rows", 2, "Rows of activations, at most the engine's `max_rows`", _COUNT),
        Field("blocks", 2, "Blocks of 64 channels", _COUNT),
        Field("groups", 2, "Groups of 32 along the reduction", (1, MAX_GROUPS)),
        _LIST_AT,
        Field("dest_reg", 2, "Results"),
        Field("e_max_reg", 2, "Largest magnitudes: a row scalar a word"),
    ),
    static=(
        Field("requant_s", 4, "Two's complement, 18 bits with 12 of fraction", (0, 2**18 - 1)),
        Field("requant_r", 4, "Two's complement, 21 bits with 20 of fraction", (0, 2**21 - 1)),
        Field("block_stride_lines", 2, "From one block to the next in DDR"),
        Field("group_stride_lines", 2, "From one group to the next in DDR"),
        _LIST_LIMIT,
        Field("src_reg", 2, "INT8 activations"),
        Field("src_pitch", 2, "From row to row; an odd pitch spreads reads over L2's banks"),
        Field("dest_pitch", 2, "From row to row"),
        Field("w_scale_reg", 2, "Channel scales, BF16, 4 words a block"),
        Field("bias_reg", 2, "Biases, BF16, 4 words a block"),
        Field("a_scale_reg", 2, "Token scales: a row scalar a word"),
        Field("output", 1, "The format of the results", names=Output),
        Field("parallel_lane", 1, "GEMV: active cores, plus 16 for head-parallel", (0, 31)),
        Field("requant_shift", 1, "Two's complement"),
    ),
    implied={
        "unit_lines": lambda f: select(f.weights, {it.code: it.lines for it in WEIGHT_FORMATS}),
        "block_words": lambda f: select(f.output, BLOCK_WORDS),
        "cores": lambda f: f.parallel_lane & (HEAD_PARALLEL - 1),
        "paired": lambda f: f.weights == VALUES.code,
        "list_length": lambda f: (
            (f.list_limit != 0) * select(f.paired, {True: ceil_div(f.groups, 2), False: f.blocks})
        ),
        "sends": lambda f: f.to_sfu * f.blocks * BLOCK,
    },
    places={
        "weights": Place(
            Access.READS_DDR,
            lambda f: Box(
                f.ddr_offset,
                f.unit_lines * LINE_BYTES,
                (f.blocks, f.block_stride_lines * LINE_BYTES),
                (f.groups, f.group_stride_lines * LINE_BYTES),
                (f.list_limit * (f.paired == 0), 2 * f.list_limit * f.paired),
            ),
        ),
        "source": _l2(lambda f: Box(f.src_reg, f.groups, (f.rows, f.src_pitch))),
        "token scales": _l2(lambda f: Box(f.a_scale_reg, f.a_scale * 1, (f.rows, 1))),
        "channel scales": _l2(lambda f: Box(f.w_scale_reg, f.w_scale * f.blocks * _VECTOR_WORDS)),
        "biases": _l2(lambda f: Box(f.bias_reg, f.bias * f.blocks * _VECTOR_WORDS)),
        "destination": _l2(
            lambda f: Box(
                f.dest_reg, (f.to_sfu == 0) * f.blocks * f.block_words, (f.rows, f.dest_pitch)
            ),
            writes=True,
        ),
        "row results": _l2(lambda f: Box(f.e_max_reg, f.findemax * 1, (f.rows, 1)), writes=True),
    },
    rules=(
        Rule("the engine takes {gemm_rows} rows", lambda f: f.rows <= f.gemm_rows, (Opcode.GEMM,)),
        Rule("the engine takes {gemv_rows} rows", lambda f: f.rows <= f.gemv_rows, (Opcode.GEMV,)),
        Rule(
            "parallel_lane must select 1 to {gemv_cores} cores",
            lambda f: (f.cores != 0) & (f.cores <= f.gemv_cores),
            (Opcode.GEMV,),
        ),
        Rule(
            "the direct FIFO carries one row of BF16",
            lambda f: (f.to_sfu == 0) | (f.rows == 1) & (f.output == Output.BF16),
        ),
    ),
)

LOAD = Format(
    "load",
    Unit.MATRIX,
    """Copies planes of `rows` rows of `lines` lines from DDR to L2, through the weight stream. The
rows in DDR may be listed.""",
    modes=(_NO_FLAGS, _SEGMENT),
    dynamic=(
        Field("ddr_offset", 4, "The first row of the first plane", multiple=64),
        Field("rows", 2, "Rows in a plane", _COUNT),
        Field("lines", 2, "Lines in a row, two words each", (1, MAX_COUNT // 2)),
        _LIST_AT,
    ),
    static=(
        Field("ddr_plane_lines", 2, "From plane to plane in DDR"),
        Field("ddr_pitch_lines", 2, "From row to row in DDR"),
        _LIST_LIMIT,
        Field("more_planes", 2, "Planes after the first", (0, MAX_COUNT - 1)),
        Field("dest_reg", 2, "The first row of the first plane"),
        Field("dest_plane", 2, "From plane to plane"),
        Field("dest_pitch", 2, "From row to row"),
    ),
    implied={"planes": lambda f: f.more_planes + 1, "list_length": _listed_rows},
    places={
        "DDR source": Place(
            Access.READS_DDR,
            lambda f: Box(
                f.ddr_offset,
                f.lines * LINE_BYTES,
                (f.planes, f.ddr_plane_lines * LINE_BYTES),
                (f.rows, f.ddr_pitch_lines * LINE_BYTES),
                (0, f.list_limit),
            ),
        ),
        "destination": _l2(
            lambda f: Box(
                f.dest_reg, 2 * f.lines, (f.planes, f.dest_plane), (f.rows, f.dest_pitch)
            ),
            writes=True,
        ),
    },
    rules=(),
)

STORE = Format(
    "store",
    Unit.STORE,
    """Copies `planes` × `rows` rows of exactly `row_bytes` bytes from L2 to DDR, and finishes when
DDR has answered the last write. Each row starts on a multiple of 32 bytes in DDR. With
`flags.scalar` a row is one row scalar, `row_bytes` is 2, and it may start on any even byte. The
rows in DDR may be listed, and no two of the entries may then be the same.""",
    modes=(Field("flags", 1, "The kind of row", names=StoreFlags), _SEGMENT),
    dynamic=(
        Field("ddr_offset", 4, "The first row of the first plane", multiple=2),
        Field("rows", 2, "Rows in a plane", _COUNT),
        _LIST_AT,
    ),
    static=(
        Field("row_bytes", 4, "Bytes in a row", (1, 2**20)),
        Field("ddr_plane_bytes", 4, "From plane to plane in DDR", multiple=2),
        Field("ddr_pitch_bytes", 4, "From row to row in DDR", multiple=2),
        _LIST_LIMIT,
        Field("planes", 2, "Planes", _COUNT),
        Field("src_reg", 2, "The first row of the first plane"),
        Field("src_plane", 2, "From plane to plane"),
        Field("src_pitch", 2, "From row to row"),
    ),
    implied={"row_words": lambda f: ceil_div(f.row_bytes, WORD_BYTES), "list_length": _listed_rows},
    places={
        "source": _l2(
            lambda f: Box(f.src_reg, f.row_words, (f.planes, f.src_plane), (f.rows, f.src_pitch))
        ),
        "DDR destination": Place(
            Access.WRITES_DDR,
            lambda f: Box(
                f.ddr_offset,
                f.row_bytes,
                (f.planes, f.ddr_plane_bytes),
                (f.rows, f.ddr_pitch_bytes),
                (0, f.list_limit),
            ),
        ),
    },
    rules=(
        Rule(
            "listed rows have a pitch below 65,536",
            lambda f: (f.list_limit == 0) | (f.ddr_pitch_bytes <= MAX_COUNT),
        ),
        Rule("a row scalar has 2 bytes", lambda f: (f.scalar == 0) | (f.row_bytes == 2)),
        Rule(
            "other rows must start on multiples of 32 bytes",
            lambda f: (
                f.scalar
                | (((f.ddr_offset | f.ddr_plane_bytes | f.ddr_pitch_bytes) & (WORD_BYTES - 1)) == 0)
            ),
        ),
    ),
)


def _of_opcode(member: str) -> Any:
    return lambda f: select(
        f.opcode, {op: int(getattr(it, member)) for op, it in VECTOR_OPS.items()}
    )


def _rows(f: Any, name: str, words: Any) -> Box:
    reg, pitch, step = (getattr(f, f"{name}_{part}") for part in ("reg", "pitch", "step"))
    return Box(reg, words, (f.tokens, pitch), (f.heads, step))


VECTOR = Format(
    "vector",
    Unit.VECTOR,
    """Works on `tokens` × `heads` rows of `length` BF16 values. Row `(t, h)` of an operand is at
`reg + t · pitch + h · step`. Every operation is one path through the same pipeline:

    u = f(rn(a + p))        p is b where b is added, else `addend`
    y = rn(u · q)           q is b where b multiplies, u for squares, else 1

`b` is `immediate`, a row scalar, or a matrix like `a`; a *reference* `b` must not be a matrix.
`flags.swap_pairs` exchanges values 2i and 2i + 1 of `a`. `flags.from_engine` takes `a` from the
direct FIFO: one row, whose `length` is the matmul's 64 · `blocks`.

Value `i` is *live* if `i < length` and, with `flags.causal`, `i < visible + t` and (unless `window`
is 0) `i ≥ visible + t − window`. Any other value gives 0 and takes no part in a maximum, sum or
exponent. Whole words are read and written: `ceil(length / 16)` a row, or for INT8 results
`ceil(length / 32)` written and twice as many read.

`flags.tree` masks a tree of guesses, under `flags.causal`. Entry `t` of the list *hides* values in
the group of 32 that holds `visible + t − 1`, bit `j` the j-th. They are not live, and the window
reaches one value further back for each bit that is set.

With `flags.row_result` a row scalar goes to `row_reg`. With `c` = `row_factor` it is:

- `ABSMAX`: `rn(max |y| · c)`.
- `MAX`: `rn(max y · c)`, counting from `b` if that is a row scalar, and else from the most negative
  finite value.
- `SUM`: `rescale(Σ align(y, e) · 2⁻²³, 2^(e − 127), c)`, and 0 if `e` is 0. The reference `e` is
  127 for `CVO_EXP`, `E(b)` for `CVO_REDUCE_SUM`, and `2 · E(b) − 126` within 0…254 for
  `CVO_REDUCE_SQUARES`. So `b` should be the row's largest magnitude.
- `TOKEN_SCALE`: `rn(2^(E(b) − 140) · c)`, and 0 if `E(b)` is 0.
- `PEAK_AND_SUM`: `max |y|`, and as the word's second value the `SUM` of `u`, with `e` = 127.

`CVO_EXP_SCALE` is `CVO_EXP` and `CVO_SCALE` in one pass. Its `p` is the row scalar that it finds at
`row_reg`, where its row results then go.

`CVO_QUANT` also takes the largest magnitude as `b`. A group's `e` is its largest `E(y)`, kept
within `E(b) − 7…E(b)`, and its word gets the group exponent `e − E(b) + 7`. A value becomes
`align(y, e) / 2¹⁷`, rounded to nearest even and saturated to ±127. `CVO_PACK` does the same with
`e` = 133, ±119 and group exponent 0: it rounds `y` to an integer for the KV cache.""",
    modes=(
        Field("flags", 1, "Masking, and where `a` comes from", names=VectorFlags),
        Field("operand", 1, "Where `b` comes from", names=Operand),
    ),
    dynamic=(
        Field("src_reg", 4, "`a`", (0, 65_535)),
        Field("tokens", 2, "The outer count of rows", _COUNT),
        Field("length", 2, "Values in a row", _COUNT),
        Field("visible", 2, "Live values of the first token"),
        _LIST_AT,
        Field("b_reg", 2, "`b`"),
        Field("dest_reg", 2, "`y`"),
    ),
    static=(
        Field("heads", 2, "The inner count of rows", _COUNT),
        Field("src_pitch", 2, "From token to token"),
        Field("src_step", 2, "From head to head"),
        Field("b_pitch", 2, "From token to token"),
        Field("b_step", 2, "From head to head"),
        Field("dest_pitch", 2, "From token to token"),
        Field("dest_step", 2, "From head to head"),
        Field("row_reg", 2, "Row results"),
        Field("row_pitch", 2, "From token to token"),
        Field("row_step", 2, "From head to head"),
        Field("immediate", 2, "BF16: `b`, if it is not in L2"),
        Field("addend", 2, "BF16: added to `a` where `b` is not"),
        Field("row_factor", 2, "BF16: multiplies the row result"),
        Field("window", 2, "The sliding window, or 0"),
    ),
    implied={
        **{member: _of_opcode(member) for member in VectorOp._fields},
        "read_words": lambda f: select(
            f.result == Result.INT8,
            {True: 2 * ceil_div(f.length, GROUP), False: ceil_div(f.length, LANES)},
        ),
        "written_words": lambda f: select(
            f.result, {Result.BF16: f.read_words, Result.INT8: f.read_words // 2}
        ),
        "b_is_matrix": lambda f: (f.role != Role.UNUSED) & (f.operand == Operand.MATRIX),
        "b_words": lambda f: (
            (f.role != Role.UNUSED)
            * select(f.operand, {Operand.ROW: 1, Operand.MATRIX: f.read_words})
        ),
        "list_length": lambda f: f.tree * f.tokens,
        "takes": lambda f: f.from_engine * f.length,
    },
    places={
        "source": _l2(lambda f: _rows(f, "src", (f.from_engine == 0) * f.read_words)),
        "b": _l2(lambda f: _rows(f, "b", f.b_words)),
        "destination": _l2(lambda f: _rows(f, "dest", f.written_words), writes=True),
        "row results": _l2(lambda f: _rows(f, "row", f.row_result * 1), writes=True),
    },
    rules=(
        Rule(
            "a reference cannot be a matrix",
            lambda f: f.operand != Operand.MATRIX,
            tuple(opcode for opcode, it in VECTOR_OPS.items() if it.role == Role.REFERENCE),
        ),
        Rule("it needs flags.row_result", lambda f: f.row_result, (Opcode.CVO_EXP_SCALE,)),
        Rule(
            "the direct FIFO brings one row",
            lambda f: (f.from_engine == 0) | (f.tokens == 1) & (f.heads == 1),
        ),
    ),
)

LOOP = Format(
    "loop",
    NO_UNIT,
    """Runs the next `body` instructions `rounds` times. They must be within the program, and none a
`LOOP`. Each round has a *descriptor*: in round `k`, from 0, an `argument_i` of 64 or more names the
register that is `frame + k · frame_step` further on.

Waits count instructions as they stand in the program. Every round after the first raises each wait,
from then on, by the body's instructions for that unit. So a wait keeps its distance: one that ends
just before the body means, in later rounds, the end of the round before.""",
    modes=(_NO_FLAGS,),
    dynamic=(Field("rounds", 4, "Rounds", (1, MAX_ROUNDS)),),
    static=(
        Field("body", 2, "Instructions in a round", (1, MAX_BODY)),
        Field("frame", 2, "To the first descriptor", (0, ARGUMENTS - 1)),
        Field("frame_step", 2, "From one descriptor to the next", (0, ARGUMENTS - 1)),
    ),
    implied={},
    places={},
    rules=(),
)

FORMATS = {
    Opcode.GEMM: MATMUL,
    Opcode.GEMV: MATMUL,
    Opcode.LOAD: LOAD,
    Opcode.STORE: STORE,
    Opcode.LOOP: LOOP,
    **dict.fromkeys(VECTOR_OPS, VECTOR),
}
ALL_FORMATS = tuple(dict.fromkeys(FORMATS.values()))


def encode(opcode: Opcode, **fields: int) -> bytes:
    """One instruction. Fields left out are 0."""
    record = np.zeros((), FORMATS[opcode].dtype)
    record["opcode"] = opcode
    for name, value in fields.items():
        record[name] = value
    return record.tobytes()
