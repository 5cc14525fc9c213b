"""`GEMM` and `GEMV`, which give the same bits. A task is one block of one band of rows."""

from numba import float32, float64, int8, int32, int64

from twinmac.devices.emulator.kernels import l2, products
from twinmac.devices.emulator.kernels.lanes import (
    Lanes,
    Vector,
    clear,
    convert,
    full,
    load,
    maximum,
    rint,
    store,
    view,
)
from twinmac.devices.emulator.kernels.numbers import (
    FLOATS,
    INTS,
    LARGEST,
    WORD,
    clamp,
    from_bits,
    magnitude,
    ordered,
    peak,
    rescale,
    rn,
    row_scalar,
    to_bits,
)
from twinmac.devices.emulator.state import PACKED_KEY, PEAKS, SCRATCH_BYTES, TASK_ROWS
from twinmac.host.jit import Record, inline, kernel
from twinmac.spec import numbers
from twinmac.spec.isa import OPEN_BLOCKS, Output
from twinmac.spec.layout import BLOCK, LANES, WORD_BYTES

VECTOR_WORDS = BLOCK // LANES
"""Words of channel scales, or of biases, for one block."""

WIDE = Lanes(int64, LANES)
PEAK_BYTES = 4 * LANES
FETCH_CLOCKS, ROW_CLOCKS, POST_PROCESS_CLOCKS = 100, 20, 60


@inline
def _bands(op: Record) -> int:
    """The rows are cut into this many bands of nearly equal height."""
    return (op.rows + TASK_ROWS - 1) // TASK_ROWS


@inline
def _least() -> Vector:
    return ordered(view(full(-LARGEST, FLOATS), int32))


@kernel
def plan(machine: Record, op: Record) -> None:
    if op.findemax:
        for thread in range(machine.threads):
            for row in range(op.rows):
                store(
                    machine.scratches + SCRATCH_BYTES * thread + PEAKS + PEAK_BYTES * row, _least()
                )
    op.tasks, rows = op.blocks * _bands(op), op.rows // _bands(op)
    op.task_clocks = op.groups * (FETCH_CLOCKS + ROW_CLOCKS * rows) + POST_PROCESS_CLOCKS * rows


@inline
def _fixed(field: int, bits: int, fraction_bits: int) -> float:
    """The value of a two's complement fixed-point field."""
    spare_bits = 64 - bits
    return ((field << spare_bits) >> spare_bits) / (1 << fraction_bits)


@inline
def _requantise(op: Record, y: Vector) -> Vector:
    """The Scaler. Each of its products is exact in float64."""
    s = _fixed(op.requant_s, numbers.REQUANT_S_BITS, numbers.REQUANT_S_FRACTION_BITS)
    r = _fixed(op.requant_r, numbers.REQUANT_R_BITS, numbers.REQUANT_R_FRACTION_BITS)
    shift = view(full((int8(op.requant_shift) + 1023) << 52, WIDE), float64)
    limit = 1 << (numbers.REQUANT_INPUT_BITS - 1)
    x = clamp(rint(convert(y, float64) * shift), -limit, limit - 1)
    return convert(convert(clamp(rint(rint(x * s) * r), -128, 127), int32), int8)


@kernel
def _post_process(
    machine: Record, op: Record, scratch: int, block: int, first_row: int, rows: int
) -> None:
    one, output, pitch = full(1, FLOATS), op.output, op.dest_pitch
    a_scale, has_bias, settled = op.a_scale, op.bias, op.settled
    findemax = op.findemax and not (settled and block >= op.blocks - OPEN_BLOCKS)
    token_scales = l2.address(machine, op.a_scale_reg + first_row)
    block_words = op.block_words
    reg = op.dest_reg + first_row * pitch + block * block_words
    start = machine.fifo + 2 * BLOCK * block if op.to_sfu else l2.address(machine, reg)
    for part in range(VECTOR_WORDS):
        word = VECTOR_WORDS * block + part
        s, bias = one, one
        if op.w_scale:
            s = from_bits(load(l2.address(machine, op.w_scale_reg + word), WORD))
        if has_bias:
            bias = from_bits(load(l2.address(machine, op.bias_reg + word), WORD))
        for row in range(rows):
            sums = products.read_sums(scratch, row, LANES * part)
            y = rescale(sums, s, row_scalar(token_scales + WORD_BYTES * row) if a_scale else one)
            if has_bias:
                y = rn(y + bias)
            if findemax:
                peaks = scratch + PEAKS + PEAK_BYTES * (first_row + row)
                rank = ordered(view(y, int32)) if settled else magnitude(y)
                store(peaks, maximum(load(peaks, INTS), rank))
            target = start + WORD_BYTES * row * pitch
            if output == Output.BF16:
                store(target + 2 * LANES * part, to_bits(y))
            elif output == Output.INT8:
                store(target + LANES * part, _requantise(op, y))
            else:
                store(target + 8 * LANES * part, convert(sums, int64))
    if not op.to_sfu:
        for row in range(rows):
            clear(machine.exponents + reg + row * pitch, block_words)


@kernel
def run(machine: Record, op: Record, scratch: int, first_task: int, end_task: int) -> None:
    for task in range(first_task, end_task):
        band, block = task // op.blocks, task % op.blocks
        first_row = op.rows * band // _bands(op)
        rows = op.rows * (band + 1) // _bands(op) - first_row
        key = op.serial << 16 | band
        if load(scratch + PACKED_KEY, int64) != key:
            store(scratch + PACKED_KEY, key)
            products.pack(machine, op, scratch, first_row, rows)
        products.sum_block(machine, op, scratch, block, rows)
        _post_process(machine, op, scratch, block, first_row, rows)


@kernel
def write_e_max(machine: Record, op: Record) -> None:
    """Join the maxima that the threads found."""
    for row in range(op.rows):
        ranks = _least()
        for thread in range(machine.threads):
            peaks = machine.scratches + SCRATCH_BYTES * thread + PEAKS + PEAK_BYTES * row
            ranks = maximum(ranks, load(peaks, INTS))
        l2.write_row_scalar(
            machine, op.e_max_reg + row, view(ordered(view(peak(ranks), int32)), float32)
        )
