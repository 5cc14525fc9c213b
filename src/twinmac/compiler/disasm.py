"""A program as text, a line for each instruction."""

import enum
from collections.abc import Iterator

import numpy as np

from twinmac.spec.instruction import INSTRUCTION_BYTES, WAITS, Field
from twinmac.spec.isa import FORMATS, Opcode
from twinmac.spec.numbers import from_bf16
from twinmac.spec.program import Program


def disassemble(program: Program) -> Iterator[str]:
    """Fields that are 0 are left out, and `r3+64` is argument register 3 plus 64."""
    labels = program.labels
    for index in range(len(program)):
        if labels and labels[index].step and (index == 0 or labels[index] != labels[index - 1]):
            yield f"; {labels[index]}"
        yield f"{index:5}  {describe(program, index)}"


def describe(program: Program, index: int) -> str:
    """One instruction."""
    code = program.code[index * INSTRUCTION_BYTES : (index + 1) * INSTRUCTION_BYTES]
    if code[0] not in FORMATS:
        return f"(no instruction: {code.hex()})"
    opcode = Opcode(code[0])
    layout = FORMATS[opcode]
    record = np.frombuffer(code, layout.dtype)[0]
    registers = {field: record[f"argument_{slot}"] for slot, field in enumerate(layout.dynamic)}

    words = []
    for field in (*layout.modes, *layout.dynamic, *layout.static, *WAITS):
        value = int(record[field.name])
        if registers.get(field):
            # A count or an offset may be a little below 0, and an address far above.
            span = 256**field.size_bytes
            signed = value - span if value >= span * 7 // 8 else value
            words.append(f"{field.name}=r{registers[field]}" + (f"{signed:+}" if signed else ""))
        elif value:
            words.append(f"{field.name}={_format(field, value)}")
    return f"{opcode.name:18} {' '.join(words)}"


def _format(field: Field, value: int) -> str:
    if field.names and value <= field.valid[1]:
        if issubclass(field.names, enum.IntFlag):
            return "|".join(str(flag.name) for flag in field.names if value & flag)
        return field.names(value).name
    return f"{from_bf16(value):.4g}" if field.meaning.startswith("BF16") else str(value)
