"""Granite 3: Llama with multipliers, which go into the weights as they are read."""

from dataclasses import replace

from twinmac.models.blocks.attention import Attention
from twinmac.models.families import llama
from twinmac.models.family import Stored
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings

DEFAULTS = {"vocab_size": 32_000, "max_position_embeddings": 2048}


def read_attention(config: Settings) -> Attention:
    for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling"):
        config.number(key, 1.0)
    scale = config.number("attention_multiplier", 1.0)
    return replace(llama.read_attention(config), score_scale=scale)


def multiplied(module: str, key: str = "residual_multiplier", power: int = 1) -> Stored:
    return Stored(module, scale=lambda config, _: config.number(key, 1.0) ** power)


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(**DEFAULTS)
    attention = llama.with_rope(config, read_attention(config))
    attentions = [attention for _ in llama.layer_numbers(config)]
    return llama.stack(config, attentions, llama.read_biased_ffn(config))


FAMILY = replace(
    llama.FAMILY,
    model_types=("granite",),
    graph=_graph,
    modules={
        **llama.FAMILY.modules,
        "embed": multiplied("embed_tokens", "embedding_multiplier"),
        "head": multiplied("lm_head", "logits_scaling", -1),
    },
    layer_modules={
        **llama.FAMILY.layer_modules,
        "o": multiplied("self_attn.o_proj"),
        "down": multiplied("mlp.down_proj"),
    },
)
