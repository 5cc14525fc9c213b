"""Trees of registers, for control signals that reach a whole word or line."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Module, Signal, Value
from amaranth.lib.wiring import In, Out

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.names import add_numbered, name_of

_SLICE_BITS = 64


class _Copy(Component):
    """A register in a module of its own, so that synthesis keeps it apart from its twins."""

    def __init__(self, width: int) -> None:
        super().__init__({"i": In(width), "o": Out(width)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        copy = Signal.like(self.i, reset_less=True, attrs={"keep": "true"})
        m.d.sync += copy.eq(self.i)
        m.d.comb += self.o.eq(copy)
        return m


def local_copy(m: Module, value: Value, name: str = "") -> Value:
    """`value`, a clock later, from a register that serves this caller alone."""
    add_numbered(m, f"{name or name_of(value)}_copy", copy := _Copy(len(value)))
    m.d.comb += copy.i.eq(value)
    return copy.o


def capture(m: Module, name: str, enable_next: Value, register: Value, value: Value) -> None:
    """`register` takes `value` in each clock after one with `enable_next`, which is `name`."""
    for low in range(0, len(register), 2 * _SLICE_BITS):
        part = slice(low, low + 2 * _SLICE_BITS)
        with m.If(local_copy(m, enable_next, name)):
            m.d.sync += register[part].eq(value[part])


def choose(m: Module, name: str, index: Value, options: Sequence[Value]) -> Value:
    """A register that takes `options[index]`, or else zero. `index` comes a clock before them."""
    slices, bits = [], max(map(len, options))
    for low in range(0, bits, _SLICE_BITS):
        its_name = f"{name}_from_{low}" if bits > _SLICE_BITS else name
        select = local_copy(m, index, f"{its_name}_select")
        chosen = Signal(_SLICE_BITS, name=its_name, reset_less=True)
        m.d.sync += chosen.eq(0)
        for way, option in enumerate(options):
            if len(option) > low:
                with m.If(select == way):
                    m.d.sync += chosen.eq(option[low : low + _SLICE_BITS])
        slices.append(chosen)
    return Cat(slices)
