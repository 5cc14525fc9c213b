"""Clocks that stop: the arrays' in the bitstream, and every large unit's in the simulator."""

from typing import Any

from amaranth import (
    ClockDomain,
    ClockSignal,
    DomainRenamer,
    Instance,
    Module,
    ResetSignal,
    Signal,
    Value,
)

from twinmac.rtl.blocks.resets import add_with_own_reset
from twinmac.rtl.blocks.streams import delay
from twinmac.spec.board import GATE_CLOCKS

SETTLE_CLOCKS = 8
"""After so long without work, or after its reset has changed, nothing in a unit moves."""


class StopsIdleClocks:
    """The platform of the simulator, which spends no time on a unit whose clock has stopped."""


def _gated_domain(m: Module, name: str, enable: Value, is_gated: bool = True) -> Any:
    domain: Any = ClockDomain(name)
    m.domains += domain
    if is_gated:
        gate = Instance("BUFGCE", i_I=ClockSignal(), i_CE=enable, o_O=domain.clk)
        m.submodules[f"{name}_gate"] = gate
    else:
        m.d.comb += domain.clk.eq(ClockSignal())
    return domain


def add_gated_clock(m: Module, name: str, wake: Value, is_gated: bool) -> Value:
    """Add a domain without a reset, on a copy of the `sync` clock that runs while `wake`.

    Returns whether it surely runs, however late its enable comes. That is the same without a gate.
    """
    enables = Signal(1 + GATE_CLOCKS, name=f"{name}_enables")
    m.d.sync += enables.eq(enables << 1 | wake)
    m.d.comb += _gated_domain(m, name, enables[0], is_gated).rst.eq(0)
    return delay(m, enables.all(), name=f"{name}_awake", reset=True)


def add_idling(m: Module, platform: Any, name: str, unit: Any, has_work: Value) -> None:
    """Add a unit that does nothing until the clock in which it `has_work`.

    Only the simulator makes use of that, and stops its clock. No bit and no cycle changes.
    """
    if not isinstance(platform, StopsIdleClocks):
        add_with_own_reset(m, name, unit)
        return
    reset = Signal(name=f"{name}_reset", init=1, reset_less=True)
    recent = Signal(SETTLE_CLOCKS, name=f"{name}_recent", init=-1, reset_less=True)
    m.d.sync += [
        reset.eq(ResetSignal()),
        recent.eq(recent << 1 | has_work | (reset != ResetSignal())),
    ]
    m.d.comb += _gated_domain(m, name, has_work | recent.any()).rst.eq(reset)
    m.submodules[name] = DomainRenamer(name)(unit)
