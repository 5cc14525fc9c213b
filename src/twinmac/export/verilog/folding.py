"""What is left of an operator when some of its inputs are constant."""

import operator

from twinmac.export.verilog.cells import Cell, Nets, constant, is_constant, resized, value_of

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def fold(cell: Cell) -> Nets:
    """The nets that can stand for the cell's top bits, or for all. It may also simplify `cell`."""
    kind, inputs = cell.kind, cell.inputs
    if kind in ("mux", "~", "&", "|", "^"):
        return _bitwise(cell)
    if kind in ("any", "all", "parity"):
        return _reduction(cell)
    if kind in ("==", "!=") or kind.removeprefix("s") in _ORDERS:
        return _comparison(cell)
    if kind == "negate":
        return constant(-value_of(inputs[0]), cell.width) if is_constant(inputs[0]) else ()
    a, b = inputs
    if not is_constant(b):
        return b if kind == "+" and not any(a) else ()
    if kind in _ARITHMETIC and is_constant(a):
        return constant(_ARITHMETIC[kind](value_of(a), value_of(b)), cell.width)
    if kind in _ARITHMETIC:
        return a if value_of(b) == (kind == "*") else ()
    shift = min(value_of(b), len(a))
    if kind == "<<":
        return (constant(0, shift) + a)[: cell.width]
    return resized(a[shift:], cell.width, a[-1] if kind == "s>>" else 0)


def _bit(kind: str, a: int, b: int = 0) -> int | None:
    if kind == "mux":
        return a if a == b else None
    if kind == "~":
        return 1 - a if a <= 1 else None
    a, b = sorted((a, b))
    if a > 1:
        return None
    if kind == "^":
        return b if a == 0 else 0 if b == 1 else None
    return b if a == (kind == "&") else a


def _bitwise(cell: Cell) -> Nets:
    if cell.kind == "mux":
        if_true, if_false, condition = cell.inputs
        if is_constant(condition):
            return if_true if condition[0] else if_false
        if (if_true, if_false) == ((1,), (0,)):
            return condition
    known = []
    for bits in zip(*(reversed(nets) for nets in cell.inputs[:2]), strict=True):
        if (net := _bit(cell.kind, *bits)) is None:
            break
        known.append(net)
    return tuple(reversed(known))


def _reduction(cell: Cell) -> Nets:
    idle = int(cell.kind == "all")
    cell.inputs = [nets := tuple(net for net in cell.inputs[0] if net != idle)]
    if cell.kind == "parity" and is_constant(nets):
        return (len(nets) % 2,)
    if cell.kind != "parity" and 1 - idle in nets:
        return (1 - idle,)
    return () if len(nets) > 1 else nets or (idle,)


def _bounds(nets: Nets, is_signed: bool) -> tuple[int, int]:
    low = high = 0
    for bit, net in enumerate(nets):
        weight = -(1 << bit) if is_signed and bit == len(nets) - 1 else 1 << bit
        options = (0, weight) if net > 1 else (net * weight,)
        low, high = low + min(options), high + max(options)
    return low, high


def _comparison(cell: Cell) -> Nets:
    a, b = cell.inputs
    is_signed = cell.kind.startswith("s")
    if is_signed:
        while len(a) > 1 and a[-1] == a[-2] and b[-1] == b[-2]:
            a, b = a[:-1], b[:-1]
    else:
        while a and a[-1] == b[-1]:
            a, b = a[:-1], b[:-1]
    cell.inputs = [a, b]
    (a_low, a_high), (b_low, b_high) = _bounds(a, is_signed), _bounds(b, is_signed)
    if order := _ORDERS.get(cell.kind.removeprefix("s")):
        surely, possibly = order(a_high, b_low), order(a_low, b_high)
        return (int(surely),) if surely == possibly else ()
    if not a or a_high < b_low or b_high < a_low:
        return (int((not a) == (cell.kind == "==")),)
    return a if b == (int(cell.kind == "=="),) else ()
