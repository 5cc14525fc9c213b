"""Reading the text that a user gives in a file or a pipe."""

from pathlib import Path

from twinmac.errors import TwinmacError


def read_text(source: Path | int, limit: int | None = None) -> str:
    """The UTF-8 text of a file, or of the descriptor of standard input. `limit` is characters."""
    name = source if isinstance(source, Path) else "standard input"
    try:
        with open(source, encoding="utf-8-sig", closefd=isinstance(source, Path)) as file:
            text = file.read(limit and limit + 1)
    except OSError as error:
        raise TwinmacError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError:
        raise TwinmacError(f"{name} is not UTF-8 text: save it as UTF-8") from None
    if "\0" in text:
        raise TwinmacError(f"{name} is not UTF-8 text: it has NUL bytes, as UTF-16 and binaries do")
    if limit and len(text) > limit:
        raise TwinmacError(f"{name} is longer than the limit of {limit:,} characters")
    return text
