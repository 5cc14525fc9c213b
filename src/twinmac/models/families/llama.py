"""Llama 2 and 3, SmolLM2 and TinyLlama, and the parts that Qwen and Gemma vary."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from twinmac.models.blocks.attention import Attention
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.family import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Family, Stored
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope
from twinmac.models.settings import Settings


def read_attention(config: Settings) -> Attention:
    """Without a position encoding or a window."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    size = config.size("head_dim", hidden // heads, MAX_HEAD_SIZE)
    biases = ("q", "k", "v", "o") if config.flag("attention_bias") else ()
    return Attention(heads, kv_heads, size, score_scale=size**-0.5, biases=biases)


def read_ffn(config: Settings, activation_key: str = "hidden_act") -> Ffn:
    return Ffn(config.size("intermediate_size"), config.choice(activation_key, ACTIVATIONS, "silu"))


def layer_numbers(config: Settings) -> range:
    return range(config.size("num_hidden_layers", most=MAX_LAYERS))


def read_windows(config: Settings, sliding: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `sliding` says which layers have one, unless `layer_types` does."""
    full, windowed = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", list, [windowed if slides else full for slides in sliding])
    if len(kinds) != len(sliding) or any(kind not in (full, windowed) for kind in kinds):
        config.refuse("layer_types", f"each of {len(sliding)} layers must be {full} or {windowed}")
    return [config.size("sliding_window") if kind == windowed else None for kind in kinds]


def stack(config: Settings, attentions: Iterable[Attention], ffn: Ffn) -> Graph:
    """A layer for each of `attentions`, with RMS norms."""
    return Graph(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=config.size("max_position_embeddings"),
        layers=tuple((attention, ffn) for attention in attentions),
        norm_eps=config.with_defaults(rms_norm_eps=1e-6).number("rms_norm_eps"),
    )


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(vocab_size=32_000, max_position_embeddings=2048)
    attention, positions = read_attention(config), config.size("max_position_embeddings")
    if config.size("sliding_window", positions) < positions:
        config.refuse("sliding_window", "a Llama model has no window")
    attention = replace(attention, rope=read_rope(config, attention.head_size))
    biases = ("gate", "up", "down") if config.flag("mlp_bias") else ()
    ffn = replace(read_ffn(config), biases=biases)
    return stack(config, [attention for _ in layer_numbers(config)], ffn)


FAMILY = Family(
    model_types=("llama",),
    graph=_graph,
    modules={
        "embed": Stored("embed_tokens"),
        "final_norm": Stored("norm"),
        "head": Stored("lm_head"),
    },
    layer_prefix="layers",
    layer_modules={
        "attn_norm": Stored("input_layernorm"),
        "ffn_norm": Stored("post_attention_layernorm"),
        **{name: Stored(f"self_attn.{name}_proj") for name in ("q", "k", "v", "o")},
        **{name: Stored(f"mlp.{name}_proj") for name in ("gate", "up", "down")},
    },
)
