"""The SFU's instructions. A task is one row, which is read whole before it is written."""

from numba import float32, float64, int8, int32, int64, uint16

from twinmac.devices.emulator.kernels import l2, lists
from twinmac.devices.emulator.kernels.lanes import (
    Lanes,
    Vector,
    convert,
    full,
    lane_numbers,
    largest,
    load,
    look_up,
    maximum,
    rint,
    store,
    swap_pairs,
    total,
    view,
    where,
)
from twinmac.devices.emulator.kernels.numbers import (
    FLOATS,
    INTS,
    LARGEST,
    WORD,
    align,
    clamp,
    from_bits,
    magnitude,
    ordered,
    peak,
    power_of_two,
    rescale,
    rn,
    scalar,
    to_bits,
)
from twinmac.devices.emulator.state import VALUES
from twinmac.host.jit import Record, inline, kernel
from twinmac.spec.functions import Function
from twinmac.spec.isa import Opcode, Result, Role, RowResult
from twinmac.spec.layout import GROUP, LANES, WORD_BYTES
from twinmac.spec.numbers import ACTIVATION_LIMIT, ALIGN_FRACTION_BITS, KV_LIMIT, MAX_GROUP_EXPONENT

DOUBLES, GROUP_FLOATS, GROUP_INTS = (
    Lanes(float64, LANES),
    Lanes(float32, GROUP),
    Lanes(int32, GROUP),
)
WIDE = Lanes(int64, LANES)
TABLE_BYTES = 2 << 16
ROW_CLOCKS, WORD_CLOCKS = 40, 16


@kernel
def plan(op: Record) -> None:
    op.tasks, op.task_clocks = op.tokens * op.heads, ROW_CLOCKS + WORD_CLOCKS * op.read_words


