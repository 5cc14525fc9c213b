"""`twinmac bench`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from twinmac.cli import options
from twinmac.cli.output import print_json, print_phases, print_table
from twinmac.errors import TwinmacError
from twinmac.runtime import defaults

_PLOTS = ("roofline.svg", "timeline.svg")


def bench(
    model: options.ModelName,
    prompt_tokens: options.PromptTokens = defaults.PROMPT_TOKENS,
    new_tokens: Annotated[
        int | None,
        Option(
            help="Tokens to decode, one a pass.",
            show_default=f"{defaults.NEW_TOKENS}, or {defaults.RTL_NEW_TOKENS} on the RTL",
        ),
    ] = None,
    guesses: options.Guesses = 0,
    streams: options.Streams = 1,
    decode_only: Annotated[
        bool,
        Option("--decode-only", help="Start from the memory that the emulator's prefill leaves."),
    ] = False,
    speculation: Annotated[
        bool | None,
        Option(
            help="Also answer two prompts with guesses and without.", show_default="not on the RTL"
        ),
    ] = None,
    matmul: Annotated[
        bool, Option("--matmul", help="Also time a 512 × 2,048 × 2,048 matmul.")
    ] = False,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a timeline for Perfetto.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="DIR", help="Write roofline.svg and timeline.svg there.")
    ] = None,
    bits: options.Bits = None,
    backend: options.DeviceBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure prefill and decode, and show where the cycles go.

    Example: twinmac bench HuggingFaceTB/SmolLM2-135M-Instruct --backend rtl --decode-only
    """
    from twinmac.host.outputs import writing_file, writing_folder
    from twinmac.measure import bench
    from twinmac.perf.plots import plot_roofline, plot_timeline, require_matplotlib
    from twinmac.perf.roofline import phase_figures
    from twinmac.perf.timeline import TRACE_SIGNATURE, write_trace
    from twinmac.runtime.context import check_lengths, choose_context, pool_for
    from twinmac.runtime.model import Model
    from twinmac.runtime.source import ModelSource, recipe_for

    # A run on the RTL takes minutes, so whatever can be refused is refused before it.
    if backend == "board" and (trace or plot):
        raise TwinmacError("the board records no timeline: use --backend rtl or emulator")
    if plot:
        require_matplotlib()
    if new_tokens is None:
        new_tokens = defaults.RTL_NEW_TOKENS if backend == "rtl" else defaults.NEW_TOKENS

    with ExitStack() as outputs:
        plots = plot and outputs.enter_context(writing_folder(plot, _PLOTS))
        trace = trace and outputs.enter_context(writing_file(trace, TRACE_SIGNATURE))

        source = ModelSource(model, recipe=recipe_for(bits))
        context = choose_context(source.graph, context)
        check_lengths(prompt_tokens, new_tokens, context, guesses)
        pool = pool_for(streams, prompt_tokens + new_tokens + guesses, context)
        with Model(source, backend, hardware, context, streams=streams, pool=pool) as loaded:
            prefill, decode = bench.measure_phases(
                loaded, prompt_tokens, new_tokens, decode_only, guesses, streams
            )
            figures = phase_figures(
                loaded.compiled.graph, loaded.hardware, prefill, decode, streams
            )
            if speculation or (speculation is None and backend != "rtl"):
                figures["speculation"] = {
                    kind: bench.compare_speculation(loaded, prompt, new_tokens)
                    for kind, prompt in bench.SPECULATION_PROMPTS.items()
                }
        if matmul:
            figures["matmul"] = bench.measure_matmul(backend, loaded.hardware)
        (print_json if as_json else _print)(figures)

        clock_mhz = figures["clock_mhz"]
        if trace:
            write_trace(trace, prefill.traces + decode.traces, clock_mhz)
        if plots:
            roofline, timeline = (plots / name for name in _PLOTS)
            plot_roofline(roofline, loaded.source.name, figures, loaded.hardware)
            plot_timeline(timeline, {"prefill": prefill.traces, "decode": decode.traces}, clock_mhz)


def _print(figures: dict[str, Any]) -> None:
    print_phases(figures, units=True)
    if "speculation" in figures:
        rows: list[tuple[str, ...]] = [
            ("speculation", "tokens", "passes", "plain tokens/s", "tokens/s", "gain", "same tokens")
        ]
        for kind, result in figures["speculation"].items():
            plain, guessed = result["plain"], result["speculative"]
            rates = (f"{each['tokens_per_s'] or 0:,.1f}" for each in (plain, guessed))
            counts = str(guessed["tokens"]), str(guessed["passes"])
            same = "yes" if result["same_tokens"] else "NO"
            rows.append((f"  {kind}", *counts, *rates, f"{result['speedup']:.2f}×", same))
        print()
        print_table(rows)
    if matmul := figures.get("matmul"):
        print(
            f"\nmatmul {' × '.join(map(str, matmul['shape']))}: {matmul['cycles']:,} cycles, "
            f"{matmul['macs_per_clock']:,.0f} MAC a clock, {matmul['share']:.1%} of the array"
        )
