"""A file that gives the bytes which it had when it was opened, or an error.

A mapped file can change under its reader, or end it with SIGBUS. A copy in memory would not fit
the board beside the one in its DMA buffers.
"""

import os
import weakref
import zlib
from array import array
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from twinmac.models.checkpoint.files import changed
from twinmac.spec.layout import ceil_div, round_up, zero_lines

_PAGE_BYTES = 4096
_CHUNK_BYTES = 64 * _PAGE_BYTES


class CheckedFile:
    """`check` reads a file once, and notes its CRC-32 up to each page. `crc` is the last."""

    def __init__(self, path: Path) -> None:
        self._path, self.size_bytes, self.crc = path, 0, 0
        self._crcs = array("I", [0])
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.whole_bytes = os.fstat(self._descriptor).st_size

    def read_unchecked(self, offset: int, size_bytes: int) -> bytes:
        return os.pread(self._descriptor, size_bytes, offset)

    def check(self, end: int) -> None:
        """The bytes before `end`."""
        while chunk := memoryview(
            self.read_unchecked(self.size_bytes, min(_CHUNK_BYTES, end - self.size_bytes))
        ):
            for start in range(0, len(chunk), _PAGE_BYTES):
                self.crc = zlib.crc32(chunk[start : start + _PAGE_BYTES], self.crc)
                self._crcs.append(self.crc)
            self.size_bytes += len(chunk)

    def read(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        start, end = self._pages(offset, size_bytes)
        pages = zero_lines(end - start)
        for at in range(0, len(pages), _CHUNK_BYTES):
            count = min(_CHUNK_BYTES, len(pages) - at)
            pages[at : at + count] = np.frombuffer(self.read_bytes(start + at, count), np.uint8)
        return pages[offset - start :][:size_bytes]

    def read_bytes(self, offset: int, size_bytes: int) -> bytes:
        """Quicker for a few."""
        start, end = self._pages(offset, size_bytes)
        pages = self.read_unchecked(start, end - start)
        before, after = self._crcs[start // _PAGE_BYTES], self._crcs[ceil_div(end, _PAGE_BYTES)]
        if zlib.crc32(pages, before) != after or len(pages) != end - start:
            raise changed(self._path)
        return pages[offset - start : offset - start + size_bytes]

    def _pages(self, offset: int, size_bytes: int) -> tuple[int, int]:
        end = min(round_up(offset + size_bytes, _PAGE_BYTES), self.size_bytes)
        return offset - offset % _PAGE_BYTES, end
