"""Turn a sequence of instructions into a checked program, with every wait filled in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from twinmac.compiler.checks import check_instructions, check_order, check_segments
from twinmac.compiler.expression import Expression, Run, Runs, Term, Value, evaluate, evaluator
from twinmac.compiler.footprints import Extents, Footprints, required_waits, waits_in_loops
from twinmac.compiler.schedule import interleave
from twinmac.errors import TwinmacError
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import PLAIN_ARGUMENTS, WAITS
from twinmac.spec.isa import ALL_FORMATS, FORMATS, MAX_INSTRUCTIONS, Opcode
from twinmac.spec.program import Label, Program, require_arguments
from twinmac.spec.table import COLUMNS, ROW, Table, Template, cells, encode


class Scope:
    """The runs of a program or the rounds of its loops, and the terms that registers hold."""

    def __init__(self, runs: Runs, first_register: int, end_register: int) -> None:
        self.runs, self.terms = runs, []
        self._registers = range(first_register, end_register)

    def register(self, term: Term) -> int:
        if term not in self.terms:
            if len(self.terms) == len(self._registers):
                raise TwinmacError(f"the program needs more than {len(self._registers)} arguments")
            self.terms.append(term)
        return self._registers[self.terms.index(term)]

    def values(self, run: Run) -> list[int]:
        if run not in self.runs:
            raise TwinmacError(
                f"this program cannot run {run.tokens} tokens at position {run.position}"
            )
        return [value % 2**32 for value in self._evaluate(run)]

    @cached_property
    def _evaluate(self) -> Callable[[Run], list[int]]:
        return evaluator(self.terms)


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
    """A program, and the way to run it."""

    program: Program
    whole: Scope = field(repr=False)
    rounds: Scope = field(repr=False)
    """Its `values` are a round's descriptor."""

    def arguments(self, position: int = 0, tokens: int = 1, **others: int) -> list[int]:
        """Registers 1, 2, … for a `Run`."""
        return self.whole.values(Run(tokens, position, **others))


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
        self.segment_bytes = segment_bytes
        self.symbols = symbols or {}
        self.strand = Strand()
        self.instructions: list[Instruction] = []
        self._operations: list[dict[str, int]] = []
        self._whole = self._scope = Scope(runs or Runs(), 1, PLAIN_ARGUMENTS)
        self._rounds = Scope(Runs(), PLAIN_ARGUMENTS, 2 * PLAIN_ARGUMENTS)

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
                values[name] = value.constant % 256**size_bytes
                values[f"argument_{dynamic.index(name)}"] = self._scope.register(value.term)
            elif not isinstance(value, Expression) and size_bytes and 0 <= value < 256**size_bytes:
                values[name] = int(value)
            else:
                cause = f"has no field {name} that holds {value}"
                raise TwinmacError(f"instruction {len(self.instructions)} ({opcode.name}) {cause}")
        label = Label(label) if isinstance(label, str) else label
        self.instructions.append(Instruction(len(self._operations), symbol, label, self.strand))
        self._operations.append(values)

    @contextmanager
    def loop(
        self, rounds: Value, runs: Runs, frame: int = 0, label: Label | str = ""
    ) -> Iterator[None]:
        """Repeat what is emitted within, where expressions are of the round: one of `runs`.

        All loops share those, and a descriptor for each round from register 64 + `frame` on.
        """
        if self._scope is self._rounds:
            raise TwinmacError("a loop cannot hold another")
        self.emit(Opcode.LOOP, label=label, rounds=rounds, frame=frame)
        start, loop = len(self.instructions), self._operations[-1]
        self._scope, self._rounds.runs = self._rounds, runs
        yield
        self._scope, loop["body"] = self._whole, len(self.instructions) - start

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
        if (count := len(self.instructions)) > MAX_INSTRUCTIONS:
            raise TwinmacError(f"{count:,} instructions: a program holds {MAX_INSTRUCTIONS:,}")
        hardware, draft = self.hardware, Template(self._table())
        scopes = self._whole, self._rounds

        def filled(plain: Sequence[int], descriptor: Sequence[int]) -> Table:
            spare = [0] * (PLAIN_ARGUMENTS - 1 - len(plain))
            return draft.filled(require_arguments([*plain, *spare, *descriptor]))

        def at(*runs: Run) -> Table:
            return filled(*(evaluate(it.terms, run) for it, run in zip(scopes, runs, strict=True)))

        tables = list(map(filled, *(it.runs.extremes(it.terms) for it in scopes)))
        least, greatest = (check_instructions(table, hardware) for table in tables)
        if self.segment_bytes is not None:
            for run in map(at, *(it.runs.corners for it in scopes)):
                check_segments(run, Footprints(run), self.segment_bytes)

        extents = Extents.between(least, greatest, draft.table)
        order = np.arange(len(self.instructions))
        strands = np.array([it.strand.number for it in self.instructions])
        if strands.any():
            if len(draft.loops):
                raise TwinmacError("a program with a loop has one strand")
            typical = at(*(it.runs.typical for it in scopes))
            ranks = np.array([it.strand.rank for it in self.instructions])
            order = interleave(typical, extents, strands, ranks, hardware)
            extents = Extents(extents.start[:, order], extents.end[:, order])

        static, largest = (cells(it)[order].view(ROW)[:, 0] for it in (draft.table, tables[1]))
        waits = required_waits(extents, largest)
        chosen = waits_in_loops(extents, largest, waits) if len(draft.loops) else waits
        for wait, least_safe in zip(WAITS, chosen.T, strict=True):
            static[wait.name] = largest[wait.name] = np.maximum(static[wait.name], least_safe)
        check_order(largest, waits)
        labels = tuple(self.instructions[index].label for index in order.tolist())
        return Routine(Program(encode(static), hardware.hash, labels), *scopes)

    def _table(self) -> Table:
        """The instructions with their symbols looked up."""
        operations = np.zeros((len(self._operations), len(COLUMNS)), np.uint32)
        for row, values in zip(operations, self._operations, strict=True):
            row[[COLUMNS[name] for name in values]] = list(values.values())
        table = operations[[it.operation for it in self.instructions]].view(ROW)[:, 0]
        table["frame_step"][table["opcode"] == Opcode.LOOP] = len(self._rounds.terms)
        found = {
            index: self.symbols[symbol.format(layer=label.layer)]
            for index, (_, symbol, label, _) in enumerate(self.instructions)
            if symbol
        }
        segments, offsets = np.array(list(found.values()), np.uint32).reshape(-1, 2).T
        table["segment"][list(found)] = segments
        table["ddr_offset"][list(found)] += offsets
        return table
