"""LFM2 and LFM2.5: most layers have a short convolution in place of attention."""

from collections.abc import Iterable
from dataclasses import replace

from twinmac.models.blocks.block import Block
from twinmac.models.blocks.convolution import MAX_SIZE, MAX_TAPS, Convolution
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.families import llama
from twinmac.models.family import Family, Stored, fused
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings
from twinmac.spec.layout import round_up

CONV = "conv"


def read_convolution(config: Settings) -> Convolution:
    size, taps = (
        config.size("hidden_size", most=MAX_SIZE),
        config.size("conv_L_cache", most=MAX_TAPS),
    )
    biased = config.flag("conv_bias")
    biases = ("conv_b", "conv_c", "conv_x", "conv_out") if biased else ()
    return Convolution(size, taps, biased, biases=biases)


def stack(config: Settings, mixers: Iterable[Block], ffn_size: int) -> Graph:
    config = config.with_defaults(max_position_embeddings=128_000)
    config = config.with_values(rms_norm_eps=config.number("norm_eps", 1e-5))
    return llama.stack(config, mixers, Ffn(ffn_size))


def _ffn_size(config: Settings) -> int:
    size = config.size("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    size = int(config.number("block_ffn_dim_multiplier", 1.0) * (2 * size // 3))
    size = round_up(size, config.size("block_multiple_of", 256))
    return config.with_values(block_ff_dim=size).size("block_ff_dim")


def _graph(config: Settings) -> Graph:
    config = config.with_defaults(
        vocab_size=65_536, num_key_value_heads=8, conv_L_cache=3, rope_theta=1e6
    )
    config.require_off("attention_bias")
    numbers = llama.layer_numbers(config)
    attending = config.get("full_attn_idxs", list, list(numbers))
    default = [llama.FULL if i in attending else CONV for i in numbers]
    attention = replace(llama.with_rope(config, llama.read_attention(config)), qk_norm=True)
    mixers = {llama.FULL: attention, CONV: read_convolution(config)}
    kinds = llama.read_kinds(config, default, list(mixers))
    return stack(config, [mixers[it] for it in kinds], _ffn_size(config))


FAMILY = Family(
    model_types=("lfm2",),
    graph=_graph,
    modules={**llama.FAMILY.modules, "final_norm": Stored("embedding_norm")},
    layer_prefix="layers",
    layer_modules={
        **llama.FAMILY.layer_modules,
        **dict.fromkeys(("attn_norm", "conv_norm"), Stored("operator_norm")),
        "o": Stored("self_attn.out_proj"),
        "q_norm": Stored("self_attn.q_layernorm"),
        "k_norm": Stored("self_attn.k_layernorm"),
        **fused("conv.in_proj", "conv_b", "conv_c", "conv_x"),
        "taps": Stored("conv.conv", is_filter=True),
        "conv_out": Stored("conv.out_proj"),
        "ffn_norm": Stored("ffn_norm"),
        "gate": Stored("feed_forward.w1"),
        "up": Stored("feed_forward.w3"),
        "down": Stored("feed_forward.w2"),
    },
    tied=True,
)
