"""Short vectors that live in registers, and raw memory, for Numba.

A `Lanes` value takes Python's operators lane by lane, and a number beside it counts in every lane.
Integers wrap. Everything here is portable LLVM, which fits it to the host's registers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel.registry import default_manager
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from twinmac.host.jit import Function

Vector = Any
"""A value whose Numba type is a `Lanes`."""

INT32, INT64 = ir.IntType(32), ir.IntType(64)


class Lanes(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


def _llvm_type(kind: Any) -> Any:
    return default_manager[kind].get_value_type()


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(_llvm_type(kind.dtype), kind.count))


class Typed(NamedTuple):
    """An operand of a primitive: its LLVM value and its Numba type."""

    value: Any
    kind: Any


def primitive(result_type: Function, *operators: Function) -> Callable[[Function], Function]:
    """Make `emit(builder, result, *operands)` callable from kernels, and through `operators`.

    `result_type` maps the operands' types to the result's, or to `None` if it does not apply.
    """

    def register(emit: Function) -> Function:
        def generic(_: Any, kinds: tuple[Any, ...], __: Any) -> Any:
            result = result_type(*kinds)
            return None if result is None else signature(result, *kinds)

        def lower(context: Any, builder: Any, called: Any, values: Sequence[Any]) -> Any:
            value = emit(builder, called.return_type, *map(Typed, values, called.args))
            return context.get_dummy_value() if value is None else value

        for key in (emit, *operators):
            members = {"key": staticmethod(key), "generic": generic}
            infer_global(key, types.Function(type(emit.__name__, (AbstractTemplate,), members)))
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        for key in operators:
            lower_builtin(key, Lanes, types.Any)(lower)
            lower_builtin(key, types.Number, Lanes)(lower)
        return emit

    return register


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call of an LLVM intrinsic or of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def pick(builder: Any, indices: Sequence[int], first: Any, second: Any = None) -> Any:
    """Emit a vector of the lanes `indices` of one vector, or of two end to end."""
    mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def read(builder: Any, address: Any, kind: Any) -> Any:
    """Emit a load from an integer address."""
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    """Emit a store to an integer address."""
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, types.Float)


def _converted(builder: Any, value: Any, source: Any, target: Any, kind: Any) -> Any:
    if _is_float(source) != _is_float(target):
        return (builder.sitofp if _is_float(target) else builder.fptosi)(value, kind)
    if source.bitwidth == target.bitwidth:
        return value
    if source.bitwidth > target.bitwidth:
        return (builder.fptrunc if _is_float(source) else builder.trunc)(value, kind)
    if _is_float(source):
        return builder.fpext(value, kind)
    return (builder.sext if source.signed else builder.zext)(value, kind)


def _spread(builder: Any, operand: Typed, kind: Lanes) -> Any:
    if isinstance(operand.kind, Lanes):
        return operand.value
    number = _converted(builder, *operand, kind.dtype, _llvm_type(kind.dtype))
    empty = ir.Constant(_llvm_type(kind), ir.Undefined)
    return pick(builder, [0] * kind.count, builder.insert_element(empty, number, INT32(0)))


def _common(*kinds: Any) -> Lanes | None:
    found = {kind for kind in kinds if isinstance(kind, Lanes)}
    return found.pop() if len(found) == 1 else None


def _compared(builder: Any, symbol: str, dtype: Any, x: Any, y: Any) -> Any:
    if _is_float(dtype):
        return builder.fcmp_ordered(symbol, x, y)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, x, y)


def _arithmetic(name: str, instruction: str) -> None:
    @primitive(_common, getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"))
    def emit(builder: Any, result: Lanes, *operands: Typed) -> Any:
        method = getattr(builder, f"f{instruction}" if _is_float(result.dtype) else instruction)
        return method(*(_spread(builder, operand, result) for operand in operands))


def _comparison(name: str, symbol: str) -> None:
    def mask(*kinds: Any) -> Lanes | None:
        kind = _common(*kinds)
        return kind and Lanes(types.boolean, kind.count)

    @primitive(mask, getattr(operator, name))
    def emit(builder: Any, _: Lanes, x: Typed, y: Typed) -> Any:
        kind = x.kind if isinstance(x.kind, Lanes) else y.kind
        values = _spread(builder, x, kind), _spread(builder, y, kind)
        return _compared(builder, symbol, kind.dtype, *values)


def _extreme(symbol: str) -> Function:
    @primitive(_common)
    def emit(builder: Any, result: Lanes, *operands: Typed) -> Any:
        x, y = (_spread(builder, operand, result) for operand in operands)
        return builder.select(_compared(builder, symbol, result.dtype, x, y), x, y)

    return emit


for _name in ("add", "sub", "mul"):
    _arithmetic(_name, _name)
for _names in (("and", "and_"), ("or", "or_"), ("xor", "xor"), ("lshift", "shl")):
    _arithmetic(*_names)
_arithmetic("rshift", "ashr")
for _names in (("lt", "<"), ("ge", ">="), ("eq", "==")):
    _comparison(*_names)
minimum, maximum = _extreme("<"), _extreme(">")


@primitive(lambda _, x, y: _common(x, y))
def where(builder: Any, result: Lanes, mask: Typed, x: Typed, y: Typed) -> Any:
    return builder.select(mask.value, _spread(builder, x, result), _spread(builder, y, result))


@primitive(lambda _, kind: kind.instance_type)
def full(builder: Any, result: Lanes, number: Typed, _: Typed) -> Any:
    """A number in every lane."""
    return _spread(builder, number, result)


@primitive(lambda kind: kind.instance_type)
def lane_numbers(_: Any, result: Lanes, __: Typed) -> Any:
    return ir.Constant(_llvm_type(result), list(range(result.count)))


@primitive(lambda x, dtype: Lanes(dtype.instance_type, x.count))
def convert(builder: Any, result: Lanes, x: Typed, _: Typed) -> Any:
    """Each lane's value in another type. Floats become integers toward zero."""
    return _converted(builder, x.value, x.kind.dtype, result.dtype, _llvm_type(result))


