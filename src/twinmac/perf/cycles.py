"""The cycle model: what the RTL would count for a run, without the RTL. `machine` walks it."""

import numpy as np

from twinmac.host.native import Kernel
from twinmac.perf.rates import rates_of
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit
from twinmac.spec.program import Arguments, Program, Report, require_arguments, spans_of
from twinmac.spec.registers import COUNTERS
from twinmac.spec.table import decode

_COUNTS = np.dtype([(name, np.float64) for name in COUNTERS])
_ACTOR = np.dtype(
    [
        ("index", np.int64),  # the instruction in hand
        ("finished", np.int64),  # instructions before it
        ("progress", np.int64),  # its lines or bursts so far
        ("line", np.int64),  # of the whole weight stream
        ("piece", np.int64),
        ("opcode", np.int64),  # of the last instruction
        ("issued", np.float64),  # when the next may start
        ("fed", np.float64),  # when the feed, or the stream's walker, is through with the last line
        ("drained", np.float64),  # when the GEMV cores' last sums have left
        ("free", np.float64),
        ("idle", np.float64),  # when the last instruction ended
    ]
)
_simulate = Kernel("perf/machine.py", "simulate")


def predict(
    program: Program, arguments: Arguments, hardware: Hardware, trace: bool = False
) -> Report:
    """The counters of this run of a valid program, and with `trace` its instructions' times."""
    table, counts = decode(program, arguments), np.zeros(1, _COUNTS)
    spans = np.full((len(table), 2), np.inf)
    state = (
        require_arguments(arguments),
        rates_of(hardware),
        np.zeros(len(Unit) + 2, _ACTOR),
        counts,
        np.full(len(table), np.inf),
        spans,
        np.full((len(Unit), len(table) + 1), np.inf),
        np.zeros(hardware.memory.ports + 1),
    )
    stripes = _simulate(table, *state, np.empty((2, 0)))
    _simulate(table, *state, np.full((2, stripes), np.inf))
    counters = {name: round(count) for name, count in zip(COUNTERS, counts.item(), strict=True)}
    if not trace:
        return Report("model", counters)
    return Report("model", counters, spans_of(table["instruction"], spans.round()))
