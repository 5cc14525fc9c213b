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


_SHARES = {
    "GEMM array busy": "gemm_busy",
    "GEMV cores busy": "gemv_busy",
    "matrix unit active": "matrix_active",
    "  of that, waiting for DDR": "matrix_wait_weights",
    "matrix unit waiting for another": "matrix_wait_order",
    "SFU active": "vector_active",
    "SFU waiting for another": "vector_wait_order",
    "store unit active": "store_active",
    "store unit waiting for another": "store_wait_order",
    "weight stream waiting for room": "stream_wait_room",
    "weight stream waiting for a store": "stream_wait_order",
}


def print_phases(figures: dict[str, Any], units: bool) -> None:
    """Prefill and decode side by side; with `units`, also where their cycles went."""

    def cells(phase: dict[str, Any]) -> dict[str, str]:
        roofline, with_host = phase["roofline"], phase.get("tokens_per_s_with_host")
        column = {
            "tokens": f"{phase['tokens']:,}",
            "cycles": f"{phase['cycles']:,}",
            "cycles from": phase["cycles_source"],
            "DDR traffic": megabytes(phase["ddr_bytes"]),
            "tokens/s": f"{phase['tokens_per_s']:,.1f}",
            **({"  with the host": f"{with_host:,.1f}"} if with_host else {}),
            "roofline, tokens/s": f"{roofline['tokens_per_s']:,.1f}",
            "  bound by": roofline["bound"],
            "  reached": f"{roofline['share']:.1%}",
        }
        for name, counter in _SHARES.items() if units else ():
            column[name] = f"{phase['counters'][counter] / phase['cycles']:.1%}"
        if "seconds" in phase:
            column["wall seconds here"] = f"{phase['seconds']:,.2f}"
            column["wall tokens/s here"] = f"{phase['tokens'] / phase['seconds']:,.2f}"
        return column

    prefill, decode = cells(figures["prefill"]), cells(figures["decode"])
    print_table([("", "prefill", "decode"), *((row, prefill[row], decode[row]) for row in prefill)])
    print(provenance(figures["cycles_source"], figures["clock_mhz"]))
