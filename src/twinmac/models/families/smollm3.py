"""SmolLM3: Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from twinmac.models.families import llama
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=128_256, num_key_value_heads=4, max_position_embeddings=32_768, rope_theta=2e6
    )
    numbers, period = llama.layer_numbers(config), config.size("no_rope_layer_interval", 4)
    # Despite its name, it has a 1 for each layer with RoPE.
    turns = config.get("no_rope_layers", list, [(i + 1) % period > 0 for i in numbers])
    if len(turns) < len(numbers) or any(it not in (0, 1) for it in turns):
        config.refuse(
            "no_rope_layers", f"it must have a 0 or a 1 for each of {len(numbers)} layers"
        )
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    windows = llama.read_windows(config, [slides and not turns[i] for i in numbers])
    plain = llama.read_attention(config)
    turning = llama.with_rope(config, plain)
    attentions = [replace(turning if turns[i] else plain, window=windows[i]) for i in numbers]
    return llama.stack(config, attentions, llama.read_biased_ffn(config))


FAMILY = replace(llama.FAMILY, model_types=("smollm3",), graph=_graph, tied=True)
