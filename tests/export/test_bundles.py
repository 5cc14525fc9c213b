import gc
import re
import runpy
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from tests.icarus import run_testbench
from twinmac.cli.verilog import verilog
from twinmac.errors import TwinmacError
from twinmac.host.tools import run_tool

DOCS = Path(__file__).parents[2] / "docs"


def write(folder, arguments):
    app = typer.Typer()
    app.command()(verilog)
    words = [*arguments.split(), "-o", str(folder)]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        "dual-mac --weight-bits 5 --depth 100",
        "scaler",
        "scaler --live --low -128 --high 127",
        "gemm --width 2 --height 16",
        "gemv --cores 2 --lanes 16 --post-process",
        "npu --hardware tiny",
    ],
)
def test_a_bundle_passes_its_testbench_without_x_and_verilators_lint(tmp_path, arguments):
    folder = write(tmp_path / "with space", f"{arguments} --name mine")
    top = "mine_" + arguments.split()[0].replace("-", "_")
    assert "PASS" in run_tool("make", ["test", "lint"], folder / "tb")

    (source,) = (folder / f"{top}.f").read_text().split()
    design = (folder / source).read_text()
    assert source.startswith("rtl/")
    assert all(name.startswith(top) for name in re.findall(r"^module (\S+?)\(", design, re.M))
    assert all(re.search(r"\*/  // \w", line) for line in re.findall(r".*lint_off.*", design))
    clocks = re.findall(r"-period (\S+) \[get_ports (\w+)\]", (folder / f"{top}.xdc").read_text())
    assert clocks[0][0] == ("3.333" if top == "mine_npu" else "2.500")
    assert all(f"  input {port};" in design for _, port in clocks)


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("tb/dual_mac_sums.hex", r"\A\w", "5", r"sums\[0\] is"),
        ("primitives/DSP48E2.v", r"assign P = p", "assign P = 'bx", "sums is X"),
        ("tb/dual_mac_tb.v", r"accumulate_done\(.*?\)", "accumulate_done(1'b0)", "stuck after 0"),
    ],
)
def test_a_testbench_fails_on_a_wrong_unknown_or_missing_result(
    tmp_path, file, old, new, complaint
):
    path = write(tmp_path, "dual-mac --depth 4") / file
    path.write_text(re.sub(old, new, path.read_text()))
    with pytest.raises(TwinmacError, match=f"FAIL: {complaint}"):
        run_testbench(tmp_path)


def test_a_testbench_takes_its_primitives_from_the_library_it_is_given(tmp_path):
    folder, library = write(tmp_path / "bundle", "dual-mac --depth 4"), tmp_path / "a library"
    library.mkdir()
    (folder / "primitives").rename(library / "unisims")
    (library / "glbl.v").write_text('module glbl; initial $display("glbl ran"); endmodule\n')
    assert re.search("glbl ran.*PASS", run_tool("make", [f"UNISIM={library}"], folder / "tb"), re.S)


def test_a_testbench_replaces_its_own_waves_and_nobody_elses(tmp_path):
    folder = write(tmp_path, "dual-mac --depth 4") / "tb"
    for _ in range(2):
        assert "PASS" in run_tool("make", ["ARGS=+waves"], folder)
    (folder / "dual_mac.vcd").write_text("mine")
    with pytest.raises(TwinmacError, match=r"dual_mac\.vcd is in the way"):
        run_tool("make", ["ARGS=+waves"], folder)
    assert (folder / "dual_mac.vcd").read_text() == "mine"


def test_two_named_blocks_share_a_design(tmp_path):
    write(tmp_path, "dual-mac --name a --depth 4")
    write(tmp_path, "dual-mac --name b --weight-bits 8")
    assert list(run_testbench(tmp_path, "+stalls=0")) == ["inputs", "sums"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("dual-mac --weight-bits 8 --depth 4095", r"depth = 4095 .*nearest: 15\)"),
        ("scaler --s 0x40000", r"s = 262144 .*nearest: 131071\)"),
        ("scaler --live --s 3", "leave out --s"),
        ("gemm --width 33", r"nearest: 32\)"),
        ("gemm --height 8 --cascade 9", r"nearest: 8\)"),
        ("gemv --cores 5", r"nearest: 4\)"),
        ("npu --width 4", r"nearest: 8\)"),
        ("gemv --width 8", "--width is no parameter of gemv"),
        ("scaler --name x;y", "no Verilog name"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*created but never used")
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, arguments, cause):
    with pytest.raises(TwinmacError, match=cause):
        write(tmp_path / "bundle", arguments)
    assert not (tmp_path / "bundle").exists()
    gc.collect()  # so that Amaranth misses a refused block here, and not in a later test


@pytest.mark.parametrize("name", ["packing", "dual-mac", "scaler", "gemv"])
def test_a_data_sheets_picture_is_up_to_date(name):
    drawn = runpy.run_path(str(DOCS / "draw_blocks.py"))["PICTURES"][name]()
    assert (DOCS / "blocks" / f"{name}.svg").read_text(encoding="utf-8") == drawn, (
        "run docs/draw_blocks.py"
    )
