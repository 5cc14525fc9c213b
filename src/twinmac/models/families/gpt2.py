"""GPT-2: layer norms, learned positions, biases everywhere, and Q, K and V in one matrix."""

from twinmac.models.blocks.attention import Attention
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.family import ACTIVATIONS, MAX_LAYERS, Family, Stored, fused
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings


def _graph(config: Settings) -> Graph:
    config.require_off("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    hidden = config.size("hidden_size", config.size("n_embd", 768))
    heads = config.size("num_attention_heads", config.size("n_head", 12))
    layers = config.size("num_hidden_layers", config.size("n_layer", 12), MAX_LAYERS)
    if hidden % heads:
        config.refuse("n_head", f"it must divide the hidden size, {hidden}")
    size = hidden // heads
    scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    attention = Attention(heads, heads, size, scale, biases=("q", "k", "v", "o"))
    activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
    ffn = Ffn(config.size("n_inner", 4 * hidden), activation, gated=False, biases=("up", "down"))
    return Graph(
        vocab_size=config.size("vocab_size", 50_257),
        hidden_size=hidden,
        max_positions=config.size("max_position_embeddings", config.size("n_positions", 1024)),
        layers=((attention, ffn),) * layers,
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        norm="layer",
        learned_positions=True,
    )


FAMILY = Family(
    model_types=("gpt2",),
    graph=_graph,
    modules={
        "embed": Stored("wte"),
        "positions": Stored("wpe"),
        "final_norm": Stored("ln_f"),
        "head": Stored("lm_head"),
    },
    layer_prefix="h",
    layer_modules={
        "attn_norm": Stored("ln_1"),
        **fused("attn.c_attn", "q", "k", "v", transposed=True),
        "o": Stored("attn.c_proj", transposed=True),
        "ffn_norm": Stored("ln_2"),
        "up": Stored("mlp.c_fc", transposed=True),
        "down": Stored("mlp.c_proj", transposed=True),
    },
    wrappers=("transformer",),
    tied=True,
)
