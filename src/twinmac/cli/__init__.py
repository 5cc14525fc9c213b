"""The command line. A command imports what it needs when it runs, so that `--help` is instant."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from twinmac.errors import TwinmacError


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends as one line on stderr."""
    # Exiting unwinds, so a board's DMA stops and scratch files go, as they do after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if sys.stderr is None:  # `print` would send the statistics to stdout.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        _fail("standard output is closed: send it to a file or to /dev/null")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        from twinmac.cli.app import app

        app(arguments, prog_name="twinmac")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except TwinmacError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("this machine is out of memory: use a smaller model or context")


def _fail(cause: str) -> None:
    print(f"twinmac: {cause}", file=sys.stderr)
    sys.exit(1)
