"""The attributes by which Vivado's block design knows a module's interfaces (AMD's UG994)."""

import re
from collections.abc import Sequence

_BUS_PINS = {
    "axis": re.compile(r"(\w*axis\w*)_(t(?:data|valid|ready|last|user|keep|strb|id|dest))"),
    "aximm": re.compile(r"(\w*axi)_((?:a[rw]|[rwb])[a-z]+)"),
}
_CLOCKS = {"aclk": "aresetn", "clk": "rst", "core_clk": ""}
"""Each with its reset. The buses are on the first that a module has."""
_SIGNALS = {
    "aresetn": ("reset", "RST", "POLARITY ACTIVE_LOW"),
    "rst": ("reset", "RST", "POLARITY ACTIVE_HIGH"),
    "irq": ("interrupt", "INTERRUPT", "SENSITIVITY LEVEL_HIGH"),
}


def vivado_attributes(ports: Sequence[str]) -> dict[str, dict[str, str]]:
    """For each port that has one of the usual names. Every port of a bus must have its own."""
    found: dict[str, dict[str, str]] = {}
    buses: dict[str, None] = {}
    for port in ports:
        for kind, pattern in _BUS_PINS.items():
            if match := pattern.fullmatch(port):
                bus, pin = match.groups()
                buses[bus] = None
                found[port] = _attributes(f"interface:{kind}", bus, pin.upper())

    signals = dict(_SIGNALS)
    for clock in filter(ports.__contains__, _CLOCKS):
        associated = [f"ASSOCIATED_BUSIF {':'.join(buses)}"] if buses else []
        associated += [f"ASSOCIATED_RESET {_CLOCKS[clock]}"] if _CLOCKS[clock] in ports else []
        signals[clock], buses = ("clock", "CLK", ", ".join(associated)), {}
    for port in filter(ports.__contains__, signals):
        kind, role, parameters = signals[port]
        found[port] = _attributes(f"signal:{kind}", port, role, parameters)
    return found


def _attributes(kind: str, interface: str, role: str, parameters: str = "") -> dict[str, str]:
    info = {"X_INTERFACE_INFO": f"xilinx.com:{kind}:1.0 {interface} {role}"}
    return info | {"X_INTERFACE_PARAMETER": parameters} if parameters else info
