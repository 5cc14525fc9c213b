"""A graph as the JSON of a converted file. Released keys never change, whatever the classes do."""

from dataclasses import replace
from typing import Any

from twinmac.models.blocks import block_kinds
from twinmac.models.blocks.block import Block
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.graph import Graph
from twinmac.spec.weights import WEIGHT_FORMATS

_RARE = {"pre_norm": True, "rescale": False, "state_layer": None}
"""Keys of any block, each with the value at which it is left out."""


def store_graph(device: DeviceGraph) -> dict[str, Any]:
    def stored(block: Block) -> dict[str, Any]:
        common = {"kind": block.kind, "biases": block.biases, "post_norm": block.post_norm}
        rare = {key: getattr(block, key) for key in _RARE}
        return common | {key: it for key, it in rare.items() if it != _RARE[key]} | block.stored()

    graph = device.graph
    return {
        "shape": [graph.vocab_size, graph.hidden_size, graph.max_positions],
        "norm": [graph.norm, graph.norm_eps],
        "learned_positions": graph.learned_positions,
        "head_bias": graph.head_bias,
        "layers": [list(map(stored, layer)) for layer in graph.layers],
        "pre_norm_gains": device.pre_norm_gains,
        "formats": {name: form.name for name, form in device.formats.items()},
    } | ({"logit_cap": graph.logit_cap} if graph.logit_cap else {})


def load_graph(
    shape: list[int],
    norm: list[Any],
    learned_positions: bool,
    head_bias: bool,
    layers: list[list[dict[str, Any]]],
    pre_norm_gains: bool,
    formats: dict[str, str],
    logit_cap: float | None = None,
) -> DeviceGraph:
    """From those keys. One that is unknown raises `TypeError`, and an unknown name `KeyError`."""
    kinds, by_name = block_kinds(), {form.name: form for form in WEIGHT_FORMATS}

    def block(kind: str, biases: list[str], post_norm: bool, **own: Any) -> Block:
        rare = {key: own.pop(key, default) for key, default in _RARE.items()}
        made = kinds[kind].from_stored(**own)
        return replace(made, biases=tuple(biases), post_norm=post_norm, **rare)

    blocks = tuple(tuple(block(**keys) for keys in layer) for layer in layers)
    (vocab_size, hidden_size, max_positions), (kind, eps) = shape, norm
    graph = Graph(
        vocab_size,
        hidden_size,
        max_positions,
        blocks,
        eps,
        kind,
        learned_positions,
        head_bias,
        logit_cap,
    )
    return DeviceGraph(graph, pre_norm_gains, {it: by_name[name] for it, name in formats.items()})
