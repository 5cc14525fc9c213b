import signal
from typing import NamedTuple

import pytest

from tests.small_model import checkpoint, converted, own_cache  # noqa: F401
from twinmac.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def twinmac(capsys, monkeypatch, own_cache, tmp_path_factory):  # noqa: F811
    """Runs a command in this process."""

    def run(*arguments, stdin=""):
        (piped := tmp_path_factory.mktemp("stdin") / "text").write_text(stdin)
        with piped.open() as file, pytest.raises(SystemExit) as ended:
            monkeypatch.setattr("sys.stdin", file)
            main([str(argument) for argument in arguments])
        return Result(ended.value.code, *capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
