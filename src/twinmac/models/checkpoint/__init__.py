"""Opening a Hugging Face checkpoint: its graph, its weights and its way with text."""

import hashlib
import os
from functools import cached_property
from pathlib import Path

from twinmac.errors import TwinmacError
from twinmac.host.cache import cached, source_digest
from twinmac.models.checkpoint.adapter import Adapter
from twinmac.models.checkpoint.files import ADAPTER, CONFIG, changed, has_base_model, stamps
from twinmac.models.checkpoint.hub import base_of, find_checkpoint, find_config, local_path
from twinmac.models.checkpoint.text_files import read_text_spec
from twinmac.models.checkpoint.weights import CheckpointWeights
from twinmac.models.family import Family, find_family
from twinmac.models.graph import Graph
from twinmac.models.settings import Settings
from twinmac.models.text import TextSpec


class Checkpoint:
    """A checkpoint that has passed every check, as its files were at one moment.

    `weights_digest` is a SHA-256 of the weights, and `fingerprint` one of those, `graph` and
    `text`, whatever the files are called and wherever they lie. To find them takes every value and
    transformers, so they are remembered with `text` until a file changes.
    """

    def __init__(self, name: str, folder: Path, base: Path | None = None) -> None:
        """The adapter in `folder`, if there is one, changes the model there or else in `base`."""
        self.name, self.folders = name, [base, folder] if base else [folder]
        before = [stamps(it) for it in self.folders]
        config, family, own, self.graph = _read_config(self.folders[0] / CONFIG)
        adapter = Adapter(folder) if (folder / ADAPTER).exists() else None
        self.weights = CheckpointWeights(self.folders[0], family, own, self.graph, adapter)

        def require_unchanged() -> None:
            for each, stamped in zip(self.folders, before, strict=True):
                if stamps(each) != stamped:
                    raise changed(each)

        def remember(path: Path) -> None:
            text = read_text_spec(self.folders, config, self.graph.vocab_size).to_json()
            weights = self.weights.digest(sorted(self.graph.tensor_shapes))
            require_unchanged()
            fingerprint = hashlib.sha256(repr((self.graph, text, weights)).encode()).hexdigest()
            path.write_text(f"{fingerprint}\n{weights}\n{text}")

        files = [(path.name, stamp) for it in before for path, stamp in it.items()]
        remembered = cached("fingerprints", source_digest(["models/**/*.py"], files), remember)
        self.fingerprint, self.weights_digest, self._text = remembered.read_text().split("\n")
        require_unchanged()

    @cached_property
    def text(self) -> TextSpec:
        return TextSpec.from_json(self._text)


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a checkpoint folder or a Hugging Face id. The config is judged before any download."""
    folder, base = find_checkpoint(model, judge=_read_config), None
    if not has_base_model(os.listdir(folder)):
        base = find_checkpoint(base_of(folder), judge=_read_config)
        if (base / ADAPTER).exists():
            raise TwinmacError(f"the base model of the adapter {model} holds an adapter too")
    return Checkpoint(folder.resolve().name if local_path(model) else str(model), folder, base)


def read_graph(model: str | Path) -> Graph:
    """The graph of a Hugging Face id, a checkpoint folder or a config.json. Needs no weights."""
    family, config = find_family(Settings.read(find_config(model)))
    return family.graph(config)


def _read_config(path: Path) -> tuple[Settings, Family, Settings, Graph]:
    """All of it, and then the family, its part of it and the graph."""
    config = Settings.read(path)
    family, own = find_family(config)
    graph = family.graph(own)
    if any(it.has(key) for it in (config, own) for key in ("quantization_config", "quantization")):
        raise TwinmacError(f"{path} is already quantised: use the original float checkpoint")
    config.require_off("transformers_weights")
    return config, family, own, graph
