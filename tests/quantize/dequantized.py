"""A converted file read back as a float model, from the description in docs/file-format.md."""

from dataclasses import replace

import numpy as np

from twinmac.models.reference import FloatModel
from twinmac.spec.numbers import from_bf16


class Tensors(dict):
    def read(self, name, rows=slice(None)):
        return self[name][rows]


def unarranged(values, axis):
    """The channels of the float graph, and what follows them."""
    if not axis.heads:
        return values[: axis.size], values[axis.size :]
    width, order = -(-axis.size // 64) * 64, np.arange(axis.size)
    order = np.concatenate([order[0::2], order[1::2]]) if axis.paired else order
    places = (width * np.arange(axis.heads)[:, None] + order).ravel()
    return values[places], values[width * axis.heads :]


def dequantized(converted):
    device, graph = converted.graph, converted.graph.graph
    found = {
        name: from_bf16(converted.read(name).view(np.uint16))
        for name in [*device.sections, "embed"]
        if not name.endswith("tiles")
    }
    for name, rows in (("embed", graph.vocab_size), ("positions", graph.max_positions)):
        found[name] = found.get(name, np.empty(0)).reshape(rows, -1 if name in found else 0)

    def weights(name, matrix):
        units = converted.read(f"{name}.tiles").reshape(matrix.blocks, matrix.groups, -1)
        return matrix.format.unpack(units) * found[f"{name}.scale"][:, None]

    found["head.weight"] = weights("head", device.head)
    for index, layer in enumerate(graph.layers):
        prefix = f"layers.{index}."
        linears = {name: it for block in layer for name, it in graph.linears(block).items()}
        for joined, matrix in device.layers[index].matrices.items():
            left = {"weight": weights(prefix + joined, matrix)}
            left |= {"bias": found[f"{prefix}{joined}.bias"]} if matrix.has_bias else {}
            for name in matrix.linears:
                for kind in left:
                    own, left[kind] = unarranged(left[kind], linears[name].outputs)
                    own = unarranged(own.T, linears[name].inputs)[0].T if kind == "weight" else own
                    found[f"{prefix}{name}.{kind}"] = own
        for name, axis in (it for block in layer for it in block.vectors().items()):
            found[prefix + name] = unarranged(found[prefix + name], axis)[0]

    def with_biases(index, block):
        names = [it for it in graph.linears(block) if f"layers.{index}.{it}.bias" in found]
        return replace(block, biases=tuple(names))

    layers = tuple(
        tuple(with_biases(i, it) for it in layer) for i, layer in enumerate(graph.layers)
    )
    plain = replace(graph, layers=layers, norm="rms", head_bias=device.head.has_bias)
    tensors = Tensors()
    for name, shape in plain.tensor_shapes.items():
        values = (
            found.get(name, np.ones(shape, np.float32)) if name.endswith("gain") else found[name]
        )
        tensors[name] = values[tuple(map(slice, shape))]
    return FloatModel(plain, tensors)
