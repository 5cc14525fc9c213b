"""Messages on stderr, and progress bars if that is a terminal."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def say(text: str) -> None:
    """Progress and statistics go to stderr."""
    if sys.stderr:
        print(text, file=sys.stderr)


def say_dimly(text: str) -> None:
    is_shown = sys.stderr and sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    say(f"\x1b[2m{text}\x1b[0m" if is_shown else text)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show a bar with an estimate of the time left. Yields a function that advances it."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return

    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bars:
        task = bars.add_task(description, total=total)
        yield lambda amount: bars.advance(task, amount)
