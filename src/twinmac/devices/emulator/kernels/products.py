"""The exact sums of one block of a matmul, from tiles and pages as they lie in DDR.

Like the array, it holds weights still while the rows pass: half a tile is shuffled into registers
as *quads*, four values of the reduction for each of 32 channels. The host multiplies unsigned
weights, so each is raised by an offset, and each dot product starts from `−offset · Σa`.

A sum has 42 bits and is kept in two of 32: the terms' sum modulo 2³², and the sum of their top
halves. The bottom halves add up to less than 2³¹, so the two give the whole.
"""

from numba import float64, int8, int16, int32, uint8

from twinmac.devices.emulator.kernels import l2, lists
from twinmac.devices.emulator.kernels.dot import dot32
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
from twinmac.devices.emulator.state import NIBBLES, PACKED, PACKED_BYTES, SUMS
from twinmac.host.jit import Record, inline, kernel
from twinmac.spec.layout import BLOCK, GROUP, LINE_BYTES
from twinmac.spec.weights import INT3, INT4, INT6, INT8, KEYS, VALUES

TILES, KEY_PAGES, VALUE_PAGES = INT4.code, KEYS.code, VALUES.code
THREE_BITS, SIX_BITS, EIGHT_BITS = INT3.code, INT6.code, INT8.code
TILE_LINES = INT4.lines
HALF = BLOCK // 2
CHANNELS, BYTES, HALF_BYTES = Lanes(int32, HALF), Lanes(int8, GROUP), Lanes(int8, GROUP // 2)

TILE_OFFSET, PAGE_OFFSET = 8, 136
"""A page's byte counts as −136…119."""

CORRECTION, EXPONENT = GROUP, GROUP + 4
"""Where they follow a packed group's values."""

TOP_HALVES, ROW_BYTES = 4 * BLOCK, 8 * BLOCK
"""The layout of the sums."""

PREFETCH_BYTES = 8192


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
            store(packed + CORRECTION, int32(-offset * total(convert(load(word, BYTES), int16))))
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
def _pass_rows(quads: Vector, sub_scales: Vector, packed: int, rows: int, sums: int) -> None:
    for _ in range(rows):
        dots = dot32(full(load(packed + CORRECTION, int32), CHANNELS), quads, packed)
        terms = (dots * sub_scales) << load(packed + EXPONENT, int32)
        store(sums, load(sums, CHANNELS) + terms)
        store(sums + TOP_HALVES, load(sums + TOP_HALVES, CHANNELS) + (terms >> 16))
        packed += PACKED_BYTES
        sums += ROW_BYTES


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
def _pass_tile(tile: int, nibbles: int, shift: int, packed: int, rows: int, sums: int) -> None:
    """`shift` takes the sub-scales down for a second plane."""
    for half in range(2):
        channel = HALF * half
        sub_scales = convert(load(tile + channel, BYTES), int32) >> shift
        quads = _tile_quads(nibbles + GROUP // 2 * channel)
        _pass_rows(quads, sub_scales, packed, rows, sums + 4 * channel)


@inline
def _pass_planes(weights: int, unit: int, scratch: int, packed: int, rows: int) -> None:
    nibbles, shift = unit + LINE_BYTES, 0
    for plane in range(1 + (weights in (SIX_BITS, EIGHT_BITS))):
        if weights == THREE_BITS:
            _widen_three_bits(nibbles, scratch + NIBBLES)
            nibbles = scratch + NIBBLES
        elif plane:
            nibbles, shift = unit + LINE_BYTES * TILE_LINES, 4
            if weights == SIX_BITS:
                _widen_two_bits(nibbles, scratch + NIBBLES)
                nibbles, shift = scratch + NIBBLES, 2
        _pass_tile(unit, nibbles, shift, packed, rows, scratch + SUMS)


@kernel
def sum_block(machine: Record, op: Record, scratch: int, block: int, rows: int) -> None:
    """Multiply the packed rows by one block of weights."""
    clear(scratch + SUMS, rows * ROW_BYTES)
    weights, stride_bytes = op.weights, LINE_BYTES * op.group_stride_lines
    is_paged = op.paired and op.list_limit
    start = block_address(machine, op, block if op.paired else lists.index(machine, op, block))
    for group in range(op.groups):
        packed = scratch + PACKED + PACKED_BYTES * group * rows
        index = 2 * lists.entry(machine, op, group >> 1) + (group & 1) if is_paged else group
        unit = start + index * stride_bytes
        for line in range(op.unit_lines):
            prefetch(unit + PREFETCH_BYTES + LINE_BYTES * line)
        if weights != KEY_PAGES and weights != VALUE_PAGES:
            _pass_planes(weights, unit, scratch, packed, rows)
            continue
        for half in range(2):
            channel = HALF * half
            sums = scratch + SUMS + 4 * channel
            if weights == KEY_PAGES:
                _pass_rows(_key_quads(unit + GROUP * channel), 1, packed, rows, sums)
            else:
                _pass_rows(_value_quads(unit + channel), 1, packed, rows, sums)


@inline
def read_sums(scratch: int, row: int, channel: int) -> Vector:
    """Sixteen of the sums that `sum_block` left, as float64."""
    sums = scratch + SUMS + ROW_BYTES * row + 4 * channel
    top = load(sums + TOP_HALVES, INTS)
    return convert(top, float64) * 65536 + convert(load(sums, INTS) - (top << 16), float64)
