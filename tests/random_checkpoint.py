"""Small random checkpoints in Hugging Face form, for every family.

Tensors are named and shaped here as transformers has them, without help from twinmac.
"""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.reported import plant

SPECIAL_TOKENS = ["<|begin|>", "<|end|>", "<|turn|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
OUTLIER_CHANNELS = [3, 41]

_COMMON = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 1}
_DECODER = _COMMON | {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
}
_LFM = _DECODER | {"num_hidden_layers": 3, "rms_norm_eps": None, "norm_eps": 2e-5}
_MULTIPLIERS = {
    "embedding_multiplier": 6,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
_GEMMAS = ("gemma2", "gemma3", "gemma4")
_OFFSET_GAINS = ("gemma2", "gemma3")
CONFIGS = {
    "llama": _DECODER | {"model_type": "llama"},
    "qwen2": _DECODER
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": _DECODER | {"model_type": "qwen3", "head_dim": 24},
    "gemma3": _DECODER
    | {
        "model_type": "gemma3_text",
        "head_dim": 40,
        "num_key_value_heads": 1,
        "query_pre_attn_scalar": 48,
        "sliding_window": 20,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 300.0,
        "tie_word_embeddings": True,
    },
    "gpt2": _COMMON
    | {
        "model_type": "gpt2",
        "n_embd": 72,
        "n_layer": 2,
        "n_head": 3,
        "n_inner": 100,
        "n_positions": 512,
        "tie_word_embeddings": True,
    },
    "mistral": _DECODER | {"model_type": "mistral", "sliding_window": 20},
    "ministral3": _DECODER
    | {
        "model_type": "ministral3",
        "head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 5000.0,
            "factor": 32.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.2,
        },
    },
    "phi3": _DECODER
    | {
        "model_type": "phi3",
        "hidden_size": 80,
        "partial_rotary_factor": 0.6,
        "original_max_position_embeddings": 512,
        "sliding_window": 40,
    },
    "smollm3": _DECODER | {"model_type": "smollm3", "no_rope_layer_interval": 2},
    "granite": _DECODER | _MULTIPLIERS | {"model_type": "granite"},
    "granite4": _DECODER
    | _MULTIPLIERS
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 90,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
    },
    "olmo2": _DECODER | {"model_type": "olmo2"},
    "gemma2": _DECODER
    | {
        "model_type": "gemma2",
        "head_dim": 40,
        "query_pre_attn_scalar": 24,
        "sliding_window": 20,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        "tie_word_embeddings": True,
    },
    "gemma4": _DECODER
    | {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 40,
        "global_head_dim": 80,
        "sliding_window": 20,
        "hidden_size_per_layer_input": 24,
        "vocab_size_per_layer_input": 300,
        "final_logit_softcapping": 5.0,
        "tie_word_embeddings": True,
    },
    "lfm2": _LFM
    | {
        "model_type": "lfm2",
        "full_attn_idxs": [1],
        "block_ff_dim": 130,
        "block_multiple_of": 32,
    },
    "lfm3": _LFM
    | {
        "model_type": "lfm3",
        "num_hidden_layers": 4,
        "layer_types": ["conv", "sliding_attention", "full_attention", "conv"],
        "head_dim": 24,
        "sliding_window": 20,
    },
}
FAMILIES = tuple(CONFIGS)
FIRST_FAMILIES = FAMILIES[:5]
"""Those in which `k_bias` and `residual_outliers` can be planted."""
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}

