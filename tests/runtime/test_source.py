import shutil
import subprocess
import sys

import pytest

import twinmac
from tests.random_checkpoint import write_checkpoint
from twinmac import TwinmacError
from twinmac.quantize import convert
from twinmac.runtime import source
from twinmac.runtime.model import Model
from twinmac.runtime.source import ModelSource


def write_toy(folder, seed=0):
    """Quick to convert."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    return write_checkpoint(folder, seed=seed, chat_template=None, **sizes)


@pytest.fixture
def checkpoint(tmp_path):
    return write_toy(tmp_path / "toy")


@pytest.fixture
def conversions(monkeypatch, own_cache):
    """The names of the checkpoints that are converted."""
    names, real = [], convert.convert

    def counting(checkpoint, *rest):
        names.append(checkpoint.name)
        real(checkpoint, *rest)

    monkeypatch.setattr(convert, "convert", counting)
    return names


def test_the_cache_is_keyed_by_content_and_recipe(tmp_path, conversions, monkeypatch):
    first = write_toy(tmp_path / "first")
    twinmac.load(first)
    twinmac.load(shutil.copytree(first, tmp_path / "copy"))
    ModelSource(first).convert(tmp_path / "copied.twinmac")
    assert conversions == ["first"]
    twinmac.load(write_toy(first, seed=1))
    monkeypatch.setattr(source, "RECIPE_VERSION", -1)
    twinmac.load(first)
    assert conversions == ["first"] * 3


def test_a_mistake_in_the_prompt_is_found_before_converting(checkpoint, conversions):
    with pytest.raises(TwinmacError, match="shorten the prompt"):
        Model(checkpoint).generate("x" * 600)
    assert conversions == []


def test_two_processes_share_one_conversion(checkpoint, own_cache):
    command = [sys.executable, "-m", "twinmac.cli", "run", checkpoint, "Hi", "--max-tokens", "8"]
    processes = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    first, second = (process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first == second
    assert [path.suffix for path in sorted((own_cache / "models").iterdir())] == [
        ".sums",
        ".twinmac",
    ]


@pytest.mark.parametrize("harm", ["flip", "cut", "swap"])
def test_a_damaged_conversion_is_made_again_and_never_copied(checkpoint, own_cache, tmp_path, harm):
    expected = twinmac.load(checkpoint).logits([5, 6])
    (entry,) = (own_cache / "models").glob("*.twinmac")
    whole = entry.read_bytes()
    ModelSource(write_toy(tmp_path / "other", seed=1)).convert(tmp_path / "other.twinmac")
    other = (tmp_path / "other.twinmac").read_bytes()
    entry.write_bytes({"flip": whole[:-9] + b"?" + whole[-8:], "cut": b"", "swap": other}[harm])
    ModelSource(checkpoint).convert(tmp_path / "out.twinmac")
    assert (tmp_path / "out.twinmac").read_bytes() == whole
    assert (twinmac.load(checkpoint).logits([5, 6]) == expected).all()
    assert entry.read_bytes() == whole


@pytest.mark.parametrize("backend", ["emulator", "float"])
@pytest.mark.parametrize("harm", ["copy", "rename", "cut"])
def test_a_model_that_changes_in_use_gives_the_old_answer_or_an_error(
    checkpoint, own_cache, tmp_path, backend, harm
):
    other = write_toy(tmp_path / "other", seed=1)
    if backend == "float":
        name, path, new = checkpoint, checkpoint / "model.safetensors", other / "model.safetensors"
    else:
        name, path, new = tmp_path / "old", tmp_path / "old", tmp_path / "new"
        ModelSource(checkpoint).convert(path)
        ModelSource(other).convert(new)
    expected = twinmac.load(name, backend).logits([5, 6, 250])
    loaded, only_opened = twinmac.load(name, backend), Model(name, backend)
    if harm == "rename":
        new.replace(path)
    else:
        path.write_bytes(new.read_bytes() if harm == "copy" else b"")
    for model in (loaded, only_opened):
        try:
            assert (model.logits([5, 6, 250]) == expected).all()
        except TwinmacError as error:
            assert "changed while it was in use" in str(error)


def test_weights_saved_during_a_conversion_are_never_cached(
    checkpoint, own_cache, monkeypatch, tmp_path
):
    original = shutil.copytree(checkpoint, tmp_path / "original")
    ModelSource(original).convert(tmp_path / "right")
    real = convert.find_outliers

    def save_others(*arguments):
        found = real(*arguments)
        write_toy(checkpoint, seed=1)
        return found

    with monkeypatch.context() as patch, pytest.raises(TwinmacError, match="changed while"):
        patch.setattr(convert, "find_outliers", save_others)
        twinmac.load(checkpoint)
    right = twinmac.load(tmp_path / "right").logits([5, 6])
    assert (twinmac.load(original).logits([5, 6]) == right).all()


def test_a_converted_file_runs_without_transformers(checkpoint, own_cache, tmp_path):
    ModelSource(checkpoint).convert(tmp_path / "file")
    script = "import sys, twinmac; twinmac.load(sys.argv[1]).generate('Hi', 2).finish();"
    command = [sys.executable, "-c", f"{script} print(*sys.modules)", tmp_path / "file"]
    modules = subprocess.check_output(command, text=True)
    assert "transformers" not in modules.split()


def test_a_converted_file_finds_its_checkpoint_only_while_that_is_unchanged(tmp_path, own_cache):
    folder, output = write_toy(tmp_path / "model"), tmp_path / "file"
    ModelSource(folder).convert(output)
    assert ModelSource(output).checkpoint.name == "model"
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(TwinmacError, match="needs its float checkpoint"):
        _ = ModelSource(output).checkpoint
    assert ModelSource(output, moved).checkpoint.name == "moved"
    write_toy(folder, seed=1)
    with pytest.raises(TwinmacError, match="is not the checkpoint"):
        _ = ModelSource(output).checkpoint
