"""The emulator as a device: its memories and a run."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from twinmac.devices.device import Device, require_segment, require_span
from twinmac.devices.emulator import state
from twinmac.devices.emulator.threads import MAX_THREADS, Threads, default_threads
from twinmac.errors import TwinmacError, require_range
from twinmac.spec import isa
from twinmac.spec.config import Hardware
from twinmac.spec.functions import Function, table
from twinmac.spec.layout import BLOCK, WORD_BYTES, zero_lines
from twinmac.spec.program import Arguments, DeviceFaultError, Fault, Program, require_arguments

_NOTHING = np.empty(0, np.uint8)


@cache
def _function_tables() -> NDArray[np.uint16]:
    return np.stack([table(function) for function in Function])


class Emulator:
    """Runs programs on the host, one instruction after another.

    It refuses what the hardware refuses, and a store to an attached segment is an `AXI_WRITE`
    fault. Like the hardware it does not notice a missing wait, or results that overlap their
    operands: the assembler does.

    It counts no cycles. `l2` is L2's words and `exponents` their group exponents: change
    both only in place.
    """

    def __init__(self, hardware: Hardware, threads: int | None = None) -> None:
        self.hardware = hardware
        threads = default_threads() if threads is None else threads
        require_range("threads", threads, 1, MAX_THREADS)
        words = hardware.memory.l2_words
        self.l2 = zero_lines(words * WORD_BYTES).reshape(words, WORD_BYTES)
        self.exponents = zero_lines(words)
        self._segments: dict[int, NDArray[np.uint8]] = {}

        self._memories = {
            "l2": self.l2,
            "exponents": self.exponents,
            "fifo": zero_lines(2 * BLOCK * isa.MAX_COUNT),
            "functions": _function_tables(),
            "arguments": require_arguments(()),
            "operation": zero_lines(state.OPERATION.itemsize),
            "progress": zero_lines(state.PROGRESS.itemsize),
            "scratches": zero_lines(threads * state.SCRATCH_BYTES),
        }
        self._machine = zero_lines(state.MACHINE.itemsize).view(state.MACHINE).reshape(())
        for name, memory in self._memories.items():
            self._machine[name] = memory.ctypes.data
        for name, limit in (hardware.limits | {"l2_words": words}).items():
            self._machine[name] = limit
        self._threads = Threads(threads, self._machine, owner=self._memories)

    def allocate(self, segment: int, size_bytes: int) -> None:
        require_segment(segment, size_bytes)
        self._place(segment, zero_lines(size_bytes))

    def attach(self, segment: int, contents: NDArray[np.uint8]) -> None:
        memory = np.ascontiguousarray(contents).reshape(-1).view(np.uint8)
        require_segment(segment, memory.size)
        memory.flags.writeable = False
        self._place(segment, memory)

    def write(self, segment: int, offset: int, data: NDArray[np.generic]) -> None:
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        span = self.view(segment, offset, raw.size)
        if not span.flags.writeable:
            raise TwinmacError(f"segment {segment} is attached: allocate one to write to it")
        span[:] = raw

    def view(self, segment: int, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        memory = self._segments.get(segment, _NOTHING)
        require_span(segment, memory.size, offset, size_bytes)
        return memory[offset : offset + size_bytes]

    read = Device.read

    def run(self, program: Program, arguments: Arguments = ()) -> None:
        program.require_loadable(self.hardware.hash)
        machine = self._machine
        machine["code"] = np.frombuffer(program.code, np.uint8).ctypes.data
        machine["instructions"] = len(program)
        self._memories["arguments"][:] = require_arguments(arguments)
        self._memories["progress"][:] = 0
        fault = self._threads.run()
        if fault != Fault.NONE:
            progress = self._memories["progress"].view(state.PROGRESS)
            raise DeviceFaultError(fault, int(progress["counter"][0]))

    def close(self) -> None:
        self._threads.close()
        for segment in range(isa.SEGMENTS):
            self.allocate(segment, 0)

    def _place(self, segment: int, memory: NDArray[np.uint8]) -> None:
        self._segments[segment] = memory
        self._machine["segment_base"][segment] = memory.ctypes.data
        self._machine["segment_bytes"][segment] = memory.size
        self._machine["segment_writable"][segment] = memory.flags.writeable
