"""The specification of what valid programs compute, in plain NumPy.

The emulator and the RTL are both held to it, bit for bit. `isa` says where each operand lies, and
this says what is done with it. Float64 holds every product and every matmul sum exactly, and rounds
a sum of two BF16 values too finely to matter.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from twinmac.spec import numbers
from twinmac.spec.config import Hardware
from twinmac.spec.functions import Function, table
from twinmac.spec.instruction import ARGUMENTS, Fields
from twinmac.spec.isa import FORMATS, MATMUL, OPEN_BLOCKS, Opcode, Output, Result, Role, RowResult
from twinmac.spec.layout import BLOCK, GROUP, LANES, WORD_BYTES
from twinmac.spec.numbers import BF16_MAX, from_bf16, to_bf16
from twinmac.spec.program import Program, require_arguments
from twinmac.spec.table import decode
from twinmac.spec.weights import WEIGHT_FORMATS

Floats = NDArray[np.float64]
Addresses = NDArray[np.int64]
Places = dict[str, Addresses]
"""Of an instruction, by the names in its format: `[outer, inner, size]`. `list` is its entries."""


def value(bits: ArrayLike) -> Floats:
    return from_bf16(bits).astype(np.float64)


def rn(x: ArrayLike) -> Floats:
    return value(to_bf16(x))


def exponent_field(x: ArrayLike) -> NDArray[np.int64]:
    return (to_bf16(x) >> 7 & 255).astype(np.int64)


def rescale(n: ArrayLike, s: Any, t: Any) -> Floats:
    mantissa, exponent = np.frexp(np.asarray(n, np.float64))
    bits = numbers.RESCALE_BITS
    return rn(np.ldexp(np.trunc(mantissa * 2**bits), exponent - bits) * s * t)


def align(x: Floats, e: Any) -> Floats:
    return np.clip(np.trunc(np.ldexp(x, 150 - e)), 1 - 2**24, 2**24 - 1)


def requantise(y: Floats, shift: int, s: int, r: int) -> NDArray[np.int8]:
    """The Scaler, whose scales have 12 and 20 bits of fraction."""
    x = np.clip(np.rint(y * 2.0**shift), -32768, 32767)
    return np.clip(np.rint(np.rint(x * s / 2**12) * r / 2**20), -128, 127).astype(np.int8)


def signed(field: int, bits: int) -> int:
    return field - (1 << bits) if field >> (bits - 1) else field


class Interpreter:
    """Has a device's memories, and runs one instruction after another."""

    def __init__(self, hardware: Hardware) -> None:
        self.l2 = np.zeros((hardware.memory.l2_words, WORD_BYTES), np.uint8)
        self.exponents = np.zeros(len(self.l2), np.uint8)
        self.segments: dict[int, NDArray[np.uint8]] = {}
        self._fifo = np.empty(0)

    def allocate(self, segment: int, size_bytes: int) -> None:
        self.attach(segment, np.zeros(size_bytes, np.uint8))

    def attach(self, segment: int, contents: NDArray[np.uint8]) -> None:
        self.segments[segment] = contents

    def write(self, segment: int, offset: int, data: NDArray[Any]) -> None:
        self.segments[segment][offset : offset + data.nbytes] = data.reshape(-1).view(np.uint8)

    def read(self, segment: int, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        return self.segments[segment][offset : offset + size_bytes].copy()

    def run(self, program: Program, arguments: Sequence[int] = ()) -> None:
        registers = require_arguments(arguments).astype(np.int64)
        for row in decode(program, arguments):
            form = FORMATS[row["opcode"]]
            op = Fields(form, lambda name, row=row: int(row[name]))
            entries = indices = registers[(op.list_at + np.arange(op.list_length)) % ARGUMENTS]
            if form is MATMUL and op.paired:
                indices = np.ravel(2 * entries[:, None] + [0, 1])
            at = {name: place.box(op).addresses(indices) for name, place in form.places.items()}
            at["list"] = entries
            getattr(self, f"_{form.name}")(op, at)

    def _load(self, op: Any, at: Places) -> None:
        self._put(at["destination"], self.segments[op.segment][at["DDR source"]])

    def _store(self, op: Any, at: Places) -> None:
        rows = self.l2[at["source"]].reshape(op.planes, op.rows, -1)
        self.segments[op.segment][at["DDR destination"]] = rows[..., : op.row_bytes]

    def _matmul(self, op: Any, at: Places) -> None:
        weights = WEIGHT_FORMATS[op.weights].unpack(self.segments[op.segment][at["weights"]])
        a = self.l2[at["source"]].view(np.int8) * 2.0 ** self.exponents[at["source"]][..., None]
        sums = a.reshape(op.rows, 1, -1) @ weights.T.astype(np.float64)

        s = self._values(at["channel scales"]) if op.w_scale else 1.0
        t = self._values(at["token scales"])[..., :1] if op.a_scale else 1.0
        y = rn(rescale(sums, s, t) + (self._values(at["biases"]) if op.bias else 0.0))

        if op.to_sfu:
            self._fifo = y
        elif op.output == Output.BF16:
            self._put(at["destination"], to_bf16(y))
        elif op.output == Output.RAW:
            self._put(at["destination"], sums.astype(np.int64))
        else:
            s, r = signed(op.requant_s, 18), signed(op.requant_r, 21)
            self._put(at["destination"], requantise(y, signed(op.requant_shift, 8), s, r))
        if op.findemax and op.settled:
            settled, least = y[..., : -OPEN_BLOCKS * BLOCK], -float(value(BF16_MAX))
            self._put_scalars(at["row results"], settled.max(axis=-1, initial=least))
        elif op.findemax:
            self._put_scalars(at["row results"], np.abs(y).max(axis=-1))

    def _vector(self, op: Any, at: Places) -> None:
        i = np.arange(LANES * op.read_words)
        a = self._fifo if op.from_engine else self._values(at["source"])
        a = a[..., i ^ 1] if op.swap_pairs else a
        if op.b_words:
            b = self._values(at["b"])[..., : None if op.b_is_matrix else 1]
        else:
            b = np.full((op.tokens, op.heads, 1), value(op.immediate))

        live = i < op.length
        if op.causal:
            end = op.visible + np.arange(op.tokens)[:, None, None]
            hidden = at["list"][:, None, None] if op.tree else 0
            first = end - op.window - np.bitwise_count(hidden)
            live = live & (i < end) & ((i >= first) | (op.window == 0))
            live &= (i // GROUP != (end - 1) // GROUP) | (hidden >> i % GROUP & 1 == 0)
        squares = op.opcode == Opcode.CVO_REDUCE_SQUARES
        p = b if op.role == Role.ADD else value(op.addend)
        if op.opcode == Opcode.CVO_EXP_SCALE:
            p = self._values(at["row results"])[..., :1]
        u = value(table(Function(op.function))[to_bf16(a + p)])
        y = np.where(live, rn(u * (b if op.role == Role.MULTIPLY else u if squares else 1)), 0)
        reference = exponent_field(b[..., :1])

        if op.result == Result.BF16:
            self._put(at["destination"], to_bf16(y))
        elif op.result == Result.INT8:
            self._put(at["destination"], *_to_int8(op, y, reference))
        if op.reduction == RowResult.PEAK_AND_SUM:
            sums = _sum(np.where(live, u, 0), 127, value(op.row_factor))
            self._put_scalars(at["row results"], np.abs(y).max(axis=-1), sums)
        elif op.row_result:
            self._put_scalars(at["row results"], _row_results(op, y, live, b[..., :1]))

    def _values(self, words: Addresses) -> Floats:
        return value(self.l2[words].view(np.uint16).reshape(*words.shape[:-1], -1))

    def _put(self, words: Addresses, data: NDArray[Any], exponents: ArrayLike = 0) -> None:
        raw = np.ascontiguousarray(data).view(np.uint8)
        self.l2[words], self.exponents[words] = raw.reshape(*words.shape, WORD_BYTES), exponents

    def _put_scalars(self, words: Addresses, *scalars: Floats) -> None:
        values = np.zeros((*words.shape, LANES), np.uint16)
        for lane, each in enumerate(scalars):
            values[..., lane] = to_bf16(each).reshape(words.shape)
        self._put(words, values)


def _to_int8(op: Any, y: Floats, reference: NDArray[np.int64]) -> tuple[NDArray[np.int8], Any]:
    """The values, and their groups' exponents."""
    groups = y.reshape(op.tokens, op.heads, -1, GROUP)
    if op.opcode == Opcode.CVO_QUANT:
        e = np.clip(exponent_field(groups).max(axis=-1), reference - 7, reference)
        limit, exponents, e = numbers.ACTIVATION_LIMIT, e - reference + 7, e[..., None]
    else:
        limit, exponents, e = numbers.KV_LIMIT, 0, 133
    return np.clip(np.rint(align(groups, e) / 2**17), -limit, limit).astype(np.int8), exponents


def _row_results(op: Any, y: Floats, live: Any, b: Floats) -> Floats:
    c, reference = value(op.row_factor), exponent_field(b)
    if op.reduction == RowResult.ABSMAX:
        return np.abs(y).max(axis=-1) * c
    if op.reduction == RowResult.MAX:
        least = b if op.b_words else -value(BF16_MAX)
        return np.where(live, np.maximum(y, least), least).max(axis=-1) * c
    if op.reduction == RowResult.TOKEN_SCALE:
        return np.where(reference, 2.0 ** (reference - 140) * c, 0)
    e = 127 if op.function == Function.EXP else reference
    if op.opcode == Opcode.CVO_REDUCE_SQUARES:
        e = np.clip(2 * reference - 126, 0, 254)
    return _sum(y, e, c)


def _sum(y: Floats, e: Any, c: Floats) -> Floats:
    total = align(y, e).sum(axis=-1, keepdims=True) / 2**23
    return np.where(e, rescale(total, 2.0 ** (e - 127), c), 0)
