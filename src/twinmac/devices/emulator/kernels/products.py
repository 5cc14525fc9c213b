"""The exact sums of one block of a matmul, from tiles and pages as they lie in DDR.

A few of them at a time are laid out as *steps*, and then the rows pass, a few at once. The host
multiplies unsigned weights, so each is raised by an offset, and each dot product starts from
`−offset · Σa`.

A sum has 42 bits and is kept in two of 32: the parts' sum modulo 2³², and the sum of their top
halves. The bottom halves add up to less than 2³¹, so the two give the whole.
"""

from numba import float64, int8, int16, int32, uint8

from twinmac.devices.emulator.kernels import l2, lists
from twinmac.devices.emulator.kernels.dot import IN_HALVES, STRIP, terms
from twinmac.devices.emulator.kernels.lanes import (
    Lanes,
    Vector,
    clear,
    convert,
    full,
    interleave,
    load,
    prefetch,
    store,
    total,
    unzip,
    view,
)
from twinmac.devices.emulator.kernels.numbers import INTS
from twinmac.devices.emulator.state import (
    CORRECTION,
    EXPONENT,
    NIBBLES,
    PACKED,
    PACKED_BYTES,
    QUAD_BYTES,
    STEP_BYTES,
    STEPS,
    SUB_SCALES,
    SUMS,
    TASK_ROWS,
    UNPACKED,
)
from twinmac.host.jit import Function, Record, inline, kernel
from twinmac.spec.layout import BLOCK, GROUP, LINE_BYTES
from twinmac.spec.weights import INT3, INT4, INT6, INT8, KEYS, VALUES