_GPT2_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def write_checkpoint(
    folder,
    family="llama",
    *,
    seed=0,
    dtype="F32",
    shards=1,
    k_bias=0.0,
    residual_outliers=1.0,
    as_reported=False,
    chat_template=CHAT_TEMPLATE,
    **overrides,
):
    """Write a checkpoint, and return its folder. `overrides` go to config.json; None removes a key.

    Llama's names for the sizes serve every family. The tokenizer has a token for each byte, and
    needs a vocabulary of 270. `k_bias` is planted in one channel of each layer's K bias, which
    it turns on. `residual_outliers` is the size of `OUTLIER_CHANNELS` in the residual stream,
    where the rest are about 1; as in trained models, the gains of the norms turn them down.
    `as_reported` plants what is known of the family's real weights, from `tests.reported`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if family == "gpt2":
        overrides = {_GPT2_KEYS.get(key, key): value for key, value in overrides.items()}
    elif k_bias and family != "qwen2":
        overrides["attention_bias"] = True
    config = {k: v for k, v in (CONFIGS[family] | overrides).items() if v is not None}
    if family not in FIRST_FAMILIES:
        config["pad_token_id"] = 2  # Their defaults lie beyond this vocabulary.
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, chat_template)

    shapes = _gpt2_shapes(config) if family == "gpt2" else _decoder_shapes(family, config)
    if not config.get("tie_word_embeddings", family in (*_GEMMAS, "gpt2")):
        shapes["lm_head.weight"] = next(iter(shapes.values()))

    def tensor(name):
        values = _random_tensor(family, name, shapes[name], seed)
        if k_bias:
            _plant_k_bias(name, values, k_bias)
        if residual_outliers != 1:
            _plant_residual_outliers(family, name, values, residual_outliers)
        if as_reported:
            plant(family, name, values, config)
        return values.astype(DTYPES[dtype])

    files = {}
    for shard in range(shards):
        suffix = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
        names, file_name = list(shapes)[shard::shards], f"model{suffix}.safetensors"
        save_file({name: tensor(name) for name in names}, folder / file_name, {"format": "pt"})
        files |= dict.fromkeys(names, file_name)
    if shards > 1:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    pairs = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "s t", "u s", "us er", "a n"]
    merges = [tuple(pair.split()) for pair in pairs]
    words = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    words += ["".join(merge) for merge in merges]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[1],
        "chat_template": chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2))


def _decoder_shapes(family, config):
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for layer in range(layers):
        own = (_lfm_layer if family.startswith("lfm") else _layer)(family, config, layer)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    if size := config.get("hidden_size_per_layer_input"):
        shapes["model.embed_tokens_per_layer.weight"] = (config["vocab_size"], layers * size)
        shapes["model.per_layer_model_projection.weight"] = (layers * size, hidden)
        shapes["model.per_layer_projection_norm.weight"] = (size,)
    final = "embedding_norm" if family.startswith("lfm") else "norm"
    return shapes | {f"model.{final}.weight": (hidden,)}


def _named(linears, norms, biased=()):
    shapes = {f"{name}.weight": shape for name, shape in linears.items()}
    shapes |= {f"{name}.bias": linears[name][:1] for name in biased}
    return shapes | {f"{name}.weight": (length,) for name, length in norms.items()}


def _attention(config, size):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    keys = config.get("num_key_value_heads", heads) * size
    return {
        "self_attn.q_proj": (heads * size, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, heads * size),
    }


def _layer(family, config, layer):
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    borrows = layer >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    if family == "gemma4":
        size = config["global_head_dim"] if "full" in config["layer_types"][layer] else size
        ffn *= 1 + (borrows and config["use_double_wide_mlp"])
    linears = _attention(config, size)
    (queries, _), (keys, _) = linears["self_attn.q_proj"], linears["self_attn.k_proj"]
    biased = list(linears)[: 3 if family == "qwen2" else 4 * config.get("attention_bias", False)]
    if family == "phi3":
        linears = {"self_attn.qkv_proj": (queries + 2 * keys, hidden)}
        linears |= {"self_attn.o_proj": (hidden, queries), "mlp.gate_up_proj": (2 * ffn, hidden)}
        linears |= {"mlp.down_proj": (hidden, ffn)}
    elif family == "granite4":
        ffn = config["shared_intermediate_size"]
        linears |= {"shared_mlp.input_linear": (2 * ffn, hidden)}
        linears |= {"shared_mlp.output_linear": (hidden, ffn)}
    else:
        linears |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (ffn, hidden))
        linears |= {"mlp.down_proj": (hidden, ffn)}
    biased += list(linears)[4:] if config.get("mlp_bias") else []

    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family in ("qwen3", "gemma3", "gemma4"):
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
    if family in _GEMMAS:
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if family == "olmo2":
        norms = {"post_attention_layernorm": hidden, "post_feedforward_layernorm": hidden}
        norms |= {"self_attn.q_norm": queries, "self_attn.k_norm": keys}
    if own := config.get("hidden_size_per_layer_input"):
        linears |= {"per_layer_input_gate": (own, hidden), "per_layer_projection": (hidden, own)}
        norms |= {"post_per_layer_input_norm": hidden}
    shapes = _named(linears, norms, biased) | ({"layer_scalar": (1,)} if family == "gemma4" else {})
    unused = ("k_proj", "v_proj", "k_norm") if borrows else ()
    return {name: it for name, it in shapes.items() if not any(part in name for part in unused)}


def _lfm_layer(family, config, layer):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size, ffn = config.get("head_dim", hidden // heads), config["intermediate_size"]
    if family == "lfm2" and config.get("block_auto_adjust_ff_dim", True):
        unit = config["block_multiple_of"]
        ffn = -(-(2 * config["block_ff_dim"] // 3) // unit) * unit
    linears = dict.fromkeys(("feed_forward.w1", "feed_forward.w3"), (ffn, hidden))
    linears |= {"feed_forward.w2": (hidden, ffn)}
    norms, biased = {"operator_norm": hidden, "ffn_norm": hidden}, []
    if family == "lfm3" and config.get("use_sandwich_norm", True):
        norms |= {"post_operator_norm": hidden, "post_ffn_norm": hidden}
    kinds = config.get("layer_types")
    if kinds[layer] == "conv" if kinds else layer not in config["full_attn_idxs"]:
        taps = config.get("conv_L_cache", 3 if family == "lfm2" else 7)
        own = {"conv.in_proj": (3 * hidden, hidden), "conv.out_proj": (hidden, hidden)}
        own |= {"conv.conv": (hidden, 1, taps)}
        biased = own if config.get("conv_bias") else []
    elif family == "lfm2":
        own = {
            name.replace("o_proj", "out_proj"): it for name, it in _attention(config, size).items()
        }
        norms |= {"self_attn.q_layernorm": size, "self_attn.k_layernorm": size}
    else:
        own = _attention(config, size)
        biased = list(own) if config.get("attention_bias") else []
        own |= (
            {"self_attn.gate_proj": (heads, hidden)} if config.get("use_attention_gate", 1) else {}
        )
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}
    return _named(linears | own, norms, biased)


def _gpt2_shapes(config):
    hidden = config["n_embd"]
    ffn = config.get("n_inner", 4 * hidden)
    layer = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, ffn),
        "mlp.c_proj": (ffn, hidden),
    }
    modules = {f"h.{i}.{name}": it for i in range(config["n_layer"]) for name, it in layer.items()}
    shapes = {
        "transformer.wte.weight": (config["vocab_size"], hidden),
        "transformer.wpe.weight": (config["n_positions"], hidden),
    }
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[-1:]}
    return shapes


def _random_tensor(family, name, shape, seed):
    """Values of a size that lets every part of the model move the logits."""
    # Raw bits are the one stream that NumPy promises to keep, and recorded logits depend on it.
    bits = np.random.PCG64([seed, zlib.crc32(name.encode())]).random_raw(np.prod(shape))
    quarters = bits.view(np.uint16).reshape(*shape, 4)
    values = (quarters.sum(-1, dtype=np.float32) / 65536 - 2) * 3**0.5
    if family in _GEMMAS and name == "model.embed_tokens.weight":
        return 0.3 * values / shape[1] ** 0.5  # Any larger, and each token predicts itself.
    if family in _GEMMAS and name == "model.norm.weight":
        return 5 + values
    if family == "gemma4" and name.endswith("k_norm.weight"):
        return 0.13 * (1 + 0.2 * values)  # Its scores have no other scale.
    if family.startswith("lfm") and name == "lm_head.weight":
        return 1.3 * values / shape[1] ** 0.5  # More layers, and products of three, err more.
    if name.endswith("layer_scalar"):
        return 0.7 + 0.1 * values
    if name.endswith("per_layer.weight"):
        return 0.2 * values
    if name.endswith(".bias"):
        return 0.1 * values
    if len(shape) == 1:
        return 0.2 * values + (family not in _OFFSET_GAINS)
    if ".h." in name:
        return values / shape[0] ** 0.5
    return values * (1 if ".layers." in name else 2) / shape[-1] ** 0.5


def _plant_k_bias(name, values, size):
    if name.endswith("k_proj.bias"):
        values[-1] = size  # The pair that RoPE turns most slowly, as in Qwen2.
    elif name.endswith("c_attn.bias"):
        values[2 * len(values) // 3 - 1] = size


def _plant_residual_outliers(family, name, values, size):
    is_gemma, hidden = family == "gemma3", values.shape[-1]
    readers = ("input_layernorm", "ln_1", "ln_2")
    readers += ("pre_feedforward_layernorm",) if is_gemma else ("post_attention_layernorm",)
    module = name.removesuffix(".weight")
    is_final = module.endswith(("model.norm", "ln_f"))
    if module.endswith(("embed_tokens", "wte")):
        outliers = size * (np.array([1, -1]) + 0.2 * values[:, OUTLIER_CHANNELS])
        values[:, OUTLIER_CHANNELS] = outliers / (hidden**0.5 if is_gemma else 1)
    elif module.endswith(readers) or is_final:
        # The outliers set the RMS. Bring them, and the other channels, back to about 1.
        gains = (values + is_gemma) * size * (len(OUTLIER_CHANNELS) / hidden) ** 0.5
        gains[OUTLIER_CHANNELS] /= size**2 if is_final else size  # A tied head has them too.
        values[:] = gains - is_gemma
    elif name.endswith("ln_f.bias"):
        values[OUTLIER_CHANNELS] /= size
