"""Granite 4's dense models: Granite 3 under the names of its hybrid, without experts or Mamba."""

from dataclasses import replace

from twinmac.models.families import granite, llama
from twinmac.models.family import fused, refuse_experts
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(**granite.DEFAULTS, num_local_experts=8)
    refuse_experts(config)
    config = config.with_defaults(layer_types=config.values.get("layers_block_type"))
    mamba, attending = ("mamba", "linear_attention"), ("attention", llama.FULL)
    default = [mamba[0] for _ in llama.layer_numbers(config)]
    if any(kind in mamba for kind in llama.read_kinds(config, default, attending + mamba)):
        config.refuse("layer_types", "twinmac cannot run a Mamba state space")
    attention = granite.read_attention(config)
    if config.get("position_embedding_type", str, "") == "rope":
        attention = llama.with_rope(config, attention)
    size = config.size("shared_intermediate_size", 1024)
    ffn = llama.read_ffn(config.with_values(intermediate_size=size))
    return llama.stack(config, [attention for _ in default], ffn)


FAMILY = replace(
    granite.FAMILY,
    model_types=("granitemoehybrid",),
    graph=_graph,
    layer_modules={
        **granite.FAMILY.layer_modules,
        **fused("shared_mlp.input_linear", "gate", "up"),
        "down": granite.multiplied("shared_mlp.output_linear"),
    },
)
