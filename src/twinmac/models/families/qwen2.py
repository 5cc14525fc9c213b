"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and a window on the later layers."""

from dataclasses import replace
from typing import Any

from twinmac.models.families import llama
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def stack(config: Settings, **attention_changes: Any) -> Graph:
    config = config.with_defaults(
        vocab_size=151_936,
        num_key_value_heads=32,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    first = config.get("max_window_layers", int, 28) if slides else 0
    windows = llama.read_windows(
        config, [slides and i >= first for i in llama.layer_numbers(config)]
    )
    if any(windows) and not slides:
        config.refuse("use_sliding_window", "layer_types has sliding layers")
    attention = replace(llama.with_rope(config, llama.read_attention(config)), **attention_changes)
    attentions = [replace(attention, window=window) for window in windows]
    return llama.stack(config, attentions, llama.read_ffn(config))


def _graph(config: Settings) -> Graph:
    return stack(config, biases=("q", "k", "v"))


FAMILY = replace(llama.FAMILY, model_types=("qwen2",), graph=_graph)
