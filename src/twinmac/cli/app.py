"""The list of commands."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from twinmac.cli.bench import bench
from twinmac.cli.board import kit, selftest
from twinmac.cli.cache import cache
from twinmac.cli.convert import convert, evaluate
from twinmac.cli.debug import disasm, verify
from twinmac.cli.estimate import estimate
from twinmac.cli.generate import chat, run
from twinmac.cli.serve import serve
from twinmac.cli.synth import synth
from twinmac.cli.verilog import verilog


class _FlagsTakeNoValue:
    """Typer's help would show `<bool>` after each flag."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters = super().get_params(ctx)  # pyright: ignore[reportAttributeAccessIssue]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_FlagsTakeNoValue, TyperCommand): ...


class _Group(_FlagsTakeNoValue, TyperGroup): ...


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_PANELS = {
    "Run a model": {"run": run, "chat": chat, "serve": serve, "convert": convert, "cache": cache},
    "Measure": {"eval": evaluate, "bench": bench, "estimate": estimate},
    "Look inside": {"verify": verify, "disasm": disasm},
    "Hardware": {"verilog": verilog, "synth": synth, "kit": kit, "selftest": selftest},
}
for _panel, _commands in _PANELS.items():
    for _name, _command in _commands.items():
        app.command(_name, cls=_Command, rich_help_panel=_panel)(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"twinmac {version('twinmac')}")
        raise typer.Exit


@app.callback()
def _twinmac(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """An open W4A8 LLM accelerator for the Kria KV260.

    Example: twinmac run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    """
