"""A checkpoint's tokenizer, chat template and stop tokens, as transformers reads its side files."""

import json
import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Tokenizer

from twinmac.errors import TwinmacError
from twinmac.models.checkpoint.files import CONFIG, VOCABULARIES, side_files
from twinmac.models.settings import Settings, read_file, refuse_lfs_pointer
from twinmac.models.text import TextSpec, with_turn_ends

_COMPLETE = "tokenizer.json"
_CHOOSE_A_CLASS = ("model_type", "model_name", "tokenizer_class")
_ORDINARY_TEXT = ("normalizer", "pre_tokenizer", "model", "decoder")
"""Where `_COMPLETE` is there, it decides these steps: transformers' classes replace some."""


def read_text_spec(folders: list[Path], config: Settings, vocab_size: int) -> TextSpec:
    """From the last of the folders that has a tokenizer: an adapter may bring its own."""
    owners = [it for it in folders for pattern in VOCABULARIES if any(it.glob(pattern))]
    if not owners:
        raise TwinmacError(f"{folders[0]} has no tokenizer: {_COMPLETE} is missing")
    folder = owners[-1]
    Settings.read(folder / "tokenizer_config.json", optional=True).require_off(
        "split_special_tokens"
    )
    with TemporaryDirectory() as copy:
        for path in side_files(folder):
            _copy_clean(path, Path(copy, path.relative_to(folder)))
        # The rest of the config is ours to judge, whatever this release of transformers knows.
        choice = {key: config.values[key] for key in _CHOOSE_A_CLASS if config.has(key)}
        Path(copy, CONFIG).write_text(json.dumps(choice))
        try:
            loaded = _load(Path(copy))
            tokenizer = _backend(loaded, Path(copy, _COMPLETE))
        except Exception as error:  # Neither library raises anything more specific.
            cause = " ".join(str(error).replace(copy, str(folder)).split())[:300]
            raise TwinmacError(
                f"transformers cannot read the tokenizer of {folder}: "
                f"{type(error).__name__}: {cause}"
            ) from None

    # No prompt needs the other named tokens, and Gemma 3 1B has one past its embedding.
    special = loaded.special_tokens_map
    idle = set(special.values()) - {special.get("bos_token"), special.get("eos_token")}
    size = 1 + max((i for word, i in tokenizer.get_vocab().items() if word not in idle), default=0)
    if size > vocab_size:
        raise TwinmacError(
            f"{folder}: the tokenizer has {size:,} tokens, but the embedding only {vocab_size:,}"
        )
    templates = _templates(folder, loaded.chat_template)
    paths = [it / "generation_config.json" for it in folders]
    generation = Settings.read(paths[-1] if paths[-1].exists() else paths[0], optional=True)
    spec = TextSpec(
        tokenizer.to_str(),
        templates.get("default"),
        special,
        _stop_ids(generation, config),
        vocab_size,
        templates.get("tool_use"),
        _sampling(generation),
        _stop_strings(generation),
    )
    return with_turn_ends(spec)


def _copy_clean(source: Path, target: Path) -> None:
    """transformers takes no byte-order mark, and does not say which file is at fault."""
    target.parent.mkdir(exist_ok=True)
    if source.suffix == ".model":
        refuse_lfs_pointer(source, shutil.copyfile(source, target).read_text("latin-1"))
        return
    if source.suffix == ".json":
        Settings.read(source)
    if not target.write_text(read_file(source), "utf-8") and source.suffix == ".jinja":
        raise TwinmacError(f"{source} is empty: fetch it again, or remove it")


def _load(folder: Path) -> Any:
    def quiet(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logging.getLogger("transformers").addFilter(quiet)
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _backend(loaded: Any, complete: Path) -> Tokenizer:
    steps = json.loads(loaded.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    if complete.exists():
        own = json.loads(complete.read_bytes())
        steps |= {step: own.get(step) for step in _ORDINARY_TEXT}
    return Tokenizer.from_str(json.dumps(steps))


def _templates(folder: Path, found: str | dict[str, str] | None) -> dict[str, str]:
    """By name. A model that also sees images may keep its template for the processor."""
    processor = Settings.read(folder / "chat_template.json", optional=True)
    found = found or processor.get("chat_template", str, "")
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    if templates and not all(
        isinstance(it, str) for it in (*templates.values(), templates.get("default"))
    ):
        raise TwinmacError(f'{folder}: chat_template must be a text, or a list with one "default"')
    return templates


def _sampling(generation: Settings) -> dict[str, Any]:
    """As in transformers, only the penalty counts without `do_sample`."""
    kinds, found = {"repetition_penalty": float}, {}
    if generation.flag("do_sample"):
        kinds |= {"temperature": float, "top_k": int, "top_p": float, "min_p": float}
        found = {"temperature": 1.0, "top_k": 50}
    return found | {
        key: generation.get(key, it) for key, it in kinds.items() if generation.has(key)
    }


def _stop_strings(generation: Settings) -> tuple[str, ...]:
    value = generation.values.get("stop_strings") or []
    strings = value if isinstance(value, list) else [value]
    if not all(isinstance(it, str) and it for it in strings):
        generation.refuse("stop_strings", "it must be a text or a list of them")
    return tuple(strings)


def _stop_ids(generation: Settings, config: Settings) -> tuple[int, ...]:
    for settings in (generation, config, config.section("text_config")):
        if settings.has("eos_token_id"):
            value = settings.values["eos_token_id"]
            ids = value if isinstance(value, list) else [value]
            if any(type(index) is not int for index in ids):
                settings.refuse("eos_token_id", "it must be an integer or a list of them")
            return tuple(ids)
    return ()
