"""Prefill and decode side by side, as `bench` and `estimate` print them."""

from typing import Any

from twinmac.cli.output import megabytes, print_table, provenance

_PHASES = ("prefill", "decode")
_UNITS = {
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
_LEAST_SHARE = 0.01
"""An operation with fewer of the cycles of both phases gets no line of its own."""


def print_phases(figures: dict[str, Any]) -> None:
    prefill, decode = (_cells(figures[it]) for it in _PHASES)
    print_table([("", *_PHASES), *((row, prefill[row], decode[row]) for row in prefill)])
    print(f"The first token comes after {figures['first_token_s'] * 1000:,.1f} ms.")
    print(provenance(figures["cycles_source"], figures["clock_mhz"]))
    traced = [figures[it]["traced"] for it in _PHASES]
    if all(traced):
        print("\nEvery cycle of one prompt and of the first pass after it:\n")
        _print_causes(traced)
        print()
        _print_operations(traced)


def _cells(phase: dict[str, Any]) -> dict[str, str]:
    roofline, with_host = phase["roofline"], phase.get("tokens_per_s_with_host")
    column = {
        "tokens": f"{phase['tokens']:,}",
        "cycles": f"{phase['cycles']:,}",
        "cycles from": phase["cycles_source"],
        "DDR traffic": megabytes(phase["ddr_bytes"]),
        "tokens/s": f"{phase['tokens_per_s']:,.1f}",
        **({"  with the host": f"{with_host:,.1f}"} if with_host else {}),
        "roofline, tokens/s": f"{roofline['tokens_per_s']:,.1f}",
        "  its roof": roofline["bound"],
        "  reached": f"{roofline['share']:.1%}",
    }
    if traced := phase["traced"]:
        column["limited by"] = traced["limit"]
        column["  which is in use"] = f"{traced['loads'][traced['limit']]:.1%}"
    for name, counter in _UNITS.items():
        column[name] = f"{phase['counters'][counter] / phase['cycles']:.1%}"
    if "seconds" in phase:
        column["wall seconds here"] = f"{phase['seconds']:,.2f}"
        column["wall tokens/s here"] = f"{phase['tokens'] / phase['seconds']:,.2f}"
    return column


def _print_causes(traced: list[dict[str, Any]]) -> None:
    rows = [
        (name, *(f"{it['causes'][name] / it['cycles']:.1%}" for it in traced))
        for name in traced[0]["causes"]
    ]
    print_table([("by cause", *_PHASES), *rows])


def _print_operations(traced: list[dict[str, Any]]) -> None:
    def cells(names: list[str], phase: dict[str, Any]) -> tuple[str, ...]:
        found = [phase["operations"][it] for it in names if it in phase["operations"]]
        cycles, size, macs = (
            sum(it[key] for it in found) for key in ("cycles", "ddr_bytes", "macs")
        )
        return (
            f"{cycles:,}",
            f"{cycles / phase['cycles']:.1%}",
            f"{size / 1e6:,.1f}",
            f"{macs / 1e6:,.0f}",
        )

    shares: dict[str, float] = {}
    for phase in traced:
        for name, it in phase["operations"].items():
            shares[name] = max(shares.get(name, 0), it["cycles"] / phase["cycles"])
    lines = {name: [name] for name, share in shares.items() if share >= _LEAST_SHARE}
    lines["the rest"] = [name for name in shares if name not in lines]
    head = [cell for phase in _PHASES for cell in (f"{phase} cycles", "", "MB", "MMAC")]
    rows = [
        (line, *cells(names, traced[0]), *cells(names, traced[1])) for line, names in lines.items()
    ]
    print_table([("by operation", *head), *rows])
