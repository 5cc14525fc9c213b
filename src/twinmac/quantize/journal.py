"""Where an unfinished conversion keeps its results, so that the next attempt can carry on."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.host.cache import lock
from twinmac.host.outputs import DISK_FULL, OWN_PREFIX, Ledger, remove, replacing


class Journal:
    """A folder of named records. Later ones rest on earlier ones, so damage to one voids all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ledger = Ledger(folder)
        records = {path.name for path in folder.glob("*.npz")} | self._ledger.names()
        if not all(map(self._ledger.holds, records)):
            remove(folder)
        folder.mkdir(exist_ok=True)

    def save(self, name: str, **arrays: Any) -> None:
        with replacing(self.folder / f"{name}.npz") as scratch:
            with scratch.open("wb") as file:
                np.savez(file, **arrays)
            self._ledger.add(f"{name}.npz", scratch)

    def load(self, name: str) -> dict[str, NDArray[Any]]:
        with np.load(self.folder / f"{name}.npz") as record:
            return dict(record)

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.npz").exists()


@contextmanager
def open_journal(output: Path, key: str, needed_bytes: int) -> Iterator[Journal]:
    """The journal for `key`, on the disk of `output`. It goes only if the block ends well."""
    folder = output.parent / f"{OWN_PREFIX}{key}.unfinished"
    with lock(f"convert-{key}"):
        try:
            missing = needed_bytes - sum(path.stat().st_size for path in folder.glob("*"))
            free = shutil.disk_usage(output.parent).free
            if missing > free:
                raise TwinmacError(
                    f"converting needs {missing / 1e6:,.0f} MB in {output.parent}, "
                    f"which has {free / 1e6:,.0f} MB free"
                )
            yield Journal(folder)
        except OSError as error:
            cure = ": make room, and the same command carries on" * (error.errno in DISK_FULL)
            raise TwinmacError(
                f"cannot convert in {output.parent}: {error.strerror}{cure}"
            ) from None
        remove(folder)
