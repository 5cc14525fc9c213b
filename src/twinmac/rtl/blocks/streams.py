"""Small habits for streams and pipelines."""

from typing import Any, TypeVar

from amaranth import Module, Signal, Value

T = TypeVar("T")


def fire(port: Any) -> Value:
    """High when a stream transfers."""
    return port.valid & port.ready


def delay(m: Module, value: T, clocks: int = 1, *, name: str = "delayed", reset: bool = False) -> T:
    """`value`, `clocks` later. Only valid flags need `reset`; the rest may become shift LUTs."""
    stage: Any = value
    for _ in range(clocks):
        later = Signal.like(stage, reset_less=not reset, name=name)
        m.d.sync += later.eq(stage)
        stage = later
    return stage
