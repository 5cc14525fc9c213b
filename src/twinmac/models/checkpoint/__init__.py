"""Opening a Hugging Face checkpoint: its graph, its weights and its way with text."""

import hashlib
from functools import cached_property
from pathlib import Path

from twinmac.errors import TwinmacError
from twinmac.host.cache import cached, source_digest
from twinmac.models.checkpoint.files import CONFIG, changed, require_config, stamps
from twinmac.models.checkpoint.hub import find_checkpoint, find_config, local_path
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

    def __init__(self, name: str, folder: Path) -> None:
        before = stamps(folder)
        require_config(name, [path.name for path in before])
        config, family, self.graph = _read_config(folder / CONFIG)
        self.name, self.folder = name, folder
        tied = config.flag("tie_word_embeddings", family.tied)
        self.weights = CheckpointWeights(folder, family, self.graph, tied)

        def require_unchanged() -> None:
            if stamps(folder) != before:
                raise changed(folder)

        def remember(path: Path) -> None:
            text = read_text_spec(folder, config, self.graph.vocab_size).to_json()
            weights = self.weights.digest(sorted(self.graph.tensor_shapes))
            require_unchanged()
            fingerprint = hashlib.sha256(repr((self.graph, text, weights)).encode()).hexdigest()
            path.write_text(f"{fingerprint}\n{weights}\n{text}")

        key = source_digest(["models/**/*.py"], [(it.name, before[it]) for it in before])
        remembered = cached("fingerprints", key, remember).read_text()
        self.fingerprint, self.weights_digest, self._text = remembered.split("\n")
        require_unchanged()

    @cached_property
    def text(self) -> TextSpec:
        return TextSpec.from_json(self._text)


def open_checkpoint(model: str | Path) -> Checkpoint:
    """Open a checkpoint folder or a Hugging Face id. The config is judged before any download."""
    folder = find_checkpoint(model, judge=_read_config)
    return Checkpoint(folder.resolve().name if local_path(model) else str(model), folder)


def read_graph(model: str | Path) -> Graph:
    """The graph of a Hugging Face id, a checkpoint folder or a config.json. Needs no weights."""
    config = Settings.read(find_config(model))
    return find_family(config).graph(config)


def _read_config(path: Path) -> tuple[Settings, Family, Graph]:
    config = Settings.read(path)
    family = find_family(config)
    graph = family.graph(config)
    if config.has("quantization_config") or config.has("quantization"):
        raise TwinmacError(f"{path} is already quantised: use the original float checkpoint")
    config.require_off("transformers_weights")
    return config, family, graph