def _viewed(kind: Lanes, dtype: Any) -> Lanes:
    bits = kind.count * kind.dtype.bitwidth
    return Lanes(dtype.instance_type, bits // dtype.instance_type.bitwidth)


@primitive(_viewed)
def view(builder: Any, result: Lanes, x: Typed, _: Typed) -> Any:
    """The same bits as lanes of another type."""
    return builder.bitcast(x.value, _llvm_type(result))


@primitive(lambda x: x)
def rint(builder: Any, result: Lanes, x: Typed) -> Any:
    """The nearest integers, ties to even."""
    name = f"llvm.rint.v{result.count}f{result.dtype.bitwidth}"
    return call(builder, name, x.value.type, x.value)


@primitive(lambda x: x)
def swap_pairs(builder: Any, result: Lanes, x: Typed) -> Any:
    return pick(builder, [lane ^ 1 for lane in range(result.count)], x.value)


@primitive(lambda x, _: types.UniTuple(x, 2))
def unzip(builder: Any, _: Any, x: Typed, y: Typed) -> Any:
    """The even and the odd lanes of `x` followed by `y`."""
    halves = [pick(builder, range(odd, 2 * x.kind.count, 2), x.value, y.value) for odd in (0, 1)]
    return cgutils.pack_array(builder, halves)


@primitive(lambda x, _: Lanes(x.dtype, 2 * x.count))
def interleave(builder: Any, result: Lanes, x: Typed, y: Typed) -> Any:
    order = [lane // 2 + lane % 2 * x.kind.count for lane in range(result.count)]
    return pick(builder, order, x.value, y.value)


def _reduction(name: str) -> Function:
    @primitive(lambda _: types.int64)
    def emit(builder: Any, result: Any, x: Typed) -> Any:
        dtype = x.kind.dtype
        intrinsic = f"llvm.vector.reduce.{name}.v{x.kind.count}i{dtype.bitwidth}"
        value = call(builder, intrinsic, _llvm_type(dtype), x.value)
        return _converted(builder, value, dtype, result, INT64)

    return emit


total, largest = _reduction("add"), _reduction("smax")
"""Of the lanes of signed integers, as one number."""


def _loaded(_: Any, kind: Any) -> Any:
    return kind.instance_type if isinstance(kind.instance_type, Lanes) else types.int64


@primitive(_loaded)
def load(builder: Any, result: Any, address: Typed, kind: Typed) -> Any:
    """The lanes at an address, or one integer, widened."""
    stored = kind.kind.instance_type
    value = read(builder, address.value, _llvm_type(stored))
    return value if isinstance(stored, Lanes) else _converted(builder, value, stored, result, INT64)


@primitive(lambda *_: types.none)
def store(builder: Any, _: Any, address: Typed, x: Typed) -> None:
    write(builder, address.value, x.value)


@primitive(lambda *_: types.none)
def copy(builder: Any, _: Any, target: Typed, source: Typed, size_bytes: Typed) -> None:
    to, start = (builder.inttoptr(address.value, cgutils.voidptr_t) for address in (target, source))
    cgutils.raw_memcpy(builder, to, start, size_bytes.value, 1)


@primitive(lambda *_: types.none)
def clear(builder: Any, _: Any, address: Typed, size_bytes: Typed) -> None:
    cgutils.memset(builder, builder.inttoptr(address.value, cgutils.voidptr_t), size_bytes.value, 0)


@primitive(lambda _: types.none)
def prefetch(builder: Any, _: Any, address: Typed) -> None:
    """A hint that a line will be read soon. It reads nothing, so any address will do."""
    pointer = builder.inttoptr(address.value, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))


@primitive(lambda _, kind: kind.instance_type)
def record_at(builder: Any, result: Any, address: Typed, _: Typed) -> Any:
    return builder.inttoptr(address.value, _llvm_type(result))


@primitive(lambda _, indices: indices)
def look_up(builder: Any, result: Lanes, table: Typed, indices: Typed) -> Any:
    """Entries of a table of 16-bit numbers."""
    entry = ir.IntType(16)
    entries = ir.Constant(ir.VectorType(entry, result.count), ir.Undefined)
    start = builder.inttoptr(table.value, entry.as_pointer())
    for lane in map(INT32, range(result.count)):
        index = builder.zext(builder.extract_element(indices.value, lane), INT64)
        entries = builder.insert_element(entries, builder.load(builder.gep(start, [index])), lane)
    return builder.zext(entries, _llvm_type(result))
