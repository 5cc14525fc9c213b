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
from twinmac.spec.layout import ceil_div, zero_lines

_PAGE_BYTES = 4096
_CHUNK_BYTES = 64 * _PAGE_BYTES


class CheckedFile:
    """Reads all of a file once, and notes its CRC-32 up to each page. `crc` is the last."""

    def __init__(self, path: Path) -> None:
        self._path, self.size_bytes, self.crc = path, 0, 0
        self._crcs = array("I", [0])
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        while chunk := memoryview(os.read(self._descriptor, _CHUNK_BYTES)):
            for start in range(0, len(chunk), _PAGE_BYTES):
                self.crc = zlib.crc32(chunk[start : start + _PAGE_BYTES], self.crc)
                self._crcs.append(self.crc)
            self.size_bytes += len(chunk)

    def read(self, offset: int, size_bytes: int) -> NDArray[np.uint8]:
        first, end = offset // _PAGE_BYTES, ceil_div(offset + size_bytes, _PAGE_BYTES)
        start, crc = first * _PAGE_BYTES, self._crcs[first]
        pages = zero_lines(min(end * _PAGE_BYTES, self.size_bytes) - start)
        for at in range(0, len(pages), _CHUNK_BYTES):
            os.preadv(self._descriptor, [chunk := pages[at : at + _CHUNK_BYTES].data], start + at)
            crc = zlib.crc32(chunk, crc)
        if crc != self._crcs[end]:
            raise changed(self._path)
        return pages[offset - start :][:size_bytes]
