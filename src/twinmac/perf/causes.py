"""Where the cycles of some traced passes went: to which operation, for what cause, to what limit.

The units overlap, so a cycle belongs to the first of the matrix unit, the SFU and the store unit
that is active, and there to the oldest instruction under way.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.host.native import Kernel
from twinmac.perf.rates import rates_of
from twinmac.perf.roofline import memory_ceiling
from twinmac.perf.timeline import Run, Traces
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit
from twinmac.spec.table import decode

BETWEEN = "between instructions"

_WORK = ("ddr_bytes", "macs", "loading", "shifting", "post", "beyond_engine", "sfu")
_tally = Kernel("perf/work.py", "tally")


def explain(traces: Traces, hardware: Hardware) -> dict[str, Any]:
    """`operations` and `causes` each add up to `cycles`. The `limit` is the busiest of `loads`."""
    sums: Counter[str] = Counter()
    operations: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for run in traces:
        _add(run, hardware, sums, operations)
    cycles = sums["cycles"]
    idle = cycles - sum(sums[unit.name] for unit in Unit)
    fetched = sum(it.report.ddr_bytes for it in traces) - sums["ddr_bytes"]
    operations[BETWEEN].update(cycles=idle, ddr_bytes=fetched, macs=0)

    causes, left = {}, sums[Unit.MATRIX.name]
    for name, clocks in {
        "the array multiplies": sums["gemm_busy"],
        "the GEMV cores multiply": sums["gemv_busy"],
        "weights have not arrived": sums["matrix_wait_weights"],
        "weights shift into the array": sums["shifting"],
        "the post-process holds an engine up": sums["beyond_engine"],
        "loads fill L2": sums["loading"],
        "a matmul's pipeline fills or drains": cycles,
    }.items():
        causes[name] = min(clocks, left)  # These overlap a little, and the first takes the cycle.
        left -= causes[name]
    causes["only the SFU works"] = sums[Unit.VECTOR.name]
    causes["only a store is under way"] = sums[Unit.STORE.name]
    causes[BETWEEN] = idle

    memory, bytes_per_clock = memory_ceiling(hardware)
    clocks = {
        memory: (sums["ddr_bytes"] + fetched) / bytes_per_clock,
        "the array": sums["gemm_busy"] + sums["shifting"],
        "the GEMV cores": sums["gemv_busy"],
        "the post-process": sums["post"],
        "the SFU": sums["sfu"],
        "the store unit": sums["store_active"],
    }
    by_cycles = sorted(operations.items(), key=lambda it: -it[1]["cycles"])
    return {
        "cycles": cycles,
        "limit": max(clocks, key=clocks.__getitem__),
        "loads": {name: it / cycles for name, it in clocks.items()},
        "causes": causes,
        "operations": {name: dict(it) for name, it in by_cycles},
    }


def _add(
    run: Run, hardware: Hardware, sums: Counter[str], operations: dict[str, Counter[str]]
) -> None:
    table = decode(run.program, run.arguments)
    work = np.zeros(len(table), [(name, np.int64) for name in _WORK])
    _tally(table, rates_of(hardware), work)
    cycles = own_cycles(table["unit"], run.spans.start_cycle, run.spans.end_cycle)
    sums.update(run.report.counters)
    sums.update({name: int(work[name].sum()) for name in _WORK})
    sums.update({unit.name: int(cycles[table["unit"] == unit].sum()) for unit in Unit})

    numbers: dict[str, int] = {}
    steps = np.array([numbers.setdefault(it.step, len(numbers)) for it in run.program.labels])
    columns = {"cycles": cycles, "ddr_bytes": work["ddr_bytes"], "macs": work["macs"]}
    for name, column in columns.items():
        totals = np.bincount(steps[table["instruction"]], column, len(numbers))
        for step, total in zip(numbers, totals.tolist(), strict=True):
            operations[step][name] += round(total)


def own_cycles(
    units: NDArray[Any], starts: NDArray[np.int64], ends: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Those that belong to each instruction. A unit starts and finishes its own in order."""
    edges = np.unique([starts, ends])
    owners = np.full(len(edges) - 1, len(units))
    for unit in reversed(Unit):
        if len(own := np.flatnonzero(units == unit)):
            oldest = own[np.searchsorted(ends[own], edges[:-1], "right").clip(max=len(own) - 1)]
            is_active = (starts[oldest] <= edges[:-1]) & (edges[:-1] < ends[oldest])
            owners[is_active] = oldest[is_active]
    return np.bincount(owners, np.diff(edges), len(units) + 1)[:-1].astype(np.int64)
