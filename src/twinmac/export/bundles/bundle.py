"""What every bundle holds beside its design."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from jinja2 import Environment, PackageLoader, StrictUndefined

from twinmac.export import OUTPUTS_SCRIPT
from twinmac.export.verilog import write_design
from twinmac.spec.config import LOGIC_MHZ

_WAIVERS = {
    "DECLFILENAME": "one file holds all the modules of a block",
    "UNUSEDSIGNAL": "each operator has a wire of its full width, whose top bits may go unread",
    "WIDTH": "Amaranth has sized each operator, and leaves extending its operands to Verilog",
    "CASEINCOMPLETE": "a default is assigned before each case statement",
    "CASEOVERLAP": "an if/else chain is written as a casez whose first match wins",
    "LITENDIAN": "a signal of no bits is declared [-1:0], and is never read",
    "UNSIGNED": "a generated comparison may have zero for its limit; synthesis folds it",
    "CMPCONST": "or the greatest value of its operand",
    "VARHIDDEN": "a signal may share its module instance's name; nothing is named hierarchically",
}

_TEMPLATES = Environment(
    loader=PackageLoader("twinmac.export.bundles"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


class Testbench(Protocol):
    def write(self, top: str, folder: Path) -> None: ...


def render(template: str, path: Path, **values: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_TEMPLATES.get_template(f"{template}.j2").render(values), encoding="utf-8")


def top_name(block: str, name: str) -> str:
    return f"{name}_{block}" if name else block


def bundle_files(top: str) -> list[str]:
    """The files that every bundle has."""
    tests = ("Makefile", OUTPUTS_SCRIPT.name, f"{top}_tb.v")
    return [f"rtl/{top}.v", f"{top}.xdc", f"{top}.f", *(f"tb/{name}" for name in tests)]


def complete_bundle(
    top: str, folder: Path, summary: str, testbench: Testbench, clocks_mhz: Mapping[str, float]
) -> str:
    """Add the rest of a bundle to the design in `folder`. Returns a line that describes it."""
    design = Path("rtl", f"{top}.v")
    verilog = (folder / design).read_text(encoding="utf-8")
    render("design.v", folder / design, top=top, summary=summary, waivers=_WAIVERS, verilog=verilog)
    render("constraints.xdc", folder / f"{top}.xdc", top=top, clocks_mhz=clocks_mhz)
    (folder / f"{top}.f").write_text(f"{design.as_posix()}\n", encoding="utf-8")
    render("Makefile", folder / "tb" / "Makefile", top=top)
    shutil.copyfile(OUTPUTS_SCRIPT, folder / "tb" / OUTPUTS_SCRIPT.name)
    testbench.write(top, folder / "tb")
    return f"{top}: {summary}"


def write_bundle(
    block: Any,
    top: str,
    folder: Path,
    summary: str,
    testbench: Testbench,
    clock: str = "clk",
    clock_mhz: float = LOGIC_MHZ,
) -> str:
    """The bundle of a component with one clock."""
    write_design(block, top, folder)
    return complete_bundle(top, folder, summary, testbench, {clock: clock_mhz})
