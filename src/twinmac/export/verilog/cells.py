"""The cells that a design is made of."""

from dataclasses import dataclass
from typing import Any

Nets = tuple[int, ...]
"""From bit 0. Nets 0 and 1 are those constants; the others are the outputs of cells."""

_BIT_BITS = 16
_BIT_BY_BIT = ("~", "&", "|", "^", "mux", "<<", "+", "-", "negate", "*", "register")
"""Their low bits do not depend on their inputs' higher ones, so they can be cut to any width."""


@dataclass(eq=False)
class Cell:
    """An operator, whose `kind` is Verilog's own with `s` before a signed one, or one of these.

    | `kind` | `inputs` |
    |---|---|
    | `any`, `all`, `parity`, `negate` | The operand |
    | `mux` | The value if true, the value if false, the condition |
    | `select` | A value, and the index of the lowest of the `width` bits to take from it |
    | `register` | The next value, the clock |
    | `read` | The address |
    | `write` | The data, the address, an enable for each bit, the clock |
    | `instance` | Each input pin |
    | `memory`, `inputs` | None |
    """

    index: int
    module: int
    kind: str
    width: int
    inputs: list[Nets]
    source: Any = None
    """Amaranth's own description of a register, a memory, its port or an instance."""
    is_if: bool = False
    """A mux that was an `If` or a `Switch` round a register's assignment."""

    @property
    def can_narrow(self) -> bool:
        return self.kind in _BIT_BY_BIT

    @property
    def is_logic(self) -> bool:
        return self.source is None

    def nets(self, width: int | None = None) -> Nets:
        first = self.index << _BIT_BITS
        return tuple(range(first, first + (self.width if width is None else width)))

    def operands(self, width: int) -> list[Nets]:
        """What the low `width` bits depend on."""
        if not self.can_narrow:
            return self.inputs
        cut = len(self.inputs) - (self.kind in ("mux", "<<", "register"))
        return [nets[:width] for nets in self.inputs[:cut]] + self.inputs[cut:]


def place(net: int) -> tuple[int, int]:
    """The index of the cell that drives a net, and which of its bits that is."""
    return divmod(net, 1 << _BIT_BITS)


def is_constant(nets: Nets) -> bool:
    return max(nets, default=0) <= 1


def value_of(nets: Nets) -> int:
    return sum(net << bit for bit, net in enumerate(nets))


def constant(value: int, width: int) -> Nets:
    return tuple(value >> bit & 1 for bit in range(width))


def resized(nets: Nets, width: int, fill: int = 0) -> Nets:
    return (*nets[:width], *[fill] * (width - len(nets)))
