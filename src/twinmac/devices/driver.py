"""The one driver of the NPU's registers. The simulator and the board differ only in `Transport`."""

from collections.abc import Sequence
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.devices.dealing import Dealing
from twinmac.devices.device import Device, Launch, require_segment, require_span
from twinmac.errors import TwinmacError, require_choice, require_range
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import ARGUMENTS
from twinmac.spec.isa import SEGMENTS
from twinmac.spec.layout import BURST_BYTES, round_up
from twinmac.spec.program import DeviceFaultError, Fault, Program, Report
from twinmac.spec.registers import COUNTERS, MAGIC, REGISTERS, Control, Status, address

BUFFER_ALIGNMENT_BYTES = 4096
WATCHDOG_CYCLES = REGISTERS["watchdog"].initial
RESIDENT_PROGRAMS, RESIDENT_BYTES = 32, 8 << 20
_CONTROL, _FAULT, _COUNTERS = map(address, ("control", "fault", "counter"))
_FIRST_ARGUMENT, _LAST_ARGUMENT = address("argument", 1), address("last_argument")
_START, _ACKNOWLEDGE = int(Control.START), int(Control.ACKNOWLEDGE)
_DRAIN_WATCHDOG_PERIODS = 8
_POLLS_PER_WATCHDOG_PERIOD = 64


class Buffer(Protocol):
    """Contiguous DDR with an aligned start. Each access does its own cache maintenance."""

    address: int
    size_bytes: int

    def write(self, offset: int, data: NDArray[np.uint8]) -> None: ...

    def view(self, offset: int, size_bytes: int) -> NDArray[np.uint8]: ...

    def free(self) -> None: ...


class Transport(Protocol):
    def read_register(self, offset: int) -> int: ...

    def read_registers(self, offset: int, count: int) -> list[int]: ...

    def write_register(self, offset: int, value: int) -> None: ...

    def write_registers(
        self, offset: int, indices: NDArray[np.intp], values: NDArray[np.uint32]
    ) -> None:
        """Some of the registers from `offset` on."""
        ...

    def wait(self, seconds: float) -> bool:
        """Wait for the interrupt, at most `seconds` of the device's time. Says if it came."""
        ...

    def host_seconds(self) -> float:
        """A clock that runs while the host works, and not while a device is simulated."""
        ...

    def allocate(self, size_bytes: int) -> Buffer:
        """A buffer of zeros."""
        ...

    def close(self) -> None: ...


def check_identity(transport: Transport, hardware: Hardware) -> None:
    """Refuse another bitstream, before anything is written to it."""
    if (magic := transport.read_register(address("magic"))) != MAGIC:
        raise TwinmacError(
            f"the loaded bitstream is not twinmac's (it identifies as {magic:#010x}): "
            "load the one that `twinmac kit` builds"
        )
    if (found := transport.read_register(address("hardware_hash"))) != hardware.hash:
        raise TwinmacError(
            f"the bitstream is for hardware {found:08x}, not {hardware.hash:08x}: "
            "pass the --hardware that it was built with, or build it again"
        )


