"""Rounding a rotated model's tensors, and laying them out as `DeviceGraph.sections`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import Floats
from twinmac.models.device_graph import DeviceGraph, DeviceLayer, Matrix
from twinmac.models.reference import FloatModel, normalize, row_slices
from twinmac.quantize.gptq import Rounder
from twinmac.quantize.layer import FloatLayer, balancing_gain
from twinmac.spec.layout import BLOCK, ceil_div, round_up
from twinmac.spec.numbers import to_bf16
from twinmac.spec.weights import Bytes, WeightFormat

_SLICE_CHANNELS = 32 * BLOCK
_OFFSET_CHANNELS = 4
"""For each input of the head: with more logits than inputs, their roundings average out."""
_LOGIT_NOISE = 2.0**-8 / 12
"""The variance of BF16's rounding, between 8 and 16."""


def layer_sections(device: DeviceLayer, layer: FloatLayer) -> Bytes:
    """A layer's sections, back to back. It uses up the layer's Hessians."""
    tensors, tiles = dict(layer.tensors), {}
    for block in layer.blocks:
        tensors |= {name: axis.arrange(tensors[name]) for name, axis in block.vectors().items()}

    def joined(matrix: Matrix, kind: str) -> Floats:
        axes = {f"{name}.{kind}": layer.linears[name].outputs for name in matrix.linears}
        zeros = {name: np.zeros(axis.length, np.float32) for name, axis in axes.items()}
        return np.concatenate([axes[it].arrange(layer.tensors.get(it, zeros[it])) for it in axes])

    for key in list(layer.hessians):
        readers = {
            name: it for name, it in device.matrices.items() if layer.inputs[it.linears[0]] == key
        }
        inputs = layer.linears[next(iter(readers.values())).linears[0]].inputs
        rounder = Rounder(inputs.arrange(inputs.arrange(layer.hessians.pop(key)).T))
        for name, matrix in readers.items():
            weights = inputs.arrange(joined(matrix, "weight").T).T
            tiles[name], tensors[f"{name}.scale"] = _tiles(rounder, weights, matrix.format)
            tensors[f"{name}.bias"] = joined(matrix, "bias")
    vectors = [_vector(tensors[name]) for name in device.vectors]
    return np.concatenate(vectors + [tiles[name] for name in device.matrices])


def head_sections(
    device: DeviceGraph, model: FloatModel, hidden: Floats, tokens: NDArray[np.intp]
) -> dict[str, NDArray[Any]]:
    """The `sections` after the last layer, and the `offset`. `hidden` is the stream of `tokens`."""
    graph, read = model.graph, model.weights.read
    inputs = normalize(hidden, graph.norm_eps).reshape(-1, graph.hidden_size)
    # Softmax ignores what all logits share, and BF16 is finest near zero: take out a typical row.
    seen = np.unique(tokens)
    typical = read("head.weight", seen)
    cap = graph.logit_cap  # That does depend on what they share.
    centre = typical.mean(axis=0) * (not cap)
    hessian = inputs.T @ inputs / len(inputs)
    gain = np.ones_like(centre)
    if device.pre_norm_gains:
        gain = balancing_gain(hessian, typical - centre)

    rounder = Rounder(hessian * np.outer(gain, gain))
    slices = _channel_slices(graph.vocab_size)
    parts = [
        _tiles(
            rounder, (read("head.weight", rows) - centre) / (gain * (cap or 1)), device.head.format
        )
        for rows in slices
    ]
    vectors = [gain] if device.pre_norm_gains else []
    vectors.append(np.concatenate([scales for _, scales in parts]))
    first = parts[: ceil_div(_OFFSET_CHANNELS * graph.hidden_size, _SLICE_CHANNELS)]
    weights, constant = (
        _restoring(device.head, first, hessian * np.outer(gain, gain), centre / gain),
        0,
    )
    if device.head.has_bias:
        bias = np.concatenate([read("head.bias", rows) for rows in slices])
        shared = 0 if cap else bias[seen].mean()
        vectors.append((bias - shared) / (cap or 1))
        constant = shared - weights @ vectors[-1][: len(weights)]
    sections = np.concatenate([*map(_vector, vectors), *(tiles for tiles, _ in parts)])
    return {"sections": sections, "offset": np.append(constant, weights).astype("<f4")}


def _restoring(
    head: Matrix, parts: list[tuple[Bytes, Floats]], hessian: Floats, centre: Floats
) -> Floats:
    """The weights with which the first logits best add up to what was taken from all of them."""

    def rounded(tiles: Bytes, scales: Floats) -> Floats:
        values = head.format.unpack(tiles.reshape(-1, head.groups, head.format.unit_bytes))
        return values[: len(scales), : len(centre)] * scales[:, None]

    rows = np.concatenate([rounded(*it) for it in parts])
    system = hessian.astype(float) @ (rows.T @ rows) + _LOGIT_NOISE * np.eye(len(centre))
    return rows @ np.linalg.solve(system, hessian @ centre).astype(np.float32)


def table_rows(model: FloatModel, name: str, width: int) -> Iterator[NDArray[Any]]:
    """`embed` or `positions` as BF16 rows of `width` values, some rows at a time."""
    for rows in row_slices(model.graph.tensor_shapes[name]):
        values = to_bf16(model.weights.read(name, rows))
        yield np.pad(values, ((0, 0), (0, width - values.shape[1])))


def input_rows(device: DeviceGraph, model: FloatModel, tokens: NDArray[np.intp]) -> Floats:
    """Each token's embedding and then each layer's, as `DeviceGraph.input_column` has them."""
    graph, layers = model.graph, range(len(model.graph.layers))
    rows = np.zeros((len(tokens), device.input_length), np.float32)
    rows[:, : graph.hidden_size] = model.weights.read("embed", tokens)
    for index, values in enumerate(model.layer_embeddings(tokens, layers).swapaxes(0, 1)):
        rows[:, device.input_column(index) :][:, : graph.lookup_size] = values
    return rows


def _tiles(rounder: Rounder, matrix: Floats, form: WeightFormat) -> tuple[Bytes, Floats]:
    """A matrix's tiles and channel scales."""
    parts = [rounder.round(matrix[rows], form.bits) for rows in _channel_slices(len(matrix))]
    tiles = np.concatenate([form.pack(part.weights, part.sub_scales).ravel() for part in parts])
    return tiles, np.concatenate([part.channel_scales for part in parts])


def _channel_slices(channels: int) -> list[slice]:
    return [slice(at, at + _SLICE_CHANNELS) for at in range(0, channels, _SLICE_CHANNELS)]


def _vector(values: Floats) -> Bytes:
    return np.pad(to_bf16(values), (0, round_up(len(values), BLOCK) - len(values))).view(np.uint8)
