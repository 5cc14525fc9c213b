"""The user's cache folder. An entry is checked at each use, and built again if it is damaged."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from twinmac.host.outputs import OWN_PREFIX, Ledger, remove, replacing

_MODELS_OF_RELEASE_0_1 = "[0-9a-f]" * 64 + ".1.1.twinmac"
"""That release kept no ledger, and these are too large to leave behind."""


def cache_folder(kind: str = "") -> Path:
    """The folder for one kind of entry, under `TWINMAC_CACHE` if that is set."""
    root = os.path.expanduser(os.environ.get("TWINMAC_CACHE") or user_cache_path("twinmac"))
    folder = Path(root, kind).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def lock(name: str) -> FileLock:
    """Held by one process at a time, among those that share the cache."""
    return FileLock(cache_folder("locks") / name)


def cached(
    kind: str,
    name: str,
    build: Callable[[Path], object],
    is_sound: Callable[[Path], bool] | None = None,
) -> Path:
    """The file or folder `name`, which `build` writes first unless it is there and sound.

    It is sound if it is as it was written, or if it carries a check of its own and `is_sound`.
    """
    ledger = _ledger(kind)
    path = ledger.folder / name

    def usable() -> bool:
        return is_sound(path) if is_sound else ledger.holds(name)

    if not usable():
        with lock(f"{kind}-{name}"):
            if not usable():
                remove(path)
                with replacing(path) as scratch:
                    build(scratch)
                    ledger.add(name, scratch)
    return path


def own_entries(kind: str) -> list[Path]:
    """All that twinmac has put in a folder of the cache, where others may have put more."""
    ledger = _ledger(kind)
    names, paths = ledger.names(), sorted(ledger.folder.iterdir())
    patterns = f"{OWN_PREFIX}*.*", _MODELS_OF_RELEASE_0_1
    return [path for path in paths if path.name in names or any(map(path.match, patterns))]


def source_digest(patterns: Iterable[str], *settings: object) -> str:
    """A name for what is built with `settings` from those of twinmac's files that match."""
    digest = hashlib.sha256(repr(settings).encode())
    for pattern in patterns:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:32]


def _ledger(kind: str) -> Ledger:
    return Ledger(cache_folder(kind), "cache.sums")
