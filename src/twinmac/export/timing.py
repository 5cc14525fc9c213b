"""What a netlist says about its speed, with no placement: logic levels, fan-out and registers.

A LUT, a carry chain, a wide multiplexer and a LUT memory or shift register each count one level.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from twinmac.errors import TwinmacError
from twinmac.export.netlist import CONSTANT, Cell, Netlist

_CLOCK_PINS = ("C", "CLK", "WCLK", "CLKARDCLK", "CLKBWRCLK")
_LUT_INPUTS = 6
_LUT = re.compile(r"LUT\d|INV")
_LOGIC = re.compile(r"LUT\d|INV|CARRY\d|MUXF\d")
_LUT_MEMORY = re.compile(r"RAM\d+[MX].*|SRL.*")
_PORT_B = re.compile(r"ADDRBWRADDR|ENBWREN|WEBWE|DINP?BDINP?")
_ONLY_READS = re.compile(r"ADDR[A-G]|DPRA\d?")
_READ_ADDRESS = re.compile(r"A\d?|ADDR[A-H]|DPRA\d?")


@dataclass(frozen=True)
class Path:
    levels: int
    start: str
    end: str
    through: tuple[str, ...]
    """The kind of each level."""
    count: int
    """Paths as deep that end at the same register, in any lane and bit."""


@dataclass(frozen=True)
class Crossing:
    """All the paths of one kind from one clock tree to another."""

    source: str
    target: str
    kind: str
    """`synchroniser`, `static` for any other between two clocks, or `gate`."""
    bits: int
    """The nets that are sampled."""
    levels: int


@dataclass(frozen=True)
class FanOut:
    loads: int
    driver: str
    registered: bool


def _alike(name: str) -> str:
    return re.sub(r"\d+", "*", name)


def _data_inputs(cell: Cell) -> Iterator[int]:
    for pin, nets in cell.inputs.items():
        if pin not in _CLOCK_PINS:
            yield from (net for net in nets if net != CONSTANT)


def _tree(cell: Cell, pin: str = "") -> int | None:
    """The clock net of a cell's outputs, or of one of its inputs."""
    clock = next((it for it in _CLOCK_PINS if it in cell.inputs), None)
    if clock == "CLKARDCLK" and _PORT_B.fullmatch(pin):
        clock = "CLKBWRCLK"
    return cell.inputs[clock][0] if clock in cell.inputs else None


def _root(netlist: Netlist, net: int | None) -> int | None:
    """The net that a clock comes from, before any gate."""
    while net in netlist.drivers and netlist.drivers[net].kind == "BUFGCE":
        net = netlist.drivers[net].inputs["I"][0]
    return net


def _clock(netlist: Netlist, cell: Cell) -> int | None:
    return _root(netlist, _tree(cell))


def _captures(netlist: Netlist) -> Iterator[tuple[Cell, int, list[int]]]:
    """Each clocked cell, once for each of its clock nets, with the inputs that this samples."""
    for cell in netlist.cells:
        by_tree: dict[int | None, list[int]] = defaultdict(list)
        is_lut_memory = _LUT_MEMORY.fullmatch(cell.kind)
        for pin, nets in cell.inputs.items() if _tree(cell) is not None else ():
            if pin not in _CLOCK_PINS and not (is_lut_memory and _ONLY_READS.fullmatch(pin)):
                by_tree[_tree(cell, pin)] += (net for net in nets if net != CONSTANT)
        yield from ((cell, tree, nets) for tree, nets in by_tree.items() if tree is not None)


def clocks(netlist: Netlist) -> dict[str, int]:
    """The input ports that are clocks, with their nets."""
    used = {_clock(netlist, cell) for cell in netlist.cells}
    return {name: nets[0] for name, nets in netlist.inputs.items() if nets and nets[0] in used}


