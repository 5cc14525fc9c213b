"""Finding strings in a text that arrives in pieces."""

from collections.abc import Sequence


def split_at_mark(text: str, marks: Sequence[str]) -> tuple[str, str | None, str]:
    """What lies before the first mark to be complete, that mark, and the rest.

    Without one, the rest is whatever may yet become a mark.
    """
    if found := [(at + len(it), at, it) for it in marks if (at := text.find(it)) >= 0]:
        end, start, mark = min(found)
        return text[:start], mark, text[end:]
    starts = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    start = next((at for at in starts if any(it.startswith(text[at:]) for it in marks)), len(text))
    return text[:start], None, text[start:]
