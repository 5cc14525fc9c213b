"""How the weight stream is dealt to the ports. A board's DDR may like less than the defaults."""

import json
from pathlib import Path
from typing import NamedTuple

from twinmac.host.cache import cached
from twinmac.host.outputs import remove
from twinmac.spec.config import Hardware
from twinmac.spec.registers import REGISTERS


class Dealing(NamedTuple):
    stripe_lines: int = 1 << REGISTERS["stripe_shift"].initial
    """To each port in turn: a power of two."""
    lead_lines: int = REGISTERS["lead_lines"].initial
    """That a port may owe before it holds up the others."""


def recall(hardware: Hardware) -> Dealing:
    """The best that a self-test found on this board, for this hardware at its clocks."""
    return Dealing(*json.loads(_entry(hardware, Dealing()).read_bytes()))


def remember(hardware: Hardware, dealing: Dealing) -> None:
    remove(_entry(hardware, dealing))
    _entry(hardware, dealing)


def _entry(hardware: Hardware, unless_there: Dealing) -> Path:
    name = f"{hardware.hash:08x}-{hardware.clocks.core_mhz:g}-{hardware.clocks.axi_mhz:g}.json"
    return cached("boards", name, lambda path: path.write_text(json.dumps(unless_there)))
