import json
import zlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from twinmac.errors import TwinmacError
from twinmac.models import converted
from twinmac.models.blocks.attention import Attention, Rope
from twinmac.models.blocks.ffn import Ffn
from twinmac.models.converted import ConvertedModel, Origin, is_converted, write_converted
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.graph import Graph
from twinmac.models.text import TextSpec

LAYERS = (
    (Attention(2, 1, 4, 0.5, Rope((1.0, 1 / 3), 1.1), window=7, biases=("q", "o")), Ffn(20)),
    (Attention(1, 1, 6, 0.4, qk_norm=True), Ffn(9, "gelu", gated=False, post_norm=True)),
)
GRAPH = DeviceGraph(Graph(11, 9, 50, LAYERS, 1e-5, learned_positions=True), pre_norm_gains=True)
TEXT = TextSpec('{"é": 1}', "{{ messages }}", {"eos_token": "</s>"}, (2, 3))
ORIGIN = Origin("someone/modèle", "0123abcd", {"recipe": 1, "calibration": None}, "4567")
IMAGE = np.random.default_rng(0).integers(0, 256, sum(GRAPH.sections.values()), np.uint8)
EMBED = np.arange(99, dtype=np.uint16).reshape(11, 9)


def write(path):
    others = {"text": TEXT.to_json().encode(), "later": b"optional"}
    write_converted(path, GRAPH, ORIGIN, [IMAGE[:100], IMAGE[100:], EMBED], others)
    return path


def rewritten(path, change):
    """With its header changed and its tensors in the reverse order, by docs/file-format.md."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    old = json.loads(data[8:start])
    header, body = {"__metadata__": old.pop("__metadata__")}, b""
    for name in [*reversed([*old][:-1]), "checksum"]:
        first, end = old[name]["data_offsets"]
        header[name] = old[name] | {"data_offsets": [len(body), len(body) + end - first]}
        body += data[start + first : start + end]
    text = change(json.dumps(header, separators=(",", ":"))).encode()
    data = len(text).to_bytes(8, "little") + text + body[:-4]
    path.with_name("rewritten").write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))
    return path.with_name("rewritten")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("converted") / "model")


@pytest.mark.parametrize("reordered", [False, True])
def test_a_file_gives_back_all_that_was_written_wherever_its_header_puts_it(path, reordered):
    model = ConvertedModel.open(rewritten(path, str) if reordered else path)
    assert is_converted(path)
    assert (model.graph, model.text, model.origin) == (GRAPH, TEXT, ORIGIN)
    assert model.read("later").tobytes() == b"optional"
    assert model.image.ctypes.data % 64 == 0
    np.testing.assert_array_equal(model.image, IMAGE, strict=True)
    np.testing.assert_array_equal(model.read_image(6464, 9000), IMAGE[6464:][:9000])
    assert [model.embedding(it) for it in (10, 0, 10)] == [
        EMBED[it].tobytes() for it in (10, 0, 10)
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("ffn\\", "experts\\", "later twinmac, which knows 'experts'"),
        ("gelu", "relu", "later twinmac, which knows 'relu'"),
        ('\\"qk_norm', '\\"cap\\": 30, \\"qk_norm', "later twinmac, which knows .*'cap'"),
        ("layers.1.up.tiles", "other", "no tensor layers.1.up.tiles"),
    ],
)
def test_what_a_file_needs_and_this_release_lacks_is_named(path, old, new, cause):
    with pytest.raises(TwinmacError, match=cause):
        ConvertedModel.open(rewritten(path, lambda header: header.replace(old, new)))


def test_the_safetensors_library_reads_every_section(path):
    tensors = load_file(path)
    np.testing.assert_array_equal(np.concatenate([tensors[it] for it in GRAPH.sections]), IMAGE)
    assert tensors["embed"].dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(tensors["embed"].view(np.uint16), EMBED)


@given(at=st.integers(0, 4000) | st.integers(-400, -1) | st.integers(0, len(IMAGE)))
@pytest.mark.parametrize("harm", ["flip", "cut", "insert"])
def test_any_damage_is_reported(path, harm, at):
    data = bytearray(path.read_bytes())
    if harm == "flip":
        data[at] ^= 1 << at % 8
    elif harm == "cut":
        del data[at:]
    else:
        data.insert(at, 32)
    path.with_name("damaged").write_bytes(data)
    with pytest.raises(TwinmacError, match=r"is damaged|is not a converted model"):
        ConvertedModel.open(path.with_name("damaged"))


def test_another_format_version_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(converted, "FORMAT_VERSION", 99)
        write(tmp_path / "model")
    with pytest.raises(TwinmacError, match="format version 99"):
        ConvertedModel.open(tmp_path / "model")


def test_other_files_are_not_taken_for_converted_ones(tmp_path):
    save_file({"embed": EMBED}, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "empty").touch()
    for name in ("model.safetensors", "empty", "missing", "."):
        assert not is_converted(tmp_path / name)
        with pytest.raises(TwinmacError, match="not a converted model"):
            ConvertedModel.open(tmp_path / name)