TILES, KEY_PAGES, VALUE_PAGES = INT4.code, KEYS.code, VALUES.code
THREE_BITS, SIX_BITS, EIGHT_BITS = INT3.code, INT6.code, INT8.code
TILE_LINES = INT4.lines
HALF = BLOCK // 2
CHANNELS, BYTES, HALF_BYTES = Lanes(int32, HALF), Lanes(int8, GROUP), Lanes(int8, GROUP // 2)

TILE_OFFSET, PAGE_OFFSET = 8, 136
"""A page's byte counts as −136…119."""

TOP_HALVES = 4 * BLOCK * TASK_ROWS
"""The sums lie by strip, row and channel, and so do their top halves after them."""

PREFETCH_BYTES = 8192


@inline
def _twice(number: Vector) -> Vector:
    """In each half of 32 bits."""
    return number << 16 | number & 0xFFFF


@kernel
def pack(machine: Record, op: Record, scratch: int, first_row: int, rows: int) -> None:
    """Lay the activations out group by group, in the order of the weights' quads."""
    tiles = op.weights != KEY_PAGES and op.weights != VALUE_PAGES
    offset = TILE_OFFSET if tiles else PAGE_OFFSET
    for row in range(rows):
        reg = op.src_reg + (first_row + row) * op.src_pitch
        source, exponents = l2.address(machine, reg), machine.exponents + reg
        for group in range(op.groups):
            word = source + GROUP * group
            packed = scratch + PACKED + PACKED_BYTES * (group * rows + row)
            if tiles:
                even, odd = unzip(load(word, HALF_BYTES), load(word + GROUP // 2, HALF_BYTES))
                store(packed, even)
                store(packed + GROUP // 2, odd)
            else:
                store(packed, load(word, BYTES))
            raised = total(convert(view(load(word, BYTES) ^ -128, uint8), int32))
            correction = offset * (128 * GROUP - raised)
            is_halved = IN_HALVES and tiles
            store(packed + CORRECTION, int32(_twice(correction >> 1) if is_halved else correction))
            store(packed + EXPONENT, int32(load(exponents + group, uint8) & 7))


@inline
def _transpose(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, ...]:
    """From four numbers for each channel in turn to one vector for each of the four."""
    even_ab, odd_ab = unzip(a, b)
    even_cd, odd_cd = unzip(c, d)
    first, third = unzip(even_ab, even_cd)
    second, fourth = unzip(odd_ab, odd_cd)
    return first, second, third, fourth


@inline
def _channels(address: int, index: int) -> Vector:
    return load(address + 4 * HALF * index, CHANNELS)


@inline
def _nibbles(x: Vector, shift: int) -> Vector:
    return view(((x >> shift) & 0x0F0F0F0F) ^ 0x08080808, int8)


@inline
def _tile_quads(start: int) -> tuple[Vector, ...]:
    """The even values of the reduction, then the odd ones."""
    a, b, c, d = _transpose(
        _channels(start, 0), _channels(start, 1), _channels(start, 2), _channels(start, 3)
    )
    even = _nibbles(a, 0), _nibbles(b, 0), _nibbles(c, 0), _nibbles(d, 0)
    return even + (_nibbles(a, 4), _nibbles(b, 4), _nibbles(c, 4), _nibbles(d, 4))  # noqa: RUF005


@inline
def _raised(x: Vector) -> Vector:
    return view(x, uint8) + PAGE_OFFSET


@inline
def _key_quads(start: int) -> tuple[Vector, ...]:
    even_0, odd_0 = unzip(_channels(start, 0), _channels(start, 1))
    even_1, odd_1 = unzip(_channels(start, 2), _channels(start, 3))
    even_2, odd_2 = unzip(_channels(start, 4), _channels(start, 5))
    even_3, odd_3 = unzip(_channels(start, 6), _channels(start, 7))
    a, c, e, g = _transpose(even_0, even_1, even_2, even_3)
    b, d, f, h = _transpose(odd_0, odd_1, odd_2, odd_3)
    r = _raised
    return r(a), r(b), r(c), r(d), r(e), r(f), r(g), r(h)


@inline
def _value_quad(start: int, quad: int) -> Vector:
    line = start + 4 * quad * LINE_BYTES
    near = interleave(load(line, BYTES), load(line + LINE_BYTES, BYTES))
    far = interleave(load(line + 2 * LINE_BYTES, BYTES), load(line + 3 * LINE_BYTES, BYTES))
    return _raised(interleave(view(near, int16), view(far, int16)))


@inline
def _value_quads(s: int) -> tuple[Vector, ...]:
    q = _value_quad
    return q(s, 0), q(s, 1), q(s, 2), q(s, 3), q(s, 4), q(s, 5), q(s, 6), q(s, 7)


@inline
def _lay_out(step: int, quads: Vector) -> None:
    for quad, values in enumerate(quads):
        store(step + QUAD_BYTES * quad, values)


def _passing(rows: int, nibbles: bool) -> Function:
    of_step, all_sums = terms(rows, nibbles), Lanes(int32, rows * STRIP)

    @inline
    def pass_rows(step: int, steps: int, planes: int, packed: int, pitch: int, sums: int) -> None:
        part = full(0, all_sums)
        for number in range(steps):
            part += of_step(step + STEP_BYTES * number, packed + pitch * (number >> planes - 1))
        store(sums, load(sums, all_sums) + part)
        store(sums + TOP_HALVES, load(sums + TOP_HALVES, all_sums) + (part >> 16))

    return pass_rows


def _all_rows(nibbles: bool) -> Function:
    count = 2 if IN_HALVES and not nibbles else 4
    several, one = _passing(count, nibbles), _passing(1, nibbles)

    @kernel
    def pass_all(scratch: int, steps: int, planes: int, packed: int, rows: int) -> None:
        pitch, whole = PACKED_BYTES * rows, rows & -count
        for channel in range(0, BLOCK, STRIP):
            step, sums = scratch + UNPACKED + 4 * channel, scratch + SUMS + 4 * TASK_ROWS * channel
            for row in range(0, whole, count):
                values = packed + PACKED_BYTES * row
                several(step, steps, planes, values, pitch, sums + 4 * STRIP * row)
            for row in range(whole, rows):
                one(step, steps, planes, packed + PACKED_BYTES * row, pitch, sums + 4 * STRIP * row)

    return pass_all


_pass_tiles, _pass_pages = _all_rows(nibbles=True), _all_rows(nibbles=False)


@inline
def block_address(machine: Record, op: Record, block: int) -> int:
    start = machine.segment_base[op.segment] + op.ddr_offset
    return start + LINE_BYTES * block * op.block_stride_lines


@inline
def _widen_three_bits(source: int, target: int) -> None:
    for four in range(4):
        fourth = full(0, INTS)
        for line in range(3):
            nibbles = load(source + LINE_BYTES * (3 * four + line), INTS)
            store(target + LINE_BYTES * (4 * four + line), nibbles & ~0x11111111)
            fourth |= (nibbles & 0x11111111) << line + 1
        store(target + LINE_BYTES * (4 * four + 3), fourth)


@inline
def _widen_two_bits(source: int, target: int) -> None:
    for line in range(TILE_LINES - 1):
        pairs = load(source + LINE_BYTES * (line >> 1), INTS) >> 2 * (line & 1)
        signs = pairs & 0x22222222
        store(target + LINE_BYTES * line, pairs & 0x33333333 | signs << 1 | signs << 2)


@inline
def _lay_out_plane(weights: int, unit: int, plane: int, scratch: int, step: int) -> None:
    nibbles, shift = unit + LINE_BYTES, 0
    if weights == THREE_BITS:
        _widen_three_bits(nibbles, scratch + NIBBLES)
        nibbles = scratch + NIBBLES
    elif plane:
        nibbles, shift = unit + LINE_BYTES * TILE_LINES, 4
        if weights == SIX_BITS:
            _widen_two_bits(nibbles, scratch + NIBBLES)
            nibbles, shift = scratch + NIBBLES, 2
    for channel in range(0, BLOCK, HALF):
        sub_scales = convert(load(unit + channel, BYTES), int32) >> shift
        store(step + SUB_SCALES + 4 * channel, _twice(sub_scales) if IN_HALVES else sub_scales)
        _lay_out(step + 4 * channel, _tile_quads(nibbles + GROUP // 2 * channel))


@inline
def _lay_out_page(weights: int, page: int, step: int) -> None:
    for channel in range(0, BLOCK, HALF):
        if weights == KEY_PAGES:
            _lay_out(step + 4 * channel, _key_quads(page + GROUP * channel))
        else:
            _lay_out(step + 4 * channel, _value_quads(page + channel))


@kernel
def sum_block(machine: Record, op: Record, scratch: int, block: int, rows: int) -> None:
    """Multiply the packed rows by one block of weights."""
    for strip in range(2 * BLOCK // STRIP):
        clear(scratch + SUMS + 4 * STRIP * TASK_ROWS * strip, 4 * STRIP * rows)
    weights, stride_bytes = op.weights, LINE_BYTES * op.group_stride_lines
    is_page, planes = weights in (KEY_PAGES, VALUE_PAGES), 1 + (weights in (SIX_BITS, EIGHT_BITS))
    is_paged = op.paired and op.list_limit
    start = block_address(machine, op, block if op.paired else lists.index(machine, op, block))
    for first in range(0, op.groups * planes, STEPS):
        steps = min(STEPS, op.groups * planes - first)
        for number in range(first, first + steps):
            group, step = number >> planes - 1, scratch + UNPACKED + STEP_BYTES * (number - first)
            index = 2 * lists.entry(machine, op, group >> 1) + (group & 1) if is_paged else group
            unit = start + index * stride_bytes
            for line in range(op.unit_lines):
                prefetch(unit + PREFETCH_BYTES + LINE_BYTES * line)
            if is_page:
                _lay_out_page(weights, unit, step)
            else:
                _lay_out_plane(weights, unit, number & planes - 1, scratch, step)
        packed = scratch + PACKED + PACKED_BYTES * rows * (first >> planes - 1)
        if is_page:
            _pass_pages(scratch, steps, planes, packed, rows)
        else:
            _pass_tiles(scratch, steps, planes, packed, rows)


@inline
def read_sums(scratch: int, row: int, channel: int) -> Vector:
    """Sixteen of the sums that `sum_block` left, as float64."""
    within = channel % STRIP
    sums = scratch + SUMS + 4 * (TASK_ROWS * (channel - within) + STRIP * row + within)
    top = load(sums + TOP_HALVES, INTS)
    return convert(top, float64) * 65536 + convert(load(sums, INTS) - (top << 16), float64)
