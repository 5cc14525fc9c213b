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
from twinmac.spec.instruction import INSTRUCTION_BYTES, Unit
from twinmac.spec.isa import FORMATS, Opcode
from twinmac.spec.program import Program, Report, Span


class Simulator(Driver):
    """The RTL of `hardware`, built on first use.

    `waveform` names a VCD file, which is complete after `close`. `timeout_s` is simulated time.
    """

    def __init__(
        self,
        hardware: Hardware,
        conditions: Conditions | None = None,
        *,
        waveform: Path | None = None,
        timeout_s: float = 60,
        watchdog_cycles: int = WATCHDOG_CYCLES,
    ) -> None:
        library = simulator_library(hardware, waveform=bool(waveform))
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
        report, (program, _, trace) = super().wait(), self._launch
        if trace:
            report = replace(report, spans=_spans(program, self.harness.events()))
            self._interrupted_s = self.harness.host_seconds()  # A real host has no trace to read.
        return report


def _spans(program: Program, events: NDArray[np.uint64]) -> tuple[Span, ...]:
    """Each unit works in order, so its n-th start and n-th finish are its n-th instruction's."""
    units = [FORMATS[Opcode(opcode)].unit for opcode in program.code[::INSTRUCTION_BYTES]]
    cycles, bits = events.T
    spans = []
    for unit in Unit:
        instructions = [index for index, owner in enumerate(units) if owner == unit]
        starts, ends = (cycles[bits >> (2 * unit + end) & 1 == 1].tolist() for end in (0, 1))
        spans += [Span(*span) for span in zip(instructions, starts, ends, strict=True)]
    return tuple(sorted(spans, key=lambda span: span.instruction))
