"""A netlist from Yosys, flattened, with names that a designer recognises."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

CONSTANT = 0
"""The net of every pin that is tied off."""


class _Module:
    """One module of Yosys's JSON. Its nets are numbered from 2, and constants are strings."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.ports, self.cells = description["ports"], description["cells"]
        self._nets = description["netnames"]

    @cached_property
    def names(self) -> dict[int | str, str]:
        """A name for each net, by choice that of a whole register and not of a port."""
        ranked = sorted(
            (name in self.ports, len(net["bits"]), name)
            for name, net in self._nets.items()
            if name[0].isalpha() and not name.startswith("unused")
        )
        return {bit: name for *_, name in reversed(ranked) for bit in self._nets[name]["bits"]}


@dataclass(frozen=True, eq=False)
class Cell:
    """A primitive. `inputs` and `outputs` give the nets on each pin, from bit 0."""

    kind: str
    path: tuple[str, ...]
    """The instances that it lies in."""
    inputs: dict[str, list[int]]
    outputs: dict[str, list[int]]
    _description: dict[str, Any]
    _module: _Module

    def parameter(self, name: str, default: int | str) -> int | str:
        value = self._description["parameters"].get(name)
        if value is None:
            return default
        return int(value, 2) if set(value) <= {"0", "1"} else value.strip()

    @property
    def name(self) -> str:
        """Its place in the hierarchy, and the signal that it drives."""
        bits = (bit for pin in self.outputs for bit in self._description["connections"][pin])
        known = (self._module.names[bit] for bit in bits if bit in self._module.names)
        return ".".join((*self.path, next(known, self.kind)))


class Netlist:
    """Every primitive under `top`. `inputs` and `outputs` are the nets of its ports."""

    def __init__(self, design: dict[str, Any], top: str) -> None:
        self._modules = {name: _Module(module) for name, module in design["modules"].items()}
        self._fresh = count(CONSTANT + 1)
        self._same: dict[int, int] = {}
        module = self._modules[top]
        ports = {n: [next(self._fresh) for _ in port["bits"]] for n, port in module.ports.items()}
        self.cells = list(self._flatten(module, (), ports))
        for pins in (ports, *(side for c in self.cells for side in (c.inputs, c.outputs))):
            for nets in pins.values():
                nets[:] = map(self._resolve, nets)
        self.inputs = {n: v for n, v in ports.items() if module.ports[n]["direction"] == "input"}
        self.outputs = {name: nets for name, nets in ports.items() if name not in self.inputs}

    @cached_property
    def drivers(self) -> dict[int, Cell]:
        return {net: cell for cell in self.cells for nets in cell.outputs.values() for net in nets}

    def name(self, net: int) -> str:
        if net in self.drivers:
            return self.drivers[net].name
        return next((name for name, nets in self.inputs.items() if net in nets), "nothing")

    def _resolve(self, net: int) -> int:
        while net in self._same:
            net = self._same[net]
        return net

    def _join(self, *nets: int) -> None:
        low, high = sorted(map(self._resolve, nets))
        if low != high:
            self._same[high] = low

    def _flatten(
        self, module: _Module, path: tuple[str, ...], ports: dict[str, list[int]]
    ) -> Iterator[Cell]:
        nets: dict[int | str, int] = dict.fromkeys("01xz", CONSTANT)
        for name, outer in ports.items():
            for bit, net in zip(module.ports[name]["bits"], outer, strict=False):
                self._join(nets.setdefault(bit, net), net)

        for name, cell in module.cells.items():
            pins = {
                pin: [nets[b] if b in nets else nets.setdefault(b, next(self._fresh)) for b in bits]
                for pin, bits in cell["connections"].items()
            }
            if cell["type"] in self._modules:
                yield from self._flatten(self._modules[cell["type"]], (*path, name), pins)
            else:
                is_input = {pin: way == "input" for pin, way in cell["port_directions"].items()}
                inputs = {pin: bits for pin, bits in pins.items() if is_input[pin]}
                outputs = {pin: bits for pin, bits in pins.items() if not is_input[pin]}
                yield Cell(cell["type"], path, inputs, outputs, cell, module)
