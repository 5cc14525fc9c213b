"""Layers of any blocks and sizes, through conversion, the file and the compiler."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from tests.compiler.harness import Harness
from tests.converting import convert
from tests.quantize.dequantized import Tensors, dequantized
from tests.random_checkpoint import write_checkpoint
from twinmac.compiler import lower
from twinmac.errors import TwinmacError
from twinmac.models import blocks
from twinmac.models.blocks.attention import Attention, Rope
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.checkpoint import open_checkpoint
from twinmac.models.converted import ConvertedModel, write_converted
from twinmac.models.graph import Graph
from twinmac.models.reference import FloatModel
from twinmac.spec.config import PRESETS
from twinmac.spec.numbers import from_bf16, to_bf16
from twinmac.spec.weights import INT4, KEYS, VALUES

IDS = np.random.default_rng(0).integers(0, 300, 200)
WIDE = Attention(3, 1, 96, 0.1, Rope(tuple(0.8 ** np.arange(48))), window=30, qk_norm=True)
NARROW = Attention(4, 4, 16, 0.25, Rope(tuple(0.3 ** np.arange(8))), biases=("k", "o"))
UNEVEN = (
    (WIDE, Ffn(100)),
    (Ffn(192, "gelu", gated=False, biases=("up",)),),
    (NARROW,),
    (Ffn(64), replace(NARROW, rope=None)),
    (WIDE, Ffn(330)),
)


def convert_random(tmp_path, layers):
    """The float model, and its conversion."""
    graph, random = Graph(300, 72, 256, layers, 1e-5), np.random.default_rng(0)
    weights = Tensors()
    for name, shape in graph.tensor_shapes.items():
        size = 0.1 if len(shape) == 1 else 1 if name == "embed" else shape[-1] ** -0.5
        weights[name] = (random.normal(name.endswith("gain"), size, shape)).astype(np.float32)
    text = open_checkpoint(write_checkpoint(tmp_path / "text")).text
    names = dict.fromkeys(("name", "fingerprint", "weights_digest"), str(layers))
    copies = SimpleNamespace(read=lambda *given: weights.read(*given).copy())
    convert(SimpleNamespace(graph=graph, weights=copies, text=text, **names), tmp_path / "file")
    return FloatModel(graph, weights), ConvertedModel.open(tmp_path / "file")


def kl(model, logits):
    exact = softmax(model.logits(model.forward(IDS[None]))[0], axis=-1)
    return rel_entr(exact, softmax(logits, axis=-1)).sum(axis=-1).mean()


def assert_follows(model, converted):
    """Rounding to 4 bits errs by a tenth and to 8 by a hundredth. KL goes with the square."""
    logits = Harness(converted, PRESETS["kv260"], 200).logits(IDS)
    blind = kl(model, np.zeros_like(logits))
    assert kl(model, logits) < blind / 10
    assert kl(dequantized(converted), logits) < blind / 100
    for preset, sizes, engine in (("tiny", [1, 7, 40], "gemm"), ("kv260", [], "gemv")):
        other = Harness(converted, PRESETS[preset], 256, seed=1).logits(IDS, sizes, engine)
        np.testing.assert_array_equal(other, logits)
    harness = Harness(converted, PRESETS["kv260"], 200, seed=2)
    harness.run(IDS[:100], 0, logits="none")
    np.testing.assert_array_equal(harness.run(IDS[100:], 100, logits="last"), logits[-1:])


def test_layers_may_differ_in_their_blocks_and_in_every_size(tmp_path):
    model, converted = convert_random(tmp_path, UNEVEN)
    assert converted.graph.graph == model.graph
    assert_follows(model, converted)


def test_a_new_kind_of_block_needs_a_declaration_and_a_lowering(tmp_path, monkeypatch, request):
    page = (Path(__file__).parents[1] / "docs" / "contributing.md").read_text(encoding="utf-8")
    for package, source in zip((blocks, lower), page.split("```python\n")[1:], strict=True):
        (tmp_path / package.__name__).mkdir()
        (tmp_path / package.__name__ / "mixer.py").write_text(source.split("```")[0])
        monkeypatch.setattr(
            package, "__path__", [*package.__path__, str(tmp_path / package.__name__)]
        )
        request.addfinalizer(lambda name=package.__name__: sys.modules.pop(f"{name}.mixer", None))
    mixer = blocks.block_kinds()["mixer"](biases=("mix",))
    assert_follows(*convert_random(tmp_path, ((NARROW, mixer, Ffn(100)), (mixer, WIDE))))


def test_each_matrix_may_have_a_weight_format_of_its_own(tmp_path):
    model, plain = convert_random(tmp_path, ((NARROW, Ffn(100)),) * 3)
    formats = {"layers.1.up": KEYS, "layers.2.kv": VALUES, "head": KEYS}
    tensors = {name: plain.read(name) for name in [*plain.graph.sections, "embed"]}
    for name, form in formats.items():
        scales = from_bf16(tensors[f"{name}.scale"].view(np.uint16))
        weights = INT4.unpack(
            tensors[f"{name}.tiles"].reshape(len(scales) // 64, -1, INT4.unit_bytes)
        )
        bytes_each = np.rint(weights / 16).astype(np.int8)
        tensors[f"{name}.tiles"] = form.pack(bytes_each, np.ones_like(bytes_each[:, ::32]))
        tensors[f"{name}.scale"] = to_bf16(16 * scales)
    graph = replace(plain.graph, formats=formats)
    write_converted(tmp_path / "mixed", graph, plain.origin, tensors.values(), {})
    mixed = ConvertedModel.open(tmp_path / "mixed")
    assert mixed.graph == graph
    assert_follows(model, mixed)


def test_two_blocks_of_a_layer_may_not_share_a_name():
    with pytest.raises(TwinmacError, match=r"have the tensor layers\.0\.down\.weight"):
        _ = Graph(300, 72, 256, ((Ffn(8), Ffn(9)),), 1e-5).tensor_shapes
