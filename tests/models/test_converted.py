import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from twinmac.errors import TwinmacError
from twinmac.models import converted
from twinmac.models.converted import ConvertedModel, Source, is_converted, write_converted
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.graph import Graph, Layer, Rope
from twinmac.models.text import TextSpec

LAYERS = (Layer(Rope((1.0, 1 / 3), amplitude=1.1), window=7), Layer(None))
GRAPH = DeviceGraph(
    Graph(11, 9, 20, 2, 1, 4, 50, LAYERS, 0.5, 1e-5, learned_positions=True, biases=("q", "o")),
    pre_norm_gains=True,
)
TEXT = TextSpec('{"é": 1}', "{{ messages }}", {"eos_token": "</s>"}, (2, 3))
SOURCE = Source("someone/modèle", "0123abcd", {"recipe": 1, "calibration": None})
IMAGE = np.random.default_rng(0).integers(0, 256, sum(GRAPH.sections.values()), np.uint8)
EMBED = np.arange(99, dtype=np.uint16).reshape(11, 9)


def write(path):
    write_converted(path, GRAPH, TEXT, SOURCE, [IMAGE[:100], IMAGE[100:], EMBED])
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("converted") / "model")


def test_a_file_gives_back_all_that_was_written(path):
    model = ConvertedModel.open(path)
    assert is_converted(path)
    assert (model.graph, model.text, model.source) == (GRAPH, TEXT, SOURCE)
    np.testing.assert_array_equal(model.image, IMAGE, strict=True)
    np.testing.assert_array_equal(model.embed, EMBED, strict=True)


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
