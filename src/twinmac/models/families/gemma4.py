"""Gemma 4's text model, in the sizes E2B and E4B.

Each layer has an embedding of its own. Layers without a window have wider heads, and the last
layers read the keys and values of earlier ones.
"""

from dataclasses import replace

from twinmac.models.blocks.attention import Attention
from twinmac.models.blocks.lookup import Lookup
from twinmac.models.families import gemma2, llama
from twinmac.models.families.llama import FULL, SLIDING
from twinmac.models.family import Stored, refuse_experts
from twinmac.models.graph import Graph, Layer
from twinmac.models.rope import read_rope_of_kind
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        **gemma2.SIZES | {"num_hidden_layers": 30, "sliding_window": 512},
        vocab_size=262_144,
        vocab_size_per_layer_input=262_144,
        hidden_size_per_layer_input=256,
        max_position_embeddings=131_072,
    )
    if config.flag("enable_moe_block"):
        refuse_experts(config)
    config.require_off("attention_k_eq_v")
    if config.values.get("use_bidirectional_attention") not in (None, "vision"):
        config.refuse("use_bidirectional_attention", "twinmac runs causal decoders only")
    attentions = _attentions(config)
    graph = gemma2.stack(config, attentions)
    ffn, lookups = llama.read_ffn(config, "hidden_activation"), []
    if config.values["hidden_size_per_layer_input"]:
        if config.size("vocab_size_per_layer_input") != graph.vocab_size:
            config.refuse("vocab_size_per_layer_input", "it must be the size of the vocabulary")
        size = config.size("hidden_size_per_layer_input")
        lookups = [Lookup(size, ffn.activation, pre_norm=False)]

    def layer(attention: Attention) -> Layer:
        is_wide = config.flag("use_double_wide_mlp") and attention.state_layer is not None
        blocks = [attention, replace(ffn, size=ffn.size * (1 + is_wide)), *lookups]
        return tuple(replace(it, post_norm=True, rescale=it is blocks[-1]) for it in blocks)

    return replace(graph, layers=tuple(map(layer, attentions)))


def _attentions(config: Settings) -> list[Attention]:
    numbers = llama.layer_numbers(config)
    kinds = llama.read_kinds(config, [SLIDING if (i + 1) % 6 else FULL for i in numbers])
    kinds = [*kinds[:-1], FULL]
    owners = len(kinds) - config.get("num_kv_shared_layers", int, 0)
    if not 0 < owners <= len(kinds) or set(kinds[:owners]) != set(kinds):
        config.refuse("num_kv_shared_layers", "each kind of layer needs one with keys of its own")

    attentions: list[Attention] = []
    lenders: dict[str, int] = {}
    for index, (kind, own) in enumerate(zip(kinds, _layer_configs(config, kinds), strict=True)):
        attention = llama.read_attention(own)
        attention = replace(
            attention,
            score_scale=1.0,
            rope=read_rope_of_kind(config, attention.head_size, kind, share=0.25),
            window=config.size("sliding_window") if kind == SLIDING else None,
            qk_norm=True,
            v_norm=True,
        )
        if kind in lenders and attention != attentions[lenders[kind]]:
            config.refuse("per_layer_config", "all layers of a kind must be alike")
        if index < owners:
            lenders[kind] = index
        else:
            biases = tuple(it for it in attention.biases if it in "qo")
            attention = replace(attention, state_layer=lenders[kind], biases=biases)
        attentions.append(attention)
    return attentions


def _layer_configs(config: Settings, kinds: list[str]) -> list[Settings]:
    """transformers once saved `global_head_dim`, and now saves what differs in each layer."""
    if "per_layer_config" not in config.values:
        far = config.with_values(head_dim=config.size("global_head_dim", 512))
        return [far if kind == FULL else config for kind in kinds]
    listed, configs = config.section("per_layer_config"), [config] * len(kinds)
    numbers = {str(index): index for index in range(len(kinds))}
    for key in listed.values:
        changes, index = listed.section(key).values, numbers.get(key.lstrip("0") or "0")
        if index is None or changes.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse("per_layer_config", "it may only give layers their own heads")
        configs[index] = config.with_values(**changes)
    return configs


FAMILY = replace(
    gemma2.FAMILY,
    model_types=("gemma4_text",),
    graph=_graph,
    modules={
        **gemma2.FAMILY.modules,
        "final_norm": Stored("norm"),
        "layer_embed": Stored("embed_tokens_per_layer", scale=lambda _, it: it.lookup_size**0.5),
        "layer_embed_mix": Stored(
            "per_layer_model_projection", scale=lambda _, it: it.hidden_size**-0.5
        ),
        "layer_embed_norm": Stored("per_layer_projection_norm"),
    },
    layer_modules={
        **llama.FAMILY.layer_modules,
        **{name: Stored(module) for name, module in gemma2.NORMS.items()},
        "lookup_gate": Stored("per_layer_input_gate"),
        "lookup_out": Stored("per_layer_projection"),
        "lookup_post_norm": Stored("post_per_layer_input_norm"),
        **dict.fromkeys(("ffn_rescale", "lookup_rescale"), Stored("layer_scalar", is_bare=True)),
    },
    varies_by_layer=True,
)
