"""Where each checkpoint lay when this machine converted it. A converted file holds no paths."""

import os

from twinmac.host.cache import cache_folder, cached


def remember_place(fingerprint: str, place: str | os.PathLike[str]) -> None:
    def is_noted(_: object) -> bool:
        return recall_place(fingerprint) == os.fspath(place)

    cached("checkpoints", fingerprint, lambda note: note.write_bytes(os.fsencode(place)), is_noted)


def recall_place(fingerprint: str) -> str | None:
    """A folder or a Hugging Face id. Whoever opens it checks that it is the right one."""
    notes = {note.name: note for note in cache_folder("checkpoints").iterdir()}
    return os.fsdecode(notes[fingerprint].read_bytes()) if fingerprint in notes else None
