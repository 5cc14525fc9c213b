"""LFM3: LFM2 with longer convolutions, windows, a gate on each head, and norms on both sides."""

from dataclasses import replace

from twinmac.models.blocks.block import Block
from twinmac.models.families import lfm2, llama
from twinmac.models.families.lfm2 import CONV
from twinmac.models.families.llama import FULL, SLIDING
from twinmac.models.family import Stored
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope_of_kind
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=128_000, num_key_value_heads=4, head_dim=128, conv_L_cache=7, sliding_window=256
    )
    if config.has("rms_norm_eps"):
        config = config.with_values(norm_eps=config.number("rms_norm_eps"))
    gated = config.flag("use_attention_gate", True)
    attention = replace(llama.read_attention(config), qk_norm=True, gated=gated)

    def mixer(kind: str) -> Block:
        if kind == CONV:
            return lfm2.read_convolution(config)
        rope = read_rope_of_kind(config, attention.head_size, kind, share=0.5)
        window = config.size("sliding_window") if kind == SLIDING else None
        return replace(attention, rope=rope, window=window)

    default = [
        (SLIDING if i else CONV, CONV, FULL, CONV)[i % 4] for i in llama.layer_numbers(config)
    ]
    mixers = map(mixer, llama.read_kinds(config, default, (FULL, SLIDING, CONV)))
    graph = lfm2.stack(config, mixers, config.size("intermediate_size"))
    post_norm = config.flag("use_sandwich_norm", True)
    return graph.with_blocks(lambda block: replace(block, post_norm=post_norm))


FAMILY = replace(
    lfm2.FAMILY,
    model_types=("lfm3",),
    graph=_graph,
    layer_modules={
        **lfm2.FAMILY.layer_modules,
        **dict.fromkeys(("attn_post_norm", "conv_post_norm"), Stored("post_operator_norm")),
        "o": Stored("self_attn.o_proj"),
        "g": Stored("self_attn.g_proj", formerly="self_attn.gate_proj"),
        "q_norm": Stored("self_attn.q_norm"),
        "k_norm": Stored("self_attn.k_norm"),
        "ffn_post_norm": Stored("post_ffn_norm"),
    },
)
