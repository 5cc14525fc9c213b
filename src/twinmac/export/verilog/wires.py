"""A module's wires, and the expressions that give them their values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from twinmac.export.verilog.cells import Cell, Nets, is_constant, place, value_of
from twinmac.export.verilog.hierarchy import Scope
from twinmac.export.verilog.text import Names, bit_range, is_identifier, number

_UNARY = {"~": "~", "negate": "-", "any": "|", "all": "&", "parity": "^"}
_NOUNS = {"+": "sum", "-": "difference", "*": "product", "negate": "negated", "mux": "choice"}
_NOUNS |= {"read": "data", "select": "part"} | dict.fromkeys(("<<", ">>", "s>>"), "shifted")
_LONGEST_REPEATED = 80
"""A condition of no more characters is written out again wherever it is used."""


class Expression(NamedTuple):
    text: str
    operator: str = ""
    """The outermost, unless it binds tighter than any other."""

    def within(self, *harmless: str) -> str:
        return self.text if self.operator in ("", *harmless) else f"({self.text})"


@dataclass(eq=False)
class Wire:
    """Anything that has a name and a value."""

    name: str
    nets: Nets
    is_signed: bool = False
    read: set[int] = field(default_factory=set)

    def part(self, low: int, width: int) -> str:
        """Always unsigned, as any selection is."""
        if width == len(self.nets) and not self.is_signed:
            return self.name
        return f"{self.name}[{low + width - 1}:{low}]" if width > 1 else f"{self.name}[{low}]"


class Wires:
    """Writes expressions in which every operand has its operator's width, so nothing is implied.

    Logic that is used once is written in place. The rest gets a wire, named after its signal or
    else after what it serves, and `declarations` has those in the order that they need.
    """

    def __init__(self, scope: Scope, names: Names) -> None:
        self._scope, self._names = scope, names
        self.declarations: list[str] = []
        self.inputs: dict[Nets, Wire] = {}
        """The input ports that can be read whole, even if others have some of their nets."""
        self.outputs: dict[Nets, Wire] = {}
        """The output ports that nothing drives yet."""
        self.driven: set[str] = set()
        """The names of the others."""
        self.aliases: dict[Nets, str] = {}
        """Names for parts of wires, each declared when it is first read."""
        self.memories: dict[int, str] = {}
        """The name of each, by the index of its cell."""
        self._wires: list[Wire] = []
        self._places: dict[int, tuple[Wire, int]] = {}
        self._signals: dict[int, list[tuple[Nets, str, bool]]] = defaultdict(list)
        self._uses: dict[int, list[Nets]] = defaultdict(list)
        self._in_place: dict[Nets, Expression] = {}

    def add(self, wire: Wire, nets: Iterable[int] | None = None, is_output: bool = False) -> Wire:
        """From now on `wire` is where its nets are found, or those of them that are given."""
        own = set(wire.nets if nets is None else nets)
        for index, net in enumerate(wire.nets):
            if net in own:
                self._places.setdefault(net, (wire, index))
        if not is_output:
            self._wires.append(wire)
        return wire

    def new(self, name: str, nets: Nets, own: Iterable[int] | None = None) -> tuple[Wire, bool]:
        """A wire for `nets`, and whether it is an output port, which needs no declaration."""
        port = self.outputs.pop(nets, None)
        if port:
            self.driven.add(port.name)
        return self.add(port or Wire(self._names.claim(name), nets), own, bool(port)), bool(port)

    def name(self, nets: Nets, name: str, insist: bool) -> None:
        """Offer a name for the logic that gives `nets`. To `insist` gives it a wire in any case."""
        if nets and len({place(net)[0] for net in nets if net > 1}) == 1:
            self._signals[nets[0]].append((nets, name, insist))

    def count_uses(self, values: Iterable[Nets]) -> None:
        for nets in values:
            for run in self.runs(nets):
                if run[0] > 1:
                    self._uses[place(run[0])[0]].append(run)

    def runs(self, nets: Nets) -> Iterator[Nets]:
        """Cut into constants, and neighbouring bits of one wire or cell."""
        start = 0
        for at in range(len(nets) if nets in self.inputs else 1, len(nets) + 1):
            extends_sign = at > 1 and nets[at - 1] == nets[at - 2] > 1
            if at == len(nets) or extends_sign or not self._follows(nets[at - 1], nets[at]):
                yield nets[start:at]
                start = at

    def _follows(self, low: int, high: int) -> bool:
        if low <= 1 or high <= 1:
            return low <= 1 and high <= 1
        if low not in self._places:
            return high == low + 1
        wire, index = self._places[low]
        return self._places.get(high) == (wire, index + 1)

    def lone_cell(self, nets: Nets) -> Cell | None:
        """The logic that gives just these nets, if it has no name and serves nothing else."""
        if nets[0] <= 1 or nets[0] in self._places:
            return None
        cell = self._scope.design.driver(nets[0])
        whole = self._uses[cell.index] == [self._nets(cell)] == [nets]
        return cell if whole and not self._signal(cell)[1] else None

    def text(self, nets: Nets, purpose: str) -> str:
        return self.expression(nets, purpose).text

    def expression(self, nets: Nets, purpose: str) -> Expression:
        """`purpose` names any wire that is needed on the way, and has no name of its own."""
        parts: list[Expression] = []
        for run, repeats in groupby(self.runs(nets)):
            part, count = self._run(run, purpose), len(list(repeats))
            parts.append(part if count == 1 else Expression(f"{{{count}{{{part.text}}}}}"))
        if len(parts) == 1:
            return parts[0]
        return Expression(f"{{{', '.join(part.text for part in reversed(parts))}}}")

    def index(self, nets: Nets, purpose: str) -> str:
        """In braces, if a tool might otherwise work it out in more bits."""
        found = self.expression(nets or (0,), purpose)
        return f"{{{found.text}}}" if found.operator else found.text

    def unread(self) -> Iterator[str]:
        for wire in self._wires:
            for is_read, run in groupby(range(len(wire.nets)), wire.read.__contains__):
                if not is_read:
                    bits = list(run)
                    yield wire.part(bits[0], len(bits))

    def _nets(self, cell: Cell) -> Nets:
        return cell.nets(self._scope.widths[cell.index])

    def _signal(self, cell: Cell) -> tuple[str, bool]:
        own = self._nets(cell)
        offers = self._signals.get(own[0], ())
        return next(
            ((n, insist) for nets, n, insist in offers if nets[: len(own)] == own), ("", False)
        )

    def _run(self, nets: Nets, purpose: str) -> Expression:
        if is_constant(nets):
            return Expression(number(value_of(nets), len(nets)))
        if nets[0] not in self._places and nets not in self._in_place:
            self._write(self._scope.design.driver(nets[0]), nets, purpose)
        if nets in self._in_place:
            return self._in_place[nets]
        wire, low = (self.inputs[nets], 0) if nets in self.inputs else self._places[nets[0]]
        wire.read.update(range(low, low + len(nets)))
        text = wire.part(low, len(nets))
        if len(nets) < len(wire.nets) and nets in self.aliases:
            name = self._names.claim(self.aliases[nets])
            self.declarations.append(f"wire {bit_range(len(nets))}{name} = {text};")
            return self._in_place.setdefault(nets, Expression(name))
        return Expression(text)

    def _write(self, cell: Cell, wanted: Nets, purpose: str) -> None:
        """Give a cell its expression or its wire."""
        nets, (name, insist) = self._nets(cell), self._signal(cell)
        if self.lone_cell(wanted):
            self._in_place[nets] = self._logic(cell, name or purpose)
        elif nets[1:] or insist or nets in self.outputs:
            self._declare(cell, name, purpose)
        else:
            value = self._logic(cell, name or purpose)
            if len(value.text) <= _LONGEST_REPEATED:
                self._in_place[nets] = value
            elif nets[0] not in self._places:  # as it is if it lies on a loop through a wider cell
                self._declare(cell, name, purpose, value)

    def _declare(
        self, cell: Cell, name: str, purpose: str, value: Expression | None = None
    ) -> None:
        nets = self._nets(cell)
        stem = self.memories[cell.source.memory] if cell.kind == "read" else purpose
        noun = _NOUNS.get(cell.kind, "bits" if len(nets) > 1 else "condition")
        wire, is_declared = self.new(name or f"{stem}_{noun}", nets)
        declaration, mark = f"wire {bit_range(len(nets))}{wire.name}", len(self.declarations)
        value = value or self._logic(cell, name or purpose)
        if wire.read and not is_declared:  # Some of its bits feed others.
            self.declarations.insert(mark, f"{declaration};")
            is_declared = True
        target = f"assign {wire.name}" if is_declared else declaration
        self.declarations.append(f"{target} = {value.text};")

    def _logic(self, cell: Cell, purpose: str) -> Expression:
        kind, inputs = cell.kind, cell.operands(self._scope.widths[cell.index])
        if kind == "read":
            return Expression(
                f"{self.memories[cell.source.memory]}[{self.index(inputs[0], purpose)}]"
            )
        if kind == "select":
            whole = self.text(inputs[0], purpose)
            if not is_identifier(whole):
                name = self._names.claim(f"{purpose}_options")
                self.declarations.append(f"wire {bit_range(len(inputs[0]))}{name} = {whole};")
                whole = name
            width = f" +: {cell.width}" if cell.width > 1 else ""
            return Expression(f"{whole}[{self.index(inputs[1], purpose)}{width}]")

        operands = [self.expression(nets, purpose) for nets in inputs]
        if kind in _UNARY:
            return Expression(_UNARY[kind] + operands[0].within(), kind)
        if kind == "mux":
            a, b, condition = operands
            a_text = f"({a.text})" if a.operator == "mux" else a.text
            return Expression(f"{condition.within('~', '==')} ? {a_text} : {b.text}", kind)
        a, b = operands
        if kind == "s>>":
            return Expression(f"$unsigned($signed({a.text}) >>> {b.within()})", "")
        if kind == "*" and any(len(it) > 1 and it[-1] == it[-2] > 1 for it in inputs):
            # Synthesis sees through an operand's extended sign only if it is told.
            return Expression(f"$unsigned($signed({a.text}) * $signed({b.text}))")
        if kind.startswith("s"):
            return Expression(f"$signed({a.text}) {kind[1:]} $signed({b.text})", kind)
        chained = ("+", "-") if kind in "+-" else (kind,) if kind in ("&", "|", "^") else ()
        return Expression(f"{a.within('~', *chained)} {kind} {b.within('~')}", kind)
