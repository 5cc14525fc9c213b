"""LoRA folders as PEFT saved them, against the logits that it gave."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.models import cases
from tests.models.cases import edit_json, write_adapter
from tests.random_checkpoint import write_checkpoint, write_tokenizer
from twinmac.errors import TwinmacError
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.reference import FloatModel
from twinmac.runtime.source import convert

LOGITS = np.load(cases.RECORDED / "logits.npz")


def error(folder, name):
    """As a share of the logits' range."""
    checkpoint, expected = open_checkpoint(folder), LOGITS[f"adapter-{name}"]
    model = FloatModel(checkpoint.graph, checkpoint.weights)
    found = model.logits(model.forward([cases.TOKENS]))[0, cases.POSITIONS]
    return np.abs(found - expected).max() / np.ptp(expected)


@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_an_adapter_is_merged_as_peft_applies_it(tmp_path, name):
    assert error(write_adapter(tmp_path, name), name) < 1e-4
    assert error(tmp_path / "base", name) > 1e-2


def test_so_is_one_that_lies_among_its_base_models_files(tmp_path):
    shutil.copytree(write_adapter(tmp_path, "plain"), tmp_path / "base", dirs_exist_ok=True)
    edit_json(tmp_path / "base" / "adapter_config.json", base_model_name_or_path="gone")
    assert error(tmp_path / "base", "plain") < 1e-4


def test_the_fingerprint_follows_the_adapter_and_its_base(tmp_path):
    folder = write_adapter(tmp_path, "plain")
    fingerprints = {open_checkpoint(it).fingerprint for it in (folder, tmp_path / "base")}
    edit_json(folder / "adapter_config.json", lora_alpha=6)
    fingerprints.add(open_checkpoint(folder).fingerprint)
    write_checkpoint(tmp_path / "base", seed=1)
    assert len(fingerprints | {open_checkpoint(folder).fingerprint}) == 4


def test_an_adapters_own_tokenizer_is_used(tmp_path):
    write_tokenizer(folder := write_adapter(tmp_path, "plain"), "{{ messages[0].content }}!")
    assert open_checkpoint(folder).text.chat_template.endswith("!")


@pytest.mark.parametrize("file", ["adapter/adapter_model.safetensors", "base/model.safetensors"])
def test_no_file_of_either_is_overwritten(tmp_path, file):
    with pytest.raises(TwinmacError, match="belongs to the checkpoint"):
        convert(write_adapter(tmp_path, "plain"), tmp_path / file, force=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "only a LoRA"),
        ({"init_lora_weights": "pissa"}, "changed base model"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"r": 4}, r"lora_B.weight has shape \(\d+, 3\)"),
        ({"rank_pattern": {"(": 2}}, "regular expressions"),
        ({"base_model_name_or_path": "/gone"}, "needs the base model.*/gone"),
        ({"base_model_name_or_path": "."}, "is an adapter too"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, changes, cause):
    edit_json((folder := write_adapter(tmp_path, "plain")) / "adapter_config.json", **changes)
    with pytest.raises(TwinmacError, match=cause):
        open_checkpoint(folder)


def test_no_tensor_of_an_adapter_is_passed_over(tmp_path):
    path = write_adapter(tmp_path, "plain") / "adapter_model.safetensors"
    save_file(
        {key.replace("layers.1", "layers.2"): it for key, it in load_file(path).items()}, path
    )
    with pytest.raises(TwinmacError, match=r"no place for .*layers\.2"):
        open_checkpoint(path.parent)
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(TwinmacError, match="pickled"):
        open_checkpoint(path.parent)
