"""The decoder, generated from the ISA table."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.interfaces import (
    COUNT_BITS,
    INDEX_BITS,
    LINE_BITS,
    ArgumentRead,
    instruction_layout,
)
from twinmac.spec import isa
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import (
    ARGUMENTS,
    DYNAMIC_BYTES,
    DYNAMIC_OFFSET_BYTES,
    PLAIN_ARGUMENTS,
    SELECTORS,
    WAITED_FOR,
    WAITS,
    Fields,
    Format,
    Unit,
)

UnitCounts = data.ArrayLayout(COUNT_BITS, len(Unit))


def _fields(form: Format, bits: Value) -> Any:
    return SimpleNamespace(
        **{f.name: bits[8 * at : 8 * (at + f.size_bytes)] for f, at in form.offsets.items()}
    )


class Decoder(Component):
    """Adds an instruction's arguments and checks it. Hold `bits` from `start` until it is used.

    `done` pulses about 20 clocks on. Then each format has a port with the instruction in that
    format, and `is_<format>` is high for the right one, or for none if the instruction is
    malformed. Loops have moved the arguments on by `frame` and the waits by `repeated`.
    `dispatched` counts each unit's earlier instructions: a wait for more could never end.
    """

    CHECK_CLOCKS = 3

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        super().__init__(
            {
                "start": In(1),
                "done": Out(1),
                "bits": In(LINE_BITS),
                "index": In(INDEX_BITS),
                "frame": In(range(ARGUMENTS)),
                "repeated": In(UnitCounts),
                "dispatched": In(UnitCounts),
                "arguments": Out(ArgumentRead),
                "waits": Out(UnitCounts),
                "stream_after": Out(COUNT_BITS),
                **{form.name: Out(instruction_layout(form)) for form in isa.ALL_FORMATS},
                **{f"is_{form.name}": Out(1) for form in isa.ALL_FORMATS},
            }
        )

    def _look_up(self, m: Module, header: Any) -> list[Signal]:
        """Each dynamic field's argument. The last is asked for first, and moves down the chain."""
        number, value = self.arguments.number, self.arguments.value
        asking = Signal(len(SELECTORS))
        answered = Signal(len(SELECTORS))
        m.d.sync += asking.eq(Cat(self.start, asking))
        named = Signal(8, reset_less=True)
        for asks, selector in zip(asking, reversed(SELECTORS), strict=True):
            with m.If(asks):
                m.d.sync += named.eq(getattr(header, selector.name))
        # There are fewer of them than may be in flight, so the port is always ready.
        m.d.comb += [
            number.valid.eq(delay(m, asking.any(), 2, name="asks", reset=True)),
            value.ready.eq(1),
        ]
        m.d.sync += number.payload.eq(named + Mux(named >= PLAIN_ARGUMENTS, self.frame, 0))

        chain = [
            Signal(8 * size, name=f"argument_{index}", reset_less=True)
            for index, size in enumerate(DYNAMIC_BYTES)
        ]
        with m.If(self.start):
            m.d.sync += answered.eq(1)
        with m.If(value.valid):
            m.d.sync += answered.eq(answered << 1)
            m.d.sync += [
                to.eq(source) for to, source in zip(chain, [value.payload, *chain], strict=False)
            ]
        complete = value.valid & answered[-1]
        m.d.comb += self.done.eq(
            delay(m, complete, 1 + self.CHECK_CLOCKS, name="checked", reset=True)
        )
        return chain

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        header, at = _fields(isa.MATMUL, self.bits), 8 * DYNAMIC_OFFSET_BYTES
        parts = [self.bits[:at]]
        for index, argument in enumerate(self._look_up(m, header)):
            field, at = self.bits[at : at + len(argument)], at + len(argument)
            parts.append(delay(m, (field + argument)[: len(field)], name=f"dynamic_{index}"))
        bits = Cat(parts, self.bits[at:])

        can_end = []
        for wait, unit, out in zip(
            WAITS, WAITED_FOR, [*self.waits, self.stream_after], strict=True
        ):
            m.d.sync += out.eq(getattr(header, wait.name) + self.repeated[unit])
            can_end.append(delay(m, out <= self.dispatched[unit], name=f"{wait.name}_can_end"))

        for form in isa.ALL_FORMATS:
            fields, out = _fields(form, bits), getattr(self, form.name)
            fields.index = self.index
            m.d.comb += [out[name].eq(getattr(fields, name)) for name, _ in out.shape()]
            opcodes = [op for op, its_form in isa.FORMATS.items() if its_form is form]
            rules = [fields.opcode.matches(*opcodes), *_limits(form, fields)]
            rules += self._rules(form, out)
            holds = [delay(m, rule, name=f"{form.name}_rule_{n}") for n, rule in enumerate(rules)]
            m.d.sync += getattr(self, f"is_{form.name}").eq(Cat(holds, can_end).all())
        return m

    def _rules(self, form: Format, new: Any) -> Iterator[Value]:
        fields = Fields(form, new.__getattr__, **self.hardware.limits)
        for rule in form.rules:
            is_exempt = ~new.opcode.matches(*rule.opcodes) if rule.opcodes else 0
            yield rule.holds(fields) | is_exempt


def _limits(form: Format, fields: Any) -> Iterator[Value]:
    for field in form.offsets:
        value, (low, high) = getattr(fields, field.name), field.valid
        if low:
            yield value >= low
        if high + 1 < 1 << len(value):
            yield value <= high
        if field.multiple > 1:
            yield value[: exact_log2(field.multiple)] == 0
