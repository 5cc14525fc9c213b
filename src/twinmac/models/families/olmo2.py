"""OLMo 2: norms after each half and none before, and QK-norms over all heads at once."""

from dataclasses import replace

from twinmac.models.families import llama
from twinmac.models.family import Stored
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=50_304, max_position_embeddings=2048, rms_norm_eps=1e-5
    )
    attention = llama.with_rope(config, llama.read_attention(config))
    attention = replace(attention, qk_norm=True, joint_norm=True)
    attentions = [attention for _ in llama.layer_numbers(config)]
    graph = llama.stack(config, attentions, llama.read_ffn(config))
    return graph.with_blocks(lambda block: replace(block, pre_norm=False, post_norm=True))


FAMILY = replace(
    llama.FAMILY,
    model_types=("olmo2",),
    graph=_graph,
    layer_modules={
        **llama.FAMILY.layer_modules,
        "attn_post_norm": Stored("post_attention_layernorm"),
        "ffn_post_norm": Stored("post_feedforward_layernorm"),
        "q_norm": Stored("self_attn.q_norm"),
        "k_norm": Stored("self_attn.k_norm"),
    },
)
