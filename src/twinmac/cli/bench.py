"""`twinmac bench`."""

from typing import Annotated, Any

from typer import Option

from twinmac.cli import options
from twinmac.cli.output import print_json, print_table
from twinmac.cli.phases import print_phases
from twinmac.errors import TwinmacError
from twinmac.runtime import defaults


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
    trace: options.Trace = None,
    plot: options.Plot = None,
    bits: options.Bits = None,
    backend: options.DeviceBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure prefill and decode, and show where the cycles go.

    Example: twinmac bench HuggingFaceTB/SmolLM2-135M-Instruct --backend rtl --decode-only
    """
    from twinmac.measure import bench
    from twinmac.perf.figures import phase_figures
    from twinmac.perf.pictures import pictures
    from twinmac.runtime.context import check_lengths, choose_context, pool_for
    from twinmac.runtime.model import Model
    from twinmac.runtime.source import ModelSource, recipe_for

    # A run on the RTL takes minutes, so whatever can be refused is refused before it.
    if backend == "board" and (trace or plot):
        raise TwinmacError("the board records no timeline: use --backend rtl or emulator")
    if new_tokens is None:
        new_tokens = defaults.RTL_NEW_TOKENS if backend == "rtl" else defaults.NEW_TOKENS

    with pictures(trace, plot) as draw:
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
        draw(loaded.source.name, figures, loaded.hardware, prefill, decode)


def _print(figures: dict[str, Any]) -> None:
    print_phases(figures)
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
