"""The emulator as a device: its segments, its report, its compiled code and Ctrl-C."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.random_programs import assert_same, random_case
from twinmac.devices.backends import ModelledDevice
from twinmac.devices.emulator import Emulator
from twinmac.errors import TwinmacError
from twinmac.perf.cycles import predict
from twinmac.spec import isa
from twinmac.spec.config import PRESETS
from twinmac.spec.interpreter import Interpreter
from twinmac.spec.isa import Opcode
from twinmac.spec.program import Program

TINY = PRESETS["tiny"]


def test_an_attached_file_is_used_where_it_lies(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(bytes(64))
    emulator = Emulator(TINY)
    emulator.attach(3, np.memmap(path, np.uint8, "r"))
    np.memmap(path, np.uint8, "r+")[:] = 7
    emulator.run(Program(isa.encode(Opcode.LOAD, segment=3, rows=1, lines=1), TINY.hash))
    assert (emulator.l2[:2] == 7).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda it: it.read(0, 60, 8), "outside segment 0"),
        (lambda it: it.read(0, -8, 8), "outside segment 0"),
        (lambda it: it.write(0, 0, np.zeros(33, np.uint16)), "outside segment 0"),
        (lambda it: it.write(1, 0, np.zeros(1, np.uint8)), "segment 1 is attached"),
        (lambda it: it.read(5, 0, 1), "segment 5"),
        (lambda it: it.allocate(16, 64), "segment"),
        (lambda it: it.allocate(0, 65), "multiple of 64"),
        (lambda it: it.run(Program(b"", TINY.hash ^ 1)), "compile it again"),
        (lambda it: it.run(Program(bytes(65), TINY.hash)), "65 bytes"),
        (lambda it: it.run(Program(b"", TINY.hash), [0] * 4096), "arguments"),
        (lambda it: Emulator(TINY, threads=0), "threads"),
    ],
)
def test_a_mistake_gets_its_cause(mistake, message):
    emulator = Emulator(TINY)
    emulator.allocate(0, 64)
    emulator.attach(1, np.zeros(64, np.uint8))
    with pytest.raises(TwinmacError, match=message):
        mistake(emulator)


def test_the_report_is_the_cycle_models():
    case, emulator = random_case(TINY, 0), ModelledDevice(TINY)
    case.load(emulator)
    report = emulator.run(case.program, case.arguments, trace=True)
    assert report == predict(case.program, case.arguments, TINY, trace=True)
    assert report.cycles > 0
    assert len(report.spans) == len(case.program)


def test_ctrl_c_ends_an_instruction_that_would_take_days_and_the_next_run_works():
    case, emulator = random_case(TINY, 0), Emulator(TINY, threads=2)
    most = dict.fromkeys(("tokens", "heads", "length"), isa.MAX_COUNT)
    endless = Program(isa.encode(Opcode.CVO_REDUCE_MAX, **most), TINY.hash)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        emulator.run(endless)
    assert_same(case.run(emulator), case.run(Interpreter(TINY)))


def test_closing_ends_the_threads():
    before = set(threading.enumerate())
    emulator = Emulator(TINY, threads=3)
    emulator.run(Program(b"", TINY.hash))
    assert len(set(threading.enumerate()) - before) == 2
    emulator.close()
    assert set(threading.enumerate()) <= before


def test_a_warm_start_compiles_nothing_and_needs_no_numba():
    script = "import sys, twinmac; twinmac.matmul([[1]], [[1]]); print(*sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    script = f"from twinmac.host import native; native._compile = None; {script}"
    assert "numba" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
