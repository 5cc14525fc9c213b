"""Gemma 2: norms on both sides of each half, caps on scores and logits, and every other window."""

from collections.abc import Iterable
from dataclasses import replace

from twinmac.models.blocks.attention import Attention
from twinmac.models.families import llama
from twinmac.models.family import Family, Stored
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings

SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
}
"""A config may list only what differs from these."""


def read_attention(config: Settings) -> Attention:
    config.require_off("use_bidirectional_attention")
    scale = config.number("query_pre_attn_scalar", 256.0) ** -0.5
    return replace(llama.read_attention(config), score_scale=scale)


def stack(config: Settings, attentions: Iterable[Attention]) -> Graph:
    graph = llama.stack(config, attentions, llama.read_ffn(config, "hidden_activation"))
    graph = graph.with_blocks(lambda block: replace(block, post_norm=True))
    return replace(graph, logit_cap=config.number_or_none("final_logit_softcapping"))


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        **SIZES,
        vocab_size=256_000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    cap = config.number_or_none("attn_logit_softcapping")
    attention = replace(llama.with_rope(config, read_attention(config)), score_cap=cap)
    windows = llama.read_windows(config, [i % 2 == 0 for i in llama.layer_numbers(config)])
    return stack(config, [replace(attention, window=it) for it in windows])


NORMS = {
    "attn_norm": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}
FAMILY = Family(
    model_types=("gemma2",),
    graph=_graph,
    modules={
        "embed": Stored("embed_tokens", scale=lambda _, graph: graph.hidden_size**0.5),
        "final_norm": Stored("norm", offset=1),
        "head": Stored("lm_head"),
    },
    layer_prefix="layers",
    layer_modules={
        **llama.FAMILY.layer_modules,
        **{name: Stored(module, offset=1) for name, module in NORMS.items()},
    },
    tied=True,
)
