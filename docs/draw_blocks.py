"""Draws the data sheets' pictures: timing diagrams from Icarus, and the DSP packing.

python docs/draw_blocks.py [NAME ...]
"""

import itertools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from twinmac.export.bundles.bundle import write_bundle
from twinmac.export.bundles.dual_mac import Inputs, dual_mac_test
from twinmac.export.bundles.engine import EngineConfig, engine_test
from twinmac.export.bundles.matmul import Matmul
from twinmac.export.bundles.scaler import scaler_test
from twinmac.export.bundles.testbench import StreamTest
from twinmac.host.tools import run_tool
from twinmac.rtl.blocks.dual_mac import DualMac, DualMacConfig, Packing
from twinmac.rtl.blocks.scaler import Scaler, ScalerConfig
from twinmac.rtl.primitives.dsp import B_BITS, P_BITS
from twinmac.rtl.standalone import AxiStreamEngine
from twinmac.spec.config import GemmConfig, GemvConfig

WIDTH, MARGIN, ROW, HEIGHT = 900, 150, 32, 20
BLUE, ORANGE, GREY = "#cfe2f7", "#fbdcb4", "#eeeeee"

Ports = dict[str, str]
"""The bits of each port, just before a rising edge."""
Trace = Sequence[bool] | Sequence[str | None]
"""For each clock a level, or a bus's value if it has one."""


def simulate(block: Any, test: StreamTest) -> list[Ports]:
    """Every clock after reset, with nothing stalled."""
    with TemporaryDirectory() as scratch:
        write_bundle(block, "dut", Path(scratch), "", test)
        run_tool("make", ["ARGS=+waves +stalls=0"], Path(scratch, "tb"))
        waves = Path(scratch, "tb", "dut.vcd").read_text(encoding="utf-8")
    codes = {name: code for code, name in re.findall(r"\$var \w+ \d+ (\S+) (\S+)", waves)}
    clocks, now = [], {}
    for moment in re.split(r"^#\d+$", waves, flags=re.M)[1:]:
        changes = {code: bits for bits, code in re.findall(r"^b(\w+) (\S+)$", moment, re.M)}
        changes |= {code: bit for bit, code in re.findall(r"^([01xz])(\S+)$", moment, re.M)}
        if changes.get(codes[test.clock]) == "1":
            clocks.append({name: now[code] for name, code in codes.items()})
        now |= changes
    return [ports for ports in clocks if ports[test.reset] != clocks[0][test.reset]]


def levels(clocks: list[Ports], *ports: str) -> Trace:
    """High where all of `ports` are."""
    return [all(now[port] == "1" for port in ports) for now in clocks]


def numbers(clocks: list[Ports], port: str, valid: str, sign_bit: int | None) -> Trace:
    def number(bits: str) -> str:
        value = int(bits, 2)
        return str(value if sign_bit is None else value - (value >> sign_bit << sign_bit + 1))

    return [number(now[port]) if now[valid] == "1" else None for now in clocks]


def text(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, colour: str, label: str) -> list[str]:
    size = f'x="{x:.1f}" y="{y}" width="{width:.1f}" height="{HEIGHT}"'
    return [f'<rect {size} fill="{colour}" stroke="#333"/>', text(x + width / 2, y + 14, label)]


def svg(rows: float, parts: list[str]) -> str:
    size = f'width="{WIDTH}" height="{rows * ROW:.0f}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def timing_diagram(traces: dict[str, Trace]) -> str:
    clocks = 2 + max(i for trace in traces.values() for i, value in enumerate(trace) if value)
    pitch, bottom = (WIDTH - MARGIN - 10) / clocks, (len(traces) + 1) * ROW
    parts = [text(MARGIN - 10, 20, "clock", "end")]
    for clock in range(0, clocks, 1 if clocks < 30 else 16):
        x = MARGIN + clock * pitch
        parts += [f'<path d="M{x:.1f} 26V{bottom}" stroke="#ddd"/>', text(x + pitch / 2, 20, clock)]
    for row, (name, trace) in enumerate(traces.items(), 1):
        y, line = row * ROW, ""
        parts.append(text(MARGIN - 10, y + 14, name, "end"))
        for value, run in itertools.groupby(enumerate(trace[:clocks]), key=lambda each: each[1]):
            edges = [MARGIN + clock * pitch for clock, _ in run]
            if isinstance(value, str):
                parts += [part for x in edges for part in box(x, y, pitch, BLUE, value)]
            elif value is not None:
                line += f"L{edges[0]:.1f} {y + HEIGHT * (not value)}H{edges[-1] + pitch:.1f}"
        if line:
            parts.append(f'<path d="M{line[1:]}" fill="none" stroke="#1f5fa8" stroke-width="1.5"/>')
    return svg(len(traces) + 1.2, parts)


