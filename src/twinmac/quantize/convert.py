"""From a checkpoint to a converted file, a layer at a time."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from twinmac.host.outputs import replacing
from twinmac.host.progress import progress
from twinmac.models.checkpoint import Checkpoint
from twinmac.models.converted import ConvertedModel, Origin, tensor_bytes, write_converted
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.reference import FloatModel
from twinmac.models.text import Text
from twinmac.quantize import RECIPE_VERSION
from twinmac.quantize.calibration import calibration_shape, calibration_tokens
from twinmac.quantize.journal import Journal, open_journal
from twinmac.quantize.layer import FloatLayer
from twinmac.quantize.rotate import Rotated, find_outliers
from twinmac.quantize.sections import head_sections, layer_sections, table_rows
from twinmac.spec.layout import BLOCK, round_up

_SURVEY_SEQUENCES = 3
# Shares of the time, for the progress bar.
_TEXT_SHARE, _LAYERS_SHARE, _HEAD_SHARE, _EXTRAS_SHARE = 0.42, 0.38, 0.03, 0.17

Extras = Callable[[ConvertedModel, Callable[[float], None]], dict[str, bytes]]
"""More tensors, which it takes the converted model to make. It tells of its progress."""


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
        with replacing(work.folder / "whole") as whole:
            others = {"text": checkpoint.text.to_json().encode()}
            others["offset"] = work.load("head")["offset"].tobytes()
            write_converted(whole, device, origin, _pieces(work, rotated), others)
            if extras:
                others |= extras(
                    ConvertedModel(whole), lambda share: advance(share * _EXTRAS_SHARE)
                )
                write_converted(whole, device, origin, _pieces(work, rotated), others)
        (work.folder / "whole").replace(output)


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
    stream = work.load("stream") if work.has("stream") else {"hidden": model.embed(tokens)}
    hidden, done = stream["hidden"], int(stream.get("layers_done", 0))
    advance(_LAYERS_SHARE * done / layers)
    for index in range(done, layers):
        layer = FloatLayer(rotated.graph, index, rotated.layer(index))
        layer.run(hidden)
        layer.balance(device.pre_norm_gains)
        work.save(f"layer-{index}", sections=layer_sections(device.layers[index], layer))
        work.save("stream", hidden=hidden, layers_done=index + 1)
        advance(_LAYERS_SHARE / layers)
    if not work.has("head"):
        work.save("head", **head_sections(device, model, hidden, tokens))
    advance(_HEAD_SHARE)


def _pieces(work: Journal, rotated: Rotated) -> Iterator[NDArray[Any]]:
    """The image, and then the embedding."""
    graph = rotated.graph
    model = FloatModel(graph, rotated)
    if graph.learned_positions:
        yield from table_rows(model, "positions", round_up(graph.hidden_size, BLOCK))
    for name in [*(f"layer-{index}" for index in range(len(graph.layers))), "head"]:
        yield work.load(name)["sections"]
    yield from table_rows(model, "embed", graph.hidden_size)


def _disk_bytes(checkpoint: Checkpoint) -> int:
    """The file, the sections that it is joined from, and two copies of the float32 stream."""
    device = DeviceGraph(checkpoint.graph, pre_norm_gains=True)
    count, length = calibration_shape(checkpoint.graph)
    file_bytes = tensor_bytes(device) + len(checkpoint.text.to_json())
    stream_bytes = 4 * count * length * checkpoint.graph.hidden_size
    return file_bytes + sum(device.sections.values()) + 2 * stream_bytes


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
