"""The checkpoints on which twinmac is compared with transformers. Both read the same files."""

import io
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, processors

from tests.random_checkpoint import CHAT_TEMPLATE, FAMILIES, FIRST_FAMILIES, write_checkpoint
from tests.reported import REPORTED

RECORDED = Path(__file__).with_name("recorded")
TOKENS = [(i * i * 7 + i * 31) % 300 for i in range(150)]
POSITIONS = [0, 19, 20, 149]
"""The first, both sides of the window's edge, and one past the reference's block of queries."""


def edit_json(path, *, without=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in (values | changes).items() if k not in without}))


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def _of(family, **options):
    return partial(write_checkpoint, family=family, **options)


def _tied_but_with_its_own_head(folder):
    edit_json(write_checkpoint(folder) / "config.json", tie_word_embeddings=True)


def _tied_with_only_the_head(folder):
    _tied_but_with_its_own_head(folder)
    edit_tensors(folder, lambda old: {k: it for k, it in old.items() if "embed" not in k})


def _gpt2_as_first_published(folder):
    write_checkpoint(folder, "gpt2", n_inner=None, tie_word_embeddings=None)
    mask = {"h.0.attn.bias": np.tri(512, dtype=np.float32)[None, None]}
    edit_tensors(folder, lambda old: {k.split(".", 1)[1]: it for k, it in old.items()} | mask)


def _gemma3_with_vision(folder):
    write_checkpoint(folder, "gemma3", rope_theta=None, query_pre_attn_scalar=None)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 14}
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config))
    edit_tensors(folder, lambda old: {f"language_model.{k}": it for k, it in old.items()})


def _multimodal(family, model_type, prefix, folder):
    """With a small vision tower, whose weights are left out."""
    text = json.loads((write_checkpoint(folder, family) / "config.json").read_text())
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}
    config = {"model_type": model_type, "text_config": text}
    config |= {"tie_word_embeddings": text["tie_word_embeddings"]}
    config |= {} if family == "gemma4" else {"vision_config": vision | {"num_hidden_layers": 1}}
    (folder / "config.json").write_text(json.dumps(config))
    edit_tensors(folder, lambda old: {k.replace("model.", prefix, 1): it for k, it in old.items()})


def _nulls(family, *keys):
    def write(folder):
        edit_json(write_checkpoint(folder, family) / "config.json", **dict.fromkeys(keys))

    return write


