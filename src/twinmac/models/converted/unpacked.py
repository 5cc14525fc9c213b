"""A converted layer as float tensors again: the rounded weights, in their own basis."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import RESIDUAL, Floats
from twinmac.models.device_graph import DeviceGraph, split_matrix
from twinmac.spec.numbers import from_bf16


def unpack_layer(
    device: DeviceGraph, index: int, read: Callable[[str], NDArray[np.uint8]]
) -> dict[str, Floats]:
    """By names without the layer's prefix. Any gain before a block goes into its matrices."""
    graph, layer, prefix = device.graph, device.layers[index], f"layers.{index}."
    vectors = {name: from_bf16(read(prefix + name).view(np.uint16)) for name in layer.vectors}
    tensors = {
        name: it[: graph.tensor_shapes.get(prefix + name, (0,))[0]] for name, it in vectors.items()
    }
    for block in graph.layers[index]:
        tensors |= {name: vectors[name][axis.places] for name, axis in block.vectors().items()}
        ones, linears = np.ones(graph.hidden_size, np.float32), graph.linears(block)
        gain = vectors.get(f"{block.kind}_norm.gain", ones)[: graph.hidden_size]
        tensors[f"{block.kind}_norm.gain"] = ones
        for joined, matrix in layer.matrices.items():
            if matrix.linears[0] not in linears:
                continue
            units = read(f"{prefix}{joined}.tiles").reshape(matrix.blocks, matrix.groups, -1)
            weights = matrix.format.unpack(units) * vectors[f"{joined}.scale"][:, None]
            for name, own in split_matrix(matrix, linears, weights).items():
                tensors[f"{name}.weight"] = own * gain if linears[name].reads == RESIDUAL else own
            if matrix.has_bias:
                biases = split_matrix(matrix, linears, vectors[f"{joined}.bias"])
                tensors |= {f"{name}.bias": own for name, own in biases.items()}
    return tensors
