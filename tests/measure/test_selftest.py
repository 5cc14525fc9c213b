from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from tests.compiler.shapes import smollm2_135m
from tests.devices.kria import Kria, put
from twinmac.cli import main
from twinmac.compiler.batches import checking_batch
from twinmac.compiler.model import CompiledModel
from twinmac.devices.backends import ModelledDevice
from twinmac.devices.board import Board
from twinmac.devices.dealing import Dealing
from twinmac.devices.simulator import Conditions, Simulator
from twinmac.measure import report
from twinmac.measure.selftest import selftest
from twinmac.perf.cycles import predict
from twinmac.spec.config import PRESETS, Clocks, DdrProfile
from twinmac.spec.hardware_file import load_hardware
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.isa import Opcode
from twinmac.spec.program import DeviceFaultError, Fault
from twinmac.spec.registers import address

KV260, TINY = PRESETS["kv260"], PRESETS["tiny"]


def test_the_rtl_passes_and_its_bandwidth_is_within_the_profile():
    with closing(Simulator(TINY, Conditions(state_noise=True))) as device:
        result = selftest(device)
    assert [check.failure for check in result.checks] == [None] * 5
    assert 4 < result.gb_per_s["weight stream"] < 13.33
    assert 3 < result.gb_per_s["store"] < 3.96


@pytest.mark.parametrize(
    ("opcode", "unit", "cause"),
    [(Opcode.GEMV, "GEMV", "1 bytes differ"), (Opcode.CVO_GELU, "SFU", "instruction 5")],
)
def test_a_broken_unit_is_named(opcode, unit, cause):
    class Broken(ModelledDevice):
        def run(self, program, arguments=(), *, trace=False):
            report = super().run(program, arguments)
            if opcode in program.code[::INSTRUCTION_BYTES]:
                if unit == "SFU":
                    raise DeviceFaultError(Fault.STALL, 5)
                self.write(1, 9, self.read(1, 9, 1) ^ 1)
            return report

    result = selftest(Broken(TINY))
    failures = {check.unit: check.failure for check in result.checks if check.failure}
    assert not result.passed and list(failures) == [unit] and cause in failures[unit]


def twinmac(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["selftest", *map(str, arguments)])
    return ended.value.code, capsys.readouterr()


def test_a_board_keeps_its_best_dealing_and_reports_hardware_that_predicts_it(
    tmp_path, monkeypatch, capsys
):
    """Its DDR is slower than the profile, and so is its core."""
    real = replace(KV260, clocks=Clocks(280), ddr=DdrProfile((3.0, 6.0, 8.5, 10.0)))
    kria = Kria(tmp_path / "root", monkeypatch, real, core_mhz=280)
    put(kria.root / "proc/cmdline", "root=UUID=private cma=1000M")
    put(kria.root / "sys/firmware/devicetree/base/model", b"KV260\n[gemm]\x7f\0")
    monkeypatch.setattr(report, "ROOT", kria.root)
    monkeypatch.setattr("twinmac.devices.board.Board", partial(Board, root=kria.root))
    monkeypatch.setattr("twinmac.measure.selftest._SWEEP_RUNS", 1)
    sweep = Dealing(4, 511), Dealing(64, 128), Dealing(128, 8)
    monkeypatch.setattr("twinmac.measure.selftest.SWEEP", sweep)
    code, printed = twinmac(capsys, "--report", tmp_path / "board.toml")
    assert code == 0, printed.err

    text = (tmp_path / "board.toml").read_text()
    assert "stripes of 64 lines, lead 128, kept" in text
    assert "cma=1000M" in text and "private" not in text and "KV260" in text
    with closing(Board(KV260, root=kria.root)) as board:
        registers = [
            kria.harness.read_register(address(it)) for it in ("stripe_shift", "lead_lines")
        ]
        assert registers == [6, 128]
        model = CompiledModel(smollm2_135m(1, 1024), board.hardware, 256)
        for segment in model.ddr.segments:
            board.allocate(segment.number, segment.size_bytes)
        run = model.prepare(checking_batch(100, 1))
        measured = load_hardware(tmp_path / "board.toml")
        assert measured.clocks == real.clocks and measured.hash == KV260.hash
        assert predict(*run, measured).cycles == pytest.approx(board.run(*run).cycles, rel=0.05)


def test_a_board_that_cannot_be_opened_still_gets_its_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr("twinmac.devices.board.Board", partial(Board, root=tmp_path))
    for _ in range(2):
        code, printed = twinmac(capsys, "--report", tmp_path / "board.toml")
        assert code == 1 and "found no twinmac device" in printed.err
    assert "# failure: found no twinmac device" in (tmp_path / "board.toml").read_text()
    assert load_hardware(tmp_path / "board.toml") == KV260

    (tmp_path / "notes.txt").write_text("mine")
    assert "in the way" in twinmac(capsys, "--report", tmp_path / "notes.txt")[1].err
    assert (tmp_path / "notes.txt").read_text() == "mine"
