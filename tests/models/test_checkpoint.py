import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models.cases import edit_json, edit_tensors
from tests.random_checkpoint import write_checkpoint
from twinmac.errors import TwinmacError
from twinmac.models import families
from twinmac.models.checkpoint import open_checkpoint, read_graph
from twinmac.models.checkpoint.weights import CheckpointWeights
from twinmac.models.text import Text

UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "model")


def assert_refused(model, cause):
    with pytest.raises(TwinmacError, match=cause) as error:
        open_checkpoint(model)
    assert "\n" not in str(error.value)


def test_rows_come_from_the_right_share_of_a_fused_transposed_matrix(tmp_path):
    weights = open_checkpoint(write_checkpoint(tmp_path, "gpt2")).weights
    fused = load_file(tmp_path / "model.safetensors")["transformer.h.1.attn.c_attn.weight"]
    read = weights.read("layers.1.k.weight", slice(70, 80))
    np.testing.assert_array_equal(read, fused[:, 142:144].T)
    read = weights.read("layers.1.v.weight", np.array([5, 0, 5]))
    np.testing.assert_array_equal(read, fused[:, [149, 144, 149]].T)


def test_the_fingerprint_ignores_place_and_shards(folder, tmp_path):
    elsewhere = write_checkpoint(tmp_path / "elsewhere", shards=3)
    assert open_checkpoint(elsewhere).fingerprint == open_checkpoint(folder).fingerprint


def flip_one_bit_unseen(folder):
    path = folder / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        flip_one_bit_unseen,
        lambda folder: edit_json(folder / "config.json", rope_theta=5001.0),
        lambda folder: edit_json(folder / "generation_config.json", eos_token_id=2),
        lambda folder: (folder / "chat_template.jinja").write_text("other"),
    ],
)
def test_the_fingerprint_follows_the_content(folder, change):
    before = open_checkpoint(folder).fingerprint
    change(folder)
    assert open_checkpoint(folder).fingerprint != before


def test_a_second_opening_reads_no_weight(folder, monkeypatch):
    first = open_checkpoint(folder).fingerprint
    monkeypatch.delattr(CheckpointWeights, "read")
    assert open_checkpoint(folder).fingerprint == first


def test_a_second_opening_imports_nothing_slow(folder):
    open_checkpoint(folder)
    program = (
        "import sys; from twinmac.models.checkpoint import open_checkpoint;"
        "open_checkpoint(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, folder], text=True).split()
    assert not {"ml_dtypes", "jinja2", "transformers", "huggingface_hub.hf_api"} & set(modules)


def test_a_graph_needs_only_the_config(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    assert read_graph(tmp_path) == read_graph(tmp_path / "config.json")
    assert read_graph(tmp_path).blocks[0].head_size == 18


def test_files_saved_by_a_windows_editor_mean_the_same(folder):
    (folder / "chat_template.jinja").write_text("a\nb")
    before = open_checkpoint(folder).fingerprint
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert open_checkpoint(folder).fingerprint == before


def test_code_in_a_checkpoint_is_never_run(folder, monkeypatch):
    for name in ("custom", "json", "jinja2"):
        (folder / f"{name}.py").write_text("open('ran', 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", None]})
    monkeypatch.chdir(folder)
    assert Text(open_checkpoint(".").text).encode_chat([{"role": "user", "content": "Hi"}])
    assert not (folder / "ran").exists()


