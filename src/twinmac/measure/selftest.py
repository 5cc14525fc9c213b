"""An owner's first report: each unit against the emulator, and what DDR delivers."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle, product

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.assembler import Assembler
from twinmac.devices.backends import ModelledDevice
from twinmac.devices.device import Device
from twinmac.spec import isa
from twinmac.spec.isa import MatmulFlags, Opcode, Operand, Output, Role, VectorFlags
from twinmac.spec.layout import LINE_BYTES, WORD_BYTES
from twinmac.spec.numbers import to_bf16
from twinmac.spec.program import DeviceFaultError, Program, Report
from twinmac.spec.weights import INT4, WEIGHT_FORMATS

_SOURCE, _TARGET = 0, 1
_SEGMENT_BYTES = 2 << 20
_OPERAND_WORDS = 2048
"""The start of L2 holds operands, and results follow."""


@dataclass(frozen=True)
class Check:
    unit: str
    failure: str | None
    """What went wrong, or `None` if every byte was the emulator's."""


@dataclass(frozen=True)
class SelfTest:
    checks: tuple[Check, ...]
    gb_per_s: dict[str, float]
    """By kind of transfer, from the device's own counters. Empty if a check failed."""

    @property
    def passed(self) -> bool:
        return not any(check.failure for check in self.checks)


class _Script:
    """Builds a program that leaves each of its results in the target segment."""

    def __init__(self, device: Device) -> None:
        self.hardware = device.hardware
        sizes = {_SOURCE: _SEGMENT_BYTES, _TARGET: _SEGMENT_BYTES}
        self.assembler = Assembler(device.hardware, segment_bytes=sizes)
        self.emit = self.assembler.emit
        self._stored_bytes = 0

    def load(self, words: int) -> None:
        self.emit(Opcode.LOAD, segment=_SOURCE, rows=2, lines=words // 4,
                  ddr_pitch_lines=words // 4, dest_pitch=words // 2)  # fmt: skip

    def store(self, src_reg: int, words: int) -> None:
        self.emit(Opcode.STORE, segment=_TARGET, ddr_offset=self._stored_bytes, src_reg=src_reg,
                  planes=1, rows=words, row_bytes=WORD_BYTES, src_pitch=1,
                  ddr_pitch_bytes=WORD_BYTES)  # fmt: skip
        self._stored_bytes += words * WORD_BYTES


def _memory(script: _Script) -> None:
    script.load(script.hardware.memory.l2_words)
    script.store(0, script.hardware.memory.l2_words)


def _matmuls(opcode: Opcode, script: _Script) -> None:
    script.load(_OPERAND_WORDS)
    cores, rows = script.hardware.gemv.cores, script.hardware.max_rows(opcode)
    scaled = MatmulFlags.w_scale | MatmulFlags.a_scale | MatmulFlags.bias
    for index, (weights, output) in enumerate(zip(WEIGHT_FORMATS, cycle(Output))):
        words = isa.BLOCK_WORDS[output]
        script.emit(
            opcode,
            flags=0 if output == Output.RAW else scaled,
            segment=_SOURCE,
            weights=weights.code,
            output=output,
            rows=rows,
            blocks=1,
            groups=3,
            group_stride_lines=weights.lines,
            src_pitch=3,
            dest_reg=_OPERAND_WORDS,
            dest_pitch=words,
            w_scale_reg=1000,
            bias_reg=1100,
            a_scale_reg=1200,
            parallel_lane=cores + index % 2 * isa.HEAD_PARALLEL,
            requant_shift=-6 % 256,
            requant_s=1 << 12,
            requant_r=1 << 14,
        )
        script.store(_OPERAND_WORDS, rows * words)


def _vectors(script: _Script) -> None:
    script.load(_OPERAND_WORDS)
    tokens, pitch = 4, 8
    results, row_results = _OPERAND_WORDS, _OPERAND_WORDS + tokens * pitch
    script.emit(Opcode.LOAD, segment=_SOURCE, rows=1, lines=tokens * pitch, dest_reg=results)
    for (opcode, operation), causal in product(isa.VECTOR_OPS.items(), (0, VectorFlags.causal)):
        is_matrix = operation.role in (Role.ADD, Role.MULTIPLY)
        script.emit(
            opcode,
            flags=VectorFlags.row_result | causal,
            operand=Operand.MATRIX if is_matrix else Operand.IMMEDIATE,
            tokens=tokens,
            heads=1,
            length=120,
            visible=70,
            src_pitch=pitch,
            b_reg=1001,
            b_pitch=pitch,
            dest_reg=results,
            dest_pitch=pitch,
            row_reg=row_results,
            row_pitch=1,
            immediate=int(to_bf16(8)),
            row_factor=int(to_bf16(0.3)),
        )
        script.store(results, tokens * (pitch + 1))


def _stream_weights(script: _Script) -> None:
    blocks, groups = 16, 64
    script.emit(
        Opcode.GEMV,
        segment=_SOURCE,
        rows=1,
        blocks=blocks,
        groups=groups,
        block_stride_lines=groups * INT4.lines,
        group_stride_lines=INT4.lines,
        dest_reg=_OPERAND_WORDS,
        parallel_lane=script.hardware.gemv.cores,
    )


def _store_run(script: _Script) -> None:
    row_bytes = 1024 * LINE_BYTES
    script.emit(Opcode.STORE, segment=_TARGET, planes=1, rows=2, row_bytes=row_bytes,
                ddr_pitch_bytes=row_bytes)  # fmt: skip


_UNITS: dict[str, Callable[[_Script], None]] = {
    "DMA and L2": _memory,
    "GEMM": partial(_matmuls, Opcode.GEMM),
    "GEMV": partial(_matmuls, Opcode.GEMV),
    "SFU": _vectors,
}
_TRANSFERS = {"weight stream": _stream_weights, "store": _store_run}


def selftest(device: Device) -> SelfTest:
    """Test a device. It takes over segments 0 and 1."""
    # BF16 values of ordinary size, whose bytes also serve as integers.
    source = to_bf16(np.random.default_rng(0).normal(size=_SEGMENT_BYTES // 2)).view(np.uint8)
    with closing(ModelledDevice(device.hardware)) as emulator:
        for each in (device, emulator):
            each.attach(_SOURCE, source)
        checks = tuple(
            Check(unit, _compare(device, emulator, _program(device, write)))
            for unit, write in _UNITS.items()
        )
    result = SelfTest(checks, {})
    if result.passed:
        for name, write in _TRANSFERS.items():
            result.gb_per_s[name] = _gb_per_s(device, device.run(_program(device, write)))
    return result


def _program(device: Device, write: Callable[[_Script], None]) -> Program:
    script = _Script(device)
    write(script)
    return script.assembler.routine().program


def _results(device: Device, program: Program) -> NDArray[np.uint8]:
    device.allocate(_TARGET, _SEGMENT_BYTES)
    device.run(program)
    return device.read(_TARGET, 0, _SEGMENT_BYTES)


def _compare(device: Device, emulator: Device, program: Program) -> str | None:
    expected = _results(emulator, program)
    try:
        wrong = np.flatnonzero(_results(device, program) != expected)
    except DeviceFaultError as fault:
        return str(fault)
    return f"{wrong.size} bytes differ, the first at offset {wrong[0]}" if wrong.size else None


def _gb_per_s(device: Device, report: Report) -> float:
    return report.ddr_bytes / report.cycles * device.hardware.clocks.core_mhz / 1000
