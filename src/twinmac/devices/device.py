"""What the emulator, the simulator and the board have in common."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError, require_range
from twinmac.spec.config import Hardware
from twinmac.spec.isa import SEGMENTS
from twinmac.spec.layout import LINE_BYTES
from twinmac.spec.program import Program, Report


class Device(Protocol):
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

    def read(self, segment: int, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        """A copy."""
        ...

    def run(
        self, program: Program, arguments: Sequence[int] = (), *, trace: bool = False
    ) -> Report:
        """Run a program with `arguments` in registers 1, 2, …

        Raises `DeviceFaultError` on a fault, and `TwinmacError` for other hardware's program.
        """
        ...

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
