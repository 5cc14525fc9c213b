"""What the emulator, the simulator and the board have in common."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError, require_range
from twinmac.spec.config import Hardware
from twinmac.spec.isa import SEGMENTS
from twinmac.spec.layout import LINE_BYTES
from twinmac.spec.program import Program, Report, require_arguments


class Launch(NamedTuple):
    """A run, with all done that can be while another is under way."""

    program: Program
    registers: NDArray[np.uint32]
    """The argument registers from 1 on. The rest are zero."""
    trace: bool

    @staticmethod
    def of(program: Program, arguments: Sequence[int], trace: bool) -> "Launch":
        return Launch(program, require_arguments(arguments)[1:][: len(arguments)], trace)


class Device(Protocol):
    """A run that was started is given up by the next `start`, `write` or `allocate`."""

    hardware: Hardware

    def allocate(self, segment: int, size_bytes: int) -> None:
        """Give a segment `size_bytes` (a multiple of 64) of zeros, in place of what it had."""
        ...

    def attach(self, segment: int, contents: NDArray[np.uint8]) -> None:
        """Give a segment contents that no program or `write` will change.

        The emulator uses the array where it lies.
        """
        ...

    def write(self, segment: int, offset: int, data: NDArray[np.generic]) -> None: ...

    def view(self, segment: int, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        """The memory itself, to be read before anything changes it."""
        ...

    def read(self, segment: int, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        return self.view(segment, offset, size_bytes).copy()

    def prepare(self, program: Program, arguments: Sequence[int], trace: bool) -> Launch:
        """`arguments` go to registers 1, 2, … Another hardware's program is refused."""
        ...

    def start(self, launch: Launch) -> None:
        """Ring the doorbell."""
        ...

    def wait(self) -> Report:
        """For the end of the run that was started. Raises `DeviceFaultError` on a fault."""
        ...

    def run(
        self, program: Program, arguments: Sequence[int] = (), *, trace: bool = False
    ) -> Report:
        self.start(self.prepare(program, arguments, trace))
        return self.wait()

    def close(self) -> None: ...


def require_segment(segment: int, size_bytes: int) -> None:
    require_range("segment", segment, 0, SEGMENTS - 1)
    if size_bytes % LINE_BYTES or not 0 <= size_bytes < 1 << 32:
        raise TwinmacError(
            f"a segment cannot have {size_bytes} bytes: use a multiple of {LINE_BYTES} below 4 GiB"
        )


def require_span(segment: int, segment_bytes: int, offset: int, size_bytes: int) -> None:
    if not 0 <= offset <= offset + size_bytes <= segment_bytes:
        raise TwinmacError(
            f"{size_bytes} bytes at offset {offset} lie outside segment {segment}: "
            f"it has {segment_bytes}"
        )
