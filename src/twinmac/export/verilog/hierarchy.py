"""Which cells and ports each module has.

A module's ports are those of its component, in their order, less any that carry nothing there:
Amaranth has already taken constants inside. Logic that reaches no output is left out too.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from amaranth import Fragment, Module, Signal, Value
from amaranth.hdl import _ir, _nir, _xfrm  # pyright: ignore[reportAttributeAccessIssue]
from amaranth.lib import wiring

from twinmac.export.verilog.cells import Cell, Nets, place
from twinmac.export.verilog.lowering import Logic, UnsupportedError


@dataclass(eq=False)
class Port:
    name: str
    is_input: bool
    nets: Nets
    signal: Any = None
    role: str = ""
    """`clk` or `rst`, for those of a clock domain."""
    is_used: bool = False


def _members(component: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each port's name, its signal, and whether it is an input."""
    if isinstance(getattr(component, "signature", None), wiring.Signature):
        for path, member, value in component.signature.flatten(component):
            if isinstance(signal := Value.cast(value), Signal):
                yield "__".join(map(str, path)), signal, member.flow == wiring.In


def elaborate(component: Any, top: str, ports: Any, platform: Any) -> Any:
    """Amaranth's `Design`."""
    if ports is None:
        ways = {True: _ir.PortDirection.Input, False: _ir.PortDirection.Output}
        ports = {name: (it, ways[is_input]) for name, it, is_input in _members(component)}
    fragment: Any = Fragment.get(component, platform)
    return fragment.prepare(ports=ports, hierarchy=(top,))


class Scope:
    """One instance of a module. A `Module` that has no name and no component is its parent's."""

    def __init__(self, design: "Design", name: str, component: Any, parent: "Scope | None") -> None:
        self.design, self.name, self.component, self.parent = design, name, component, parent
        self.children: list[Scope] = []
        self.modules = range(0)
        """The indices of Amaranth's modules that lie within it, however deep."""
        self.signals: dict[int, Any] = {}
        """Those that it mentions, by `id`."""
        self.ports: list[Port] = []
        self.widths: dict[int, int] = {}
        """By the index of each of its own cells that is needed, the bits that are."""
        self.reached: set[int] = set()

    @property
    def is_empty(self) -> bool:
        return not self.widths and all(child.is_empty for child in self.children)

    @cached_property
    def _crossings(self) -> dict[int, Port]:
        return {
            net: port
            for port in reversed(self.ports)
            for net in port.nets
            if net > 1 and self.holds(net) != port.is_input
        }

    def holds(self, net: int) -> bool:
        return self.design.driver(net).module in self.modules

    def crosses(self, net: int, port: Port) -> bool:
        """Whether `port` is the net's way in or out. Other ports may have copies of it."""
        return self._crossings.get(net) is port

    def port_of(self, net: int) -> Port:
        """The port by which a net enters or leaves. One that the component lacks is added."""
        if net not in self._crossings:
            is_input, design = not self.holds(net), self.design
            signal = next((it for it in self.signals.values() if net in design.nets(it)), None)
            nets = design.driver(net).nets() or (net,) if signal is None else design.nets(signal)
            nets = (n for n in nets if n > 1 and n not in self._crossings)
            nets = tuple(dict.fromkeys(n for n in nets if self.holds(n) != is_input))
            self.ports.append(Port("" if signal is None else signal.name, is_input, nets))
            self._crossings.update(dict.fromkeys(nets, self.ports[-1]))
        return self._crossings[net]


