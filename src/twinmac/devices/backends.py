"""Devices by name. Each is imported when it is asked for: the emulator needs no Amaranth."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from twinmac.devices.device import Device, Launch
from twinmac.devices.emulator import Emulator
from twinmac.errors import TwinmacError
from twinmac.perf.cycles import predict
from twinmac.spec.config import Hardware
from twinmac.spec.program import Program, Report

CYCLES_SOURCES = {"emulator": "model", "rtl": "rtl", "board": "board"}
DEVICES = tuple(CYCLES_SOURCES)


class ModelledDevice(Emulator):
    """The emulator's bits, with the cycle model's counters. It does its work in `wait`."""

    _launch: Launch
    _interrupted_s = _rung_s = 0.0

    def prepare(self, program: Program, arguments: Sequence[int], trace: bool) -> Launch:
        program.require_loadable(self.hardware.hash)
        return Launch.of(program, arguments, trace)

    def start(self, launch: Launch) -> None:
        self._launch, self._rung_s = launch, time.perf_counter()

    def wait(self) -> Report:
        program, arguments, trace = self._launch
        super().run(program, arguments)
        report = predict(program, arguments, self.hardware, trace)
        report = replace(report, host_seconds=self._rung_s - self._interrupted_s)
        self._interrupted_s = time.perf_counter()
        return report

    def run(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, program: Program, arguments: Sequence[int] = (), *, trace: bool = False
    ) -> Report:
        return Device.run(self, program, arguments, trace=trace)


def require_backend(backend: str, choices: tuple[str, ...]) -> None:
    if backend not in choices:
        raise TwinmacError(f"backend {backend!r} cannot work here: use {', '.join(choices)}")


def open_device(backend: str, hardware: Hardware, waveform: Path | None = None) -> Device:
    require_backend(backend, ("rtl",) if waveform else DEVICES)
    if backend == "rtl":
        from twinmac.devices.simulator import Simulator

        return Simulator(hardware, waveform=waveform)
    if backend == "board":
        from twinmac.devices.board import Board

        return Board(hardware)
    return ModelledDevice(hardware)
