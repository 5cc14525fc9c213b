"""A converted file read back as a float model, from the description in docs/file-format.md."""

from dataclasses import replace

import numpy as np

from twinmac.models.reference import FloatModel
from twinmac.spec.numbers import from_bf16


class Tensors(dict):
    def read(self, name, rows=slice(None)):
        return self[name][rows].copy()


def unarranged(values, axis):
    """The channels of the float graph, and what follows them."""
    if not axis.heads:
        return values[: axis.size], values[axis.size :]
    width, order, turned = (
        -(-axis.size // axis.unit) * axis.unit,
        np.arange(axis.size),
        2 * axis.pairs,
    )
    order = np.concatenate([order[0:turned:2], order[1:turned:2], order[turned:]])
    places = (width * np.arange(axis.heads)[:, None] + order).ravel()
    return values[places], values[width * axis.heads :]


def input_tables(converted):
    graph, columns = converted.graph.graph, converted.read("inputs.scale").view("<f4")
    start, size = converted.spans["inputs"]
    records = np.fromfile(converted.path, np.uint8, size, offset=start).reshape(
        graph.vocab_size, -1
    )
    scales = from_bf16(records[:, len(columns) : -4].copy().view(np.uint16))
    rows = records[:, : len(columns)].view(np.int8) * scales.repeat(64, axis=1) * columns
    embed, own = np.split(rows, [-(-graph.hidden_size // 64) * 64], axis=1)
    own = own.reshape(len(own), len(graph.layers), -1)[..., : graph.lookup_size].reshape(
        len(own), -1
    )
    mix = np.zeros((own.shape[1], graph.hidden_size), np.float32)
    return {"embed": embed, "layer_embed": own * np.float32(2**0.5), "layer_embed_mix.weight": mix}


def dequantized(converted):
    device, graph = converted.graph, converted.graph.graph
    found = {
        name: from_bf16(converted.read(name).view(np.uint16))
        for name in [*device.sections, "embed"]
        if name in converted.spans and not name.endswith("tiles")
    }
    if graph.lookup_size:
        found |= input_tables(converted)
    for name, rows in (("embed", graph.vocab_size), ("positions", graph.max_positions)):
        found[name] = found.get(name, np.empty(0)).reshape(rows, -1 if name in found else 0)

    def weights(name, matrix):
        units = converted.read(f"{name}.tiles").reshape(matrix.blocks, matrix.groups, -1)
        return matrix.format.unpack(units) * found[f"{name}.scale"][:, None]

    ends = np.cumsum([it.size_bytes for it in device.slabs])
    slabs = zip(device.slabs, np.split(converted.read("head.tiles"), ends), strict=False)
    head = [it.format.unpack(tiles.reshape(it.blocks, it.groups, -1)) for it, tiles in slabs]
    found["head.weight"] = (
        np.concatenate(head) * found["head.scale"][:, None] * (graph.logit_cap or 1)
    )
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
        for block in (it for it in layer if not it.pre_norm):
            for name in (
                name for name, it in graph.linears(block).items() if it.reads == "residual"
            ):
                gain = found[f"{prefix}{block.kind}_norm.gain"][: graph.hidden_size]
                found[f"{prefix}{name}.weight"] = found[f"{prefix}{name}.weight"] * gain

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
