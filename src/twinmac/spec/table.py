"""A program as one array, with a column for every field of every format."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.spec.instruction import (
    ARGUMENTS,
    INSTRUCTION_BYTES,
    NO_UNIT,
    PLAIN_ARGUMENTS,
    SELECTORS,
    WAITED_FOR,
    WAITS,
    Fields,
    Format,
)
from twinmac.spec.isa import ALL_FORMATS, FORMATS, MAX_ROUNDS
from twinmac.spec.program import Arguments, Program, require_arguments

_FIELDS = dict.fromkeys(field.name for form in ALL_FORMATS for field in form.offsets)
COLUMNS = {
    name: index for index, name in enumerate(("format", "unit", "instruction", "jumps", *_FIELDS))
}
ROW = np.dtype([(name, np.uint32) for name in COLUMNS])

Table: TypeAlias = NDArray[np.void]
"""Rows of `ROW`. `format` indexes `ALL_FORMATS`, and a field that it lacks is 0.

`instruction` is the row's place in its program, and `jumps` is for the cycle model to fill in.
"""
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


def decode(program: Program, arguments: Arguments = ()) -> Table:
    """What the units run with `arguments` in registers 1, 2, …: every round, and no `LOOP`."""
    registers, whole = require_arguments(arguments), _decoded(program)
    if not len(whole.loops):
        return whole.filled(registers)
    loops = whole.table[whole.loops]
    rounds = loops["rounds"] + registers[loops["argument_0"]]
    if rounds.max() > MAX_ROUNDS:
        raise TwinmacError(f"a loop has at most {MAX_ROUNDS} rounds, not {rounds.max()}")
    return _unrolled(whole, tuple(rounds.tolist())).filled(registers)


def flatten(program: Program, arguments: Arguments) -> Program:
    """The same run, as a program that needs the arguments only for its lists."""
    table = decode(program, arguments)
    for field in SELECTORS:
        table[field.name] = 0
    labels = program.labels and tuple(program.labels[it] for it in table["instruction"].tolist())
    return Program(encode(table), program.hardware_hash, labels)


class Template:
    """A table whose dynamic fields still lack their arguments. `frames` are its rows' own."""

    def __init__(self, table: Table, frames: Indices | None = None) -> None:
        self.table, self.loops = table, np.flatnonzero(table["unit"] == NO_UNIT)
        places, registers, masks = [], [], []
        for form, indices, fields in by_format(table):
            for selector, field in zip(SELECTORS, form.dynamic, strict=False):
                register = getattr(fields, selector.name)
                rows, register = indices[register > 0], register[register > 0]
                if frames is not None:
                    register = register + frames[rows] * (register >= PLAIN_ARGUMENTS)
                places.append(rows * len(COLUMNS) + COLUMNS[field.name])
                registers.append(register % ARGUMENTS)
                masks.append(np.full(len(rows), 256**field.size_bytes - 1, np.uint32))
        self._places, self._registers, self._masks = map(np.concatenate, (places, registers, masks))

    def filled(self, registers: NDArray[np.uint32]) -> Table:
        flat = self.table.view(np.uint32).copy()
        flat[self._places] = flat[self._places] + registers[self._registers] & self._masks
        return flat.view(ROW)


def unroll(table: Table, rounds: Sequence[int]) -> tuple[Indices, Indices, Indices]:
    """For each instruction that is run: its row, its frame, and what each of its waits gains."""
    pieces, start, gained = [], 0, np.zeros(len(WAITS), np.intp)
    for at, count in zip(np.flatnonzero(table["unit"] == NO_UNIT).tolist(), rounds, strict=True):
        body, frame, step = (int(table[at][name]) for name in ("body", "frame", "frame_step"))
        pieces.append((np.arange(start, at), 0, gained))
        start = at + 1 + body
        each = np.bincount(table["unit"][at + 1 : start], minlength=NO_UNIT)[list(WAITED_FOR)]
        rows = np.arange(at + 1, start)
        pieces += [(rows, frame + it * step, gained + it * each) for it in range(count)]
        gained = pieces[-1][2]
    rows, frames, gains = zip(*pieces, (np.arange(start, len(table)), 0, gained), strict=True)
    lengths = list(map(len, rows))
    return np.concatenate(rows), np.repeat(frames, lengths), np.repeat(gains, lengths, axis=0)


@lru_cache(maxsize=8)
def _unrolled(whole: Template, rounds: tuple[int, ...]) -> Template:
    rows, frames, gains = unroll(whole.table, rounds)
    table = cells(whole.table)[rows].view(ROW)[:, 0]
    for field, gained in zip(WAITS, gains.T, strict=True):
        table[field.name] += gained.astype(np.uint32)
    return Template(table, frames)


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
    table["instruction"] = np.arange(len(table))
    return Template(table)
