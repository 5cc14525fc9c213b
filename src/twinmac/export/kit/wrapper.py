"""The ports of the NPU as the KV260's block design wants them."""

import re
from dataclasses import dataclass

_PORT = re.compile(r"((?: +\(\*.*\n)+) +(input|output) +\w+ +(?:\[(\d+):0\] )?(\w+)")
_HP_BITS = {"araddr": 49, "awaddr": 49, "arid": 6, "awid": 6, "rid": 6, "bid": 6}
"""The HP ports' own widths, so that nothing need stand between them and the NPU."""


@dataclass(frozen=True)
class Port:
    name: str
    direction: str
    bits: int
    npu_bits: int
    attributes: str
    """The lines above it in the NPU, from which Vivado knows its interface."""


def wrapper_ports(verilog: str) -> list[Port]:
    """Every port of the module `npu` that belongs to an interface."""
    ports = []
    for attributes, direction, top_bit, name in _PORT.findall(verilog.partition("\n);")[0]):
        bits = npu_bits = int(top_bit or 0) + 1
        if name.startswith("m"):
            bits = _HP_BITS.get(name.rpartition("_")[2], bits)
        ports.append(Port(name, direction, bits, npu_bits, attributes.rstrip()))
    return ports
