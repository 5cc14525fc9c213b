"""Devices by name. Each is imported when it is asked for: the emulator needs no Amaranth."""

from collections.abc import Sequence
from pathlib import Path

from twinmac.devices.device import Device
from twinmac.devices.emulator import Emulator
from twinmac.errors import TwinmacError
from twinmac.perf.cycles import predict
from twinmac.spec.config import Hardware
from twinmac.spec.program import Program, Report

CYCLES_SOURCES = {"emulator": "model", "rtl": "rtl", "board": "board"}
DEVICES = tuple(CYCLES_SOURCES)


class ModelledDevice(Emulator):
    """The emulator's bits, with the cycle model's counters."""

    def run(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, program: Program, arguments: Sequence[int] = (), *, trace: bool = False
    ) -> Report:
        super().run(program, arguments)
        return predict(program, arguments, self.hardware, trace)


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
