"""`twinmac run` and `twinmac chat`."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from twinmac.cli import options
from twinmac.cli.inputs import read_prompt, require_stdin
from twinmac.cli.output import print_json, provenance
from twinmac.errors import TwinmacError
from twinmac.host.progress import say
from twinmac.runtime import defaults

if TYPE_CHECKING:
    from twinmac.runtime.generation import Generation

_LITERALS = {"true": True, "false": False, "none": None}
_STOPS = {
    "length": "The answer was cut at --max-tokens.",
    "context": "The answer was cut at the end of the context.",
}


def run(
    model: options.ModelName,
    prompt: Annotated[
        str | None, Argument(help="The question, or the text to continue. - is stdin.")
    ] = None,
    prompt_file: Annotated[Path | None, Option(help="Read the prompt from a UTF-8 file.")] = None,
    system: options.System = None,
    template_var: options.TemplateVars = None,
    raw: options.Raw = False,
    max_tokens: options.MaxTokens = defaults.MAX_TOKENS,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = 0,
    speculation: options.Speculation = True,
    draft: options.Draft = None,
    backend: options.AnyBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
    as_json: options.AsJson = False,
) -> None:
    """Stream a model's answer to a prompt: the argument, then the file, then what is piped in.

    Example: twinmac run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    """
    variables = _variables(template_var)
    text = read_prompt(prompt, prompt_file)

    from twinmac.runtime.model import Model

    with Model(model, backend, hardware, context, draft=draft) as loaded:
        answer = loaded.generate(
            text,
            max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            system=system,
            raw=raw,
            template_vars=variables,
            speculation=speculation,
        )
        if as_json:
            print_json(_figures(answer.finish(), loaded.hardware.clocks.core_mhz))
        else:
            _stream(answer, loaded.hardware.clocks.core_mhz)


def chat(
    model: options.ModelName,
    system: options.System = None,
    template_var: options.TemplateVars = None,
    max_tokens: options.MaxTokens = defaults.MAX_TOKENS,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    seed: options.Seed = 0,
    speculation: options.Speculation = True,
    draft: options.Draft = None,
    backend: options.AnyBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
) -> None:
    """Hold a conversation, a message a line. Ctrl-D ends it.

    Example: twinmac chat HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0.7
    """
    from twinmac.runtime.chat import Conversation
    from twinmac.runtime.model import Model
    from twinmac.runtime.sampling import Sampler

    require_stdin()
    variables = _variables(template_var)
    sampling = asdict(Sampler(temperature, top_p, seed, top_k))
    with Model(model, backend, hardware, context, draft=draft) as loaded:
        conversation = Conversation(loaded, system, max_tokens, variables)
        loaded.open()
        for question in filter(str.strip, _lines()):
            try:
                prompt_ids, forgotten = conversation.ask(question)
            except TwinmacError as error:
                say(f"twinmac: {error}")
                continue
            if forgotten:
                say(f"The context is full: forgetting the oldest {forgotten} of the exchanges.")
            answer = loaded.generate(prompt_ids, max_tokens, speculation=speculation, **sampling)
            _stream(answer, loaded.hardware.clocks.core_mhz)
            conversation.record(answer.text)


def _variables(settings: list[str] | None) -> dict[str, Any]:
    """A value is JSON where it can be, and else text. Python's `False` is JSON's `false`."""
    variables = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not (equals and name.isidentifier()):
            raise TwinmacError(f"--template-var {setting[:80]} must have the form NAME=VALUE")
        variables[name] = _LITERALS.get(value.strip().lower(), value)
        with suppress(ValueError, RecursionError):
            variables[name] = json.loads(value)
    return variables


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (importing it gives `input` editing and history)
    while True:
        try:
            yield input("> " if interactive else "")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise TwinmacError("the input is not UTF-8 text") from None


def _figures(answer: "Generation", clock_mhz: float) -> dict[str, Any]:
    return {
        "text": answer.text,
        "token_ids": answer.token_ids,
        "stop_reason": answer.stop_reason,
        "prefill": answer.prefill.figures(clock_mhz),
        "decode": answer.decode.figures(clock_mhz),
        "clock_mhz": clock_mhz,
        "cycles_source": answer.prefill.cycles_source,
    }


def _stream(answer: "Generation", clock_mhz: float) -> None:
    for piece in answer:
        print(piece, end="", flush=True)
    print(flush=True)
    figures = _figures(answer, clock_mhz)
    if figures["stop_reason"] in _STOPS:
        say(_STOPS[figures["stop_reason"]])
    for name in ("prefill", "decode"):
        phase = figures[name]
        line = f"{name}: {phase['tokens']:,} tokens in {phase['seconds']:.2f} s here"
        if phase["cycles"]:
            line += (
                f"; {phase['cycles']:,} cycles, {phase['tokens_per_s']:,.1f} tokens/s on the NPU, "
                f"{phase['tokens_per_s_with_host']:,.1f} with the host"
            )
        say(line)
    if figures["cycles_source"]:
        say(provenance(figures["cycles_source"], clock_mhz))
