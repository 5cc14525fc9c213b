"""`twinmac synth`: what a block costs on the KV260, before Vivado."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from twinmac.cli.options import AsJson
from twinmac.cli.output import print_json, print_table
from twinmac.cli.verilog import BlockName, write_block
from twinmac.errors import TwinmacError

if TYPE_CHECKING:
    from twinmac.export.synth import Resources, Synthesis

_COLUMNS = {"lut": "LUT", "ff": "FF", "dsp": "DSP", "bram36": "BRAM36", "uram": "URAM"}
_BLOCKS = [block.value for block in BlockName]
_LISTED = 8
_LEAST_SHARE = 0.02
"""A unit inside another is shown if it has this much of any resource of the whole block."""


def synth(
    block: Annotated[
        str,
        typer.Argument(
            metavar="BLOCK",
            help=f"{', '.join(_BLOCKS)}, or a folder that `twinmac verilog` wrote.",
        ),
    ],
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A preset or a TOML file.", show_default="kv260"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Synthesise a block with Yosys: its share of the XCK26, and its deepest logic.

    The whole NPU takes some minutes. For other parameters, give the folder of a bundle.

    Example: twinmac synth npu --hardware tiny
    """
    from twinmac.export.synth import synthesise
    from twinmac.host.progress import progress
    from twinmac.host.tools import find_tool

    if block not in _BLOCKS and not Path(block).is_dir():
        raise TwinmacError(f"{block} is no block or folder: use one of {', '.join(_BLOCKS)}")
    if block not in _BLOCKS and hardware:
        raise TwinmacError("a folder holds its own hardware: leave out --hardware")
    find_tool("yosys")
    with progress("Synthesising"), TemporaryDirectory() as scratch:
        folder = Path(scratch if block in _BLOCKS else block)
        if block in _BLOCKS:
            write_block(BlockName(block), {"hardware": hardware} if hardware else {}, folder, "")
        report = synthesise(folder)
    if as_json:
        print_json(report.as_json())
    else:
        _print_usage(report)
        _print_timing(report)


def _print_usage(report: "Synthesis") -> None:
    from twinmac.export.synth import GUIDELINES, LIMITS, XCK26

    def row(name: str, usage: "Resources") -> list[str]:
        used = ((getattr(usage, resource), XCK26[resource]) for resource in _COLUMNS)
        return [name, *(f"{n:,g} {n / whole:6.1%}" if n else "" for n, whole in used)]

    def matters(usage: "Resources") -> bool:
        return any(getattr(usage, r) > _LEAST_SHARE * getattr(report.total, r) for r in _COLUMNS)

    units = [
        row("  " * name.count(".") + name.rpartition(".")[2], usage)
        for name, usage in report.units.items()
        if "." not in name or matters(usage)
    ]
    limits = ["limit", *(f"{LIMITS[r]:,} {LIMITS[r] / XCK26[r]:6.1%}" for r in _COLUMNS)]
    print_table([["", *_COLUMNS.values()], *units, row("total", report.total), limits])
    over = ", ".join(_COLUMNS[resource] for resource in report.too_large)
    print(
        f"{report.total.lut_memory:,} of the LUTs are memories or shift registers "
        f"(AMD's guideline: {GUIDELINES['lut_memory']:,})."
    )
    print(f"It does not fit the XCK26: too many {over}." if over else "It fits the XCK26.")


def _print_timing(report: "Synthesis") -> None:
    from twinmac.export.synth import GUIDELINES, HIGH_FAN_OUT, MAX_LOGIC_LEVELS

    print(
        f"\nLogic levels on {report.clock}: {report.logic_levels} (limit {MAX_LOGIC_LEVELS}; "
        f"{report.unmerged_levels} before chains of small LUTs are merged)"
    )
    for path in report.paths[:_LISTED]:
        print(f"  {path.levels}  {path.start} -> {path.end}  ({' '.join(path.through)})")
    for clock, levels in report.other_clocks.items():
        print(f"Logic levels on {clock}: {levels}")
    if report.crossings:
        rows = [
            (it.source, it.target, it.kind, f"{it.bits:,}", str(it.levels))
            for it in report.crossings
        ]
        print()
        print_table([("From", "To", "Crossing", "Bits", "Levels"), *rows])
    print(
        f"\nControl sets: {report.control_sets:,} (AMD's guideline: {GUIDELINES['control_sets']:,})"
    )
    print(f"\nKinds of net with {HIGH_FAN_OUT} loads or more: {len(report.fan_outs)}")
    for net in report.fan_outs[:_LISTED]:
        print(f"  {net.loads:5,}  {net.driver}{'' if net.registered else '  (from logic)'}")
    print(f"\nMissing DSP and RAM registers: {len(report.missing_registers)}")
    for missing in report.missing_registers[:_LISTED]:
        print(f"  {missing}")
    print(f"\n({report.yosys}; not placed or timed)")