def dual_mac() -> str:
    config = DualMacConfig()
    inputs = [
        Inputs(3, -2, 10),
        Inputs(-8, 7, -5),
        Inputs(enable=0),
        Inputs(1, -4, 100, accumulate_done=1),
        Inputs(-8, -8, -128, accumulate_done=1),
        Inputs(5, 5, 5),
        Inputs(enable=0, flush=1),
        Inputs(2, -3, 7, accumulate_done=1),
    ]
    clocks = simulate(DualMac(config), dual_mac_test(config, inputs))[1:]
    operands = {"w_hi": config.weight_bits, "w_lo": config.weight_bits}
    operands["activation"] = config.activation_bits
    sums = {"sum_hi": config.high_bits, "sum_lo": config.low_bits}
    return timing_diagram(
        {port: numbers(clocks, port, "enable", bits - 1) for port, bits in operands.items()}
        | {port: levels(clocks, port) for port in ("enable", "flush", "accumulate_done", "valid")}
        | {port: numbers(clocks, port, "valid", bits - 1) for port, bits in sums.items()}
    )


def scaler() -> str:
    config = ScalerConfig()
    test = scaler_test(config, [(x,) for x in (-1, 1, 100, 2048, 4104, 4105)])
    clocks = simulate(Scaler(config), test)[1:]
    return timing_diagram(
        {
            "valid_in": levels(clocks, "valid_in"),
            "data_in": numbers(clocks, "data_in", "valid_in", config.input_bits - 1),
            "valid_out": levels(clocks, "valid_out"),
            "data_out": numbers(clocks, "data_out", "valid_out", None),
        }
    )


def engine(config: EngineConfig, matmul: Matmul) -> str:
    """Each stream is drawn high in the clocks in which it transfers."""
    block = AxiStreamEngine(config)
    clocks = simulate(block, engine_test(config, [matmul]))[1:]
    traces = {s: levels(clocks, f"{s}_tvalid", f"{s}_tready") for s in block.streams}
    traces["tlast"] = levels(clocks, "m_axis_results_tvalid", "m_axis_results_tlast")
    return timing_diagram({name.split("_")[-1]: trace for name, trace in traces.items()})


def packing() -> str:
    lanes = Packing()
    weight, activation = lanes.weight_bits, lanes.activation_bits
    rows = {
        "A": [
            (weight, ORANGE, "w_lo+8"),
            (lanes.low_bits - weight, GREY, "zeros"),
            (weight, BLUE, "w_hi"),
        ],
        "× B": [(activation, "white", "a"), (B_BITS - activation, GREY, "sign")],
        "+ C": [(P_BITS, "white", "−8 · Σ a")],
        "= P": [
            (lanes.low_bits, ORANGE, "sum_lo = Σ w_lo · a"),
            (lanes.high_bits, BLUE, f"sum_hi − P[{lanes.low_bits - 1}]"),
        ],
    }
    pitch, parts = (WIDTH - 80) / P_BITS, []
    for row, (name, fields) in enumerate(rows.items()):
        y, low = (1.5 * row + 0.8) * ROW, 0
        parts.append(text(50, y + 14, name, "end"))
        for bits, colour, label in fields:
            x = WIDTH - 20 - (low + bits) * pitch
            parts += box(x, y, bits * pitch, colour, label)
            parts += [text(x + 2, y - 4, low + bits - 1, "start")]
            parts += [text(x + bits * pitch - 2, y - 4, low, "end")]
            low += bits
    return svg(1.5 * len(rows) + 0.4, parts)


PICTURES: dict[str, Callable[[], str]] = {
    "packing": packing,
    "dual-mac": dual_mac,
    "scaler": scaler,
    "gemm": lambda: engine(GemmConfig(), Matmul.random(0, rows=12, blocks=1, groups=4)),
    "gemv": lambda: engine(GemvConfig(), Matmul.random(0, rows=1, blocks=2, groups=5)),
}

if __name__ == "__main__":
    for picture in sys.argv[1:] or PICTURES:
        path = Path(__file__).with_name("blocks") / f"{picture}.svg"
        path.write_text(PICTURES[picture](), encoding="utf-8")
