"""DMA buffers, cut from u-dma-buf's pools.

The HP ports do not see the processor's caches. The pools are mapped cached, for speed, so every
read first invalidates its lines and every write leaves its lines clean.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinmac.devices.board.files import open_descriptor
from twinmac.devices.driver import BUFFER_ALIGNMENT_BYTES
from twinmac.errors import TwinmacError
from twinmac.spec.board import HIGH_POOL, POOLS
from twinmac.spec.layout import round_up

_CACHE_LINE_BYTES = 64
_TO_DEVICE, _FROM_DEVICE = 1, 2


class _Pool:
    def __init__(self, device: Path, attributes: Path, resources: ExitStack) -> None:
        self.address = int((attributes / "phys_addr").read_text(), 0)
        self.size_bytes = int((attributes / "size").read_text())
        self.taken: dict[int, int] = {}
        """From each buffer's offset to its end."""
        descriptor = open_descriptor(device, os.O_RDWR, resources)
        self._bytes = np.frombuffer(mmap.mmap(descriptor, self.size_bytes), np.uint8)
        self._for_cpu = open_descriptor(attributes / "sync_for_cpu", os.O_WRONLY, resources)
        self._for_device = open_descriptor(attributes / "sync_for_device", os.O_WRONLY, resources)

    def gaps(self) -> Iterator[tuple[int, int]]:
        """The size and offset of each free stretch."""
        offset = 0
        for start, end in [*sorted(self.taken.items()), (self.size_bytes, self.size_bytes)]:
            yield start - offset, offset
            offset = end

    def fresh(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        """The bytes as DDR has them."""
        _sync(self._for_cpu, offset, size_bytes, _FROM_DEVICE)
        return self._bytes[offset : offset + size_bytes]

    def write(self, offset: int, size_bytes: int, data: NDArray[np.uint8] | int) -> None:
        # Whole lines go back to DDR, so any bytes on either side must be fresh too.
        if (offset | size_bytes) % _CACHE_LINE_BYTES:
            self.fresh(offset, size_bytes)
        try:
            self._bytes[offset : offset + size_bytes] = data
        finally:
            _sync(self._for_device, offset, size_bytes, _TO_DEVICE)


def _sync(descriptor: int, offset: int, size_bytes: int, direction: int) -> None:
    start = offset - offset % _CACHE_LINE_BYTES
    size_bytes = round_up(offset + size_bytes, _CACHE_LINE_BYTES) - start
    os.write(descriptor, b"%#x" % (start << 32 | size_bytes | direction << 2 | 1))


class DmaBuffer:
    def __init__(self, pool: _Pool, offset: int, size_bytes: int) -> None:
        self.address = pool.address + offset
        self.size_bytes = size_bytes
        self._pool = pool
        self._offset = offset

    def write(self, offset: int, data: NDArray[np.uint8]) -> None:
        self._pool.write(self._offset + offset, data.size, data)

    def view(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        return self._pool.fresh(self._offset + offset, size_bytes)

    def free(self) -> None:
        del self._pool.taken[self._offset]


class DmaMemory:
    """Every pool that the kernel has made."""

    def __init__(self, root: Path, resources: ExitStack) -> None:
        attributes = root / "sys/class/u-dma-buf"
        self._pools = {
            pool: _Pool(root / "dev" / pool.name, attributes / pool.name, resources)
            for pool in POOLS
            if (attributes / pool.name).exists()
        }
        if not attributes.exists():
            raise TwinmacError("u-dma-buf is not loaded: install it, and `sudo modprobe u-dma-buf`")
        if not self._pools:
            raise TwinmacError(
                "the kernel found too little contiguous memory for the DMA pool: "
                "reboot, and load the bitstream before other programs take that memory"
            )

    def allocate(self, size_bytes: int) -> DmaBuffer:
        """Zeros, in the smallest gap that holds them."""
        needed = round_up(max(size_bytes, 1), BUFFER_ALIGNMENT_BYTES)
        gaps = [(size, at, pool) for pool in self._pools.values() for size, at in pool.gaps()]
        gaps.sort(key=lambda gap: gap[0])
        for size, offset, pool in gaps:
            if size >= needed:
                pool.write(offset, needed, 0)
                pool.taken[offset] = offset + needed
                return DmaBuffer(pool, offset, size_bytes)

        cure = "use a smaller model, --context or --pool"
        if HIGH_POOL not in self._pools:
            cure += f", or add {HIGH_POOL.size_bytes >> 20} MiB with `install.sh --large`"
        raise TwinmacError(
            f"too little contiguous memory: a buffer needs {needed / 2**20:.1f} MiB, "
            f"and the largest gap has {gaps[-1][0] / 2**20:.1f} MiB: {cure}"
        )
