"""Small habits for streams and pipelines."""

from typing import Any, TypeVar

from amaranth import Cat, Const, Module, Signal, Value

from twinmac.rtl.blocks.names import name_after

T = TypeVar("T")


def fire(port: Any) -> Value:
    """High when a stream transfers."""
    return port.valid & port.ready


def delay(m: Module, value: T, clocks: int = 1, *, name: str = "", reset: bool = False) -> T:
    """`value`, `clocks` later. Only valid flags need `reset`; the rest may become shift LUTs.

    The result is called `name`, which only a whole signal can do without.
    """
    if not clocks:
        return value
    stage: Any = value
    later: Any = Signal.like(stage, name=name or name_after(stage, clocks), reset_less=not reset)
    bits: Any = Value.cast(later)
    if clocks > 1:
        init: Any = Const(bits.init, len(bits)).replicate(clocks - 1)
        line = Signal(len(init), name=f"{bits.name}_line", init=init, reset_less=not reset)
        m.d.sync += line.eq(Cat(stage, line))
        stage = line[len(line) - len(bits) :]
    m.d.sync += later.eq(stage)
    return later
