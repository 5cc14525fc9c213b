"""The decoder, generated from the ISA table."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from amaranth import Cat, Module, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from twinmac.rtl.blocks.component import Component
from twinmac.rtl.blocks.streams import delay
from twinmac.rtl.interfaces import INDEX_BITS, LINE_BITS, instruction_layout
from twinmac.spec import isa
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import ARGUMENTS, DYNAMIC_OFFSET_BYTES, Fields, Format, Unit

ArgumentLookup = wiring.Signature({"number": Out(range(ARGUMENTS)), "value": In(32)})
"""`value` is one LUT memory from `number`."""

UnitCounts = data.ArrayLayout(INDEX_BITS, len(Unit))


def _fields(form: Format, bits: Value) -> Any:
    return SimpleNamespace(
        **{f.name: bits[8 * at : 8 * (at + f.size_bytes)] for f, at in form.offsets.items()}
    )


class Decoder(Component):
    """Adds an instruction's arguments and checks it. Hold `bits` steady for `LATENCY` clocks.

    Then each format has a port with the instruction in that format, and `is_<format>` is high for
    the right one, or for none if the instruction is malformed. `dispatched` counts each unit's
    earlier instructions: a wait for more than those could never end.
    """

    LATENCY = 6

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        super().__init__(
            {
                "bits": In(LINE_BITS),
                "index": In(INDEX_BITS),
                "dispatched": In(UnitCounts),
                "arguments": Out(ArgumentLookup).array(4),
                "waits": Out(UnitCounts),
                "stream_after": Out(INDEX_BITS),
                **{form.name: Out(instruction_layout(form)) for form in isa.ALL_FORMATS},
                **{f"is_{form.name}": Out(1) for form in isa.ALL_FORMATS},
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        raw = delay(m, self.bits)
        header, start = _fields(isa.MATMUL, raw), 8 * DYNAMIC_OFFSET_BYTES
        dynamic = []
        for slot, lookup in enumerate(self.arguments):
            m.d.comb += lookup.number.eq(getattr(header, f"argument_{slot}"))
            field = raw[start:].word_select(slot, 32)
            dynamic.append(delay(m, (field + delay(m, lookup.value))[:32]))
        bits = Cat(raw[:start], dynamic, raw[start + 32 * len(dynamic) :])

        waits = [getattr(header, f"wait_{unit.name.lower()}") for unit in Unit]
        m.d.comb += [self.waits.eq(Cat(waits)), self.stream_after.eq(header.stream_after)]
        can_end = [delay(m, wait <= self.dispatched[u]) for u, wait in enumerate(waits)]
        can_end.append(delay(m, header.stream_after <= self.dispatched[Unit.STORE]))

        for form in isa.ALL_FORMATS:
            fields, out = _fields(form, bits), getattr(self, form.name)
            fields.index = self.index
            m.d.comb += [out[name].eq(getattr(fields, name)) for name, _ in out.shape()]
            opcodes = [op for op, its_form in isa.FORMATS.items() if its_form is form]
            rules = [fields.opcode.matches(*opcodes), *_limits(form, fields)]
            holds = [delay(m, rule) for rule in (*rules, *self._rules(form, out))]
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
