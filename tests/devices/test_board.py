"""The board's transport, on device files that the simulator stands behind."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest

from tests.devices.kria import Kria, describe_pool, describe_uio, put
from tests.random_programs import assert_same, random_case
from twinmac.compiler.memory.ddr import SEGMENT_BYTES
from twinmac.devices.board import Board, memory
from twinmac.devices.emulator import Emulator
from twinmac.errors import TwinmacError
from twinmac.spec.board import LOW_POOL, POOLS
from twinmac.spec.config import PRESETS
from twinmac.spec.isa import Opcode, encode
from twinmac.spec.program import Program
from twinmac.spec.registers import MAGIC, WINDOW_BYTES, address

TINY = PRESETS["tiny"]
MIB = 1 << 20


@pytest.fixture
def kria(tmp_path, monkeypatch):
    return Kria(tmp_path, monkeypatch, TINY)


def opened(kria, **options):
    return closing(Board(TINY, root=kria.root, **options))


def copy(planes=1):
    """Copies 4 KiB from segment 0 to segment 1, `planes` times."""
    code = encode(Opcode.LOAD, rows=1, lines=64)
    code += encode(Opcode.STORE, segment=1, planes=planes, rows=1, row_bytes=4096, wait_matrix=1)
    return Program(code, TINY.hash)


def prepare_copy(board):
    source = np.random.default_rng(0).integers(1, 256, 4096, np.uint8)
    board.attach(0, source)
    board.allocate(1, 4096)
    return source


def test_random_programs_leave_the_emulators_bits(kria):
    with opened(kria) as board:
        for seed in range(3):
            case = random_case(TINY, seed)
            assert_same(case.run(board), case.run(Emulator(TINY)))
        assert board.run(case.program, case.arguments).source == "board"


def test_buffers_in_both_pools_start_as_zeros_and_are_reused(kria):
    with opened(kria) as board:
        for _ in range(3):
            for segment in (0, 1):
                board.allocate(segment, 3 * MIB)
                assert not board.read(segment, 0, 3 * MIB).any()
                board.write(segment, 0, np.full(4096, 1 + segment, np.uint8))
        board.run(copy())
        assert set(board.read(1, 0, 4096)) == {1}


def test_a_write_to_part_of_a_cache_line_keeps_what_the_device_wrote(kria):
    with opened(kria) as board:
        expected = prepare_copy(board)
        board.run(copy())
        expected[70:74] = 0
        board.write(1, 70, np.zeros(4, np.uint8))
        assert np.array_equal(board.read(1, 0, 4096), expected)


def test_the_two_pools_hold_two_and_a_half_gigabytes_of_segments(tmp_path, monkeypatch):
    for pool in POOLS:
        describe_pool(tmp_path, pool, pool.size_bytes)
    # Sparse files, and no zeroing: this is about where the buffers go.
    monkeypatch.setattr(memory._Pool, "fresh", lambda *_: np.empty(0))
    with ExitStack() as resources:
        pools = memory.DmaMemory(tmp_path, resources)
        buffers = [pools.allocate(size) for size in [SEGMENT_BYTES] * 9 + [90 * MIB, 120 * MIB]]
    assert sum(buffer.size_bytes for buffer in buffers) > 2.6e9
    assert {buffer.address >> 32 for buffer in buffers} == {0, 8}


def test_too_little_memory_says_how_much_there_is_and_how_to_get_more(tmp_path, monkeypatch):
    with opened(Kria(tmp_path, monkeypatch, TINY, pool_bytes=[4 * MIB])) as board:
        board.allocate(0, MIB)
        with pytest.raises(TwinmacError, match=r"needs 3.5 MiB.*has 3.0 MiB.*install.sh --large"):
            board.allocate(1, 7 * MIB // 2)


def test_the_clocks_are_the_bitstreams_and_are_measured(tmp_path, monkeypatch):
    kria = Kria(tmp_path, monkeypatch, TINY, core_mhz=300)
    with opened(kria) as board:
        assert (board.hardware.clocks.core_mhz, board.hardware.hash) == (300, TINY.hash)
    kria.real_mhz["core"] = 100
    with pytest.raises(TwinmacError, match="core clock runs at 100 MHz, but was built for 300"):
        Board(TINY, root=tmp_path)


@pytest.mark.parametrize(
    ("cause", "missing"),
    [
        ("found no twinmac device.*xmutil loadapp", "sys/class/uio/uio4"),
        ("modprobe u-dma-buf", "sys/class/u-dma-buf"),
        ("too little contiguous memory", "sys/class/u-dma-buf/*"),
        ("overlay has no twinmac,core-hz", "sys/class/uio/uio4/device"),
        ("cannot open .*uio4", "dev"),
    ],
)
def test_what_is_missing_is_named(kria, cause, missing):
    for folder in list(kria.root.glob(missing)):
        shutil.rmtree(folder)
    with pytest.raises(TwinmacError, match=cause):
        Board(TINY, root=kria.root)


def test_no_permission_names_the_group(kria, monkeypatch):
    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch, pytest.raises(TwinmacError, match=r"adduser \S+ twinmac"):
        patch.setattr(os, "open", refuse)  # root, as in CI, is never refused
        Board(TINY, root=kria.root)


@pytest.mark.parametrize(
    ("cause", "identity"),
    [
        ("not twinmac's .*0x12345678", (0x12345678, 0)),
        (f"is for hardware 0000abcd, not {TINY.hash:08x}", (MAGIC, 0xABCD)),
        ("core clock runs at 0 MHz", (MAGIC, TINY.hash)),
    ],
)
def test_a_wrong_bitstream_in_mapped_registers_is_refused_untouched(tmp_path, cause, identity):
    window = np.array(identity, np.uint32).tobytes().ljust(WINDOW_BYTES, b"\0")
    device = put(describe_uio(tmp_path), window)
    describe_pool(tmp_path, LOW_POOL, MIB)
    for _ in range(2):  # a refusal leaves the device free
        with pytest.raises(TwinmacError, match=cause):
            Board(TINY, root=tmp_path)
    assert device.read_bytes() == window


def test_a_second_process_cannot_take_the_board(kria):
    script = (
        "import pathlib, sys; from twinmac.devices.board import Board;"
        "from twinmac.spec.config import Hardware;"
        "Board(Hardware(), root=pathlib.Path(sys.argv[1]))"
    )
    with opened(kria):
        other = subprocess.run([sys.executable, "-c", script, kria.root], capture_output=True)
    assert b"the board is in use" in other.stderr
    Board(TINY, root=kria.root).close()


@pytest.mark.parametrize("ending", [TwinmacError, KeyboardInterrupt])
def test_a_timeout_or_ctrl_c_stops_the_dma_and_the_next_run_works(kria, ending):
    def press_ctrl_c():
        kria.after_wait = lambda: None
        raise KeyboardInterrupt

    with opened(kria, timeout_s=0.01) as board:
        source = prepare_copy(board)
        kria.seconds_per_wait = 1e-5
        if ending is KeyboardInterrupt:
            kria.after_wait = press_ctrl_c
        with pytest.raises(ending):
            board.run(copy(planes=60_000))
        assert kria.harness.read_register(address("status")) == 0

        board.allocate(1, 4096)
        kria.harness.wait(1e-5)
        assert not board.read(1, 0, 4096).any()
        board.run(copy())
        assert np.array_equal(board.read(1, 0, 4096), source)


def test_an_interrupt_that_never_comes_is_named(kria):
    kria.interrupt_wired = False
    with opened(kria, timeout_s=0.01) as board, pytest.raises(TwinmacError, match="never came"):
        prepare_copy(board)
        board.run(copy())


def test_a_run_that_a_killed_process_left_is_stopped(kria):
    with opened(kria) as board:
        prepare_copy(board)
        board._select(copy(planes=60_000))
    kria.harness.write_register(address("control"), 1)
    assert kria.harness.read_register(address("status")) == 1
    with opened(kria):
        assert kria.harness.read_register(address("status")) == 0
