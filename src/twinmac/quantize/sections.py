"""Laying rounded tensors out as `DeviceGraph.sections`, and the host's tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.host.workers import in_parallel
from twinmac.models.blocks.block import Floats
from twinmac.models.device_graph import DeviceGraph, DeviceLayer, join_matrix
from twinmac.models.reference import FloatModel, row_slices
from twinmac.quantize.fitting import Rounded
from twinmac.quantize.layer import FloatLayer
from twinmac.spec.layout import BLOCK
from twinmac.spec.numbers import to_bf16
from twinmac.spec.weights import Bytes


def layer_sections(device: DeviceLayer, layer: FloatLayer, rounded: Rounded) -> Bytes:
    """A layer's sections, back to back."""
    tensors = dict(layer.tensors)
    for block in layer.blocks:
        tensors |= {name: axis.arrange(tensors[name]) for name, axis in block.vectors().items()}
    for name, matrix in device.matrices.items():
        tensors[f"{name}.scale"] = np.concatenate([it.channel_scales for it in rounded[name]])
        tensors[f"{name}.bias"] = join_matrix(matrix, layer.linears, layer.tensors, "bias")
    tiles = in_parallel(
        lambda it: it.tiles, [it for name in device.matrices for it in rounded[name]]
    )
    return np.concatenate([vector_bytes(tensors[name]) for name in device.vectors] + tiles)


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


def vector_bytes(values: Floats) -> Bytes:
    return np.pad(to_bf16(values), (0, -len(values) % BLOCK)).view(np.uint8)
