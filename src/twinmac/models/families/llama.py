"""Llama 2 and 3, SmolLM2 and TinyLlama, and the parts that the other families vary."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from twinmac.models.blocks.attention import Attention
from twinmac.models.blocks.block import Block
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.family import ACTIVATIONS, MAX_HEAD_SIZE, MAX_LAYERS, Family, Stored
from twinmac.models.graph import Graph
from twinmac.models.rope import read_rope
from twinmac.models.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"


def read_attention(config: Settings) -> Attention:
    """Without a position encoding or a window."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
    size = config.size("head_dim", hidden // heads, MAX_HEAD_SIZE)
    biases = ("q", "k", "v", "o") if config.flag("attention_bias") else ()
    return Attention(heads, kv_heads, size, score_scale=size**-0.5, biases=biases)


def with_rope(config: Settings, attention: Attention) -> Attention:
    return replace(attention, rope=read_rope(config, attention.head_size))


def read_ffn(config: Settings, activation_key: str = "hidden_act") -> Ffn:
    return Ffn(config.size("intermediate_size"), config.choice(activation_key, ACTIVATIONS, "silu"))


def read_biased_ffn(config: Settings) -> Ffn:
    biases = ("gate", "up", "down") if config.flag("mlp_bias") else ()
    return replace(read_ffn(config), biases=biases)


def layer_numbers(config: Settings) -> range:
    return range(config.size("num_hidden_layers", most=MAX_LAYERS))


def read_kinds(
    config: Settings, default: list[str], allowed: Sequence[str] = (FULL, SLIDING)
) -> list[str]:
    kinds = config.get("layer_types", list, default)
    if len(kinds) != len(default) or any(kind not in allowed for kind in kinds):
        config.refuse(
            "layer_types", f"each of {len(default)} layers must be {' or '.join(allowed)}"
        )
    return kinds


def read_windows(config: Settings, sliding: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `sliding` says which layers have one, unless `layer_types` does."""
    kinds = read_kinds(config, [SLIDING if slides else FULL for slides in sliding])
    return [config.size("sliding_window") if kind == SLIDING else None for kind in kinds]


def stack(config: Settings, mixers: Iterable[Block], ffn: Ffn) -> Graph:
    """A layer for each of `mixers`, with RMS norms."""
    return Graph(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=config.size("max_position_embeddings"),
        layers=tuple((mixer, ffn) for mixer in mixers),
        norm_eps=config.with_defaults(rms_norm_eps=1e-6).number("rms_norm_eps"),
    )


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(vocab_size=32_000, max_position_embeddings=2048)
    attention, positions = read_attention(config), config.size("max_position_embeddings")
    if config.size("sliding_window", positions) < positions:
        config.refuse("sliding_window", "a Llama model has no window")
    attention = with_rope(config, attention)
    return stack(config, [attention for _ in layer_numbers(config)], read_biased_ffn(config))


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