class Driver(Device):
    """A `Device` made of registers, an interrupt and DMA buffers.

    However a run ends, the DMA has stopped before a buffer is written or freed.
    """

    def __init__(
        self,
        hardware: Hardware,
        transport: Transport,
        source: Literal["rtl", "board"],
        *,
        timeout_s: float,
        watchdog_cycles: int = WATCHDOG_CYCLES,
    ) -> None:
        self.hardware = hardware
        self._transport = transport
        self._source: Literal["rtl", "board"] = source
        self._timeout_s = timeout_s
        self._watchdog_s = watchdog_cycles / (hardware.clocks.core_mhz * 1e6)
        self._segments: dict[int, Buffer] = {}
        self._programs: dict[Program, Buffer] = {}
        self._selected: Program | None = None
        self._arguments = np.full(ARGUMENTS - 1, -1)
        """What the registers hold from 1 on, where that is known."""
        self._last_argument = -1
        self._may_be_running = True  # A process that was killed may have left a run behind.
        self._interrupted_s = self._rung_s = 0.0
        self._closed = False

        self._stop()
        self._set("watchdog", watchdog_cycles)
        self.deal(Dealing())
        for segment in range(SEGMENTS):
            self._map(segment, 0, 0)

    def deal(self, dealing: Dealing) -> None:
        """For all later runs. It changes their time, and none of their results."""
        most = Dealing()
        stripes = [1 << shift for shift in range(most.stripe_lines.bit_length())]
        require_choice("stripe_lines", dealing.stripe_lines, stripes)
        require_range("lead_lines", dealing.lead_lines, 0, most.lead_lines)
        self._stop()
        self._set("stripe_shift", stripes.index(dealing.stripe_lines))
        self._set("lead_lines", dealing.lead_lines)
        self.dealing = dealing

    def allocate(self, segment: int, size_bytes: int) -> None:
        require_segment(segment, size_bytes)
        self._stop()
        self._map(segment, 0, 0)
        if segment in self._segments:
            self._segments.pop(segment).free()
        buffer = self._segments[segment] = self._transport.allocate(size_bytes)
        self._map(segment, buffer.address, size_bytes)

    def attach(self, segment: int, contents: NDArray[np.uint8]) -> None:
        self.allocate(segment, contents.nbytes)
        self.write(segment, 0, contents)

    def write(self, segment: int, offset: int, data: NDArray[np.generic]) -> None:
        self._stop()
        raw = np.frombuffer(data.ravel().data, np.uint8)
        self._buffer(segment, offset, raw.size).write(offset, raw)

    def view(self, segment: int, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        return self._buffer(segment, offset, size_bytes).view(offset, size_bytes)

    def prepare(self, program: Program, arguments: Sequence[int], trace: bool) -> Launch:
        """Only the simulator sees the `activity` port, so `trace` adds nothing here."""
        launch = Launch.of(program, arguments, trace)
        self._resident(program)
        return launch

    def start(self, launch: Launch) -> None:
        self._stop()
        if launch.program is not self._selected:
            self._select(launch.program)
        wanted, write = launch.registers, self._transport.write_register
        (changed,) = (self._arguments[: len(wanted)] != wanted).nonzero()
        self._arguments[changed] = -1  # Ctrl-C may come between two writes.
        self._transport.write_registers(_FIRST_ARGUMENT, changed, values := wanted[changed])
        self._arguments[changed] = values
        if self._last_argument != len(wanted):
            self._last_argument = -1
            write(_LAST_ARGUMENT, len(wanted))
        self._last_argument, self._may_be_running = len(wanted), True
        write(_CONTROL, _START)
        self._rung_s = self._transport.host_seconds()

    def wait(self) -> Report:
        transport, host_s = self._transport, self._rung_s - self._interrupted_s
        try:
            if not transport.wait(self._timeout_s):
                raise TwinmacError(self._timeout_cause())
        except BaseException:
            self._stop()
            raise
        self._interrupted_s = transport.host_seconds()
        transport.write_register(_CONTROL, _ACKNOWLEDGE)
        if fault := transport.read_register(_FAULT):
            raise DeviceFaultError(Fault(fault), self._get("fault_instruction"))
        self._may_be_running = False
        counts = transport.read_registers(_COUNTERS, len(COUNTERS))
        return Report(self._source, dict(zip(COUNTERS, counts, strict=True)), None, host_s)

    def close(self) -> None:
        if self._closed:
            return
        self._stop()
        self._closed = True
        for buffers in (self._programs, self._segments):
            while buffers:
                buffers.popitem()[1].free()
        self._transport.close()

    def _require_open(self) -> None:
        if self._closed:
            raise TwinmacError("the device is closed: open it again")

    def _get(self, name: str) -> int:
        return self._transport.read_register(address(name))

    def _set(self, name: str, value: int, index: int = 0) -> None:
        self._transport.write_register(address(name, index), value & 0xFFFF_FFFF)

    def _map(self, segment: int, base: int, size_bytes: int) -> None:
        self._set("segment_low", base, segment)
        self._set("segment_high", base >> 32, segment)
        self._set("segment_bytes", size_bytes, segment)

    def _buffer(self, segment: int, offset: int, size_bytes: int) -> Buffer:
        if segment not in self._segments:
            raise TwinmacError(f"segment {segment} has no memory: allocate it first")
        require_span(segment, self._segments[segment].size_bytes, offset, size_bytes)
        return self._segments[segment]

    def _resident(self, program: Program) -> Buffer:
        """Programs stay in DDR, until the one that has waited longest must make room."""
        program.require_loadable(self.hardware.hash)
        self._require_open()
        buffer = self._programs.pop(program, None)
        if buffer is None:
            # Instructions are fetched in whole bursts.
            size_bytes = round_up(len(program.code), BURST_BYTES)
            for other in [it for it in self._programs if it is not self._selected]:
                held_bytes = sum(it.size_bytes for it in self._programs.values()) + size_bytes
                if len(self._programs) >= RESIDENT_PROGRAMS or held_bytes > RESIDENT_BYTES:
                    self._programs.pop(other).free()
            buffer = self._transport.allocate(size_bytes)
            buffer.write(0, np.frombuffer(program.code, np.uint8))
        self._programs[program] = buffer
        return buffer

    def _select(self, program: Program) -> None:
        self._selected, start = None, self._resident(program).address
        self._set("program_low", start)
        self._set("program_high", start >> 32)
        self._set("program_length", len(program))
        self._selected = program

    def _timeout_cause(self) -> str:
        if self._get("status") & Status.DONE:
            return (
                "the run ended but its interrupt never came: "
                "load the overlay that was built with this bitstream"
            )
        return f"the run was stopped after {self._timeout_s:g} s: allow more with `timeout_s`"

    def _stop(self) -> None:
        """End the run, if there is one, and wait until no AXI transfer is outstanding."""
        self._require_open()
        if not self._may_be_running:
            return
        for _ in range(_DRAIN_WATCHDOG_PERIODS * _POLLS_PER_WATCHDOG_PERIOD):
            status = self._get("status")
            if not status:
                self._may_be_running = False
                return
            self._set("control", Control.ABORT if status & Status.BUSY else Control.ACKNOWLEDGE)
            if status != Status.DONE:
                self._transport.wait(self._watchdog_s / _POLLS_PER_WATCHDOG_PERIOD)
        raise TwinmacError(
            "the device does not stop, because DDR does not answer or the core has no clock: "
            "reboot the board before you load another bitstream"
        )