class Design:
    """`top`, and all the scopes and `cells` within it."""

    def __init__(self, elaborated: Any) -> None:
        # These are the first steps of Amaranth's `build_netlist`. The others find its own ports.
        netlist: Any = _nir.Netlist()
        self._netlist = netlist
        _ir._emit_netlist(netlist, elaborated)  # pyright: ignore[reportAttributeAccessIssue]
        netlist.check_comb_cycles()
        netlist.resolve_all_nets()
        if netlist.io_ports:
            raise UnsupportedError("IOPort")

        self._logic = Logic(netlist)
        self.cells = self._logic.cells
        self._nets = {id(it): self._logic.resolve(nets) for it, nets in netlist.signals.items()}
        self._by_attributes = {id(it.attrs): it for it in netlist.signals}
        self._scopes: list[Scope] = []
        self.top = self._add(elaborated.fragment, None)
        self.top.ports = self._top_ports(elaborated.ports)
        self._require_places_for_attributes()
        self._trace()

    def nets(self, signal: Any) -> Nets:
        return self._nets.get(id(signal), ())

    def fields(self, signal: Any) -> Iterator[tuple[str, Nets]]:
        """The named fields of a signal that has a layout."""
        for path, field in self._netlist.signal_fields.get(signal, {}).items():
            if path and isinstance(path[-1], str):
                yield "_".join(map(str, path)), self._logic.resolve(field.value)

    def driver(self, net: int) -> Cell:
        return self.cells[place(net)[0]]

    def signal_of(self, register: Cell) -> Any:
        """Many signals may have a register's value, but it shares the `attrs` of its own."""
        return self._by_attributes[id(register.source.attributes)]

    def _add(self, fragment: Any, parent: Scope | None) -> Scope:
        first = len(self._scopes)
        module = self._netlist.modules[first]
        wrappers = Module, _xfrm.TransformedElaboratable
        component = next(
            (it for it in fragment.origins or () if not isinstance(it, wrappers)), None
        )
        name = "" if module.name[-1].startswith("U$") else module.name[-1].partition("$")[0]
        if parent and not name and component is None:
            scope = parent
        else:
            scope = Scope(self, name, component, parent)
            scope.ports = list(self._ports(fragment, module.signal_names, component))
            if parent:
                parent.children.append(scope)
        self._scopes.append(scope)
        scope.signals |= {id(signal): signal for signal in module.signal_names}
        for inner, *_ in fragment.subfragments:
            if type(inner) is Fragment:
                self._add(inner, scope)
        if scope is not parent:
            scope.modules = range(first, len(self._scopes))
        return scope

    def _ports(self, fragment: Any, mentioned: Any, component: Any) -> Iterator[Port]:
        for role in ("clk", "rst"):
            for domain in fragment.domains.values():
                if (signal := getattr(domain, role)) is not None and signal in mentioned:
                    yield Port(signal.name, True, self.nets(signal), signal, role)
        for name, signal, is_input in _members(component):
            yield Port(name, is_input, self.nets(signal), signal)

    def _top_ports(self, listed: Any) -> list[Port]:
        """All are kept, whatever they carry. The clocks and resets come first."""
        domains = {id(port.signal) for port in self.top.ports if port.role}
        return [
            Port(name, name in self._netlist.top.ports_i, self.nets(signal), signal, is_used=True)
            for name, signal, _ in sorted(listed, key=lambda it: id(it[1]) not in domains)
            if len(signal)
        ]

    def _require_places_for_attributes(self) -> None:
        """Only registers and the top's ports are sure to be declared."""
        declared = {id(it.source.attributes) for it in self.cells.values() if it.kind == "register"}
        declared |= {id(port.signal.attrs) for port in self.top.ports}
        for key, signal in self._by_attributes.items():
            if signal.attrs and len(signal) and key not in declared:
                raise UnsupportedError(f"the attributes of {signal.name}")

    def _trace(self) -> None:
        """Find what the outputs, the instances and the registers with attributes depend on."""
        wanted = [(self.top, port.nets) for port in self.top.ports if not port.is_input]
        writes: dict[int, list[Cell]] = {}

        def keep(cell: Cell, width: int) -> None:
            scope = self._scopes[cell.module]
            if width > scope.widths.get(cell.index, -1):
                scope.widths[cell.index] = width
                wanted.extend((scope, nets) for nets in cell.operands(width))
                if cell.kind == "read":
                    for part in (
                        self.cells[cell.source.memory],
                        *writes.get(cell.source.memory, ()),
                    ):
                        keep(part, 0)

        for cell in self.cells.values():
            if cell.kind == "write":
                writes.setdefault(cell.source.memory, []).append(cell)
            elif cell.kind == "instance" or (
                cell.kind == "register" and cell.width and cell.source.attributes
            ):
                keep(cell, cell.width)

        while wanted:
            scope, nets = wanted.pop()
            for net in sorted(set(nets) - scope.reached - {0, 1}, reverse=True):
                scope.reached.add(net)
                cell, inner = self.driver(net), scope
                if scope.holds(net):
                    inner = self._scopes[cell.module]
                    if inner is scope:
                        keep(cell, place(net)[1] + 1 if cell.can_narrow else cell.width)
                        continue
                    while inner.parent and inner.parent is not scope:
                        inner = inner.parent
                port = inner.port_of(net)
                if not port.is_used and inner.parent:
                    port.is_used = True
                    wanted.append((inner.parent if port.is_input else inner, port.nets))
