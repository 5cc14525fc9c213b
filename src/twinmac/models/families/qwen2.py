"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window on the later layers."""

from dataclasses import replace

from twinmac.models.families import llama
from twinmac.models.graph import Graph, Layer
from twinmac.models.rope import read_rope
from twinmac.models.settings import Settings


def decoder(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=151_936,
        num_key_value_heads=32,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    graph = llama.decoder(config)
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    first = config.get("max_window_layers", int, 28) if slides else 0
    windows = llama.read_windows(config, [slides and i >= first for i in range(len(graph.layers))])
    if any(windows) and not slides:
        config.refuse("use_sliding_window", "layer_types has sliding layers")
    rope = read_rope(config, graph.head_size)
    return replace(graph, layers=tuple(Layer(rope, window) for window in windows))


def _graph(config: Settings) -> Graph:
    return replace(decoder(config), biases=("q", "k", "v"))


FAMILY = replace(llama.FAMILY, model_types=("qwen2",), graph=_graph)
