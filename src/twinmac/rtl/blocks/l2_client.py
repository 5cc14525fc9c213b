"""What the post-process unit and the SFU have in common."""

from typing import Any

from amaranth import Module, Mux, Signal, Value

from twinmac.rtl.blocks.streams import delay, fire
from twinmac.rtl.interfaces import L2_ADDRESS_BITS

WALK_BITS = L2_ADDRESS_BITS + 1
"""Addresses are walked with a spare bit, to see them leave the address space."""


def unwrapped(address: Any) -> Value:
    """A walked address for L2. One that has overflowed stays past the end, where L2 refuses it."""
    return Mux(address[L2_ADDRESS_BITS], (1 << L2_ADDRESS_BITS) - 1, address[:L2_ADDRESS_BITS])


def one_at_a_time(m: Module, unit: Any, start: Value, walking: Value) -> Value:
    """Drive a unit's `instruction.ready` and `done`, and pulse `start` after it takes one.

    It is done when it is no longer `walking` and every word given to its `write` port is in place.
    Returns whether it will be ready in the next clock.
    """
    idle, write = Signal(init=1, name="idle"), unit.write
    written = write.idle & ~write.valid & ~delay(m, write.valid, name="wrote", reset=True)
    idle_next = idle & ~unit.instruction.valid | unit.done
    m.d.comb += unit.instruction.ready.eq(idle)
    m.d.sync += [
        start.eq(fire(unit.instruction)),
        idle.eq(idle_next),
        unit.done.eq(~idle & ~unit.done & ~start & ~walking & written),
    ]
    return idle_next