def long_rope(original, **options):
    """For `phi3`, whose heads have six pairs that turn."""
    factors = {"short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5], "long_factor": [1, 2, 4, 9, 20, 40]}
    scaling = {"type": "longrope", **factors, **options}
    return {"rope_scaling": scaling, "original_max_position_embeddings": original}


_ORIGINAL = {"original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"type": "yarn", "factor": 8.0}
_YARN_TUNED = {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}

MODELS = {
    **{family: _of(family) for family in FAMILIES},
    **{f"{it}-outliers": _of(it, k_bias=500, residual_outliers=1000) for it in FIRST_FAMILIES},
    **{f"{it}-as-reported": _of(it, as_reported=True) for it in REPORTED},
    "llama-f16": _of("llama", dtype="F16"),
    "llama-bf16-three-shards": _of("llama", dtype="BF16", shards=3),
    "llama-biases": _of("llama", attention_bias=True, mlp_bias=True, head_dim=10),
    "llama-defaults": _of("llama", rope_theta=None, rms_norm_eps=None, num_key_value_heads=None),
    "llama-gelu": _of("llama", hidden_act="gelu_fast", rms_norm_eps=0.01),
    "llama-tied": _of("llama", tie_word_embeddings=True),
    "llama-tied-but-with-its-own-head": _tied_but_with_its_own_head,
    "llama-tied-with-only-the-head": _tied_with_only_the_head,
    "rope-parameters": _of("llama", rope_parameters={"rope_type": "default", "rope_theta": 70.0}),
    "rope-linear": _of("llama", rope_scaling={"type": "linear", "factor": 4}),
    "rope-dynamic": _of("llama", rope_scaling={"type": "dynamic", "factor": 4.0}),
    "rope-llama3": _of("llama", rope_scaling=_LLAMA3 | _ORIGINAL),
    "rope-llama3-original-at-top": _of("llama", rope_parameters=_LLAMA3, **_ORIGINAL),
    "rope-yarn": _of("qwen2", rope_scaling=_YARN | _ORIGINAL),
    "rope-yarn-tuned": _of(
        "qwen3", rope_scaling=_YARN | _YARN_TUNED | {"mscale": 2.0, "mscale_all_dim": 1.0}
    ),
    "rope-yarn-amplitude": _of("llama", rope_scaling=_YARN | {"attention_factor": 0.7}),
    "qwen2-window-off": _of("qwen2", use_sliding_window=False),
    "qwen2-layer-types": _of("qwen2", layer_types=["sliding_attention", "full_attention"]),
    "gemma3-scaled": _of("gemma3", rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma3-default-pattern": _of("gemma3", sliding_window_pattern=None, num_hidden_layers=6),
    "gemma3-with-vision": _gemma3_with_vision,
    "gpt2-as-first-published": _gpt2_as_first_published,
    "gpt2-unscaled-untied": _of("gpt2", scale_attn_weights=False, tie_word_embeddings=False),
    "gemma3-capped": _of("gemma3", final_logit_softcapping=3.0),
    "gemma2-uncapped": _nulls("gemma2", "attn_logit_softcapping", "final_logit_softcapping"),
    "gemma4-biases": _of("gemma4", attention_bias=True, use_double_wide_mlp=False),
    "gemma4-unshared": _of("gemma4", num_kv_shared_layers=0, hidden_size_per_layer_input=0),
    "gemma4-sees": partial(_multimodal, "gemma4", "gemma4", "model.language_model."),
    "mistral-no-window": _nulls("mistral", "sliding_window"),
    "mistral-layer-types": _of(
        "mistral", layer_types=["full_attention", "sliding_attention"], head_dim=18
    ),
    "ministral3-defaults": _of("ministral3", rope_parameters=None, rope_theta=None),
    "ministral3-sees": partial(_multimodal, "ministral3", "mistral3", "language_model.model."),
    "phi3-short-text": _of("phi3", **long_rope(200)),
    "phi3-long-text": _of("phi3", **long_rope(149)),
    "phi3-whole-heads": _of("phi3", partial_rotary_factor=None, num_key_value_heads=None),
    "smollm3-windows": _of(
        "smollm3", no_rope_layers=[0, 1, 1], use_sliding_window=True, sliding_window=20
    ),
    "granite-biases-tied": _of(
        "granite", attention_bias=True, mlp_bias=True, tie_word_embeddings=True
    ),
    "granite4-no-rope": _of("granite4", position_embedding_type=None),
    "olmo2-biases": _of("olmo2", attention_bias=True),
    "lfm2-biases": _of("lfm2", conv_bias=True, conv_L_cache=4, block_ff_dim=None,
                       block_auto_adjust_ff_dim=False, rope_theta=None),
    "lfm2-sees": partial(_multimodal, "lfm2", "lfm2_vl", "model.language_model."),
    "lfm3-plain": _of("lfm3", use_sandwich_norm=False, use_attention_gate=False, conv_L_cache=1),
    "lfm3-biases": _of("lfm3", attention_bias=True, conv_bias=True),
}  # fmt: skip

ADAPTERS = {
    "plain": ("llama", {"target_modules": ["q_proj", "v_proj", "down_proj"]}),
    "patterns": (
        "qwen2",
        {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}
        | {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 9}},
    ),
    "dora": ("phi3", {"target_modules": ["qkv_proj", "down_proj"], "use_dora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "embedding": ("gemma3", {"target_modules": ["embed_tokens"], "modules_to_save": ["k_norm"]}),
}
"""The base's family and PEFT's options. PEFT itself saved these in `RECORDED / "adapters"`."""


def write_adapter(folder, name):
    """Its base lies beside it."""
    write_checkpoint(folder / "base", ADAPTERS[name][0])
    return shutil.copytree(RECORDED / "adapters" / name, folder / "adapter")


PROMPTS = [
    "the user",
    "rather endless theses here, in her Hellenised nerd lore",
    " in 2024, I'LL  go\n\n",
    "cafe\u0301 한국 🙂",
    "a<|end|>b <tool> <pad>",
]
CHAT = [
    {"role": "system", "content": "Be <brief> & kind é."},
    {"role": "user", "content": " Hello "},
    {"role": "assistant", "content": "Hi 🙂"},
    {"role": "user", "content": "the end"},
]
_RICH_TEMPLATE = """\
{% set seen = namespace(users=0) %}
{% if tools is not none %}{{ raise_exception('no tools were given') }}{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {% if message.role == 'user' %}{% set seen.users = seen.users + 1 %}{% endif %}
    {% generation %}{{ message['content'] | trim }}{% endgeneration %}
{{ eos_token }}
{% endfor %}
{{ seen.users }}{{ pad_token }}{{ strftime_now('%%') }}{{ enable_thinking is defined }}
"""


def _options(folder, **changes):
    edit_json(write_checkpoint(folder) / "tokenizer_config.json", **changes)


def _template_file(folder):
    (write_checkpoint(folder) / "chat_template.jinja").write_text(_RICH_TEMPLATE)


def _named_templates(folder):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": CHAT_TEMPLATE}]
    _options(folder, chat_template=named)


def _bos_truncation_and_padding(folder):
    path = str(write_checkpoint(folder) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 0)]
    )
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(path)


def _old_special_tokens_map(folder):
    _options(folder, without=["bos_token"])
    edit_json(
        folder / "special_tokens_map.json",
        bos_token={"content": "<|turn|>", "lstrip": False},
        pad_token="<pad>",
    )


def _added_tokens(folder):
    tool = {"content": "<tool>", "lstrip": True, "normalized": False, "special": False}
    special = {"0": "<|begin|>", "1": "<|end|>", "2": "<|turn|>"}
    _options(
        folder,
        added_tokens_decoder={i: {"content": it, "special": True} for i, it in special.items()}
        | {"270": tool},
        eos_token={"__type": "AddedToken", "content": "<|end|>"},
        additional_special_tokens=["<pad>"],
    )


def _generation_config(folder):
    edit_json(write_checkpoint(folder) / "generation_config.json", eos_token_id=[2, 7])


def _vocab_and_merges(folder, **options):
    _options(folder, unk_token="<|end|>", pad_token="<|end|>", **options)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    with (folder / "merges.txt").open("a") as merges:
        merges.write("2 0\n")  # Qwen2 keeps digits apart, and GPT-2 does not.
    edit_json(folder / "vocab.json", **{"20": 270})
    edit_json(folder / "added_tokens.json", **{"<tool>": 271})
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=["<|turn|>"])


def _added_tokens_beside_the_tokenizer(folder):
    edit_json(write_checkpoint(folder) / "added_tokens.json", **{"<tool>": 270})


def _no_named_start(folder):
    """config.json has a `bos_token_id`, and Qwen2's tokenizer no `bos_token`."""
    _vocab_and_merges(folder, tokenizer_class="Qwen2Tokenizer")
    edit_json(folder / "tokenizer_config.json", without=["bos_token"])


def _sentencepiece(folder, symbols=(), **options):
    from sentencepiece import SentencePieceTrainer

    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    _options(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True, **names, **options)
    (folder / "tokenizer.json").unlink()
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(["the user is in the end there", "Hello, the other user"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=295,
        byte_fallback=True,
        user_defined_symbols=list(symbols),
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


TEXTS = {
    "plain": write_checkpoint,
    "template-file": _template_file,
    "named-templates": _named_templates,
    "bos-truncation-and-padding": _bos_truncation_and_padding,
    "old-special-tokens-map": _old_special_tokens_map,
    "added-tokens": _added_tokens,
    "generation-config": _generation_config,
    "gpt2-vocab": partial(_vocab_and_merges, tokenizer_class="GPT2Tokenizer", add_bos_token=True),
    "qwen2-vocab": partial(_vocab_and_merges, tokenizer_class="Qwen2Tokenizer"),
    "added-tokens-json": _added_tokens_beside_the_tokenizer,
    "no-named-start": _no_named_start,
    "sentencepiece-user-symbols": partial(_sentencepiece, symbols=["<tool>"]),
    "sentencepiece": _sentencepiece,
    "sentencepiece-legacy": partial(_sentencepiece, legacy=True),
}

_TOOL_TEMPLATE = """\
{{ tools | tojson(indent=1) if tools }}{{ 'fast' if enable_thinking is false }}
{% for m in messages %}
<|turn|>{{ m.role }}{{ m.reasoning_content }}{{ m.thinking }}:
    {%- if m.content is string %}{{ m.content | trim if trims else m.content }}
    {%- elif 'content' in m %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endif %}
    {%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|end|>
{% endfor %}{{ '<|turn|>assistant:' if add_generation_prompt }}"""
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"b": "é", "a": None}}}
_ASK, _OPEN = {"role": "user", "content": "the sum"}, {"role": "assistant", "content": "It is "}
_PARTS = [{"type": "text", "text": "the"}, {"type": "text", "text": "user\n"}]

CHATS = {
    "tools": {"messages": [_ASK], "tools": [_CALL]},
    "variables": {"messages": [_ASK], "variables": {"enable_thinking": False}},
    "parts": {"messages": [{"role": "user", "content": _PARTS}]},
    "nulls": {"messages": [_ASK, _OPEN | {"tool_calls": None}, _ASK | {"name": None}]},
    "call": {"messages": [_ASK, {"role": "assistant", "content": None, "tool_calls": [_CALL]}]},
    "reasoning": {"messages": [_ASK, _OPEN | {"reasoning": "hm"}, _ASK]},
    "continued": {"messages": [_ASK, _OPEN], "continues": True},
    "continued-trimmed": {"messages": [_OPEN], "continues": True, "variables": {"trims": 1}},
    "continued-parts": {"messages": [_ASK, _OPEN | {"content": _PARTS}], "continues": True},
    "not-continued": {"messages": [_ASK, _OPEN], "continues": False},
}


def write_for_chats(folder):
    (write_checkpoint(folder) / "chat_template.jinja").write_text(_TOOL_TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(f"Use {_TOOL_TEMPLATE}")
    return folder


REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_WORDS = slice(None, None, 97)
REAL_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
