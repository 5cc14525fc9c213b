"""The Python side of `cpp/harness.cpp`: the driver's transport to simulated hardware."""

import ctypes
import math
import os
import time
import weakref
from ctypes import c_bool, c_char_p, c_double, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.devices.driver import BUFFER_ALIGNMENT_BYTES
from twinmac.errors import TwinmacError, require_range
from twinmac.spec.board import DDR_WINDOW_BYTES, POOLS
from twinmac.spec.config import Hardware
from twinmac.spec.layout import round_up

_WINDOW_BASES = [pool.window_base + DDR_WINDOW_BYTES // 2 for pool in POOLS]
_CYCLES_PER_CALL = 2000
"""Python sees Ctrl-C only between calls."""


class BusViolationError(TwinmacError):
    """The RTL broke a rule of AXI or of a primitive, or reached outside the buffers."""


@dataclass(frozen=True)
class Conditions:
    """Ways to make a simulation harder. None of them may change a result."""

    seed: int = 0
    stalls: float = 0
    """The share of clocks for which each AXI channel is held up, in runs of random length."""
    state_noise: bool = False
    """Noise in every register and memory that has no initial value, and on idle buses."""
    ddr_noise: bool = False
    """Noise in place of zeros in every new buffer."""

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**31 - 2)
        require_range("stalls", self.stalls, 0, 0.95, whole=False)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("core_mhz", c_double),
        ("axi_mhz", c_double),
        ("gb_per_s", c_double * 4),
        ("latency_ns", c_double),
        ("seek_ns", c_double),
        ("stalls", c_double),
        ("outstanding", c_uint32),
        ("seed", c_uint32),
        ("noise", c_bool),
        ("waveform", c_char_p),
    )


_SIGNATURES = {
    "open": (c_void_p, [ctypes.POINTER(_Settings)]),
    "close": (None, [c_void_p]),
    "read": (c_uint32, [c_void_p, c_uint32]),
    "write": (None, [c_void_p, c_uint32, c_uint32]),
    "wait": (c_bool, [c_void_p, c_uint64]),
    "map": (None, [c_void_p, c_uint64, c_void_p, c_uint64]),
    "unmap": (None, [c_void_p, c_uint64]),
    "fail": (None, [c_void_p, c_bool, c_uint64]),
    "silence": (None, [c_void_p, c_uint64, c_uint64]),
    "violation": (c_char_p, [c_void_p]),
    "record": (None, [c_void_p, c_bool]),
    "events": (c_uint64, [c_void_p, c_void_p]),
}


class Harness:
    """A `Transport` whose time passes only inside its calls."""

    def __init__(
        self,
        library: Path,
        hardware: Hardware,
        conditions: Conditions,
        waveform: Path | None = None,
    ) -> None:
        loaded = ctypes.CDLL(str(library))
        self._functions = {name: loaded[f"harness_{name}"] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.restype, function.argtypes = _SIGNATURES[name]

        clocks, ddr = hardware.clocks, hardware.ddr
        settings = _Settings(
            core_mhz=clocks.core_mhz,
            axi_mhz=clocks.axi_mhz,
            gb_per_s=(c_double * 4)(*ddr.gb_per_s[:4]),
            latency_ns=ddr.latency_ns,
            seek_ns=ddr.seek_ns,
            stalls=conditions.stalls,
            outstanding=ddr.outstanding,
            seed=conditions.seed,
            noise=conditions.state_noise,
            waveform=os.fsencode(waveform) if waveform else None,
        )
        self._handle = self._functions["open"](settings)
        self._finalizer = weakref.finalize(self, self._functions["close"], self._handle)
        self.axi_hz = clocks.axi_mhz * 1e6
        self._noise = np.random.default_rng(conditions.seed) if conditions.ddr_noise else None
        self._memories: dict[int, NDArray[np.uint8]] = {}
        self._allocations, self._simulating_s = 0, 0.0

    def read_register(self, offset: int) -> int:
        return self._clocked("read", offset)

    def read_registers(self, offset: int, count: int) -> list[int]:
        return [self.read_register(offset + 4 * index) for index in range(count)]

    def host_seconds(self) -> float:
        return time.perf_counter() - self._simulating_s

    def write_register(self, offset: int, value: int) -> None:
        self._clocked("write", offset, value)

    def write_registers(self, offset: int, indices: np.ndarray, values: np.ndarray) -> None:
        start_s, before_s = time.perf_counter(), self._simulating_s
        for index, value in zip(indices.tolist(), values.tolist(), strict=True):
            self.write_register(offset + 4 * index, value)
        self._simulating_s = before_s + time.perf_counter() - start_s

    def wait(self, seconds: float) -> bool:
        cycles = math.ceil(seconds * self.axi_hz)
        return any(
            self._clocked("wait", min(left, _CYCLES_PER_CALL))
            for left in range(cycles, 0, -_CYCLES_PER_CALL)
        )

    def allocate(self, size_bytes: int) -> "SimulatedBuffer":
        """Buffers alternate between the two DDR windows, with a gap after each."""
        base = _WINDOW_BASES[self._allocations % len(_WINDOW_BASES)]
        self._allocations += 1
        for start, memory in sorted(self._memories.items()):
            if start + memory.size >= base and start <= base + size_bytes:
                base = round_up(start + memory.size + 1, BUFFER_ALIGNMENT_BYTES)
        if self._noise:
            memory = self._noise.integers(0, 256, size_bytes, np.uint8)
        else:
            memory = np.zeros(size_bytes, np.uint8)
        self.map(base, memory)
        return SimulatedBuffer(self, base, memory)

    def map(self, address: int, memory: NDArray[np.uint8]) -> None:
        """Make `memory` the DDR at `address`."""
        self._memories[address] = memory
        self.call("map", address, memory.ctypes.data, memory.size)

    def unmap(self, address: int) -> None:
        self.call("unmap", address)
        del self._memories[address]

    def record(self, enabled: bool) -> None:
        """Forget the trace so far, and say whether to keep one from now on."""
        self.call("record", enabled)

    def events(self) -> NDArray[np.uint64]:
        """Rows of (core clock of the run, `activity` port), wherever a unit started or finished."""
        events = np.empty((self.call("events", None), 2), np.uint64)
        self.call("events", events.ctypes.data)
        return events

    def close(self) -> None:
        self._finalizer()

    def call(self, name: str, *arguments: object) -> Any:
        """One of the functions of `cpp/harness.cpp`."""
        if not self._finalizer.alive:
            raise TwinmacError("the simulator is closed: open it again")
        start_s = time.perf_counter()
        result = self._functions[name](self._handle, *arguments)
        self._simulating_s += time.perf_counter() - start_s
        return result

    def _clocked(self, name: str, *arguments: int) -> Any:
        result = self.call(name, *arguments)
        if violation := self.call("violation"):
            raise BusViolationError(f"the simulated hardware is at fault: {violation.decode()}")
        return result


class SimulatedBuffer:
    def __init__(self, harness: Harness, address: int, memory: NDArray[np.uint8]) -> None:
        self.address = address
        self.size_bytes = memory.size
        self._harness = harness
        self._memory = memory

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self._memory[offset : offset + data.size] = data

    def view(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        return self._memory[offset : offset + size_bytes]

    def free(self) -> None:
        self._harness.unmap(self.address)
