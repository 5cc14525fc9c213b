"""The messages of `chat`, and what Ctrl-C does there."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from twinmac.errors import TwinmacError

HELP = """\
/clear        Forget the conversation
/system TEXT  Set the system message. Without a text, remove it
/exit         Leave, as Ctrl-D does
/help         Show this
Ctrl-C stops an answer. A paste is one message, and Alt-Enter begins a new line."""


def messages() -> Iterator[str]:
    """At a terminal, what is entered; otherwise each line."""
    read = _editor() if sys.stdin.isatty() else input
    while True:
        try:
            yield read()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise TwinmacError("the input is not UTF-8 text") from None


@contextmanager
def on_ctrl_c(stop: Callable[[], None]) -> Iterator[None]:
    """At a terminal the first calls `stop`, which leaves the KV pool whole. A second interrupts."""
    before = signal.getsignal(signal.SIGINT)

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        stop()

    if sys.stdin.isatty():
        signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _editor() -> Callable[[], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))

    def read() -> str:
        try:
            return session.prompt()
        except KeyboardInterrupt:
            return ""

    return read
