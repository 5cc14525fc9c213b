"""What only a real process shows."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from typer.main import get_command

from twinmac.cli.app import app

TWINMAC = [sys.executable, "-m", "twinmac.cli"]
COMMANDS = get_command(app).commands
REFERENCE = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", *TWINMAC[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "amaranth", "tokenizers", "huggingface_hub"}


def test_version(twinmac):
    assert twinmac("--version").out == f"twinmac {version('twinmac')}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_an_example_and_its_options_are_in_the_reference(twinmac, name):
    page = twinmac(name, "--help").out
    assert f"Example: twinmac {name}" in page
    assert "<bool>" not in page + twinmac("--help").out
    assert f"twinmac {name}" in REFERENCE
    flags = [each.opts for each in COMMANDS[name].params if each.param_type_name == "option"]
    assert [names for names in flags if not any(f"`{it}" in REFERENCE for it in names)] == []


def test_the_shell_completes_a_value():
    request = {"_TWINMAC_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    request["COMP_WORDS"] = "twinmac run --backend r"
    result = subprocess.run(TWINMAC, env=os.environ | request, capture_output=True, text=True)
    assert result.stdout == "rtl\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_conversion_quietly_and_leaves_no_model(checkpoint, own_cache, number):
    process = subprocess.Popen(
        [*TWINMAC, "run", checkpoint, "Hi"],
        stderr=subprocess.PIPE,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert process.stderr.readline().startswith("Converting")
    process.send_signal(number)
    rest = [it for it in process.stderr if not it.startswith("Converting")]
    assert (rest, process.wait()) == ([], 128 + number)
    assert not list((own_cache / "models").glob("[!.]*"))


def test_a_closed_pipe_is_no_error(checkpoint):
    command = [*TWINMAC, "disasm", checkpoint]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == b""
    process.wait()


def in_shell(line, model):
    names = {"PYTHON": sys.executable, "MODEL": str(model)}
    script = f'twinmac() {{ "$PYTHON" -m twinmac.cli "$@"; }}; {line}'
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(["sh", "-c", script], env=os.environ | names, **options)


def test_a_closed_stream_is_done_without_or_named(converted):
    run = 'twinmac run "$MODEL" Hi --max-tokens 3'
    answer = in_shell(run, converted).stdout
    for closed in ("2>&-", "<&-"):
        result = in_shell(f"{run} {closed}", converted)
        assert (result.returncode, result.stdout) == (0, answer)
    for line, cause in ((f"{run} >&-", "output"), ('twinmac chat "$MODEL" <&-', "input")):
        result = in_shell(line, converted)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert f"standard {cause} is closed" in result.stderr


def test_a_silent_pipe_is_named_and_then_read_to_its_end(converted):
    command = [*TWINMAC, "run", converted, "x", "--raw", "--max-tokens", "1", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, **pipes, text=True)
    assert "</dev/null" in process.stderr.readline()
    assert json.loads(process.communicate("yz")[0])["prefill"]["tokens"] == len("x\n\nyz")
