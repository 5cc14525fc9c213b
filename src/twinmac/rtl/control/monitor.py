"""What outlasts a run in the core clock: its start and end, its fault and its counters."""

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.choice import local_copy
from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.crossing import synchronise
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.interfaces import INDEX_BITS, Faulting
from twinmac.spec.program import Fault
from twinmac.spec.registers import CORE_CLOCKS_PER_TICK, COUNTERS

WARM_UP_CLOCKS = 12

Events = data.StructLayout(dict.fromkeys(COUNTERS, 1))
"""A bit for each counter, high in the clocks that it counts."""

RunState = wiring.Signature(
    {
        "go": In(1),
        "watchdog": In(32),
        "started": Out(1),
        "ended": Out(1),
        "tick": Out(1),
        "fault": Out(range(len(Fault))),
        "fault_instruction": Out(INDEX_BITS),
        "counters": Out(32).array(len(COUNTERS)),
    }
)
"""Between the clocks. `go`, `started`, `ended` and `tick` are synchronised by their receivers; the
rest holds still while the other side looks."""


class Monitor(Component):
    """Holds the core in `reset` except while `go`, so each run begins from the same state.

    The run ends when it is `complete`, at the first of `faults`, or when nothing has been `moving`
    for the watchdog's period. A stall is put down to the earliest
    of `suspects`: the instructions under way, and the one being fetched.
    """

    def __init__(self, faults: Sequence[Fault], suspects: int) -> None:
        self.kinds = faults
        super().__init__(
            {
                "state": Out(RunState),
                "reset": Out(1, init=1),
                "running": Out(1),
                "complete": In(1),
                "moving": In(1),
                "faults": In(Faulting).array(len(faults)),
                "suspects": In(Faulting).array(suspects),
                "events": In(Events),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        state = self.state
        go = synchronise(m, state.go, "sync", "go")
        warm_up = Signal(WARM_UP_CLOCKS)
        m.d.sync += [
            warm_up.eq(Cat(1, warm_up) & go.replicate(len(warm_up))),
            state.started.eq(warm_up[0]),
            self.reset.eq(~warm_up[-1]),
            self.running.eq(go & ~state.ended),
        ]
        ticks = Signal(exact_log2(CORE_CLOCKS_PER_TICK))
        m.d.sync += ticks.eq(ticks + 1)
        m.d.comb += state.tick.eq(ticks[-1])

        begins = go & ~warm_up[0]
        for name, counter in zip(COUNTERS, state.counters, strict=True):
            counts = delay(
                m,
                self.running & (self.events[name] & ~self.reset | (name == "cycles")),
                name=f"counts_{name}",
            )
            with m.If(local_copy(m, begins, f"clear_{name}")):
                m.d.sync += counter.eq(0)
            with m.Elif(counts):
                m.d.sync += counter.eq(counter + 1)

        quiet_clocks = Signal(32)
        m.d.sync += quiet_clocks.eq(quiet_clocks + 1)
        with m.If(delay(m, self.moving | self.reset, name="moved")):
            m.d.sync += quiet_clocks.eq(0)
        stalled = delay(m, quiet_clocks > state.watchdog, name="stalled")

        oldest = Signal(INDEX_BITS, init=-1)
        for number, suspect in enumerate(self.suspects):
            earlier = Signal(INDEX_BITS, name=f"oldest_to_{number}")
            m.d.sync += earlier.eq(oldest)
            with m.If(suspect.valid & (suspect.index < oldest)):
                m.d.sync += earlier.eq(suspect.index)
            oldest = earlier

        fault = Signal.like(state.fault)
        index = Signal(INDEX_BITS)
        m.d.sync += [fault.eq(Mux(stalled, Fault.STALL, Fault.NONE)), index.eq(oldest)]
        for kind, source in zip(self.kinds, self.faults, strict=True):
            valid, its_index = delay(m, source.valid), delay(m, source.index)
            with m.If(valid):
                m.d.sync += [fault.eq(kind), index.eq(its_index)]

        # A fault in the last instruction must arrive before its completion does.
        complete = delay(m, self.complete, 2)
        with m.If(~go):
            m.d.sync += state.ended.eq(0)
        with m.Elif(self.reset):
            m.d.sync += [state.fault.eq(Fault.NONE), state.fault_instruction.eq(0)]
        with m.Elif(~state.ended):
            m.d.sync += [
                state.fault.eq(fault),
                state.fault_instruction.eq(index),
                state.ended.eq(complete | fault.any()),
            ]
        return m
