"""From the 64 bytes of an instruction to a checked operation, by code made from the ISA table."""

from functools import partialmethod
from typing import Any

from llvmlite import ir
from numba import int64, uint8

from twinmac.devices.emulator import state
from twinmac.devices.emulator.kernels.lanes import INT64, Typed, load, primitive, read, write
from twinmac.host.jit import Function, Record, inline, kernel
from twinmac.spec import isa
from twinmac.spec.instruction import ARGUMENTS, PLAIN_ARGUMENTS, Access, Fields, Format
from twinmac.spec.program import Fault
from twinmac.spec.table import FORMAT_NUMBERS


class _Number:
    """An LLVM integer with the operators of a formula. A comparison gives 0 or 1."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = INT64(int(value)) if isinstance(value, int) else getattr(value, "value", value)

    def _apply(self, name: str, other: Any) -> "_Number":
        builder, operands = self.builder, (self.value, _Number(self.builder, other).value)
        if name[0] in "<>=!":
            return _Number(builder, builder.zext(builder.icmp_signed(name, *operands), INT64))
        return _Number(builder, getattr(builder, name)(*operands))

    def at(self, size_bytes: int = 8) -> "_Number":
        """What lies at this address."""
        loaded = read(self.builder, self.value, ir.IntType(8 * size_bytes))
        return _Number(self.builder, self.builder.zext(loaded, INT64))


_OPERATORS = {"add": "add", "radd": "add", "sub": "sub", "mul": "mul", "rmul": "mul"}
_OPERATORS |= {"floordiv": "udiv", "and": "and_", "or": "or_"}
_OPERATORS |= {"eq": "==", "ne": "!=", "le": "<=", "ge": ">=", "gt": ">"}
for _name, _instruction in _OPERATORS.items():
    setattr(_Number, f"__{_name}__", partialmethod(_Number._apply, _instruction))


def _decoder(form: Format) -> Function:
    @primitive(lambda *_: int64)
    def fill(
        builder: Any, _: Any, machine: Typed, op: Typed, instruction: Typed, frame: Typed
    ) -> Any:
        """Give `op` every field, flag and implied value. Returns a `Fault`."""

        def member(record: Typed, name: str) -> Any:
            return _Number(builder, builder.ptrtoint(record.value, INT64)) + record.kind.offset(
                name
            )

        code: Any = _Number(builder, instruction.value)
        values = {
            field.name: (code + at).at(field.size_bytes) for field, at in form.offsets.items()
        }
        for slot, field in enumerate(form.dynamic):
            named = values[f"argument_{slot}"]
            register = named + (named >= PLAIN_ARGUMENTS) * frame.value & (ARGUMENTS - 1)
            argument = (member(machine, "arguments").at() + register * 4).at(4)
            values[field.name] = (values[field.name] + argument) & 256**field.size_bytes - 1
        limits = {name: member(machine, name).at() for name in state.LIMITS}
        f = Fields(form, values.__getitem__, unit=form.unit, **limits)
        for name in state.members(form):
            write(builder, member(op, name).value, _Number(builder, getattr(f, name)).value)

        def of_segment(name: str) -> Any:
            return (member(machine, name) + (f.segment & (isa.SEGMENTS - 1)) * 8).at()

        # In the order in which they take precedence.
        needs: dict[Fault, list[Any]] = {
            fault: []
            for fault in (Fault.MALFORMED, Fault.DDR_BOUNDS, Fault.L2_BOUNDS, Fault.AXI_WRITE)
        }
        for field in form.offsets:
            value, (low, high) = values[field.name], field.valid
            is_multiple = (value & (field.multiple - 1)) == 0
            needs[Fault.MALFORMED] += value >= low, value <= high, is_multiple
        for rule in form.rules:
            is_exempt = sum(f.opcode == it for it in rule.opcodes) == 0 if rule.opcodes else 0
            needs[Fault.MALFORMED].append(rule.holds(f) | is_exempt)
        for access, box in form.places.values():
            if access.in_ddr:
                needs[Fault.DDR_BOUNDS].append(box(f).end <= of_segment("segment_bytes"))
            else:
                needs[Fault.L2_BOUNDS].append(box(f).end <= member(machine, "l2_words").at())
            if access == Access.WRITES_DDR:
                needs[Fault.AXI_WRITE].append(of_segment("segment_writable"))

        found = INT64(int(Fault.NONE))
        for fault in reversed(needs):
            for holds in needs[fault]:
                found = builder.select(
                    builder.trunc(holds.value, ir.IntType(1)), found, INT64(int(fault))
                )
        return found

    return fill


def _chain(forms: tuple[Format, ...]) -> Function:
    """Decodes with the format of this `number` among `forms`."""
    first, others = _decoder(forms[0]), _chain(forms[1:]) if forms[1:] else _unknown

    @inline
    def decode_as(number: int, machine: Record, op: Record, instruction: int, frame: int) -> int:
        if number == 0:
            return first(machine, op, instruction, frame)
        return others(number - 1, machine, op, instruction, frame)

    return decode_as


@inline
def _unknown(number: int, machine: Record, op: Record, instruction: int, frame: int) -> int:
    return Fault.MALFORMED.value


_decode_as = _chain(isa.ALL_FORMATS)


@kernel
def decode(machine: Record, op: Record, instruction: int, frame: int) -> int:
    """Fill `op` from the instruction at an address. Returns the `Fault` that it has by itself."""
    return _decode_as(FORMAT_NUMBERS[load(instruction, uint8)], machine, op, instruction, frame)
