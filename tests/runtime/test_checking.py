"""A conversion ends by checking itself, and says where a broken model goes wrong."""

from dataclasses import replace

import pytest
from scipy.special import rel_entr, softmax

import twinmac
from tests.models.cases import edit_tensors
from tests.random_checkpoint import write_checkpoint
from twinmac import TwinmacError
from twinmac.models.converted import ConvertedModel
from twinmac.quantize import convert as converting
from twinmac.quantize import sections
from twinmac.runtime import checking
from twinmac.runtime.source import convert

pytestmark = pytest.mark.usefixtures("own_cache")


def test_a_conversion_prints_and_stores_its_loss(tmp_path, checkpoint, capsys):
    convert(checkpoint, tmp_path / "model")
    check = ConvertedModel.open(tmp_path / "model").check
    assert (
        f"KL {check['kl']:.3g}, top-1 agreement {check['top1_agreement']:.1%}"
        in capsys.readouterr().err
    )

    models = twinmac.load(checkpoint, "float"), twinmac.load(tmp_path / "model")
    tokens = models[0].text.encode(checking.trial_text())[:512]
    exact, ours = (softmax(it.logits(tokens), axis=1) for it in models)
    assert check == {
        "kl": pytest.approx(rel_entr(exact, ours).sum(axis=1).mean(), rel=1e-3),
        "top1_agreement": (exact.argmax(axis=1) == ours.argmax(axis=1)).mean(),
        "tokens": 512,
    }


def huge_scores(tensors):
    """Qwen's biases in pairs that turn so fast that no fixed vector takes them out of the keys."""
    for name, size in (("q", 69), ("k", 175)):
        prefix = f"model.layers.1.self_attn.{name}_proj"
        tensors[f"{prefix}.weight"].reshape(-1, 64, 128)[:, [20, 52]] = 0
        tensors[f"{prefix}.bias"].reshape(-1, 64)[:, [20, 52]] = size
    return tensors


def test_a_model_that_the_device_cannot_compute_is_refused_with_the_place(tmp_path, capsys):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 3}
    options = {"rope_theta": 1e6, "use_sliding_window": False}
    folder = write_checkpoint(tmp_path / "checkpoint", "qwen2", **sizes, **options)
    edit_tensors(folder, huge_scores)
    place = "in the attention of layer 1, in its scores"
    for attempt in (lambda: convert(folder, tmp_path / "model"), lambda: twinmac.load(folder)):
        with pytest.raises(TwinmacError, match=f"does not survive.*plain rounding.*{place}"):
            attempt()
    assert not (tmp_path / "model").exists()

    convert(folder, tmp_path / "model", keep_broken=True)
    assert place in capsys.readouterr().err
    twinmac.load(tmp_path / "model")
    assert place in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "layer", "matrix", "place"),
    [
        ("llama", 0, "down", "FFN of layer 0, in the rounding of its weights"),
        ("lfm2", 2, "conv_c", "convolution of layer 2, in the rounding of its weights"),
        ("gemma4", 3, "lookup_out", "lookup of layer 3, in the rounding of its weights"),
        ("gpt2", 1, "o", "attention of layer 1, in the rounding of its weights"),
    ],
)
def test_a_matrix_that_is_spoilt_is_found(tmp_path, monkeypatch, family, layer, matrix, place):
    def spoilt(device, own, rounded):
        if own.index == layer:
            rounded[matrix] = [
                replace(it, channel_scales=-4 * it.channel_scales) for it in rounded[matrix]
            ]
        return sections.layer_sections(device, own, rounded)

    monkeypatch.setattr(converting, "layer_sections", spoilt)
    with pytest.raises(TwinmacError, match=place):
        convert(write_checkpoint(tmp_path / "checkpoint", family), tmp_path / "model")


def test_a_model_that_is_merely_sensitive_passes(tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint")
    edit_tensors(folder, lambda old: old | {"lm_head.weight": 3 * old["lm_head.weight"]})
    convert(folder, tmp_path / "model")
    check = ConvertedModel.open(tmp_path / "model").check
    assert check["kl"] > 2 * checking.ORDINARY_KL and "fault" not in check
