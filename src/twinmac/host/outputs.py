"""Writing files: all or nothing, and only over what twinmac wrote.

A file that is written by itself is known again by how it begins. The files of a folder are known
by its `Ledger`, which the generated Makefiles keep as well (`export/outputs.sh`).
"""

import errno
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from twinmac.errors import TwinmacError

OWN_PREFIX = ".twinmac-"
"""Of the ledgers, and of files and folders that are still being written."""
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CHUNK_BYTES = 1 << 20
_SIGNATURE_BYTES = 4096


class Ledger:
    """The hash and name of all that twinmac has written in a folder, as `sha256sum` lists them."""

    def __init__(self, folder: Path, name: str = "files") -> None:
        self.folder = folder
        self._path = folder / f"{OWN_PREFIX}{name}"

    def holds(self, name: str) -> bool:
        """Whether the file or folder `name` is just as twinmac wrote it."""
        with suppress(OSError):
            return _line(name, self.folder / name) in self._path.read_bytes()
        return False

    def add(self, name: str, contents: Path) -> None:
        """Note that `name` is about to become what `contents` is."""
        with self._path.open("ab") as file:
            file.write(_line(name, contents))
            file.flush()
            os.fsync(file.fileno())

    def names(self) -> set[str]:
        with suppress(FileNotFoundError):
            return set(re.findall(r"[0-9a-f]{64}  (.+)", os.fsdecode(self._path.read_bytes())))
        return set()


@contextmanager
def writing_file(path: Path, signature: bytes, force: bool = False) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, unless a file of another's is there.

    twinmac's own begin with the regular expression `signature`. `force` takes any plain file.
    """

    def check() -> None:
        if _holds_something(path) and not force and not has_signature(path, signature):
            raise _in_the_way(path)

    check()
    with replacing(path) as scratch:
        yield scratch
        check()


@contextmanager
def writing_folder(folder: Path, expected: Iterable[str]) -> Iterator[Path]:
    """Yield an empty folder, whose files then go to `folder` unless one of another's is in the way.

    The files and folders that are `expected` are checked first, so that no work is done in vain.
    """
    ledger = Ledger(folder)

    def check(paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            _require_writable(path, next(filter(os.path.lexists, path.absolute().parents)))
            if _holds_something(path) and not ledger.holds(str(path.relative_to(folder))):
                raise _in_the_way(path)

    _require_writable(folder, next(filter(os.path.lexists, (folder.absolute() / "_").parents)))
    check(path for name in expected for path in files(folder / name))
    with TemporaryDirectory() as scratch:
        yield Path(scratch)
        written = {str(path.relative_to(scratch)): path for path in files(Path(scratch))}
        check(folder / name for name in written)
        for name, source in written.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name) as copy:
                shutil.copy(source, copy)
                ledger.add(name, copy)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which is synced and renamed to `path` if the block ends well."""
    target = Path(os.path.realpath(path))
    _require_writable(path, target.parent)
    scratch = target.with_name(f"{OWN_PREFIX}{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        for each in (*scratch.rglob("*"), scratch):
            _sync(each)
        scratch.replace(target)
        _sync(target.parent)
    except OSError as error:
        if error.errno in DISK_FULL:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        remove(scratch)


def has_signature(path: Path, signature: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(signature, file.read(_SIGNATURE_BYTES), re.DOTALL))
    return False


def files(path: Path) -> list[Path]:
    """A file, or all that are in a folder."""
    return sorted(each for each in (path, *path.rglob("*")) if not each.is_dir())


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _holds_something(path: Path) -> bool:
    """To replace an empty file loses nothing."""
    if path.exists() and not path.is_file():
        raise TwinmacError(f"cannot write {path}: what is there is not a plain file")
    return path.exists() and path.stat().st_size > 0


def _in_the_way(path: Path) -> TwinmacError:
    return TwinmacError(
        f"{path} is in the way: twinmac replaces only its own output, as it wrote it. "
        "Move that file, or write somewhere else"
    )


def _require_writable(path: Path, parent: Path) -> None:
    if not parent.is_dir():
        raise TwinmacError(f"cannot write {path}: there is no folder {parent}")
    if not os.access(parent, os.W_OK):
        raise TwinmacError(f"cannot write {path}: you may not write to {parent}")


def _line(name: str, contents: Path) -> bytes:
    digest = hashlib.sha256()
    if contents.is_dir():
        for path in files(contents):
            digest.update(_line(str(path.relative_to(contents)), path))
    else:
        with contents.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return os.fsencode(f"{digest.hexdigest()}  {name}\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
