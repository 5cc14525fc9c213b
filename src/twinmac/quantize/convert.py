"""From a checkpoint to a converted file, a layer at a time."""

import hashlib
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.host.outputs import replacing
from twinmac.host.progress import progress
from twinmac.models.checkpoint import Checkpoint
from twinmac.models.converted import ConvertedModel, Origin, tensor_bytes, write_converted
from twinmac.models.converted.input_rows import column_scales, pack_rows
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.reference import FloatModel
from twinmac.models.text import Text
from twinmac.quantize import RECIPE_VERSION
from twinmac.quantize.calibration import calibration_shape, calibration_tokens
from twinmac.quantize.journal import Journal, open_journal
from twinmac.quantize.layer import FloatLayer
from twinmac.quantize.rotate import Rotated, find_outliers
from twinmac.quantize.sections import head_sections, input_rows, layer_sections, table_rows
from twinmac.spec.layout import BLOCK, ceil_div, round_up

_SURVEY_SEQUENCES = 3
_INPUT_ROWS = 2048
# Shares of the time, for the progress bar.
_TEXT_SHARE, _LAYERS_SHARE, _HEAD_SHARE, _EXTRAS_SHARE = 0.42, 0.38, 0.03, 0.17

Extras = Callable[[ConvertedModel, FloatModel, Callable[[float], None]], dict[str, bytes]]
"""More tensors, from the converted model and the float one in its basis. It tells its progress."""


def convert(
    checkpoint: Checkpoint,
    output: Path,
    calibration: str | None = None,
    extras: Extras | None = None,
) -> None:
    """Quantise `checkpoint` into the file `output`, which appears only when it is whole.

    `calibration` is a text like those that the model will see; by default the model writes one.
    A conversion that was cut short carries on from its last finished layer.
    """
    settings = {"recipe": RECIPE_VERSION, "calibration": calibration and _digest(calibration)}
    origin = Origin(checkpoint.name, checkpoint.fingerprint, settings, checkpoint.weights_digest)
    key = _digest(f"{checkpoint.fingerprint}{settings}")[:16]
    with (
        open_journal(output, key, _disk_bytes(checkpoint)) as work,
        progress(f"Converting {checkpoint.name}", 1) as advance,
    ):
        plan = _plan(work, checkpoint, calibration, lambda share: advance(share * _TEXT_SHARE))
        rotated = Rotated(checkpoint.graph, checkpoint.weights, plan["outliers"])
        device = DeviceGraph(checkpoint.graph, rotated.needs_gains)
        _quantize(work, device, rotated, plan["tokens"], advance)
        draft, whole = work.folder / "draft", work.folder / "whole"
        _write(draft, work, device, rotated, origin, checkpoint.text.to_json().encode())
        if extras:
            finishing = ConvertedModel(draft), FloatModel(rotated.graph, rotated)
            more = extras(*finishing, lambda share: advance(share * _EXTRAS_SHARE))
            with replacing(whole) as scratch:
                finishing[0].save_with(scratch, more)
        (whole if extras else draft).replace(output)


def _plan(
    work: Journal,
    checkpoint: Checkpoint,
    calibration: str | None,
    advance: Callable[[float], None],
) -> dict[str, NDArray[Any]]:
    """The calibration tokens, and the outlier channels that they reveal."""
    if work.has("plan"):
        advance(1)
    else:
        model = FloatModel(checkpoint.graph, checkpoint.weights)
        tokens = calibration_tokens(model, Text(checkpoint.text), calibration, advance)
        work.save("plan", tokens=tokens, outliers=find_outliers(model, tokens[:_SURVEY_SEQUENCES]))
    return work.load("plan")


def _quantize(
    work: Journal,
    device: DeviceGraph,
    rotated: Rotated,
    tokens: NDArray[Any],
    advance: Callable[[float], None],
) -> None:
    """Save the sections of each layer, and then those of the head."""
    model, layers = FloatModel(rotated.graph, rotated), len(rotated.graph.layers)
    flow, factors, done = model.begin(tokens), dict[str, Any](), 0
    if work.has("stream"):
        stream = work.load("stream")
        flow.hidden, done = stream["hidden"], int(stream["layers_done"])
        flow.states = {name: stream[name] for name in flow.states}
        factors = {name: it for name, it in stream.items() if name.isdigit()}
    advance(_LAYERS_SHARE * done / layers)
    for index in range(done, layers):
        layer = FloatLayer(rotated, index)
        layer.run(flow)
        layer.balance(device.pre_norm_gains, factors)
        work.save(f"layer-{index}", sections=layer_sections(device.layers[index], layer))
        work.save("stream", hidden=flow.hidden, layers_done=index + 1, **flow.states, **factors)
        advance(_LAYERS_SHARE / layers)
    if not work.has("head"):
        work.save("head", **head_sections(device, model, flow.hidden, tokens))
    advance(_HEAD_SHARE)


def _write(
    path: Path, work: Journal, device: DeviceGraph, rotated: Rotated, origin: Origin, text: bytes
) -> None:
    graph, model = rotated.graph, FloatModel(rotated.graph, rotated)
    names = [*(f"layer-{index}" for index in range(len(graph.layers))), "head"]
    image: Iterable[Any] = (work.load(name)["sections"] for name in names)
    if graph.learned_positions:
        image = chain(table_rows(model, "positions", round_up(graph.hidden_size, BLOCK)), image)
    table, inputs = table_rows(model, "embed", graph.hidden_size), ()
    if graph.lookup_size:
        count = ceil_div(graph.vocab_size, _INPUT_ROWS)
        tokens = np.arange(graph.vocab_size)
        table = [columns := column_scales(input_rows(device, model, tokens[::count]))]
        inputs = (
            pack_rows(input_rows(device, model, it), columns, int(it[0]), origin.row_seed)
            for it in np.array_split(tokens, count)
        )
    others = {"text": text, "offset": work.load("head")["offset"].tobytes()}
    with replacing(path) as scratch:
        write_converted(scratch, device, origin, chain(image, table), others, inputs)


def _disk_bytes(checkpoint: Checkpoint) -> int:
    """The sections, and two copies each of the file and of the float32 stream."""
    device = DeviceGraph(checkpoint.graph, pre_norm_gains=True)
    count, length = calibration_shape(checkpoint.graph)
    file_bytes = tensor_bytes(device) + len(checkpoint.text.to_json())
    stream_bytes = 4 * count * length * checkpoint.graph.hidden_size
    return 2 * file_bytes + sum(device.sections.values()) + 2 * stream_bytes


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
