"""FIFOs in LUT memory. Their `ready` and `valid` are registers, so they cut long paths."""

from itertools import pairwise
from typing import Any

from amaranth import Module, Mux, Signal, Value
from amaranth.lib import stream
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.crossing import synchronise
from twinmac.rtl.blocks.streams import fire

_SLICES = 16
"""Of LUT memory, that share their pointers. A slice holds 32 × 14 bits, or 64 × 7."""


def lut_memory(
    m: Module, name: str, shape: Any, depth: int, *, write_domain: str = "sync"
) -> tuple[Any, Any]:
    """The write port and the asynchronous read port of a new LUT memory."""
    memory = Memory(shape=shape, depth=depth, init=[], attrs={"ram_style": "distributed"})
    m.submodules[name] = memory
    return memory.write_port(domain=write_domain), memory.read_port(domain="comb")


class Level(Component):
    """Counts what is in a buffer of `depth` places. The flags are registers.

    `slack` pushes may follow a clock in which `has_slack` was high, and that clock's own.
    """

    def __init__(self, depth: int, slack: int = 0) -> None:
        self.depth, self.slack = depth, slack
        flags = {"any": Out(1), "room": Out(1, init=1), "has_slack": Out(1)}
        super().__init__({"push": In(1), "pop": In(1), **flags})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        count = Signal(range(self.depth + 1))
        # Both outcomes are ready beforehand, and `pop` reaches only the registers' enable.
        with m.If(self.push != self.pop):
            m.d.sync += [
                count.eq(Mux(self.push, count + 1, count - 1)),
                self.any.eq(self.push | (count != 1)),
                self.room.eq(~self.push | (count != self.depth - 1)),
            ]
        if self.slack:
            m.d.sync += self.has_slack.eq(count < self.depth - self.slack - 1)
        return m


class _Slots(Component):
    """Part of a FIFO's width, with pointers of its own so that they stay near their loads."""

    def __init__(self, width: int, depth: int, i_domain: str, o_domain: str) -> None:
        self.depth, self.i_domain, self.o_domain = depth, i_domain, o_domain
        super().__init__({"push": In(1), "i": In(width), "pop": In(1), "o": Out(width)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        write, read = lut_memory(m, "slots", len(self.i), self.depth, write_domain=self.i_domain)
        tail = Signal(exact_log2(self.depth), attrs={"keep": "true"})
        head = Signal.like(tail)
        m.d.comb += [write.en.eq(self.push), write.addr.eq(tail), write.data.eq(self.i)]
        m.d.comb += [read.addr.eq(head), self.o.eq(read.data)]
        with m.If(self.push):
            m.d[self.i_domain] += tail.eq(tail + 1)
        with m.If(self.pop):
            m.d[self.o_domain] += head.eq(head + 1)
        return m


def _add_slots(m: Module, fifo: Any, i_domain: str = "sync", o_domain: str = "sync") -> None:
    """Carry the payload from `fifo.i` to `fifo.o`."""
    i, o = Value.cast(fifo.i.payload), Value.cast(fifo.o.payload)
    bits = _SLICES * (14 if fifo.depth <= 32 else 7)
    starts = range(0, max(len(i) - bits // 2, 1), bits)
    for index, (low, high) in enumerate(pairwise([*starts, len(i)])):
        m.submodules[f"slots_{index}"] = slots = _Slots(high - low, fifo.depth, i_domain, o_domain)
        m.d.comb += [slots.push.eq(fire(fifo.i)), slots.i.eq(i[low:high])]
        m.d.comb += [slots.pop.eq(fire(fifo.o)), o[low:high].eq(slots.o)]


class Fifo(Component):
    """One value a clock, one clock of latency. `o.payload` is one LUT memory from a register.

    A pipeline that cannot stall ignores `i.ready`, and starts values only while `has_slack`.
    """

    def __init__(self, shape: Any, depth: int = 32, slack: int = 0) -> None:
        self.depth, self.slack = depth, slack
        port = stream.Signature(shape)
        super().__init__({"i": In(port), "o": Out(port), "has_slack": Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.level = level = Level(self.depth, self.slack)
        _add_slots(m, self)
        m.d.comb += [
            level.push.eq(fire(self.i)),
            level.pop.eq(fire(self.o)),
            self.i.ready.eq(level.room),
            self.o.valid.eq(level.any),
            self.has_slack.eq(level.has_slack),
        ]
        return m


class CrossingFifo(Component):
    """A FIFO between two clocks, with Gray pointers. Reset both sides together."""

    def __init__(self, shape: Any, depth: int, *, i_domain: str, o_domain: str) -> None:
        self.depth = depth
        self.i_domain, self.o_domain = i_domain, o_domain
        super().__init__({"i": In(stream.Signature(shape)), "o": Out(stream.Signature(shape))})

    def _pointer(self, m: Module, name: str, domain: str, step: Value) -> tuple[Value, Value]:
        """A pointer in Gray code, and the code that it will have after this clock."""
        bits = exact_log2(self.depth) + 1
        gray = Signal(bits, name=f"{name}_gray")
        ahead = Signal(bits, name=f"{name}_ahead", init=1)
        gray_ahead = Signal(bits, name=f"{name}_gray_ahead", init=1)
        further = (ahead + 1)[:bits]
        with m.If(step):
            m.d[domain] += [
                gray.eq(gray_ahead),
                ahead.eq(further),
                gray_ahead.eq(further ^ further >> 1),
            ]
        return gray, gray_ahead

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        _add_slots(m, self, self.i_domain, self.o_domain)
        tail_gray, next_tail = self._pointer(m, "tail", self.i_domain, fire(self.i))
        head_gray, next_head = self._pointer(m, "head", self.o_domain, fire(self.o))
        seen_tail = synchronise(m, tail_gray, self.o_domain, "tail")
        one_lap_on = synchronise(m, head_gray, self.i_domain, "head") ^ 3 << len(head_gray) - 2
        m.d[self.i_domain] += self.i.ready.eq(
            Mux(fire(self.i), next_tail != one_lap_on, tail_gray != one_lap_on)
        )
        m.d[self.o_domain] += self.o.valid.eq(
            Mux(fire(self.o), next_head != seen_tail, head_gray != seen_tail)
        )
        return m