@inline
def _evaluate(
    machine: Record, op: Record, token: int, a: int, b_row: int, b: Vector, p: int, values: int
) -> tuple[Vector, int]:
    """Write a row's `y` to `values`. Return lanes whose largest is the row's maximum.

    For `PEAK_AND_SUM`, also return the sum of its aligned `u`.
    """
    first, end, hidden, own_group = 0, op.length, 0, -1
    if op.causal:
        end = min(end, op.visible + token)
        if op.tree:
            hidden, own_group = lists.entry(machine, op, token), (op.visible + token - 1) // GROUP
        if op.window:
            each = full(int32(hidden), GROUP_INTS) >> lane_numbers(GROUP_INTS) & 1
            first = op.visible + token - op.window - total(each)
    swap, matrix = op.swap_pairs, op.b_is_matrix
    adds, multiplies = op.role == Role.ADD, op.role == Role.MULTIPLY
    squares, signed = op.opcode == Opcode.CVO_REDUCE_SQUARES, op.reduction == RowResult.MAX
    addend, has_addend = scalar(p), p != 0
    tabled, table = op.function != Function.IDENTITY, machine.functions + TABLE_BYTES * op.function
    least = b if op.b_words else full(-LARGEST, FLOATS)
    peaks = ordered(view(least, int32)) if signed else full(0, INTS)
    dead = full(-LARGEST if signed else 0.0, FLOATS)
    sums, sums_u = full(0, WIDE), op.reduction == RowResult.PEAK_AND_SUM
    for word in range(op.read_words):
        y = from_bits(load(a + WORD_BYTES * word, WORD))
        if swap:
            y = swap_pairs(y)
        if matrix:
            b = from_bits(load(b_row + WORD_BYTES * word, WORD))
        if adds | has_addend:
            y = rn(y + (b if adds else addend))
        if tabled:
            y = view(look_up(table, view(y, int32) >> 16 & 0xFFFF) << 16, float32)
        if not first <= LANES * word <= end - LANES or word // 2 == own_group:
            index = lane_numbers(INTS) + LANES * word
            bits = full(int32(hidden if word // 2 == own_group else 0), INTS) >> (index & GROUP - 1)
            y = where((index >= first) & (index < end) & (bits & 1 == 0), y, dead)
        if sums_u:
            sums += convert(align(y, full(127, INTS)), int64)
        if multiplies | squares:
            y = rn(y * (y if squares else b))
        store(values + 4 * LANES * word, y)
        rank = ordered(view(y, int32)) if signed else magnitude(y)
        peaks = maximum(peaks, rank)
    return peaks, total(sums)


@inline
def _write_int8(machine: Record, op: Record, reg: int, values: int, reference: int) -> None:
    quantises = op.opcode == Opcode.CVO_QUANT
    limit = ACTIVATION_LIMIT if quantises else KV_LIMIT
    lowest = reference - MAX_GROUP_EXPONENT
    for group in range(op.written_words):
        y = load(values + 4 * GROUP * group, GROUP_FLOATS)
        e, exponent = 133, 0
        if quantises:
            e = min(max(largest(magnitude(y)) >> 23, lowest), reference)
            exponent = e - lowest
        # What `align` would cut off lies too far below a half to change the rounding.
        halves = full((133 - e) >> 1, GROUP_INTS), full((134 - e) >> 1, GROUP_INTS)
        rounded = rint(y * power_of_two(halves[0]) * power_of_two(halves[1]))
        word = convert(convert(clamp(rounded, -limit, limit), int32), int8)
        l2.write_word(machine, reg + group, word, exponent)


@inline
def _scaled(n: int, exponent: int, e: int, factor: Vector) -> Vector:
    """`rescale(n, 2^exponent, factor)`, or 0 if the exponent field `e` is 0."""
    power = view(full((exponent + 1023) << 52, WIDE), float64)
    return rescale(full(n if e else 0, DOUBLES) * power, full(1, FLOATS), factor)


@inline
def _row_result(op: Record, values: int, peaks: Vector, exp_sum: int, e: int) -> Vector:
    factor = scalar(op.row_factor)
    if op.reduction == RowResult.PEAK_AND_SUM:
        return _scaled(exp_sum, -ALIGN_FRACTION_BITS, 127, factor)
    if op.reduction == RowResult.TOKEN_SCALE:
        return _scaled(1, e - 140, e, factor)
    if op.reduction != RowResult.SUM:
        return rn(view(ordered(view(peak(peaks), int32)), float32) * factor)
    if op.function == Function.EXP:
        e = 127
    elif op.opcode == Opcode.CVO_REDUCE_SQUARES:
        e = min(max(2 * e - 126, 0), 254)
    sums = full(0, WIDE)
    for word in range(op.read_words):
        sums += convert(align(load(values + 4 * LANES * word, FLOATS), full(e, INTS)), int64)
    return _scaled(total(sums), e - 127 - ALIGN_FRACTION_BITS, e, factor)


@kernel
def run(machine: Record, op: Record, scratch: int, first_task: int, end_task: int) -> None:
    values = scratch + VALUES
    token, head = first_task // op.heads, first_task % op.heads - 1
    for _ in range(first_task, end_task):
        token, head = (token, head + 1) if head + 1 < op.heads else (token + 1, 0)
        a = l2.address(machine, op.src_reg + token * op.src_pitch + head * op.src_step)
        b_row = l2.address(machine, op.b_reg + token * op.b_pitch + head * op.b_step)
        pattern = load(b_row, uint16) if op.b_words else op.immediate
        reference = min(pattern >> 7 & 255, 254)
        a = machine.fifo if op.from_engine else a
        row_reg = op.row_reg + token * op.row_pitch + head * op.row_step
        has_both = op.reduction == RowResult.PEAK_AND_SUM
        p = load(l2.address(machine, row_reg), uint16) if has_both else op.addend
        peaks, exp_sum = _evaluate(machine, op, token, a, b_row, scalar(pattern), p, values)

        reg = op.dest_reg + token * op.dest_pitch + head * op.dest_step
        if op.result == Result.BF16:
            for word in range(op.read_words):
                y = load(values + 4 * LANES * word, FLOATS)
                l2.write_word(machine, reg + word, to_bits(y), 0)
        elif op.result == Result.INT8:
            _write_int8(machine, op, reg, values, reference)
        if op.row_result:
            result = _row_result(op, values, peaks, exp_sum, reference)
            l2.write_row_scalar(machine, row_reg, peak(peaks) if has_both else result)
            if has_both:
                store(l2.address(machine, row_reg) + 2, uint16(largest(view(result, int32)) >> 16))
