"""`twinmac convert`, and `twinmac eval`, which says what the conversion lost."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from twinmac.cli import options
from twinmac.cli.inputs import read_file
from twinmac.cli.output import megabytes, print_json, print_table
from twinmac.host.progress import say
from twinmac.quantize import BITS, Recipe


def convert(
    model: Annotated[
        str, Argument(help="A Hugging Face id, or a checkpoint's or a LoRA's folder.")
    ],
    output: options.Output,
    bits: options.Bits = None,
    effort: Annotated[
        bool, Option("--effort", help="Take about five times as long, and lose less.")
    ] = False,
    calibration: Annotated[
        Path | None,
        Option(metavar="TEXT_FILE", help="Calibrate on this text, not on text the model writes."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace a file that is not a converted model.")
    ] = False,
    keep_broken: Annotated[
        bool, Option("--keep-broken", help="Write it even if it has lost the float model.")
    ] = False,
) -> None:
    """Quantise a checkpoint into one file that runs anywhere, and check it.

    Example: twinmac convert HuggingFaceTB/SmolLM2-135M-Instruct -o smol.twinmac
    """
    text = read_file(calibration) if calibration else None

    from twinmac.runtime.source import convert

    convert(model, output, Recipe(BITS if bits is None else bits, effort, text), force, keep_broken)
    say(f"Wrote {output}, {megabytes(output.stat().st_size)}.")


def evaluate(
    model: options.ModelName,
    text_file: Annotated[Path, Argument(help="UTF-8 text, scored in windows of the context.")],
    max_tokens: Annotated[int | None, Option(help="Score only the first so many.")] = None,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="The float checkpoint of a converted file.")
    ] = None,
    bits: options.Bits = None,
    backend: options.DeviceBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure perplexity, and KL and top-1 agreement against the float model.

    Example: twinmac eval HuggingFaceTB/SmolLM2-135M-Instruct book.txt --max-tokens 4096
    """
    text = read_file(text_file)

    from twinmac.measure.evaluate import evaluate
    from twinmac.runtime.model import Model
    from twinmac.runtime.source import ModelSource, recipe_for

    with Model(
        ModelSource(model, reference, recipe_for(bits)), backend, hardware, context
    ) as loaded:
        figures = evaluate(loaded, text, max_tokens)
    if as_json:
        return print_json(figures)
    bands = figures["kl_by_position"] if len(figures["kl_by_position"]) > 1 else []
    print_table(
        [
            ("tokens predicted", f"{figures['tokens']:,}"),
            ("perplexity", f"{figures['perplexity']:,.3f}"),
            ("float perplexity", f"{figures['float_perplexity']:,.3f}"),
            ("top-1 agreement", f"{figures['top1_agreement']:.1%}"),
            ("mean KL", f"{figures['kl']:.4f}"),
            *((f"  from position {band['from']:,}", f"{band['kl']:.4f}") for band in bands),
        ]
    )
