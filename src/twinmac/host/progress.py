"""Messages on stderr, and progress bars if that is a terminal."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def say(text: str) -> None:
    """Progress and statistics go to stderr."""
    if sys.stderr:
        print(text, file=sys.stderr)


def say_dimly(text: str) -> None:
    is_shown = sys.stderr and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    say(f"\x1b[2m{text}\x1b[0m" if is_shown else text)


class _Lines:
    """One for each tenth, and for any minute that has brought a hundredth."""

    def __init__(self, description: str, total: float) -> None:
        self._description, self._total, self._done, self._shown = description, total, 0.0, 0
        self._started_s = self._shown_s = time.monotonic()

    def advance(self, amount: float) -> None:
        self._done += amount
        percent, now_s = min(round(100 * self._done / self._total), 100), time.monotonic()
        if percent // 10 > self._shown // 10 or (
            percent > self._shown and now_s > self._shown_s + 60
        ):
            self._shown, self._shown_s = percent, now_s
            say(f"{self._description}: {percent}% after {now_s - self._started_s:.0f} s")


@contextmanager
def progress(
    description: str, total: float | None = None, in_lines: bool = False
) -> Iterator[Callable[[float], None]]:
    """Show a bar with an estimate of the time left. Yields a function that advances it.

    Without a terminal it shows nothing, or else comes `in_lines`.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield _Lines(description, total).advance if in_lines and total else lambda _: None
        return

    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bars:
        task = bars.add_task(description, total=total)
        yield lambda amount: bars.advance(task, amount)
