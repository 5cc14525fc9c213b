"""Gemma 3's text model: norms on both sides of each half, and windows with a RoPE of their own."""

from dataclasses import replace

from twinmac.models.families import llama
from twinmac.models.family import Family, Source
from twinmac.models.graph import Graph, Layer, Rope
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
    graph = llama.decoder(config, "hidden_activation")

    if set(config.section("rope_parameters").values) - {"full_attention", "sliding_attention"}:
        config.refuse("rope_parameters", "Gemma 3 takes one set for each kind of layer")

    def rope(kind: str, theta: float, scaling: Settings | None = None) -> Rope:
        values = config.section("rope_parameters").section(kind).values
        values = {"rope_theta": theta, **values, **(scaling.values if scaling else {})}
        return read_rope(config, graph.head_size, Settings(values, config.source))

    far = rope("full_attention", config.number("rope_theta", 1e6), config.section("rope_scaling"))
    near = rope("sliding_attention", config.number("rope_local_base_freq", 1e4))
    period = 1 if config.has("layer_types") else config.size("sliding_window_pattern", 6)
    windows = llama.read_windows(config, [(i + 1) % period > 0 for i in range(len(graph.layers))])
    return replace(
        graph,
        layers=tuple(Layer(near if window else far, window) for window in windows),
        score_scale=config.number("query_pre_attn_scalar", 256.0) ** -0.5,
        qk_norm=True,
        post_norms=True,
    )


FAMILY = Family(
    model_types=("gemma3_text", "gemma3"),
    graph=_graph,
    modules={
        "embed": Source("embed_tokens", scale=lambda graph: graph.hidden_size**0.5),
        "final_norm": Source("norm", offset=1),
        "head": Source("lm_head"),
    },
    layer_prefix="layers",
    layer_modules={
        **llama.FAMILY.layer_modules,
        "attn_norm": Source("input_layernorm", offset=1),
        "attn_post_norm": Source("post_attention_layernorm", offset=1),
        "ffn_norm": Source("pre_feedforward_layernorm", offset=1),
        "ffn_post_norm": Source("post_feedforward_layernorm", offset=1),
        "q_norm": Source("self_attn.q_norm", offset=1),
        "k_norm": Source("self_attn.k_norm", offset=1),
    },
    wrappers=("model", "language_model"),
    tied=True,
)
