"""Turn a sequence of instructions into a checked program, with every wait filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from twinmac.compiler.checks import check_instructions, check_order, check_segments
from twinmac.compiler.expression import Expression, Run, Runs, Term, Value, evaluate
from twinmac.compiler.footprints import Extents, Footprints, required_waits
from twinmac.compiler.schedule import interleave
from twinmac.errors import TwinmacError
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import ARGUMENTS, WAITS
from twinmac.spec.isa import ALL_FORMATS, FORMATS, Opcode
from twinmac.spec.program import Label, Program
from twinmac.spec.table import COLUMNS, ROW, Table, Template, cells, encode


class Address(NamedTuple):
    segment: int
    offset: int


class Strand(NamedTuple):
    """Instructions of different `number`s are interleaved for speed, where that keeps the result.

    Where two could start at once, the SFU takes the higher `rank` and other units the lower.
    """

    number: int = 0
    rank: int = 0


class Instruction(NamedTuple):
    operation: int
    """Its opcode and fields, by their number in the assembler. Layers share them."""
    symbol: str | None
    """What in DDR `ddr_offset` counts from. `{layer}` in it stands for the label's layer."""
    label: Label
    strand: Strand


@dataclass(frozen=True, eq=False)
class Routine:
    """A program, and the way to run it for any of `runs`."""

    program: Program
    runs: Runs
    terms: tuple[Term, ...] = field(repr=False)

    def arguments(self, position: int = 0, tokens: int = 1, **others: int) -> list[int]:
        """Registers 1, 2, … for a `Run`, by default the next tokens of a plain text."""
        run = Run.at(position, tokens)._replace(**others)
        if run not in self.runs:
            raise TwinmacError(f"this program cannot run {tokens} tokens at position {position}")
        return [int(value) % 2**32 for value in evaluate(self.terms, run)]


class Assembler:
    """Collects instructions in the order that defines their result.

    A dynamic field may be an `Expression`; `runs` then says which runs the program must serve.
    DDR bounds are checked if `segment_bytes` gives the segments' sizes. `symbols` names places in
    DDR, and `strand` is that of the instructions to come.
    """

    def __init__(
        self,
        hardware: Hardware,
        runs: Runs | None = None,
        segment_bytes: Mapping[int, int] | None = None,
        symbols: Mapping[str, Address] | None = None,
    ) -> None:
        self.hardware = hardware
        self.runs = runs or Runs()
        self.segment_bytes = segment_bytes
        self.symbols = symbols or {}
        self.strand = Strand()
        self.instructions: list[Instruction] = []
        self._operations: list[dict[str, int]] = []
        self._registers: dict[Term, int] = {}

    def emit(
        self, opcode: Opcode, *, label: Label | str = "", symbol: str | None = None, **fields: Value
    ) -> None:
        """Append an instruction. Fields left out are 0, and waits are raised to what it needs."""
        form = FORMATS[opcode]
        dynamic = [field.name for field in form.dynamic]
        values = {"format": ALL_FORMATS.index(form), "unit": form.unit, "opcode": opcode}
        for name, value in fields.items():
            size_bytes = form.dtype[name].itemsize if name in (form.dtype.fields or ()) else 0
            if isinstance(value, Expression) and name in dynamic:
                values[name] = value.constant % 2**32
                values[f"argument_{dynamic.index(name)}"] = self._register(value.term)
            elif not isinstance(value, Expression) and size_bytes and 0 <= value < 256**size_bytes:
                values[name] = int(value)
            else:
                cause = f"has no field {name} that holds {value}"
                raise TwinmacError(f"instruction {len(self.instructions)} ({opcode.name}) {cause}")
        label = Label(label) if isinstance(label, str) else label
        self.instructions.append(Instruction(len(self._operations), symbol, label, self.strand))
        self._operations.append(values)

    def repeat(self, instructions: list[Instruction], layer: int) -> None:
        """Append some earlier instructions again, for another layer, from the present rank on."""
        labels = {label: Label(label.step, layer) for label in {it.label for it in instructions}}
        number, shift = self.strand.number, self.strand.rank - instructions[0].strand.rank
        strands = {it: Strand(number, it.rank + shift) for it in {it.strand for it in instructions}}
        self.instructions += [
            Instruction(operation, symbol, labels[label], strands[strand])
            for operation, symbol, label, strand in instructions
        ]

    def routine(self) -> Routine:
        """The program, checked for every run that it serves."""
        hardware, terms, draft = self.hardware, tuple(self._registers), Template(self._table())
        tables = [draft.for_run(extreme) for extreme in self.runs.extremes(terms)]
        least, greatest = (check_instructions(table, hardware) for table in tables)
        if self.segment_bytes is not None:
            for corner in self.runs.corners:
                run = draft.for_run(evaluate(terms, corner))
                check_segments(run, Footprints(run), self.segment_bytes)

        extents = Extents.between(least, greatest, draft.table)
        order = np.arange(len(self.instructions))
        strands = np.array([it.strand.number for it in self.instructions])
        if strands.any():
            typical = draft.for_run(evaluate(terms, self.runs.typical))
            ranks = np.array([it.strand.rank for it in self.instructions])
            order = interleave(typical, extents, strands, ranks, hardware)
            extents = Extents(extents.start[:, order], extents.end[:, order])

        static, largest = (cells(it)[order].view(ROW)[:, 0] for it in (draft.table, tables[1]))
        waits = required_waits(extents, largest)
        for wait, least_safe in zip(WAITS, waits.T, strict=True):
            static[wait.name] = largest[wait.name] = np.maximum(static[wait.name], least_safe)
        check_order(largest, waits)
        labels = tuple(self.instructions[index].label for index in order.tolist())
        return Routine(Program(encode(static), hardware.hash, labels), self.runs, terms)

    def _register(self, term: Term) -> int:
        if term not in self._registers and len(self._registers) == ARGUMENTS - 1:
            raise TwinmacError(f"the program needs more than {ARGUMENTS - 1} arguments")
        return self._registers.setdefault(term, len(self._registers) + 1)

    def _table(self) -> Table:
        """The instructions with their symbols looked up."""
        operations = np.zeros((len(self._operations), len(COLUMNS)), np.uint32)
        for row, values in zip(operations, self._operations, strict=True):
            row[[COLUMNS[name] for name in values]] = list(values.values())
        table = operations[[it.operation for it in self.instructions]].view(ROW)[:, 0]
        found = {
            index: self.symbols[symbol.format(layer=label.layer)]
            for index, (_, symbol, label, _) in enumerate(self.instructions)
            if symbol
        }
        segments, offsets = np.array(list(found.values()), np.uint32).reshape(-1, 2).T
        table["segment"][list(found)] = segments
        table["ddr_offset"][list(found)] += offsets
        return table
