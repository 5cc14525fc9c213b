"""How figures are printed."""

import json
from collections.abc import Sequence
from typing import Any

_SOURCES = {
    "model": "from the cycle model",
    "rtl": "counted in RTL simulation",
    "board": "counted on the board",
}


def print_json(figures: dict[str, Any]) -> None:
    print(json.dumps(figures, indent=2))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Names on the left, and figures aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        figures = (cell.rjust(width + 3) for cell, width in zip(cells, widths[1:], strict=True))
        print((name.ljust(widths[0]) + "".join(figures)).rstrip())


def provenance(source: str, clock_mhz: float) -> str:
    clock = "clock" if source == "board" else "design target"
    return f"(cycles {_SOURCES[source]}; rates at the {clock_mhz:g} MHz {clock})"


def summary(figures: dict[str, Any]) -> str:
    """Of one answer, in a line."""
    prefill, decode = figures["prefill"], figures["decode"]
    seconds = prefill["seconds"] + decode["seconds"]
    line = f"{prefill['tokens']:,} + {len(figures['token_ids']):,} tokens in {seconds:.2f} s here"
    if prefill["cycles"]:
        source = {"model": "cycle model", "rtl": "simulated RTL"}.get(
            figures["cycles_source"], "board"
        )
        line += (
            f"; {source} at {figures['clock_mhz']:g} MHz: prefill {prefill['tokens_per_s']:,.0f}"
        )
        if decode["cycles"]:
            line += (
                ", decode {tokens_per_s:,.1f} ({tokens_per_s_with_host:,.1f} with the host)".format(
                    **decode
                )
            )
        line += " tokens/s"
    return line


def megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"
