"""Ministral 3: Mistral whose queries grow each time that the original context is passed."""

from dataclasses import replace

from twinmac.models.families import llama, mistral
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope, rope_parameters
from twinmac.models.settings import Settings

_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=131_072,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=262_144,
        rms_norm_eps=1e-5,
    )
    config.require_off("layer_types")
    if not config.has("rope_parameters"):
        config = config.with_values(rope_parameters=_ROPE)
    attention, parameters = mistral.read_attention(config), rope_parameters(config)
    rope = read_rope(config, attention.head_size)
    if parameters.get("llama_4_scaling_beta", float):
        period = parameters.size("original_max_position_embeddings")
        rope = replace(rope, growth=(parameters.number("llama_4_scaling_beta"), period))
    attentions = [replace(attention, rope=rope) for _ in llama.layer_numbers(config)]
    return llama.stack(config, attentions, llama.read_ffn(config))


FAMILY = replace(llama.FAMILY, model_types=("ministral3",), graph=_graph)
