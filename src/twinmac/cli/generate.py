"""`twinmac run` and `twinmac chat`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from twinmac.cli import options, terminal
from twinmac.cli.inputs import read_file, read_prompt, require_stdin
from twinmac.cli.output import print_json, summary
from twinmac.errors import TwinmacError, require_type
from twinmac.host.progress import say, say_dimly
from twinmac.runtime import defaults

if TYPE_CHECKING:
    from twinmac.runtime.chat import Conversation
    from twinmac.runtime.generation import Generation

_LITERALS = {"true": True, "false": False, "none": None}
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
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
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = 0.0,
    frequency_penalty: options.FrequencyPenalty = 0.0,
    seed: options.Seed = 0,
    stop: options.Stop = None,
    json_schema: options.JsonSchema = None,
    quiet: options.Quiet = False,
    speculation: options.Speculation = True,
    draft: options.Draft = None,
    bits: options.Bits = None,
    backend: options.AnyBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
    as_json: options.AsJson = False,
) -> None:
    """Stream a model's answer to a prompt: the argument, then the file, then what is piped in.

    Example: twinmac run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    """
    settings, variables = _settings(locals()), _variables(template_var)
    text = read_prompt(prompt, prompt_file)

    from twinmac.runtime.model import Model

    with Model(model, backend, hardware, context, draft=draft, bits=bits) as loaded:
        answer = loaded.generate(text, system=system, raw=raw, template_vars=variables, **settings)
        if as_json:
            print_json(_figures(answer.finish(), loaded.hardware.clocks.core_mhz))
        else:
            _stream(answer, loaded.hardware.clocks.core_mhz, quiet)


def chat(
    model: options.ModelName,
    system: options.System = None,
    template_var: options.TemplateVars = None,
    max_tokens: options.MaxTokens = defaults.MAX_TOKENS,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    presence_penalty: options.PresencePenalty = 0.0,
    frequency_penalty: options.FrequencyPenalty = 0.0,
    seed: options.Seed = 0,
    stop: options.Stop = None,
    json_schema: options.JsonSchema = None,
    quiet: options.Quiet = False,
    speculation: options.Speculation = True,
    draft: options.Draft = None,
    bits: options.Bits = None,
    backend: options.AnyBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
) -> None:
    """Hold a conversation. /help lists its commands.

    Example: twinmac chat HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0.7
    """
    settings, variables = _settings(locals()), _variables(template_var)
    require_stdin()

    from twinmac.runtime.chat import Conversation
    from twinmac.runtime.model import Model

    with Model(model, backend, hardware, context, draft=draft, bits=bits) as loaded:
        conversation = Conversation(loaded, system, max_tokens, variables)
        loaded.generate([0], **settings).close()  # Any mistake in the options shows now.
        for message in filter(str.strip, terminal.messages()):
            if message.strip() == "/exit":
                return
            if _obeys(conversation, message):
                continue
            try:
                prompt_ids, forgotten = conversation.ask(message)
            except TwinmacError as error:
                say(f"twinmac: {error}")
                continue
            if forgotten:
                say(f"The context is full: forgetting the oldest {forgotten} of the exchanges.")
            answer = loaded.generate(prompt_ids, **settings)
            with terminal.on_ctrl_c(answer.close):
                _stream(answer, loaded.hardware.clocks.core_mhz, quiet)
            conversation.record(answer.text)


def _obeys(conversation: "Conversation", message: str) -> bool:
    """Whether the message was a command."""
    command, *rest = message.split(maxsplit=1)
    if command == "/system":
        conversation.system = rest[0].strip() if rest else None
    elif command == "/clear" and not rest:
        conversation.messages = []
    elif command == "/help" and not rest:
        say(terminal.HELP)
    else:
        return False
    return True


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `generate`, from a command's own."""
    settings = {name: given[name] for name in (*_SAMPLING, "max_tokens", "speculation")}
    settings["stop"] = given["stop"] or None
    if path := given["json_schema"]:
        try:
            settings["json_schema"] = json.loads(read_file(path))
        except (ValueError, RecursionError) as error:
            raise TwinmacError(f"{path} is not valid JSON: {error}") from None
        require_type(str(path), settings["json_schema"], dict, "a JSON object")
    return settings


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


def _stream(answer: "Generation", clock_mhz: float, quiet: bool) -> None:
    for piece in answer:
        print(piece, end="", flush=True)
    print(flush=True)
    if answer.stop_reason in _STOPS:
        say(_STOPS[answer.stop_reason])
    if not quiet:
        say_dimly(summary(_figures(answer, clock_mhz)))
