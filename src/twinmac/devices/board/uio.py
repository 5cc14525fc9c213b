"""The NPU's registers and interrupt, as the kernel's `uio_pdrv_genirq` presents them."""

import fcntl
import mmap
import os
import select
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from twinmac.devices.board.files import open_descriptor
from twinmac.errors import TwinmacError
from twinmac.spec.board import CLOCK_PROPERTIES, NAME
from twinmac.spec.registers import WINDOW_BYTES

_UNMASK = (1).to_bytes(4, sys.byteorder)


def map_registers(descriptor: int) -> np.ndarray:
    """Each element is one 32-bit access of the bus."""
    return np.frombuffer(mmap.mmap(descriptor, WINDOW_BYTES), np.uint32)


class Uio:
    """The UIO device of the loaded overlay, which no other process can take while this is open."""

    def __init__(self, root: Path, resources: ExitStack) -> None:
        names = sorted(root.glob("sys/class/uio/*/name"))
        folders = [name.parent for name in names if name.read_text().strip() == NAME]
        if not folders:
            raise TwinmacError(
                f"found no {NAME} device: on a KV260, run the kit's install.sh once and "
                f"`sudo xmutil unloadapp; sudo xmutil loadapp {NAME}` after each boot"
            )
        self._node = folders[0] / "device" / "of_node"
        self._descriptor = open_descriptor(root / "dev" / folders[0].name, os.O_RDWR, resources)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TwinmacError(
                f"the board is in use: wait, or end what `fuser /dev/{folders[0].name}` names"
            ) from None
        self._registers = map_registers(self._descriptor)
        # The mapping holds the descriptor open, and with it the lock.
        resources.callback(fcntl.flock, self._descriptor, fcntl.LOCK_UN)

    def read_register(self, offset: int) -> int:
        return int(self._registers[offset // 4])

    def read_registers(self, offset: int, count: int) -> list[int]:
        return self._registers[offset // 4 : offset // 4 + count].tolist()

    def write_register(self, offset: int, value: int) -> None:
        self._registers[offset // 4] = value

    def write_registers(self, offset: int, indices: np.ndarray, values: np.ndarray) -> None:
        self._registers[indices + offset // 4] = values

    host_seconds = staticmethod(time.perf_counter)

    def wait(self, seconds: float) -> bool:
        # The kernel masks the interrupt each time it comes. It is a level, so it comes again on
        # unmasking if it still stands, and an event left from an earlier wait can be dropped.
        self._take_event(0)
        os.write(self._descriptor, _UNMASK)
        return self._take_event(seconds)

    def built_mhz(self, clock: str) -> float:
        """The frequency at which the bitstream met timing."""
        path = self._node / CLOCK_PROPERTIES[clock]
        if not path.exists():
            raise TwinmacError(
                f"the loaded overlay has no {path.name}: install the one that the kit builds"
            )
        return int.from_bytes(path.read_bytes(), "big") / 1e6

    def _take_event(self, seconds: float) -> bool:
        ready, _, _ = select.select([self._descriptor], [], [], seconds)
        return bool(ready and os.read(self._descriptor, 4))
