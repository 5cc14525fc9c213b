"""The dot product of one group: the only code that depends on the host's instruction set."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from twinmac.devices.emulator.kernels.lanes import INT32, Typed, call, pick, primitive
from twinmac.host.native import host

INT8, INT16 = ir.IntType(8), ir.IntType(16)
Values = Sequence[Any]


def _filled(element: Any, count: int, number: int) -> Any:
    return ir.Constant(ir.VectorType(element, count), [number] * count)


def _vnni(builder: Any, sums: Any, weights: Values, activations: Values, _: bool) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    for w, a in zip(weights, activations, strict=True):
        sums = call(builder, name, sums.type, sums, w, a)
    return sums


def _avx2(builder: Any, sums: Any, weights: Values, activations: Values, nibbles: bool) -> Any:
    def weighted(parts: Values, factor: int) -> Any:
        # Sixteen products of a nibble and a byte fit 16 bits.
        pairs = [
            call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(INT16, 16), w, a)
            for w, a in zip(parts, activations, strict=True)
        ]
        operands = reduce(builder.add, pairs), _filled(INT16, 16, factor)
        return call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, *operands)

    if nibbles:
        return builder.add(sums, weighted(weights, 1))
    low = weighted([builder.and_(w, _filled(INT8, 32, 15)) for w in weights], 1)
    high = weighted([builder.lshr(w, _filled(INT8, 32, 4)) for w in weights], 16)
    return builder.add(sums, builder.add(low, high))


def _portable(builder: Any, sums: Any, weights: Values, activations: Values, nibbles: bool) -> Any:
    count = sums.type.count
    halves, eight = ir.VectorType(INT16, 2 * count), _filled(INT16, 2 * count, 8)
    products = []
    for w, a in zip(weights, activations, strict=True):
        w, a = builder.bitcast(w, halves), builder.bitcast(a, halves)
        even = (
            builder.lshr(builder.shl(w, eight), eight),
            builder.ashr(builder.shl(a, eight), eight),
        )
        products += [
            builder.mul(*even),
            builder.mul(builder.lshr(w, eight), builder.ashr(a, eight)),
        ]
    for product in [reduce(builder.add, products)] if nibbles else products:
        for odd in (0, 1):
            lanes = pick(builder, range(odd, 2 * count, 2), product)
            sums = builder.add(sums, builder.sext(lanes, sums.type))
    return sums


_FORMS = {"+avx512vnni": (_vnni, 16), "+avxvnni": (_vnni, 8), "+avx2": (_avx2, 8)}
"""By CPU feature, best first: a form, and the channels that it takes at once."""

_form, _CHANNELS = next(
    (form for feature, form in _FORMS.items() if feature in host().features.split(",")),
    (_portable, 4),
)


@primitive(lambda start, *_: start)
def dot32(builder: Any, result: Any, start: Typed, quads: Typed, activations: Typed) -> Any:
    """`start[n] + Σ quads[q][n][i] · activations[4q + i]` for each channel `n`.

    `quads` is eight vectors of four bytes a channel, and `activations` the address of 32 INT8.
    Bytes are unsigned. Give them as `int8` to promise that they are nibbles, 0…15.
    """
    nibbles = quads.kind.dtype.dtype == types.int8
    first = builder.inttoptr(activations.value, ir.VectorType(INT32, 1).as_pointer())
    repeated = []
    for q in range(8):
        quad = pick(builder, [0] * _CHANNELS, builder.load(builder.gep(first, [INT32(q)]), align=1))
        repeated.append(builder.bitcast(quad, ir.VectorType(INT8, 4 * _CHANNELS)))
    parts = []
    for n in range(0, result.count, _CHANNELS):
        lanes = range(4 * n, 4 * (n + _CHANNELS))
        weights = [pick(builder, lanes, builder.extract_value(quads.value, q)) for q in range(8)]
        sums = pick(builder, range(n, n + _CHANNELS), start.value)
        parts.append(_form(builder, sums, weights, repeated, nibbles))
    while len(parts) > 1:
        both = range(2 * parts[0].type.count)
        parts = [pick(builder, both, *parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]
