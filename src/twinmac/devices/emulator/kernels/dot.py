"""The products of one group: the only code that depends on the host's instruction set."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import int32

from twinmac.devices.emulator.kernels.lanes import (
    INT32,
    INT64,
    Lanes,
    Typed,
    call,
    pick,
    primitive,
    read,
)
from twinmac.devices.emulator.state import (
    CORRECTION,
    EXPONENT,
    PACKED_BYTES,
    QUAD_BYTES,
    QUADS,
    SUB_SCALES,
)
from twinmac.host.jit import Function
from twinmac.host.native import host
from twinmac.spec.layout import LANES

INT8, INT16 = ir.IntType(8), ir.IntType(16)


class _Vnni:
    """A *form* adds up quads: four unsigned weights for each channel, times four signed values."""

    channels = 16
    in_halves = False
    """Whether a tile's sum is two of 16 bits, which each take half its correction."""

    def __init__(self, builder: Any, nibbles: bool) -> None:
        self.builder, self.nibbles = builder, nibbles
        self.numbers = ir.VectorType(INT32, self.channels)
        self.halves = ir.VectorType(INT16, 2 * self.channels)

    def start(self, correction: Any) -> Any:
        return correction

    def add(self, sums: Any, weights: Any, values: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.channels}"
        return call(self.builder, name, self.numbers, sums, weights, values)

    def finish(self, sums: Any, sub_scales: Any) -> Any:
        return self.builder.mul(sums, sub_scales) if self.nibbles else sums


class _NarrowVnni(_Vnni):
    channels = 8


class _Portable(_Vnni):
    """Sixteen products of a nibble and a byte fit 16 bits. A page's bytes go as two nibbles."""

    channels, in_halves = 4, True

    def start(self, correction: Any) -> Any:
        if self.nibbles:
            return [self.builder.bitcast(correction, self.halves)]
        return [self.halves(0), self.halves(0), correction]

    def add(self, sums: Any, weights: Any, values: Any) -> Any:
        builder, parts = self.builder, [weights]
        if not self.nibbles:
            parts = [
                builder.and_(weights, weights.type(15)),
                builder.lshr(weights, weights.type(4)),
            ]
        added = [
            self.held(builder.add(before, self.byte_pairs(part, values)))
            for before, part in zip(sums, parts, strict=False)
        ]
        return added + sums[len(added) :]

    def finish(self, sums: Any, sub_scales: Any) -> Any:
        if self.nibbles:
            return self.word_pairs(sums[0], self.builder.bitcast(sub_scales, self.halves))
        low, high = (self.word_pairs(sums[it], self.halves(16**it)) for it in (0, 1))
        return self.builder.add(sums[2], self.builder.add(low, high))

    def held(self, sums: Any) -> Any:
        return sums

    def byte_pairs(self, weights: Any, values: Any) -> Any:
        return self._pairs(weights, values, self.halves)

    def word_pairs(self, sums: Any, factors: Any) -> Any:
        return self._pairs(sums, factors, self.numbers)

    def _pairs(self, x: Any, y: Any, wide: Any) -> Any:
        """The sum of each two neighbouring products."""
        builder, bits = self.builder, wide(x.type.element.width)
        x, y = builder.bitcast(x, wide), builder.bitcast(y, wide)
        even = builder.mul(*(builder.ashr(builder.shl(it, bits), bits) for it in (x, y)))
        return builder.add(even, builder.mul(builder.ashr(x, bits), builder.ashr(y, bits)))


class _Avx2(_Portable):
    channels = 8

    def held(self, sums: Any) -> Any:
        """In a register. LLVM would otherwise reorder the additions, and run out of them."""
        return self.builder.asm(ir.FunctionType(sums.type, [sums.type]), "", "=x,0", [sums], False)

    def byte_pairs(self, weights: Any, values: Any) -> Any:
        return call(self.builder, "llvm.x86.avx2.pmadd.ub.sw", self.halves, weights, values)

    def word_pairs(self, sums: Any, factors: Any) -> Any:
        return call(self.builder, "llvm.x86.avx2.pmadd.wd", self.numbers, sums, factors)


_FORMS = {"+avx512vnni": _Vnni, "+avxvnni": _NarrowVnni, "+avx2": _Avx2}
"""By CPU feature, best first."""
_Form = next((it for key, it in _FORMS.items() if key in host().features.split(",")), _Portable)

IN_HALVES = _Form.in_halves
STRIP = max(2 * _Form.channels, LANES)
"""The channels that are multiplied at once. With four rows, their sums fill half the registers."""


def terms(rows: int, nibbles: bool) -> Function:
    """Gives `dot32 · sub_scale << exponent` of a strip of a `step`, for each of some packed rows.

    The weights' bytes are unsigned, and with `nibbles` below 16.
    """

    @primitive(lambda *_: Lanes(int32, rows * STRIP))
    def emit(builder: Any, _: Any, step: Typed, packed: Typed) -> Any:
        form, count = _Form(builder, nibbles), _Form.channels
        quads, firsts = ir.VectorType(INT8, 4 * count), range(0, 4 * STRIP, 4 * count)

        def at(address: Typed, offset: int, kind: Any) -> Any:
            return read(builder, builder.add(address.value, INT64(offset)), kind)

        def spread(row: int, offset: int) -> Any:
            one = at(packed, PACKED_BYTES * row + offset, ir.VectorType(INT32, 1))
            return pick(builder, [0] * count, one)

        sums = {it: form.start(spread(it[0], CORRECTION)) for it in product(range(rows), firsts)}
        for quad in range(QUADS):
            weights = {first: at(step, first + QUAD_BYTES * quad, quads) for first in firsts}
            for row, first in sums:
                values = builder.bitcast(spread(row, 4 * quad), quads)
                sums[row, first] = form.add(sums[row, first], weights[first], values)
        parts = []
        for (row, first), dots in sums.items():
            scaled = form.finish(dots, at(step, SUB_SCALES + first, form.numbers))
            parts.append(builder.shl(scaled, spread(row, EXPONENT)))
        while len(parts) > 1:
            both = range(2 * parts[0].type.count)
            parts = [pick(builder, both, *parts[i : i + 2]) for i in range(0, len(parts), 2)]
        return parts[0]

    return emit
