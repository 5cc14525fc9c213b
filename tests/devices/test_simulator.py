"""The driver and the simulator's own duties. tests/rtl/ checks the hardware itself."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests import bad_ddr
from twinmac.devices.driver import RESIDENT_PROGRAMS
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.errors import TwinmacError
from twinmac.export import npu
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import Opcode, encode
from twinmac.spec.program import DeviceFaultError, Program
from twinmac.spec.registers import address

TINY = PRESETS["tiny"]


def program(*instructions):
    return Program(b"".join(instructions), TINY.hash)


def load(**fields):
    return encode(Opcode.LOAD, **{"rows": 1, "lines": 8} | fields)


def store(**fields):
    usual = {"segment": 1, "planes": 1, "rows": 1, "row_bytes": 512, "wait_matrix": 1}
    return encode(Opcode.STORE, **usual | fields)


@pytest.fixture
def device():
    with closing(Simulator(TINY, Conditions(state_noise=True), watchdog_cycles=2000)) as device:
        device.attach(0, np.arange(2048, dtype=np.uint16).view(np.uint8))
        device.allocate(1, 4096)
        yield device


def test_arguments_left_out_are_zero(device):
    copy = program(load(argument_0=2), store())
    for arguments, first in (([0, 128], 64), ([], 0)):
        device.run(copy, arguments)
        assert device.read(1, 0, 2).view(np.uint16)[0] == first


def test_an_empty_program_runs(device):
    assert len(device.run(program(), trace=True).spans) == 0


def test_spans_follow_each_instruction_on_its_own_unit(device):
    add = encode(Opcode.CVO_ADD, tokens=1, heads=1, length=32_000, dest_reg=4000, wait_matrix=1)
    instructions = program(load(), add, store(), load(dest_reg=200, wait_vector=1))
    report = device.run(instructions, trace=True)
    first, vector, stored, last = report.spans
    assert [span.instruction for span in report.spans] == [0, 1, 2, 3]
    assert first.end_cycle <= stored.start_cycle < stored.end_cycle < vector.end_cycle
    assert vector.end_cycle <= last.start_cycle < last.end_cycle <= report.cycles
    active = vector.end_cycle - vector.start_cycle
    assert active == pytest.approx(report.counters["vector_active"], abs=2)
    assert device.run(instructions).spans is None


@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("segment = 16 cannot work", lambda device: device.allocate(16, 64)),
        ("multiple of 64", lambda device: device.allocate(2, 100)),
        ("allocate it first", lambda device: device.read(2, 0, 1)),
        ("outside segment 1", lambda device: device.read(1, -1, 1)),
        ("outside segment 1", lambda device: device.write(1, 4093, np.zeros(1, np.int32))),
        ("the most is 4,095", lambda device: device.run(program(load()), range(4096))),
        ("other hardware .00000007", lambda device: device.run(Program(load(), 7))),
        ("no program has 63 bytes", lambda device: device.run(program(load()[:63]))),
        ("closed", lambda device: (device.close(), device.run(program(load())))),
    ],
)
def test_a_mistake_is_named(device, cause, mistake):
    with pytest.raises(TwinmacError, match=cause):
        mistake(device)


def test_no_buffer_is_freed_while_ddr_owes_an_answer(device):
    bad_ddr.silence(device.harness, 100e-6, after_bursts=4)
    with pytest.raises(DeviceFaultError, match="watchdog"):
        device.run(program(load(), store()))
    with pytest.raises(TwinmacError, match="does not stop"):
        device.allocate(1, 64)
    device.harness.wait(100e-6)  # the late write would now be outside the buffers
    device.allocate(1, 512)
    device.run(program(load(), store()))
    assert np.array_equal(device.read(1, 0, 512), device.read(0, 0, 512))


def test_programs_that_alternate_are_uploaded_once_and_few_are_kept(device, monkeypatch):
    buffers, allocate = [], device.harness.allocate
    monkeypatch.setattr(
        device.harness, "allocate", lambda size: buffers.append(size) or allocate(size)
    )
    first, second = program(load()), program(load(), store())
    for each in (first, second) * 3:
        device.run(each)
    assert len(buffers) == 2
    for each in [*(program(load()) for _ in range(RESIDENT_PROGRAMS)), first]:
        device.run(each)
    assert len(buffers) == 2 + RESIDENT_PROGRAMS + 1


def test_ctrl_c_ends_a_long_run_at_once(device):
    endless = program(load(), store(planes=65_535, rows=65_535))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    started = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        device.run(endless)
    assert time.process_time() - started < 0.5
    assert device.harness.read_register(address("status")) == 0


def test_a_warm_start_needs_neither_amaranth_nor_verilator(device):
    script = (
        "import sys; from twinmac.devices.simulator import Simulator;"
        "from twinmac.spec.config import PRESETS; Simulator(PRESETS['tiny']).close();"
        "assert 'amaranth' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PATH": ""}, check=True)


def test_without_verilator_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINMAC_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TwinmacError, match="apt-get install verilator"):
        Simulator(TINY)
    assert not list((tmp_path / "simulators").iterdir())


def test_the_cache_key_covers_every_module_that_makes_the_verilog():
    script = (
        "import sys, twinmac.export.verilog, twinmac.rtl.npu;"
        "[print(m.__file__) for n, m in sys.modules.items() if n.startswith('twinmac.')]"
    )
    used = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    package = Path(npu.__file__).parents[1]
    hashed = {str(path) for pattern in npu._SOURCES for path in package.glob(pattern)}
    assert {path for path in used if not path.endswith(("__init__.py", "errors.py"))} <= hashed
