"""The sizes and settings of published models, as their config.json gives them."""

import json

_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)


def _config(*sizes, **others):
    return dict(zip(_KEYS, sizes, strict=True)) | {"max_position_embeddings": 8192} | others


def _lfm2(hidden, ffn, heads):
    return _config(
        "lfm2", 16, hidden, ffn, heads, 8, 64, 65_536, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    )


def _gemma4(layers, hidden, ffn, kv_heads, period, shared, **others):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    others |= {"layer_types": kinds * (layers // period), "num_kv_shared_layers": shared}
    sizes = "gemma4_text", layers, hidden, ffn, 8, kv_heads, 256, 262_144
    return _config(*sizes, final_logit_softcapping=30.0, **others)


_GRANITE_4 = {
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "layer_types": ["attention"] * 28,
}

PUBLISHED = {
    "SmolLM2-135M": _config("llama", 30, 576, 1536, 9, 3, 64, 49_152),
    "SmolLM2-360M": _config("llama", 32, 960, 2560, 15, 5, 64, 49_152),
    "SmolLM2-1.7B": _config("llama", 24, 2048, 8192, 32, 32, 64, 49_152),
    "SmolLM3-3B": _config("smollm3", 36, 2048, 11_008, 16, 4, 128, 128_256),
    "Llama 3.2 1B": _config("llama", 16, 2048, 8192, 32, 8, 64, 128_256),
    "Llama 3.2 3B": _config("llama", 28, 3072, 8192, 24, 8, 128, 128_256),
    "Qwen2.5-0.5B": _config("qwen2", 24, 896, 4864, 14, 2, 64, 151_936),
    "LFM2-350M, LFM2.5-350M": _lfm2(1024, 6656, 16),
    "LFM2-700M": _lfm2(1536, 10_240, 24),
    "LFM2-1.2B, LFM2.5-1.2B": _lfm2(2048, 12_288, 32),
    "LFM3-1.7B": _config("lfm3", 24, 2048, 7680, 16, 4, 128, 128_000),
    "Gemma 2 2B": _config("gemma2", 26, 2304, 9216, 8, 4, 256, 256_000),
    "Gemma 3 1B": _config("gemma3_text", 26, 1152, 6912, 4, 1, 256, 262_144, sliding_window=512),
    "Gemma 4 E2B": _gemma4(35, 1536, 6144, 1, period=5, shared=20, use_double_wide_mlp=True),
    "Gemma 4 E4B": _gemma4(42, 2560, 10_240, 2, period=6, shared=18),
    "Granite 3.3 2B": _config("granite", 40, 2048, 8192, 32, 8, 64, 49_159),
    "Granite 4.0 350M": _config(
        "granitemoehybrid",
        28,
        1024,
        2048,
        16,
        4,
        64,
        100_352,
        shared_intermediate_size=2048,
        **_GRANITE_4,
    ),
    "Ministral 3 3B": _config("ministral3", 26, 3072, 9216, 32, 8, 128, 131_072),
    "Mistral 7B": _config("mistral", 32, 4096, 14_336, 32, 8, 128, 32_000),
    "OLMo 2 1B": _config("olmo2", 16, 2048, 8192, 16, 16, 128, 100_352),
    "Phi-3-mini": _config("phi3", 32, 3072, 8192, 32, 32, 96, 32_064, sliding_window=2047),
    "Phi-4-mini": _config("phi3", 32, 3072, 8192, 24, 8, 128, 200_064, partial_rotary_factor=0.75),
}


def write_config(folder, name, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(PUBLISHED[name] | changes))
    return path
