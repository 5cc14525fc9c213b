"""The safetensors files of a checkpoint: where each tensor lies, and its rows.

They are read, not mapped: a mapped file can change under its reader, or end it with SIGBUS.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from twinmac.errors import TwinmacError
from twinmac.models.checkpoint.files import (
    INDEX,
    Stamp,
    changed,
    no_weights,
    stamp,
    weight_files,
    weight_map,
)
from twinmac.models.settings import refuse_lfs_pointer

FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    stamp: Stamp
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int

    @property
    def stored(self) -> "StoredTensor":
        return self

    def require_shape(self, shape: tuple[int, ...], source: str) -> None:
        where = f"{self.path}: {self.name}"
        if self.dtype not in FLOAT_TYPES:
            raise TwinmacError(
                f"{where} is {self.dtype}, as in a quantised model: use weights in F32, F16 or BF16"
            )
        if self.shape != shape:
            raise TwinmacError(f"{where} has shape {self.shape}, but {source} implies {shape}")

    def read(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        """Some rows as they were when the checkpoint was opened, or an error."""
        import ml_dtypes  # noqa: F401 -- teaches NumPy "bfloat16", and is slow to import

        values = np.empty((len(rows), *self.shape[1:]), FLOAT_TYPES[self.dtype])
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        try:
            with self.path.open("rb") as file:
                for row, run in zip(rows[starts], np.split(values, starts)[1:], strict=True):
                    file.seek(self.offset_bytes + row * run[0].nbytes)
                    file.readinto(run.view(np.uint8).data)
                if stamp(os.fstat(file.fileno())) == self.stamp:
                    return values
        except FileNotFoundError:
            pass
        raise changed(self.path)


class Tensor(Protocol):
    """One that is stored, or made from some that are."""

    @property
    def stored(self) -> StoredTensor: ...

    def read(self, rows: NDArray[np.intp]) -> NDArray[Any]: ...


def read_tensors(folder: Path) -> list[StoredTensor]:
    """Of a tensor that is in several shards, only the copy that the index names."""
    paths, shards = weight_files(folder), weight_map(folder)
    if not paths:
        raise no_weights(folder, os.listdir(folder))
    tensors = [tensor for path in paths for tensor in read_header(path)]
    return [it for it in tensors if shards.get(it.name, it.path.name) == it.path.name]


def read_header(path: Path) -> list[StoredTensor]:
    if not path.exists():
        raise TwinmacError(f"the shard {path} is missing, though {INDEX} lists it")
    try:
        with path.open("rb") as file:
            status = stamp(os.fstat(file.fileno()))
            refuse_lfs_pointer(path, file.peek().decode("latin-1"))
            with safe_open(path, "numpy"):  # It checks the header, but does not give the offsets.
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_bytes))
    except SafetensorError as error:
        raise TwinmacError(f"{path} is truncated or damaged ({error}): fetch it again") from None
    except OSError as error:
        raise TwinmacError(f"cannot read {path}: {error}") from None
    header.pop("__metadata__", None)
    start, path = 8 + header_bytes, path.absolute()
    return [
        StoredTensor(
            name, path, status, it["dtype"], (*it["shape"],), start + it["data_offsets"][0]
        )
        for name, it in header.items()
    ]
