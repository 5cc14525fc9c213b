"""From what the user typed, a folder or a Hugging Face id, to files on this machine.

A model from the Hub is the files of one commit. Other tools leave parts of commits in the Hub's
cache, so a snapshot there is used without the network only if it is known to be whole.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from twinmac.errors import TwinmacError, require_type
from twinmac.host.cache import cached, source_digest
from twinmac.models.checkpoint.adapter import Adapter
from twinmac.models.checkpoint.files import (
    ADAPTER,
    ADAPTER_WEIGHTS,
    CONFIG,
    CONVERTED_SUFFIX,
    INDEX,
    SINGLE,
    has_base_model,
    is_side_file,
    no_weights,
    require_config,
    weight_files,
)

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_HUB_FILE = re.compile(
    r"(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})[/:](?P<name>\w[\w./-]{0,255}\.twinmac)"
)


def local_path(model: str | Path) -> Path | None:
    """The file or folder that `model` names, if there is one."""
    require_type("model", model, str | os.PathLike, "a Hugging Face id or a path")
    path = os.path.expanduser(model)
    return Path(path) if os.path.exists(path) else None


def find_config(model: str | Path) -> Path:
    """The config.json of a model or of an adapter's base, or the JSON file that `model` names."""
    path = _own_config(model)
    return _own_config(base_of(path.parent)) if path.name == ADAPTER else path


def base_of(folder: Path) -> str:
    """The model that the adapter in a folder was trained on."""
    base = Adapter(folder).base
    try:
        if _own_config(base).name == ADAPTER:
            raise TwinmacError(f"{base} is an adapter too")
    except TwinmacError as error:
        raise TwinmacError(
            f"the adapter in {folder} needs the base model that {ADAPTER} names, but {error}"
        ) from None
    return base


def find_checkpoint(model: str | Path, judge: Callable[[Path], object]) -> Path:
    """The folder with all of a model's own files. `judge` sees a config before a long download."""
    config = _own_config(model)
    if config.name not in (CONFIG, ADAPTER):
        raise TwinmacError(f"{model} has no weights: give the checkpoint's folder")
    if local_path(model) or _is_whole(str(model), config.parent):
        return config.parent
    with _latest_commit(str(model)) as (names, download):
        config = download(_config_name(model, names))
        weights = [ADAPTER_WEIGHTS] if ADAPTER in names else []
        if has_base_model(names):
            judge(config)
            weights.append(INDEX if INDEX in names and SINGLE not in names else SINGLE)
        for name in set(weights) - set(names):
            raise no_weights(model, names, name)
        for name in (*filter(is_side_file, names), *weights):
            download(name)
        for path in weight_files(config.parent):
            download(path.name)
        return config.parent


def find_converted(model: str | Path) -> Path | None:
    """The file that a name such as `someone/model/file.twinmac` means on Hugging Face."""
    if local_path(model) or not (match := _HUB_FILE.fullmatch(str(model))):
        return None
    repository, name = match["repository"], match["name"]
    if ".." in name.split("/") or local_path(repository):
        return None
    if (snapshot := _cached_snapshot(repository)) and (snapshot / name).is_file():
        return snapshot / name
    with _latest_commit(repository) as (names, download):
        if name not in names:
            others = ", ".join(it for it in names if it.endswith(CONVERTED_SUFFIX)) or "none"
            raise TwinmacError(f"{repository} has no file {name}. Its converted models: {others}")
        return download(name)


def _config_name(model: str | Path, file_names: list[str]) -> str:
    require_config(model, file_names)
    return CONFIG if has_base_model(file_names) else ADAPTER


def _own_config(model: str | Path) -> Path:
    path = local_path(model)
    if path and path.is_dir():
        return path / _config_name(model, os.listdir(path))
    if path:
        if path.suffix.lower() != ".json":
            raise TwinmacError(f"{model} is a single file: give the checkpoint's folder")
        return path
    if not _HUB_ID.fullmatch(str(model)):
        raise TwinmacError(f"cannot find the model {str(model)[:200]!r}: no such file or folder")
    snapshot = _cached_snapshot(str(model))
    names = os.listdir(snapshot) if snapshot and snapshot.is_dir() else []
    if snapshot and (name := CONFIG if has_base_model(names) else ADAPTER) in names:
        return snapshot / name
    with _latest_commit(str(model)) as (names, download):
        return download(_config_name(model, names))


def _cached_snapshot(model: str) -> Path | None:
    """Follows the cache's documented layout: importing the library's own look-up takes 0.1 s."""
    root = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{model.replace('/', '--')}"
    main = root / "refs" / "main"
    return root / "snapshots" / main.read_text().strip() if main.exists() else None


def _is_whole(model: str, snapshot: Path) -> bool:
    def listed_by_hf_download() -> list[str]:
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            return [file.path for file in get_cached_repo_tree(model, revision=snapshot.name)]
        except (errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            raise LookupError from None

    with suppress(LookupError):
        names = _file_names(model, snapshot.name, listed_by_hf_download)
        needed = [name for name in names if is_side_file(name) or name in (SINGLE, ADAPTER_WEIGHTS)]
        weights = weight_files(snapshot)
        return bool(weights or not has_base_model(names)) and all(
            it.exists() for it in (*map(snapshot.joinpath, needed), *weights)
        )
    return False


def _file_names(model: str, commit: str, find: Callable[[], list[str]]) -> list[str]:
    """All the files of a commit. They never change, so they are found once."""
    key = source_digest((), model, commit)
    path = cached("commits", key, lambda path: path.write_text(json.dumps(find())))
    return json.loads(path.read_bytes())


@contextmanager
def _latest_commit(model: str) -> Iterator[tuple[list[str], Callable[[str], Path]]]:
    """Yield its file names and a function that downloads one. Explains any failure."""
    from huggingface_hub import HfApi, errors

    hub, snapshot = HfApi(), _cached_snapshot(model)
    as_it_is = f". To use what is cached as it is, give the folder {snapshot}" if snapshot else ""
    try:
        if constants.HF_HUB_OFFLINE:
            raise TwinmacError(
                f"{model} is no folder, nor known to be whole in the Hugging Face cache, "
                f"and HF_HUB_OFFLINE is set{as_it_is}"
            )
        commit = hub.resolve_revision(model).resolved
        names = _file_names(model, commit, lambda: hub.list_repo_files(model, revision=commit))
        yield names, lambda name: Path(hub.hf_hub_download(model, name, revision=commit))
    except TwinmacError:
        raise
    except errors.GatedRepoError:
        raise TwinmacError(
            f"{model} is gated: accept its licence on its Hugging Face page and run `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise TwinmacError(
            f"cannot find the model {model}: it is no folder here, and no repository that you can "
            "see on Hugging Face. Check the spelling, or run `hf auth login` if it is private"
        ) from None
    except Exception as error:  # Its HTTP library, and so these classes, change between versions.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TwinmacError(
            f"{model} is not a folder, and cannot be downloaded from Hugging Face: "
            f"{cause.rstrip('.')}{as_it_is}"
        ) from None
