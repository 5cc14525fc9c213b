"""The simulated device: the driver on the harness, and the trace that only a simulation has."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinmac.devices.device import Launch
from twinmac.devices.driver import WATCHDOG_CYCLES, Driver, check_identity
from twinmac.devices.simulator.build import simulator_library
from twinmac.devices.simulator.harness import Conditions, Harness
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit
from twinmac.spec.program import Report, Spans, spans_of
from twinmac.spec.table import Table, decode


class Simulator(Driver):
    """The RTL of `hardware`, built on first use.

    `waveform` names a VCD file, which is complete after `close`. `timeout_s` is simulated time.
    `as_shipped` runs every clock that the bitstream does, which changes nothing but the wall time.
    """

    def __init__(
        self,
        hardware: Hardware,
        conditions: Conditions | None = None,
        *,
        waveform: Path | None = None,
        as_shipped: bool = False,
        timeout_s: float = 60,
        watchdog_cycles: int = WATCHDOG_CYCLES,
    ) -> None:
        library = simulator_library(hardware, waveform=bool(waveform), as_shipped=as_shipped)
        self.harness = Harness(library, hardware, conditions or Conditions(), waveform)
        check_identity(self.harness, hardware)
        super().__init__(
            hardware, self.harness, "rtl", timeout_s=timeout_s, watchdog_cycles=watchdog_cycles
        )

    def start(self, launch: Launch) -> None:
        self._stop()
        self._launch = launch
        self.harness.record(launch.trace)
        super().start(launch)

    def wait(self) -> Report:
        report, (program, arguments, trace) = super().wait(), self._launch
        if trace:
            report = replace(
                report, spans=_spans(decode(program, arguments), self.harness.events())
            )
            self._interrupted_s = self.harness.host_seconds()  # A real host has no trace to read.
        return report


def _spans(table: Table, events: NDArray[np.uint64]) -> Spans:
    """Each unit works in order, so its n-th start and n-th finish are its n-th instruction's."""
    cycles, bits = events.T
    times = np.empty((len(table), 2), np.int64)
    for unit in Unit:
        for end in (0, 1):
            times[table["unit"] == unit, end] = cycles[bits >> (2 * unit + end) & 1 == 1]
    return spans_of(table["instruction"], times)
