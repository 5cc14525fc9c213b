"""The AXI-Lite registers, generated from the register table, and the course of a run."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.crossing import synchronise
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.control.arguments import ArgumentWrite
from twinmac.rtl.control.monitor import RunState
from twinmac.rtl.interfaces import INDEX_BITS
from twinmac.rtl.memory.axi import LINE_ADDRESS_BITS
from twinmac.rtl.memory.bursts import SegmentLookup
from twinmac.rtl.memory.stripes import LEAD_LINES, STRIPE_SHIFT
from twinmac.spec.instruction import ARGUMENTS
from twinmac.spec.layout import BURST_BYTES, LINE_BYTES
from twinmac.spec.program import Fault
from twinmac.spec.registers import ADDRESS_BITS, COUNTERS, MAGIC, REGISTERS, WINDOW_BYTES, Control

_ADDRESS_BITS = exact_log2(WINDOW_BYTES)
_LINE_SHIFT = exact_log2(LINE_BYTES)
_PLAIN = {
    "program_low": 32,
    "program_high": ADDRESS_BITS - 32,
    "program_length": INDEX_BITS,
    "watchdog": 32,
    "last_argument": range(ARGUMENTS),
    "stripe_shift": STRIPE_SHIFT,
    "lead_lines": LEAD_LINES,
}
"""The shapes of the registers that only hold what was written."""
_PASSED_ON = "program_length", "stripe_shift", "lead_lines"

AxiLite = wiring.Signature(
    {
        "awaddr": Out(_ADDRESS_BITS),
        "awvalid": Out(1),
        "awready": In(1),
        "wdata": Out(32),
        "wstrb": Out(4),
        "wvalid": Out(1),
        "wready": In(1),
        "bresp": In(2),
        "bvalid": In(1),
        "bready": Out(1),
        "araddr": Out(_ADDRESS_BITS),
        "arvalid": Out(1),
        "arready": In(1),
        "rdata": In(32),
        "rresp": In(2),
        "rvalid": In(1),
        "rready": Out(1),
    }
)


class Registers(Component):
    """In the AXI clock. Writes are whole words; while busy, only `control` takes them.

    So the program, segments and arguments hold still while the core reads them in its own clock.
    `quiet` says that no AXI transfer is outstanding.
    """

    def __init__(self, hardware_hash: int) -> None:
        self.hardware_hash = hardware_hash
        super().__init__(
            {
                "bus": In(AxiLite),
                "irq": Out(1),
                "quiet": In(1),
                "state": In(RunState),
                "program_lines": Out(LINE_ADDRESS_BITS),
                **{name: Out(_PLAIN[name]) for name in _PASSED_ON},
                "segments": In(SegmentLookup).array(2),
                "arguments": Out(ArgumentWrite),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        bus = self.bus
        state = self.state
        busy = Signal()

        m.d.comb += bus.wready.eq(bus.awready)
        m.d.sync += bus.awready.eq(bus.awvalid & bus.wvalid & ~bus.awready & ~bus.bvalid)
        m.d.sync += bus.bvalid.eq(bus.awready | bus.bvalid & ~bus.bready)
        word, value = delay(m, bus.awaddr[2:], name="word"), delay(m, bus.wdata, name="value")

        def written(name: str) -> Value:
            register = REGISTERS[name]
            low = exact_log2(register.count)
            return bus.awready & (word[low:] == register.offset >> 2 + low)

        plain = {}
        for name, shape in _PLAIN.items():
            plain[name] = Signal(shape, name=name, init=REGISTERS[name].initial)
            with m.If(written(name) & ~busy):
                m.d.sync += plain[name].eq(value)
        program = Cat(plain["program_low"], plain["program_high"]) & -BURST_BYTES
        m.d.comb += [
            self.program_lines.eq(program[_LINE_SHIFT:]),
            *(getattr(self, it).eq(plain[it]) for it in _PASSED_ON),
            state.watchdog.eq(plain["watchdog"]),
        ]

        def table(name: str, lookups: Any) -> list[Value]:
            memory = Memory(shape=32, depth=REGISTERS[name].count, init=[])
            m.submodules[name] = memory
            write, reads = memory.write_port(), [memory.read_port(domain="comb") for _ in lookups]
            m.d.comb += [write.addr.eq(word), write.data.eq(value)]
            m.d.comb += write.en.eq(written(name) & ~busy)
            m.d.comb += [read.addr.eq(lookups[i].number) for i, read in enumerate(reads)]
            return [read.data for read in reads]

        parts = (table(f"segment_{p}", self.segments) for p in ("low", "high", "bytes"))
        for lookup, low, high, length in zip(self.segments, *parts, strict=True):
            m.d.comb += [
                lookup.segment.base.eq(Cat(low, high)[_LINE_SHIFT:]),
                lookup.segment.length.eq(length[_LINE_SHIFT:]),
            ]
        m.d.sync += self.arguments.enable.eq(written("argument") & ~busy)
        m.d.comb += [
            self.arguments.number.eq(delay(m, word)),
            self.arguments.value.eq(delay(m, value)),
            self.arguments.last.eq(plain["last_argument"]),
        ]

        control = delay(
            m, Mux(written("control"), value[: len(Control)], 0), name="control", reset=True
        )
        aborted = self._run(m, control, busy)
        self._read(
            m,
            {
                **plain,
                "magic": MAGIC,
                "hardware_hash": self.hardware_hash,
                "status": Cat(busy, self.irq, ~busy & ~self.quiet),
                "fault": Mux(aborted, Fault.ABORTED, state.fault),
                "fault_instruction": state.fault_instruction,
                **self._ticks(m),
            },
        )
        return m

    def _run(self, m: Module, control: Value, busy: Value) -> Value:
        """Start, end and abort runs. Returns whether the last was aborted."""
        state = self.state
        aborted = Signal()
        waited = Signal(32)
        started = synchronise(m, state.started, "sync", "started")
        ended = synchronise(m, state.ended, "sync", "ended")
        too_long = delay(m, waited > state.watchdog, name="too_long")
        # The core must have seen `go` low, and been reset, before it sees it high again.
        settled = delay(m, waited[5:].any() & ~started & ~ended, name="settled")
        with m.If(control & Control.ACKNOWLEDGE):
            m.d.sync += self.irq.eq(0)
        with m.FSM(name="run"):
            with m.State("idle"):
                with m.If((control & Control.START).any() & self.quiet):
                    m.d.sync += [state.go.eq(1), busy.eq(1), self.irq.eq(0), aborted.eq(0)]
                    m.d.sync += waited.eq(0)
                    m.next = "running"
            with m.State("running"):
                with m.If(ended | (control & Control.ABORT).any()):
                    m.d.sync += [state.go.eq(0), aborted.eq(~ended)]
                    m.next = "stopping"
            with m.State("stopping"):
                m.d.sync += waited.eq(waited + 1)
                with m.If(settled & self.quiet | too_long):
                    m.d.sync += [busy.eq(0), self.irq.eq(1)]
                    m.next = "idle"
        return aborted

    def _ticks(self, m: Module) -> dict[str, Value]:
        core_ticks = Signal(32, reset_less=True)
        axi_ticks = Signal(32, reset_less=True)
        tick = synchronise(m, self.state.tick, "sync", "tick")
        m.d.sync += [
            axi_ticks.eq(axi_ticks + 1),
            core_ticks.eq(core_ticks + (tick & ~delay(m, tick, name="last_tick"))),
        ]
        return {"core_ticks": core_ticks, "axi_ticks": axi_ticks}

    def _read(self, m: Module, values: dict[str, Any]) -> None:
        bus = self.bus
        by_offset = {REGISTERS[name].offset: value for name, value in values.items()}
        for index in range(len(COUNTERS)):
            by_offset[REGISTERS["counter"].offset + 4 * index] = self.state.counters[index]
        m.d.sync += bus.arready.eq(bus.arvalid & ~bus.arready & ~bus.rvalid)
        m.d.sync += bus.rvalid.eq(bus.arready | bus.rvalid & ~bus.rready)
        answer: Any = 0
        for offset, value in by_offset.items():
            is_read = delay(m, bus.araddr[2:] == offset >> 2, name=f"reads_0x{offset:03x}")
            answer |= Mux(is_read, value, 0)
        with m.If(bus.arready):
            m.d.sync += bus.rdata.eq(answer)