def _feeds(cell: Cell, net: int) -> Iterator[tuple[int, bool]]:
    """The nets that reach this output without a clock, and whether each adds a level."""
    if _LOGIC.fullmatch(cell.kind):
        continues = {"MUXF8": ("I0", "I1"), "MUXF9": ("I0", "I1")}.get(cell.kind, ("CI",))
        for pin, nets in cell.inputs.items():
            yield from ((source, pin not in continues) for source in nets)
    elif _LUT_MEMORY.fullmatch(cell.kind):
        output = next(pin for pin, nets in cell.outputs.items() if net in nets)
        own_address = f"ADDR{output[-1]}"
        for pin, nets in cell.inputs.items():
            if pin == own_address or (
                own_address not in cell.inputs and _READ_ADDRESS.fullmatch(pin)
            ):
                yield from ((source, True) for source in nets)


class _Arrival(NamedTuple):
    levels: int
    previous: int | None = None
    """The net before this one on its deepest path."""
    lut_inputs: frozenset[int] | None = None
    """What the last level reads, if that is a LUT."""


class Depths:
    """The levels of logic behind each net, from the registers of one clock.

    Yosys maps each module alone, and so leaves chains of small LUTs across their boundaries. With
    `merge_luts`, a chain that reads at most six nets in all is the one LUT that it can be.
    In a design with one clock, the ports count as registers. `tree` narrows the registers to those
    on one side of its gates.
    """

    def __init__(
        self, netlist: Netlist, clock: str, *, merge_luts: bool, tree: int | None = None
    ) -> None:
        all_clocks = clocks(netlist)
        self._netlist, self._merge_luts = netlist, merge_luts
        self._clock, self._with_ports = all_clocks[clock], len(all_clocks) == 1
        self._tree = tree
        self._arrivals: dict[int, _Arrival | None] = {CONSTANT: None}
        self._entered: set[int] = set()

    def _arrival(self, net: int) -> _Arrival | None:
        """`None` if no register of this clock reaches the net."""
        if net not in self._arrivals:
            if net in self._entered:
                raise TwinmacError(f"a loop of logic runs through {self._netlist.name(net)}")
            self._entered.add(net)
            self._arrivals[net] = self._through(self._netlist.drivers.get(net), net)
        return self._arrivals[net]

    def _through(self, cell: Cell | None, net: int) -> _Arrival | None:
        if cell is None:
            return _Arrival(0) if self._with_ports and self._tree is None else None
        feeds = {source: adds for source, adds in _feeds(cell, net) if source != CONSTANT}
        reached = {source: found for source in feeds if (found := self._arrival(source))}
        options = [_Arrival(found.levels + feeds[s], s) for s, found in reached.items()]
        if _clock(self._netlist, cell) == self._clock and self._tree in (None, _tree(cell)):
            options.append(_Arrival(int(bool(_LUT_MEMORY.fullmatch(cell.kind)))))
        deepest = max(options, key=lambda option: option.levels, default=None)
        if not (deepest and self._merge_luts and _LUT.fullmatch(cell.kind)):
            return deepest

        last = {s: a.lut_inputs for s, a in reached.items() if a.levels == deepest.levels - 1}
        merged = frozenset(feeds.keys() - last.keys()).union(*filter(None, last.values()))
        if all(last.values()) and len(merged) <= _LUT_INPUTS:
            return _Arrival(deepest.levels - 1, deepest.previous, merged)
        return deepest._replace(lut_inputs=frozenset(feeds))

    def levels(self, net: int) -> int | None:
        found = self._arrival(net)
        return found and found.levels

    def _ends(self) -> Iterator[tuple[str, int, int]]:
        """Each register's name, with the levels and the net of its deepest input."""
        netlist = self._netlist
        ends: list[tuple[Cell | str, list[int]]] = [
            (cell, nets)
            for cell, tree, nets in _captures(netlist)
            if _root(netlist, tree) == self._clock
        ]
        for end, nets in [*ends, *(netlist.outputs.items() if self._with_ports else ())]:
            if reached := [(found.levels, net) for net in nets if (found := self._arrival(net))]:
                yield end if isinstance(end, str) else end.name, *max(reached)

    def _trace(self, net: int) -> tuple[str, tuple[str, ...]]:
        """Where the deepest path to a net starts, and the kind of each level."""
        kinds: dict[int, str] = {}
        while found := self._arrivals[net]:
            if found.levels:
                kinds[found.levels] = re.sub(r"LUT\d|INV", "LUT", self._netlist.drivers[net].kind)
            if found.previous is None:
                break
            net = found.previous
        return self._netlist.name(net), tuple(kinds[level] for level in sorted(kinds))

    def paths(self) -> list[Path]:
        """The deepest path into each register, one for all its bits and lanes, deepest first."""
        alike: dict[str, list[tuple[int, str, int]]] = defaultdict(list)
        for end, levels, net in self._ends():
            alike[_alike(end)].append((levels, end, net))
        paths = []
        for ends in alike.values():
            levels, end, net = max(ends)
            start, through = self._trace(net)
            paths.append(Path(levels, start, end, through, sum(e[0] == levels for e in ends)))
        return sorted(paths, key=lambda path: (-path.levels, -path.count, path.end))


