"""A program as one array, with a column for every field of every format."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.spec.instruction import ARGUMENTS, INSTRUCTION_BYTES, Fields, Format
from twinmac.spec.isa import ALL_FORMATS, FORMATS
from twinmac.spec.program import Program, require_arguments

_FIELDS = dict.fromkeys(field.name for form in ALL_FORMATS for field in form.offsets)
COLUMNS = {name: index for index, name in enumerate(("format", "unit", *_FIELDS))}
ROW = np.dtype([(name, np.uint32) for name in COLUMNS])

Table: TypeAlias = NDArray[np.void]
"""Rows of `ROW`. `format` indexes `ALL_FORMATS`, and a field that it lacks is 0."""
Indices = NDArray[np.intp]

FORMAT_NUMBERS = np.full(256, -1)
FORMAT_NUMBERS[list(FORMATS)] = [ALL_FORMATS.index(form) for form in FORMATS.values()]


def cells(table: Table) -> NDArray[np.uint32]:
    """The same memory as `[instruction, column]`, which NumPy copies much faster."""
    return table.view(np.uint32).reshape(-1, len(COLUMNS))


def by_format(table: Table, **limits: int) -> Iterator[tuple[Format, Indices, Any]]:
    """Each format, the instructions that have it, and their `Fields` as columns."""
    for number, form in enumerate(ALL_FORMATS):
        indices = np.flatnonzero(table["format"] == number)
        own = cells(table)[indices].T

        def read(name: str, own: NDArray[np.uint32] = own) -> NDArray[np.int64]:
            return own[COLUMNS[name]].astype(np.int64)

        yield form, indices, Fields(form, read, **limits)


def direct_fifo(table: Table) -> NDArray[np.int64]:
    """The values that each instruction sends down the direct FIFO, and that it takes from it."""
    counts = np.zeros((2, len(table)), np.int64)
    for _, indices, fields in by_format(table):
        counts[0, indices], counts[1, indices] = fields.sends, fields.takes
    return counts


def encode(table: Table) -> bytes:
    code = np.zeros((len(table), INSTRUCTION_BYTES), np.uint8)
    for form, indices, fields in by_format(table):
        packed = np.zeros((len(indices), INSTRUCTION_BYTES), np.uint8)
        for field in form.offsets:
            packed.view(form.dtype)[field.name][:, 0] = getattr(fields, field.name)
        code[indices] = packed
    return code.tobytes()


def decode(program: Program, arguments: Sequence[int] = ()) -> Table:
    """The instructions as a device sees them with `arguments` in registers 1, 2, …"""
    return _decoded(program).for_run(arguments)


class Template:
    """A table whose dynamic fields still lack their arguments."""

    def __init__(self, table: Table) -> None:
        self.table = table
        places, registers = [], []
        for form, indices, fields in by_format(table):
            for slot, field in enumerate(form.dynamic):
                register = getattr(fields, f"argument_{slot}") % ARGUMENTS
                places.append(indices[register > 0] * len(COLUMNS) + COLUMNS[field.name])
                registers.append(register[register > 0])
        self._places, self._registers = np.concatenate(places), np.concatenate(registers)

    def for_run(self, arguments: Sequence[int]) -> Table:
        flat = self.table.view(np.uint32).copy()
        flat[self._places] += require_arguments(arguments)[self._registers]
        return flat.view(ROW)


@lru_cache(maxsize=8)
def _decoded(program: Program) -> Template:
    code = np.frombuffer(program.code, np.uint8).reshape(-1, INSTRUCTION_BYTES)
    formats = FORMAT_NUMBERS[code[:, 0]]
    if (formats < 0).any():
        index = formats.argmin()
        raise TwinmacError(f"instruction {index}: {code[index, 0]:#x} is no opcode")
    table = np.zeros(len(code), ROW)
    for number, form in enumerate(ALL_FORMATS):
        records = code[formats == number].view(form.dtype)[:, 0]
        rows = np.zeros(len(records), ROW)
        rows["format"], rows["unit"] = number, form.unit
        for field in form.offsets:
            rows[field.name] = records[field.name]
        cells(table)[formats == number] = cells(rows)
    return Template(table)
