"""Runs the exported testbenches."""

import re
from pathlib import Path
from typing import NamedTuple

import pyslang

from twinmac.export.verilog import write_design
from twinmac.host.tools import run_tool


class Transfers(NamedTuple):
    """A stream's transfers, and the clocks of the first and the last."""

    count: int
    first: int
    last: int

    @property
    def clocks(self):
        return self.last - self.first + 1


def run_testbench(folder: Path, *options):
    """The transfers of each stream. A testbench that fails raises `TwinmacError`."""
    sources = sorted(path.relative_to(folder) for path in folder.glob("*/*.v"))
    run_tool("iverilog", ["-g2012", "-o", "test.vvp", *sources], folder)
    printed = run_tool("vvp", ["-n", "test.vvp", *options], folder)
    assert "PASS" in printed
    streams = re.findall(r"^(\w+): (\d+) in clocks (\d+) to (\d+)$", printed, re.M)
    return {name: Transfers(*map(int, numbers)) for name, *numbers in streams}


class Design:
    """A block, exported once for any number of tests."""

    def __init__(self, block, folder: Path):
        write_design(block, "dut", folder)
        self.folder = folder

    def run(self, test, stalls=20):
        test.write("dut", self.folder / "tb")
        return run_testbench(self.folder, f"+stalls={stalls}")

    def module(self, name):
        return (self.folder / "rtl" / f"{name}.v").read_text(encoding="utf-8")

    def primitives(self, kind, within="dut"):
        """The parameters and connections of each instance, however often its module is used."""
        found = []
        for name, pins in re.findall(
            r"^    (\w+) (?:#|\w+ )\(\n(.*?)^    \);", self.module(within), re.M | re.S
        ):
            if name == kind:
                found.append(dict(re.findall(r"^ {8}\.(\w+)\((.*?)\),?$", pins, re.M | re.S)))
            elif name.startswith("dut_"):
                found += self.primitives(kind, name)
        return found


def slang_errors(paths):
    """What slang, which is strict about the standard, says of a design."""
    compilation = pyslang.ast.Compilation()
    for path in paths:
        compilation.addSyntaxTree(pyslang.syntax.SyntaxTree.fromFile(str(path)))
    errors = [it for it in compilation.getAllDiagnostics() if it.isError()]
    return pyslang.DiagnosticEngine.reportAll(compilation.sourceManager, errors[:5])