def crossings(netlist: Netlist) -> list[Crossing]:
    """Between the clocks, and between the two sides of each clock gate."""
    roots = {net: name for name, net in clocks(netlist).items()}
    captures = [it for it in _captures(netlist) if _root(netlist, it[1]) in roots]
    trees = {tree: roots[_root(netlist, tree) or 0] for _, tree, _ in captures}
    names = {tree: roots.get(tree) or f"gated {clock}" for tree, clock in trees.items()}
    found: dict[tuple[str, str, str], dict[int, int]] = defaultdict(dict)
    for source, clock in trees.items():
        depths = Depths(netlist, clock, merge_luts=True, tree=source)
        for cell, target, nets in captures:
            for net in nets if target != source else ():
                if (levels := depths.levels(net)) is not None:
                    kind = "synchroniser" if "synchroniser" in cell.name else "static"
                    kind = "gate" if trees[target] == clock else kind
                    found[names[source], names[target], kind][net] = levels
    return [Crossing(*key, len(it), max(it.values())) for key, it in sorted(found.items())]


def control_sets(netlist: Netlist) -> int:
    """The different clocks, enables and resets of flip-flops. Those of a slice must share them."""
    flip_flops = (cell.inputs for cell in netlist.cells if cell.kind.startswith("FD"))
    return len(
        {tuple(nets[0] for pin, nets in sorted(it.items()) if pin != "D") for it in flip_flops}
    )


def fan_outs(netlist: Netlist, least: int) -> list[FanOut]:
    """The nets other than clocks that drive at least so many pins, one of each kind."""
    loads = Counter(net for cell in netlist.cells for net in _data_inputs(cell))
    found: dict[str, FanOut] = {}
    for net, pins in loads.most_common():
        if pins < least:
            break
        driver, name = netlist.drivers.get(net), netlist.name(net)
        registered = driver is None or driver.kind.startswith("FD")
        found.setdefault(_alike(name), FanOut(pins, name, registered))
    return list(found.values())


def missing_registers(netlist: Netlist) -> list[str]:
    """Each DSP without its M or P register, and each block RAM or URAM read without its own."""
    missing = []
    used = {net for cell in netlist.cells for nets in cell.inputs.values() for net in nets}
    used.update(*netlist.outputs.values())
    for cell in netlist.cells:
        read = {pin for pin, nets in cell.outputs.items() if used.intersection(nets)}
        wanted: dict[str, tuple[int | str, int | str]] = {}  # its default, and what it must be
        if cell.kind == "DSP48E2":
            wanted["PREG"] = 1, 1
            if cell.parameter("USE_MULT", "MULTIPLY") != "NONE":
                wanted["MREG"] = 1, 1
        elif cell.kind.startswith("RAMB"):
            wanted = {f"DO{port}_REG": (1, 1) for port in "AB" if f"DOUT{port}DOUT" in read}
        elif cell.kind.startswith("URAM"):
            wanted = {f"OREG_{p}": ("FALSE", "TRUE") for p in "AB" if f"DOUT_{p}" in read}
        missing += [
            f"{cell.name}: {cell.kind} without {name}"
            for name, (default, value) in wanted.items()
            if cell.parameter(name, default) != value
        ]
    return missing
