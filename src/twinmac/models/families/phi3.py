"""Phi-3 and Phi-4-mini: Mistral with fused matrices, and a RoPE that may be partial or long."""

from dataclasses import replace

from twinmac.models.families import llama, mistral
from twinmac.models.family import fused
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope, rope_parameters
from twinmac.models.settings import Settings
from twinmac.spec.layout import BLOCK, GROUP


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=32_064,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    config.require_off("lm_head_bias")
    attention, parameters = mistral.read_attention(config), rope_parameters(config)
    if parameters.values.get("rope_type", parameters.values.get("type")) in ("su", "yarn"):
        parameters = parameters.with_values(rope_type="longrope")  # Its names in early configs.
    attention = replace(
        attention,
        rope=read_rope(config, attention.head_size, parameters, partial=True),
        packed=0 < attention.head_size % BLOCK <= GROUP,
    )
    attentions = [attention for _ in llama.layer_numbers(config)]
    return llama.stack(config, attentions, llama.read_ffn(config))


FAMILY = replace(
    llama.FAMILY,
    model_types=("phi3",),
    graph=_graph,
    layer_modules={
        **llama.FAMILY.layer_modules,
        **fused("self_attn.qkv_proj", "q", "k", "v"),
        **fused("mlp.gate_up_proj", "gate", "up"),
    },
)
