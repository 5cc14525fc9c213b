"""A module's `always` blocks. All other logic is in continuous assignments."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from twinmac.export.verilog.cells import Cell, Nets, is_constant
from twinmac.export.verilog.text import indented, is_identifier
from twinmac.export.verilog.wires import Wire, Wires


class _Assignment(NamedTuple):
    register: Wire
    low: int
    value: Nets

    @property
    def target(self) -> Nets:
        return self.register.nets[self.low : self.low + len(self.value)]


class ClockedBlocks:
    """One for each clock. `fields` has the names of the registers' parts."""

    def __init__(self, wires: Wires, fields: Mapping[Nets, str]) -> None:
        self._wires, self._fields = wires, fields

    def write(self, registers: Mapping[Cell, Wire], writes: list[Cell]) -> Iterator[list[str]]:
        assignments: dict[str, list[_Assignment]] = defaultdict(list)
        for cell, wire in registers.items():
            value = cell.inputs[0][: len(wire.nets)]
            assignments[self._edge(cell)].append(_Assignment(wire, 0, value))
        blocks = [(edge, self._statements(it)) for edge, it in assignments.items()]
        blocks += [(self._edge(cell), list(self._memory_write(cell))) for cell in writes]
        for edge, group in groupby(sorted(blocks, key=lambda it: it[0]), lambda it: it[0]):
            lines = [line for _, lines in group for line in lines]
            yield [f"always @({edge}) begin", *indented(lines), "end"]

    def _edge(self, cell: Cell) -> str:
        clock = self._wires.expression(cell.inputs[-1], "clock")
        return f"{cell.source.clk_edge}edge {clock.within()}"

    def _memory_write(self, port: Cell) -> Iterator[str]:
        data, address, enables, _ = port.inputs
        name, wires, low = self._wires.memories[port.source.memory], self._wires, 0
        word = f"{name}[{wires.index(address, f'{name}_address')}]"
        for enable, run in groupby(enables):
            high = low + len(list(run))
            bits = "" if high - low == len(data) else f"[{high - 1}:{low}]"
            guard = "" if enable == 1 else f"if ({wires.text((enable,), f'{name}_enable')}) "
            yield f"{guard}{word}{bits} <= {wires.text(data[low:high], name)};"
            low = high

    def _branch(self, value: Nets) -> Cell | None:
        cell = self._wires.lone_cell(value)
        return cell if cell and cell.is_if else None

    def _parts(self, whole: _Assignment) -> Iterator[_Assignment]:
        """Apart: each field, each run of bits with an `if` of its own, and none that only holds."""
        register, low, value = whole
        runs = []
        for run in self._wires.runs(value):
            runs.append(_Assignment(register, low, run))
            low += len(run)
        if any(
            it.value == it.target or it.target in self._fields or self._branch(it.value)
            for it in runs
        ):
            yield from (it for it in runs if it.value != it.target)
        else:
            yield whole

    def _statements(self, assignments: list[_Assignment]) -> list[str]:
        """Registers with the same condition share an `if`."""
        wires, plain = self._wires, []
        branches: dict[str, tuple[list[_Assignment], list[_Assignment]]] = {}
        for it in (part for whole in assignments for part in self._parts(whole)):
            if cell := self._branch(it.value):
                *values, condition = cell.operands(len(it.value))
                sides = branches.setdefault(wires.text(condition, it.register.name), ([], []))
                for side, value in zip(sides, values, strict=True):
                    side.append(it._replace(value=value))
            elif plain and self._continues(plain[-1], it):
                plain[-1] = plain[-1]._replace(value=plain[-1].value + it.value)
            else:
                plain.append(it)
        lines = [self._assignment(it) for it in plain]
        for condition, sides in branches.items():
            lines += _if(condition, *map(self._statements, sides))
        return lines

    def _continues(self, first: _Assignment, second: _Assignment) -> bool:
        if first.register is not second.register or first.low + len(first.value) != second.low:
            return False
        both = first.value + second.value
        return is_constant(both) or next(self._wires.runs(both)) == both

    def _assignment(self, it: _Assignment) -> str:
        name, field = it.register.name, self._fields.get(it.target)
        value = self._wires.text(it.value, f"{name}_{field}" if field else name)
        return f"{it.register.part(it.low, len(it.value))} <= {value};" + (
            f"  // {field}" if field else ""
        )


def _if(condition: str, if_true: list[str], if_false: list[str]) -> list[str]:
    if not if_true and not if_false:
        return []
    if not if_true:
        return _if(f"!{condition}" if is_identifier(condition) else f"!({condition})", if_false, [])
    lines = [f"if ({condition}) begin", *indented(if_true)]
    if not if_false:
        return [*lines, "end"]
    if if_false[0].startswith("if (") and if_false.count("end") == 1:
        return [*lines, f"end else {if_false[0]}", *if_false[1:]]
    return [*lines, "end else begin", *indented(if_false), "end"]
