"""Mistral and Ministral: Llama with a window, on every layer unless `layer_types` says which."""

from dataclasses import replace

from twinmac.models.blocks.attention import Attention
from twinmac.models.families import llama
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def read_attention(config: Settings) -> Attention:
    """With the window, if there is one."""
    config.require_off("attention_bias", "mlp_bias")
    return replace(llama.read_attention(config), window=config.size_or_none("sliding_window"))


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=32_000,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        sliding_window=4096,
    )
    attention = llama.with_rope(config, read_attention(config))
    sliding = [bool(attention.window) for _ in llama.layer_numbers(config)]
    attentions = [replace(attention, window=it) for it in llama.read_windows(config, sliding)]
    return llama.stack(config, attentions, llama.read_ffn(config))


FAMILY = replace(llama.FAMILY, model_types=("mistral", "ministral"), graph=_graph)
