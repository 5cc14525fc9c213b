"""The Verilog of one module: ports, registers, wires, clocked blocks and instances."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from twinmac.export.verilog import text
from twinmac.export.verilog.cells import Cell, Nets
from twinmac.export.verilog.clocked import ClockedBlocks
from twinmac.export.verilog.hierarchy import Port, Scope
from twinmac.export.verilog.interfaces import vivado_attributes
from twinmac.export.verilog.text import Names, bit_range, indented, with_commas
from twinmac.export.verilog.wires import Wire, Wires


class Submodule(NamedTuple):
    """What a parent needs in order to instantiate a module."""

    module: str
    ports: Mapping[Port, str]


def kind_of(scope: Scope) -> str:
    """`ResultQueue` gives `result_queue`."""
    if scope.component is None:
        return scope.name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(scope.component).__name__).lower().strip("_")


class ModuleText:
    """`lines` is all that follows the module's name, and `ports` has each port's identifier."""

    def __init__(self, scope: Scope, submodules: Mapping[Scope, Submodule]) -> None:
        self._scope, self._design, self._submodules = scope, scope.design, submodules
        self._names = Names()
        self._wires = Wires(scope, self._names)
        self._cells: dict[str, list[Cell]] = defaultdict(list)
        for index in sorted(scope.widths):
            self._cells[self._design.cells[index].kind].append(self._design.cells[index])
        self._labels: dict[int, str] = {}
        self._fields: dict[Nets, str] = {}
        self._port_registers: dict[str, str] = {}
        self._registers: dict[Cell, Wire] = {}
        self._pins: dict[tuple[Any, Any], str] = {}

        self.ports = dict(self._name_ports())
        self._instances: dict[Scope | Cell, str] = {
            it: self._names.claim(it.name or kind_of(it)) for it in submodules
        }
        for cell in (*self._cells["instance"], *self._cells["memory"]):
            name = cell.source.name.partition("$")[0]
            default = cell.source.type.lower() if cell.kind == "instance" else "memory"
            self._instances[cell] = self._names.claim(default if name == "U" else name)
        self._wires.memories = {it.index: self._instances[it] for it in self._cells["memory"]}
        self._label_signals()
        declarations = [list(self._declare_registers()), list(self._declare_memories())]
        declarations.append(list(self._declare_outputs()))
        self._wires.count_uses(self._values())
        statements = [
            *ClockedBlocks(self._wires, self._fields).write(self._registers, self._cells["write"]),
            *self._instantiations(),
            list(self._assign_outputs()),
        ]
        sections = [*declarations, self._wires.declarations, *statements, self._unread()]
        body = [line for section in sections if section for line in ("", *section)]
        lines = [*indented(self._header()), ");", *indented(body), "endmodule"]
        self.lines = [part for line in lines for part in text.wrapped(line)]

    # Names

    def _name_ports(self) -> Iterator[tuple[Port, str]]:
        scope, wires = self._scope, self._wires
        ports = [port for port in scope.ports if port.is_used]
        roles = Counter(port.role for port in ports)
        for port in ports:
            if scope.parent:
                name = self._names.claim(
                    port.role if roles[port.role] == 1 and port.role else port.name
                )
            else:
                name = self._names.reserve(port.name)
            wire = Wire(name, port.nets, self._is_signed(port))
            if port.is_input:
                wires.add(wire, (net for net in port.nets if scope.crosses(net, port)))
                if all(net > 1 and not scope.holds(net) for net in port.nets):
                    wires.inputs.setdefault(port.nets, wire)
            else:
                wires.outputs.setdefault(port.nets, wire)
            yield port, name

    def _is_signed(self, port: Port) -> bool:
        """Only the top module's ports say so. Inside, each operator does."""
        return not self._scope.parent and port.signal.shape().signed

    def _label_signals(self) -> None:
        """Offer the names of the signals, and of their fields, to the wires that may need them."""
        scope, design, wires = self._scope, self._design, self._wires
        ports = [(port, port.name, port.is_input) for port in scope.ports]
        for child in scope.children:
            prefix = self._instances.get(child, child.name)
            ports += [(port, f"{prefix}_{port.name}", not port.is_input) for port in child.ports]
        self._labels = {id(port.signal): label for port, label, _ in reversed(ports)}
        local = [it for key, it in scope.signals.items() if key not in self._labels]
        offers = [(it, it.name, True, True) for it in local if re.match(r"[^$]", it.name)]
        offers += [(port.signal, label, False, is_source) for port, label, is_source in ports]
        for signal, label, is_local, is_source in offers:
            if signal is None:
                continue
            whole, fields = design.nets(signal), list(design.fields(signal))
            for name, nets in ((label, whole), *((f"{label}_{n}", it) for n, it in fields)):
                wires.name(nets, name, insist=is_local)
                if is_source and (is_local or nets is not whole):
                    wires.aliases.setdefault(nets, name)

    # Declarations

    def _header(self) -> list[str]:
        names = [port.name for port in self.ports]
        inferred = {} if self._scope.parent else vivado_attributes(names)
        lines = []
        for number, (port, name) in enumerate(self.ports.items(), 1):
            if not self._scope.parent:
                lines += text.attributes(inferred.get(port.name, {}) | dict(port.signal.attrs))
            initial = self._port_registers.get(name, "")
            kind = "input  wire" if port.is_input else "output reg " if initial else "output wire"
            width = len(port.nets)
            bits = f"signed [{width - 1}:0] " if self._is_signed(port) else bit_range(width)
            lines.append(f"{kind} {bits}{name}{initial}{',' * (number < len(names))}")
        return lines

    def _declare_registers(self) -> Iterator[str]:
        design, wires = self._design, self._wires
        for cell in self._cells["register"]:
            signal, nets = design.signal_of(cell), cell.nets(self._scope.widths[cell.index])
            label = self._labels.get(id(signal), str(signal.name))
            fields = {it: name for name, it in design.fields(signal) if it and it[0] in nets}
            initial = f" = {text.number(cell.source.init % (1 << len(nets)), len(nets))}"
            port = wires.outputs.get(nets)
            if port and id(signal) in self._labels and not signal.attrs:
                wire, _ = wires.new(label, nets)
                self._port_registers[wire.name] = initial
            else:
                if nets in fields:
                    label += f"_{fields.pop(nets)}"
                label = self._names.claim(label + "_reg" * (label in self.ports.values()))
                wire = wires.add(Wire(label, nets))
                declaration = f"reg {bit_range(len(nets))}{wire.name}{initial};"
                yield " ".join([*text.attributes(signal.attrs), declaration])
            self._registers[cell] = wire
            self._fields |= fields
            wires.aliases |= {it: f"{wire.name}_{name}" for it, name in fields.items()}

    def _declare_memories(self) -> Iterator[str]:
        for cell in self._cells["memory"]:
            name, it = self._instances[cell], cell.source
            declaration = f"reg [{it.width - 1}:0] {name} [0:{it.depth - 1}];"
            yield " ".join([*text.attributes(it.attributes), declaration])
            words = [text.number(word % (1 << it.width), it.width) for word in it.init]
            if len(set(words)) == 1:
                at = self._names.claim(f"{name}_word")
                yield f"integer {at};"
                yield f"initial for ({at} = 0; {at} < {it.depth}; {at} = {at} + 1)"
                yield f"{text.INDENT}{name}[{at}] = {words[0]};"
            else:
                yield "initial begin"
                yield from indented([f"{name}[{at}] = {word};" for at, word in enumerate(words)])
                yield "end"

    def _declare_outputs(self) -> Iterator[str]:
        """A wire for each output of each instance."""
        pins: list[tuple[Any, Any, str, Nets, Any]] = [
            (child, port, name, port.nets, [n for n in port.nets if child.crosses(n, port)])
            for child, submodule in self._submodules.items()
            for port, name in submodule.ports.items()
            if not port.is_input
        ]
        for cell in self._cells["instance"]:
            for pin, (low, width) in cell.source.ports_o.items():
                pins += [(cell, pin, pin.lower(), cell.nets()[low : low + width], None)] * (
                    width > 0
                )
        for instance, pin, name, nets, own in pins:
            wire, is_port = self._wires.new(f"{self._instances[instance]}_{name}", nets, own)
            self._pins[instance, pin] = wire.name
            if not is_port:
                yield f"wire {bit_range(len(nets))}{wire.name};"

    def _values(self) -> Iterator[Nets]:
        """All that the module reads."""
        for index, width in self._scope.widths.items():
            yield from self._design.cells[index].operands(width)
        for submodule in self._submodules.values():
            yield from (port.nets for port in submodule.ports if port.is_input)
        yield from (port.nets for port in self.ports if not port.is_input)

    # Statements

    def _instantiations(self) -> Iterator[list[str]]:
        def connect(instance: Any, pin: Any, name: str, nets: Nets) -> str:
            purpose = f"{self._instances[instance]}_{name}"
            return f".{name}({self._pins.get((instance, pin)) or self._wires.text(nets, purpose)})"

        for child, (module, ports) in self._submodules.items():
            pins = [connect(child, port, name, port.nets) for port, name in ports.items()]
            yield [f"{module} {self._instances[child]} (", *indented(with_commas(pins)), ");"]
        for cell in self._cells["instance"]:
            it = cell.source
            inputs = [
                (pin, nets) for pin, nets in zip(it.ports_i, cell.inputs, strict=True) if nets
            ]
            outputs = [(pin, ()) for pin in it.ports_o if (cell, pin) in self._pins]
            pins = [connect(cell, pin, text.escaped(pin), nets) for pin, nets in inputs + outputs]
            values = [f".{text.escaped(k)}({text.literal(v)})" for k, v in it.parameters.items()]
            lines = [*text.attributes(it.attributes), text.escaped(it.type)]
            if values:
                lines[-1:] = [f"{lines[-1]} #(", *indented(with_commas(values)), ")"]
            lines[-1] += f" {self._instances[cell]} ("
            yield [*lines, *indented(with_commas(pins)), ");"]

    def _assign_outputs(self) -> Iterator[str]:
        for port, name in self.ports.items():
            if not port.is_input and name not in self._wires.driven:
                value = self._wires.text(port.nets, name)
                if name not in self._wires.driven:  # Its logic may have taken it for its wire.
                    yield f"assign {name} = {value};"

    def _unread(self) -> list[str]:
        """Lists the bits that nothing reads, such as the fields of a port that others use."""
        if not (parts := list(self._wires.unread())):
            return []
        name = self._names.claim("unused_bits")  # Lint tools know that such a wire leads nowhere.
        return [f"wire {name} = &{{1'b0, {', '.join(parts)}}};"]
