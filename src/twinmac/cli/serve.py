"""`twinmac serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from twinmac.cli import options
from twinmac.runtime import defaults


def serve(
    model: options.ModelName,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="TWINMAC_API_KEY", help="Clients must send it. Any other host needs one."),
    ] = None,
    streams: Annotated[
        int | None, Option(help="The most answers in a pass.", show_default=str(defaults.STREAMS))
    ] = None,
    pool: Annotated[
        int | None,
        Option(
            help="Tokens that the KV pool holds.",
            show_default=f"the context, and {defaults.STREAM_TOKENS} for each further stream",
        ),
    ] = None,
    draft: options.Draft = None,
    bits: options.Bits = None,
    backend: options.AnyBackend = "emulator",
    hardware: options.HardwareName = "kv260",
    context: options.Context = None,
) -> None:
    """Serve a model to any OpenAI client.

    Example: twinmac serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    """
    from twinmac.runtime.model import Model
    from twinmac.server.serve import bind, serve

    streams = defaults.STREAMS if streams is None else streams
    with (
        bind(host, port, api_key) as listener,
        Model(
            model, backend, hardware, context, streams=streams, pool=pool, draft=draft, bits=bits
        ) as loaded,
    ):
        serve(loaded, listener, {model, Path(model).name, Path(model).stem}, api_key)
