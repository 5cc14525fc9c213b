"""Gemma 3's text model: Gemma 2 with QK-norms, and windows with a RoPE of their own."""

from dataclasses import replace

from twinmac.models.blocks.attention import Rope
from twinmac.models.families import gemma2, llama
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        **gemma2.SIZES, vocab_size=262_208, max_position_embeddings=131_072
    )
    config.require_off("attn_logit_softcapping")  # transformers reads it, and leaves it unused.
    attention = replace(gemma2.read_attention(config), qk_norm=True)

    if set(config.section("rope_parameters").values) - {"full_attention", "sliding_attention"}:
        config.refuse("rope_parameters", "Gemma 3 takes one set for each kind of layer")

    def rope(kind: str, theta: float, scaling: Settings | None = None) -> Rope:
        values = config.section("rope_parameters").section(kind).values
        values = {"rope_theta": theta, **values, **(scaling.values if scaling else {})}
        return read_rope(config, attention.head_size, Settings(values, config.source))

    far = rope("full_attention", config.number("rope_theta", 1e6), config.section("rope_scaling"))
    near = rope("sliding_attention", config.number("rope_local_base_freq", 1e4))
    period = 1 if config.has("layer_types") else config.size("sliding_window_pattern", 6)
    windows = llama.read_windows(
        config, [(i + 1) % period > 0 for i in llama.layer_numbers(config)]
    )
    attentions = [replace(attention, rope=near if it else far, window=it) for it in windows]
    return gemma2.stack(config, attentions)


FAMILY = replace(gemma2.FAMILY, model_types=("gemma3_text",), graph=_graph)
