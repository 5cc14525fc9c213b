# amaranth: UnusedElaboratable=no
"""Our models of AMD's primitives stop a simulation that leaves the modes they know."""

import re

import pytest
from amaranth import ClockSignal, Instance, Module, Signal, signed

from twinmac.errors import TwinmacError
from twinmac.export.verilog import write_design
from twinmac.host.tools import run_tool
from twinmac.rtl.primitives.dsp import Multiplier
from twinmac.rtl.primitives.ram import BlockRam, UltraRam

BENCH = """module bench;
    reg clk = 0;
    always #1 clk = !clk;
    dut dut (.clk(clk));
    initial #20 $finish;
endmodule
"""
CHANGES = {
    "DSP48E2": ["OPMODE(9'h045)", "ALUMODE(4'h3)", "INMODE(5'h04)", "RSTP(1'h1)", "MREG(0)"],
    "RAMB36E2": ["READ_WIDTH_A(36)", "WEBWE(8'h0f)", "REGCEB(1'h0)", "SLEEP(1'h1)"],
    "URAM288_BASE": ['OREG_A("FALSE")', "RDB_WR_A(1'h1)", "BWE_B(9'h001)"],
    "BUFGCE": ["CE(late)"],
}


def clock_gate():
    m, gated = Module(), Signal()
    m.submodules.gate = Instance("BUFGCE", i_I=ClockSignal(), i_CE=1, o_O=gated)
    return m, [gated]


DESIGNS = {
    "DSP48E2": lambda: (Multiplier(8, 8), None),
    "RAMB36E2": lambda: (BlockRam(72, 512), None),
    "URAM288_BASE": lambda: (UltraRam(72, 4096), None),
    "BUFGCE": clock_gate,
}


@pytest.mark.parametrize("primitive", CHANGES)
def test_a_model_refuses_what_it_does_not_model(tmp_path, primitive):
    design, ports = DESIGNS[primitive]()
    write_design(design, "dut", tmp_path, ports)
    late = "reg late = 0; always @(negedge clk) late <= !late;\n"
    verilog = (
        (tmp_path / "rtl" / "dut.v").read_text().replace(f"    {primitive} ", f"{late}{primitive} ")
    )

    def simulate(text):
        (tmp_path / "all.v").write_text(BENCH + text)
        run_tool(
            "iverilog",
            ["-g2012", "-o", "all.vvp", "all.v", "-y", "primitives", "-y", "rtl"],
            tmp_path,
        )
        run_tool("vvp", ["-n", "all.vvp"], tmp_path)

    simulate(verilog)
    for change in CHANGES[primitive]:
        with pytest.raises(TwinmacError, match=f"{primitive}: .*modelled"):
            simulate(re.sub(rf"\.{change.split('(')[0]}\(.*\)", f".{change}", verilog))


def test_a_product_too_wide_for_one_dsp_is_refused():
    with pytest.raises(TwinmacError, match="at most 27 × 18"):
        Multiplier(signed(27), 18)