def test_the_family_in_the_docs_needs_only_its_own_file(folder, tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs" / "your-own-model.md").read_text()
    (tmp_path / "windowed.py").write_text(page.split("```python\n")[1].split("```")[0])
    edit_json(folder / "config.json", model_type="windowed", sliding_window=7)
    assert_refused(folder, "windowed")
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop(f"{families.__name__}.windowed"))
    assert [attention.window for attention, _ in open_checkpoint(folder).graph.layers] == [7, 7]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "mamba"}, 'model_type is "mamba".*gpt2, .*llama, '),
        ("llama", {"model_type": "qwen3_moe", "num_experts": 128}, "a mixture of experts"),
        (
            "llama",
            {"model_type": "qwen3_5", "text_config": {"linear_num_value_heads": 16}},
            "DeltaNet",
        ),
        (
            "llama",
            {
                "model_type": "mistral3",
                "text_config": {"model_type": "mistral4", "n_routed_experts": 8},
            },
            "experts",
        ),
        ("granite4", {"layer_types": ["attention", "mamba"]}, "a Mamba state space"),
        ("granite4", {"num_local_experts": 4}, "a mixture of experts"),
        ("granite", {"residual_multiplier": -1}, "residual_multiplier is -1"),
        ("gemma4", {"enable_moe_block": True}, "a mixture of experts"),
        ("gemma4", {"attention_k_eq_v": True}, "attention_k_eq_v"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "causal"),
        ("gemma4", {"num_kv_shared_layers": 3}, "keys of its own"),
        ("gemma4", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("gemma4", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 80}}}, "must be alike"),
        ("lfm2", {"conv_L_cache": 9}, "conv_L_cache is 9"),
        ("lfm2", {"conv_L_cache": 4}, r"conv.conv.weight has shape \(72, 1, 3\)"),
        ("lfm3", {"layer_types": ["mamba"] * 4}, "layer_types"),
        (
            "phi3",
            {"rope_scaling": {"type": "longrope", "short_factor": [1]}},
            "must have 6 numbers",
        ),
        ("phi3", {"num_key_value_heads": 1}, "qkv_proj.weight has shape"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("llama", {"model_type": None}, "has no model_type"),
        ("llama", {"hidden_size": None}, "has no hidden_size"),
        ("llama", {"rope_theta": None}, "has no rope_theta"),
        ("llama", {"rms_norm_eps": None}, "has no rms_norm_eps"),
        ("llama", {"hidden_size": "72"}, "hidden_size.*int"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers.*1,024"),
        ("llama", {"num_key_value_heads": 3}, "must divide the 4"),
        ("llama", {"head_dim": 17}, "even number"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ("llama", {"rope_theta": 10**400}, "rope_theta"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings.*bool"),
        ("llama", {"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "no short_factor"),
        ("llama", {"rope_scaling": {"type": "mrope"}}, "mrope"),
        ("llama", {"rope_parameters": {"rope_type": "new"}}, 'rope_type is "new"'),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "has no factor"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "rope_type"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "full_attention"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen2", {"is_causal": None}, "is_causal is null"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("gemma3", {"hidden_activation": None}, "hidden_activation is null"),
        ("gemma3", {"query_pre_attn_scalar": None}, "query_pre_attn_scalar is null"),
        ("gpt2", {"scale_attn_weights": None}, "scale_attn_weights is null"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "truncate": None}}, "truncate is null"),
        ("llama", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "already quantised"),
        ("llama", {"intermediate_size": 101}, r"shape \(100, 72\).*implies \(101, 72\)"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor layers.2.input_layernorm.weight"),
        ("llama", {"eos_token_id": "1"}, "eos_token_id"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ("gemma3", {"final_logit_softcapping": 0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 9.0}}, "rope_parameters"),
        ("gemma3", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "gelu"}, 'activation_function is "gelu"'),
        ("gpt2", {"n_head": 5}, "n_head"),
    ],
)
def test_a_config_is_honoured_or_refused(tmp_path, family, changes, cause):
    edit_json(write_checkpoint(tmp_path, family) / "config.json", **changes)
    assert_refused(tmp_path, cause)


def with_last(values, value):
    values[-1, -1] = value
    return values


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: with_last(values, np.nan), "has NaN"),
        (lambda values: with_last(values, -np.inf), "has NaN or infinite"),
        (lambda values: values.astype(np.int8), "is I8, as in a quantised model"),
        (lambda values: values.T.copy(), r"has shape \(72, 100\)"),
    ],
)
def test_a_bad_tensor_is_named(folder, change, cause):
    edit_tensors(folder, lambda old: old | {UP: change(old[UP])})
    assert_refused(folder, f"{UP} {cause}")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "is truncated"),
        ("model.safetensors", lambda data: data[:100], "is truncated"),
        ("model.safetensors", lambda data: b"", "is truncated"),
        ("model.safetensors", lambda data: LFS_POINTER.encode(), "is a Git LFS pointer"),
        ("tokenizer.json", lambda data: LFS_POINTER.encode(), "is a Git LFS pointer"),
        ("tokenizer.json", lambda data: data[:-9], "is not valid JSON"),
        ("config.json", lambda data: data[:-9], "is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, change, cause):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    assert_refused(folder, f"{name} {cause}")


@pytest.mark.parametrize(
    ("name", "new_name", "cause"),
    [
        ("model.safetensors", "pytorch_model.bin", "pickled weights only"),
        ("model.safetensors", "model.gguf", "GGUF"),
        ("model.safetensors", "model-00001-of-00002.safetensors", "which lists the shards"),
        ("model.safetensors", "gone", "has no weights"),
        ("tokenizer.json", "gone", "has no tokenizer"),
        ("config.json", "gone", "has no config.json"),
    ],
)
def test_a_missing_file_is_named(folder, name, new_name, cause):
    (folder / name).rename(folder / new_name)
    assert_refused(folder, cause)


def test_an_empty_template_file_is_refused(folder):
    (folder / "chat_template.jinja").touch()
    assert_refused(folder, "chat_template.jinja is empty")


def test_a_missing_shard_is_named(tmp_path):
    write_checkpoint(tmp_path, shards=3)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    assert_refused(tmp_path, "model-00002-of-00003.safetensors is missing")


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    expected = open_checkpoint(write_checkpoint(tmp_path, shards=2)).fingerprint
    first, second = sorted(tmp_path.glob("model-*"))
    for source, target in ((first, second), (second, first)):
        stale = {name: -values for name, values in load_file(source).items()}
        save_file(stale | load_file(target), target)
    assert open_checkpoint(tmp_path).fingerprint == expected


def test_two_names_for_one_tensor_are_refused(folder):
    edit_tensors(folder, lambda old: old | {UP.removeprefix("model."): -old[UP]})
    assert_refused(folder, "holds one tensor twice")


def test_a_tokenizer_that_transformers_cannot_read_is_named(folder):
    edit_json(folder / "tokenizer.json", model={"type": "New"})
    assert_refused(folder, "cannot read the tokenizer")


def test_a_checkpoint_that_changes_as_it_is_checked_is_not_remembered(folder, monkeypatch):
    digest, expected = CheckpointWeights.digest, read_graph(folder)

    def edit_meanwhile(*arguments):
        edit_json(folder / "config.json", rope_theta=70.0)
        return digest(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWeights, "digest", edit_meanwhile)
        assert_refused(folder, "changed while it was in use")
    assert open_checkpoint(folder).graph != expected


def test_an_index_cannot_leave_its_folder(tmp_path):
    index = write_checkpoint(tmp_path, shards=2) / "model.safetensors.index.json"
    edit_json(index, weight_map={UP: "../model.safetensors"})
    assert_refused(tmp_path, "outside its folder")


def test_a_tokenizer_larger_than_the_embedding_is_refused(tmp_path):
    assert open_checkpoint(write_checkpoint(tmp_path, vocab_size=270))
    assert_refused(write_checkpoint(tmp_path, vocab_size=269), "270 tokens.*only 269")


def test_a_path_that_is_no_checkpoint_is_refused(folder):
    assert_refused(folder / "model.safetensors", "give the checkpoint's folder")
    assert_refused(folder / "nothing", "no such file or folder")
    assert_refused("", "no such file or folder")
    assert_refused("~nobody-of-this-name/model", "no such file or folder")
    assert_refused("x/" * 5000, "no such file or folder")
