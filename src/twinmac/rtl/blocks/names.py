"""Names for what the helpers make, so that the Verilog says what each register holds."""

import re
from itertools import count
from typing import Any

from amaranth import Module, Signal, Value


def name_of(value: Any) -> str:
    signal = Value.cast(value)
    if not isinstance(signal, Signal) or signal.name.startswith("$"):
        raise TypeError(f"{value!r} is no named signal: give a name")
    return signal.name


def name_after(value: Any, clocks: int) -> str:
    """`x` becomes `x_d2` in two clocks, and that `x_d3` in one more."""
    match = re.fullmatch(r"(.*)_d(\d+)", name := name_of(value))
    return f"{match[1]}_d{int(match[2]) + clocks}" if match else f"{name}_d{clocks}"


def add_numbered(m: Module, name: str, submodule: Any) -> None:
    """Add a submodule as `name`, or if that is taken as `name_2` and so on."""
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    m.submodules[next(it for it in names if not hasattr(m.submodules, it))] = submodule
