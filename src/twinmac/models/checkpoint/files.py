"""Which files make up a checkpoint, and how to tell that one has changed."""

import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from twinmac.errors import TwinmacError
from twinmac.models.settings import Settings

CONFIG = "config.json"
CONVERTED_SUFFIX = ".twinmac"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model")

_SIDE_FILES = (
    *VOCABULARIES,
    *(CONFIG, ADAPTER, "generation_config.json", "tokenizer_config.json", "tokenizer.*.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

Stamp = tuple[int, ...]


def stamp(status: os.stat_result) -> Stamp:
    """Changes when a file does, even if its size and modification time are put back."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed(path: Path) -> TwinmacError:
    return TwinmacError(f"{path} changed while it was in use: run again once it is written")


def is_side_file(name: str) -> bool:
    """Whether a file of this name, which holds no weights, bears on what a model does."""
    return any(fnmatchcase(name, it) and name.count("/") == it.count("/") for it in _SIDE_FILES)


def side_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in _SIDE_FILES for path in folder.glob(pattern)})


def has_base_model(file_names: Collection[str]) -> bool:
    """Whether a folder has more than an adapter, which may come with a config.json."""
    return ADAPTER not in file_names or SINGLE in file_names or INDEX in file_names


def weight_map(folder: Path) -> dict[str, str]:
    """The shard that the index gives each tensor. Empty if the weights are not in shards."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return {}
    shards = Settings.read(folder / INDEX).section("weight_map")
    for name in (shards.get(tensor, str) for tensor in shards.values):
        if Path(name).name != name:
            raise TwinmacError(f"{folder / INDEX} names {name!r}, which is outside its folder")
    return dict(shards.values)


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights; none if the folder has no safetensors."""
    names = [SINGLE] if (folder / SINGLE).exists() else sorted(set(weight_map(folder).values()))
    return [folder / name for name in names]


def stamps(folder: Path) -> dict[Path, Stamp]:
    """Of all the files that are read."""
    paths = *side_files(folder), folder / INDEX, folder / ADAPTER_WEIGHTS, *weight_files(folder)
    return {path: stamp(path.stat()) for path in paths if path.exists()}


def is_part_of(folder: Path, path: Path) -> bool:
    """Whether `path` is a file of a checkpoint under any name, or would become one."""
    if path.exists():
        return any(it.exists() and it.samefile(path) for it in (*folder.iterdir(), *stamps(folder)))
    name = os.path.relpath(path.resolve(), folder.resolve())
    return is_side_file(name) or name in (SINGLE, INDEX, ADAPTER_WEIGHTS)


def require_config(model: str | Path, file_names: Collection[str]) -> None:
    if CONFIG not in file_names and ADAPTER not in file_names:
        converted = [f"{model}/{it}" for it in file_names if it.endswith(CONVERTED_SUFFIX)]
        cure = f". For its converted model, give {min(converted)}" if converted else ""
        raise TwinmacError(f"{model} is not a transformers checkpoint: it has no {CONFIG}{cure}")


def no_weights(model: str | Path, file_names: list[str], wanted: str = SINGLE) -> TwinmacError:
    """Why a checkpoint with these files, and no safetensors to load, is refused."""
    shards = any(name.endswith(".safetensors") and name.startswith("model") for name in file_names)
    if shards and wanted == SINGLE:
        return TwinmacError(f"{model} has neither {SINGLE} nor {INDEX}, which lists the shards")
    if any(name.endswith(".gguf") for name in file_names):
        return TwinmacError(f"{model} has GGUF weights only: use the original float checkpoint")
    if any(name.endswith(_PICKLE_SUFFIXES) for name in file_names):
        return TwinmacError(
            f"{model} has pickled weights only, which can run code: save them as safetensors"
        )
    return TwinmacError(f"{model} has no weights: {wanted} is missing")
