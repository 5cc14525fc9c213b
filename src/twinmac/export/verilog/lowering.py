"""From Amaranth's netlist to plain cells: `If` and `Switch` become muxes, and constants fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from amaranth.utils import ceil_log2

from twinmac.export.verilog.cells import Cell, Nets, constant, place, resized
from twinmac.export.verilog.folding import fold

_OPERATORS = {
    **{name: name for name in ("~", "&", "|", "^", "+", "-", "*", "<<", "==", "!=")},
    **{f"u{name}": name for name in ("<", "<=", ">", ">=", ">>")},
    **{f"s{name}": f"s{name}" for name in ("<", "<=", ">", ">=", ">>")},
    **{"b": "any", "r|": "any", "r&": "all", "r^": "parity", "m": "mux"},
}
_MOST_IN_A_CHAIN = 3
"""A choice among more values is a tree on the bits of its index, which is less deep."""


class UnsupportedError(Exception):
    """The design has something that none of twinmac's blocks needs."""


@dataclass
class _Switch:
    """An `If` or a `Switch`: by the number of each arm that assigns anything, its body."""

    source: Any
    arms: dict[int, list[Any]] = field(default_factory=dict)


class Logic:
    """The `cells` of a netlist, by index. No cell reads a net that another can stand for."""

    def __init__(self, netlist: Any) -> None:
        self.cells: dict[int, Cell] = {}
        self._sources, self._same = netlist.cells, {}
        self._count, self._module, self._in_register = len(netlist.cells), 0, False
        for index, source in enumerate(netlist.cells):
            self._module = source.module_idx
            self._lower(index, source)
        while self._fold():
            pass

    def resolve(self, nets: Sequence[int]) -> Nets:
        same, resolved = self._same, tuple(nets)
        while not same.keys().isdisjoint(resolved):
            resolved = tuple(same.get(net, net) for net in resolved)
        return resolved

    def _fold(self) -> bool:
        """One round. Of equal cells in a module the first stands for all, but each `if` stays."""
        known, firsts = len(self._same), {}
        for cell in self.cells.values():
            cell.inputs = [self.resolve(nets) for nets in cell.inputs]
            if not (cell.is_logic and cell.width):
                continue
            top = fold(cell)
            if not top and not cell.is_if:
                first = firsts.setdefault((cell.module, cell.kind, cell.width, *cell.inputs), cell)
                top = () if first is cell else first.nets()
            if top:
                self._same.update(zip(cell.nets()[-len(top) :], top, strict=True))
                cell.width -= len(top)
                cell.inputs = cell.operands(cell.width)
        return len(self._same) > known

    def _lower(self, index: int, it: Any) -> None:
        def add(kind: str, width: int, *inputs: Sequence[int], source: Any = it) -> None:
            nets = [tuple(each) for each in inputs]
            self.cells[index] = Cell(index, self._module, kind, width, nets, source)

        def replace(nets: Nets) -> None:
            self._same.update(zip(Cell(index, 0, "", len(nets), []).nets(), nets, strict=True))

        match type(it).__name__:
            case "Top":
                self._module = -1
                add("inputs", 0)
            case "Operator" if it.operator == "m":
                add("mux", it.width, *it.inputs[1:], it.inputs[0], source=None)
            case "Operator" if it.operator == "-" and len(it.inputs) == 1:
                add("negate", it.width, *it.inputs, source=None)
            case "Operator" if it.operator in _OPERATORS:
                add(_OPERATORS[it.operator], it.width, *it.inputs, source=None)
            case "Part":
                replace(self._part(it))
            case "AssignmentList":
                # Amaranth puts a register straight after its assignments.
                following = self._sources[index + 1 : index + 2]
                self._in_register = any(type(cell).__name__ == "FlipFlop" for cell in following)
                replace(tuple(self._assignments(it)))
            case "Matches" | "PriorityMatch":
                pass
            case "FlipFlop" if it.arst == 0:
                add("register", len(it.data), it.data, [it.clk])
            case "Memory":
                add("memory", 0)
            case "AsyncReadPort":
                add("read", it.width, it.addr)
            case "SyncWritePort":
                add("write", 0, it.data, it.addr, it.en, [it.clk])
            case "Instance" if not it.ports_io:
                add("instance", sum(bits for _, bits in it.ports_o.values()), *it.ports_i.values())
            case kind:
                raise UnsupportedError(kind)

    def _new(self, kind: str, width: int, *inputs: Nets, is_if: bool = False) -> Nets:
        cell = Cell(self._count, self._module, kind, width, list(inputs), is_if=is_if)
        self.cells[cell.index] = cell
        self._count += 1
        return cell.nets()

    def _mux(self, condition: int, if_true: Nets, if_false: Nets, is_if: bool = False) -> Nets:
        if if_true == if_false:
            return if_true
        return self._new("mux", len(if_true), if_true, if_false, (condition,), is_if=is_if)

    def _part(self, part: Any) -> Nets:
        """Verilog gives X for bits past the end, so the value is padded and the index checked."""
        value, offset, stride = tuple(part.value), tuple(part.offset), part.stride
        fill = value[-1] if part.value_signed else 0
        choices = min(-(-len(value) // stride), 1 << len(offset))
        value = resized(value, max(choices - 1, 0) * stride + part.width, fill)
        if choices > 1 and part.width:
            bits, shift = ceil_log2(len(value)), ceil_log2(stride)
            if stride == 1 << shift:
                index = resized(constant(0, shift) + offset, bits)
            else:
                index = self._new("*", bits, resized(offset, bits), constant(stride, bits))
            value = self._new("select", part.width, value, index)
        (inside,) = self._new("<", 1, (*offset, 0), constant(choices, len(offset) + 1))
        return self._mux(inside, value, (fill,) * part.width)

    def _assignments(self, cell: Any) -> Iterator[int]:
        """Each run of bits that is assigned as one gets its own muxes."""
        edges = {0, len(cell.default)}
        for it in cell.assignments:
            edges |= {it.start, it.start + len(it.value)}
        for low, high in pairwise(sorted(edges)):
            body: list[Any] = []
            for it in cell.assignments:
                if it.start <= low and high <= it.start + len(it.value):
                    value = tuple(it.value[low - it.start : high - it.start])
                    self._body_of(it.cond, body).append(value)
            yield from self._after(body, tuple(cell.default[low:high]))

    def _body_of(self, condition: int, outermost: list[Any]) -> list[Any]:
        """The body in which the next assignment under `condition` belongs."""
        if condition == 1:
            return outermost
        index, arm = place(condition)
        source = self._sources[index]
        body = self._body_of(source.en, outermost)
        if not (body and isinstance(body[-1], _Switch) and body[-1].source is source):
            body.append(_Switch(source))
        return body[-1].arms.setdefault(arm, [])

    def _after(self, body: list[Any], value: Nets) -> Nets:
        for it in body:
            value = self._switch(it, value) if isinstance(it, _Switch) else it
        return value

    def _switch(self, switch: _Switch, before: Nets) -> Nets:
        arms: list[tuple[tuple[str, ...], Nets]] = []
        test, otherwise = (), before
        for arm, net in enumerate(switch.source.inputs[: max(switch.arms) + 1]):
            value = self._after(switch.arms.get(arm, []), before)
            if net == 1:
                otherwise = value
                break
            matches = self._sources[place(net)[0]]
            test = tuple(matches.value)
            arms.append((matches.patterns, value))

        table = {pattern: value for patterns, value in reversed(arms) for pattern in patterns}
        if not any("-" in pattern for pattern in table):
            # No two patterns overlap, so those with the same value can share an arm.
            values = dict.fromkeys(value for _, value in arms if value != otherwise)
            if len(values) > _MOST_IN_A_CHAIN and 2 * len(table) > 1 << len(test):
                return self._tree(test, "", table, otherwise)
            arms = [(tuple(sorted(p for p in table if table[p] == it)), it) for it in values]
        for patterns, value in reversed(arms):
            otherwise = self._mux(
                self._matches(test, patterns), value, otherwise, self._in_register
            )
        return otherwise

    def _tree(self, test: Nets, prefix: str, table: dict[str, Nets], otherwise: Nets) -> Nets:
        if not test:
            return table.get(prefix, otherwise)
        high, low = (self._tree(test[:-1], prefix + bit, table, otherwise) for bit in "10")
        return self._mux(test[-1], high, low)

    def _matches(self, test: Nets, patterns: tuple[str, ...]) -> int:
        found: Nets = (0,)
        for pattern in patterns:
            cares = [it for it in zip(test, reversed(pattern), strict=True) if it[1] != "-"]
            nets, wanted = tuple(net for net, _ in cares), tuple(int(bit) for _, bit in cares)
            found = self._new("|", 1, found, self._new("==", 1, nets, wanted))
        return found[0]
