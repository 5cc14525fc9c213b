"""Gemma 3's text model: norms on both sides of each half, and windows with a RoPE of their own."""

from dataclasses import replace

from twinmac.models.blocks.attention import Rope
from twinmac.models.families import llama
from twinmac.models.family import Family, Stored
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    if config.has("text_config"):
        config = config.section("text_config")
    # The checkpoints that also see images list only what differs from these.
    config = config.with_defaults(
        vocab_size=262_208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131_072,
        sliding_window=4096,
    )
    config.require_off(
        "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"
    )
    scale = config.number("query_pre_attn_scalar", 256.0) ** -0.5
    attention = replace(llama.read_attention(config), score_scale=scale, qk_norm=True)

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
    graph = llama.stack(config, attentions, llama.read_ffn(config, "hidden_activation"))
    return graph.with_blocks(lambda block: replace(block, post_norm=True))


FAMILY = Family(
    model_types=("gemma3_text", "gemma3"),
    graph=_graph,
    modules={
        "embed": Stored("embed_tokens", scale=lambda graph: graph.hidden_size**0.5),
        "final_norm": Stored("norm", offset=1),
        "head": Stored("lm_head"),
    },
    layer_prefix="layers",
    layer_modules={
        **llama.FAMILY.layer_modules,
        "attn_norm": Stored("input_layernorm", offset=1),
        "attn_post_norm": Stored("post_attention_layernorm", offset=1),
        "ffn_norm": Stored("pre_feedforward_layernorm", offset=1),
        "ffn_post_norm": Stored("post_feedforward_layernorm", offset=1),
        "q_norm": Stored("self_attn.q_norm", offset=1),
        "k_norm": Stored("self_attn.k_norm", offset=1),
    },
    wrappers=("model", "language_model"),
    tied=True,
)
