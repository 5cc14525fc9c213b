"""The converted file: all that the device and the host need of a model, as one safetensors file.

docs/file-format.md describes it. It is written as a stream and read a part at a time, so that
neither needs memory for the whole model.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.host.outputs import has_signature
from twinmac.models.checkpoint import Checkpoint
from twinmac.models.converted import version_1
from twinmac.models.converted.checked_file import CheckedFile
from twinmac.models.converted.choices import TopChoices
from twinmac.models.converted.stored_graph import load_graph, store_graph
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.text import TextSpec, with_turn_ends
from twinmac.spec.layout import LINE_BYTES, round_up, zero_lines

FORMAT_VERSION = 2
SIGNATURE = rb'.{8}\{"__metadata__":\{"format":"twinmac"'

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_CRC_OF_A_SOUND_FILE = 0x2144DF1C
"""Any bytes that end with their own CRC-32 have this one."""
_KEPT_EMBEDDINGS = 4096


class Origin(NamedTuple):
    """Where a converted model came from."""

    name: str
    fingerprint: str
    settings: dict[str, Any]
    weights_digest: str | None = None


class ConvertedModel:
    """A file, once every byte of it has been checked. `spans` says where each tensor lies."""

    def __init__(self, path: str | Path) -> None:
        if not is_converted(path):
            raise TwinmacError(f"{path} is not a converted model: make one with `twinmac convert`")
        self._file = CheckedFile(Path(path))
        if self._file.crc != _CRC_OF_A_SOUND_FILE:
            raise TwinmacError(f"{path} is damaged: delete it, and copy or convert it again")
        length = int.from_bytes(self._file.read(0, _LENGTH_BYTES).tobytes(), "little")
        header = json.loads(self._file.read(_LENGTH_BYTES, length).tobytes())
        metadata = header.pop("__metadata__")
        edges = {name: entry["data_offsets"] for name, entry in header.items()}
        self.spans = {it: (_LENGTH_BYTES + length + a, b - a) for it, (a, b) in edges.items()}

        version, self._version_1_graph = metadata["version"], None
        if version not in ("1", str(FORMAT_VERSION)):
            raise TwinmacError(f"{path} has format version {version}: it needs a later twinmac")
        stored, source = json.loads(metadata["graph"]), json.loads(metadata["source"])
        if version == "1":
            self._version_1_graph = stored
            stored, self.spans = version_1.migrate(stored, self.spans)
        try:
            self.graph = load_graph(**stored)
        except (KeyError, TypeError) as error:
            raise TwinmacError(f"{path} needs a later twinmac, which knows {error}") from None
        for name, size_bytes in _sizes(self.graph).items():
            if self.spans.get(name, (0, None))[1] != size_bytes:
                raise TwinmacError(f"{path} has no tensor {name} of {size_bytes:,} bytes")
        self.origin = Origin(*map(source.get, Origin._fields))

        file, start, row_bytes = (
            self._file,
            self.spans["embed"][0],
            2 * self.graph.graph.hidden_size,
        )
        self.embedding = lru_cache(_KEPT_EMBEDDINGS)(
            lambda token: file.read_bytes(start + token * row_bytes, row_bytes)
        )
        """A token's BF16 row."""

    @classmethod
    def open(cls, path: str | Path) -> "ConvertedModel":
        return cls(path)

    def read(self, name: str) -> NDArray[np.uint8]:
        """The bytes of one tensor."""
        return self._file.read(*self.spans[name])

    @property
    def image(self) -> NDArray[np.uint8]:
        """`graph.sections` back to back, in whatever order the file has them."""
        return self.read_image(0, sum(self.graph.sections.values()))

    def read_image(self, start: int, size_bytes: int) -> NDArray[np.uint8]:
        runs: list[list[int]] = []
        for offset, size in map(self.spans.__getitem__, self.graph.sections):
            first, end = max(start, 0), min(start + size_bytes, size)
            if first < end and runs and sum(runs[-1]) == offset + first:
                runs[-1][1] += end - first
            elif first < end:
                runs.append([offset + first, end - first])
            start -= size
        parts = [self._file.read(*run) for run in runs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, out=zero_lines(size_bytes))

    @cached_property
    def text(self) -> TextSpec:
        spec = TextSpec.from_json(self.read("text").tobytes().decode())
        return with_turn_ends(spec) if self._version_1_graph else spec

    @property
    def choices(self) -> TopChoices | None:
        if "choices" not in self.spans:
            return None
        return TopChoices.from_bytes(self.read("choices"), self.graph.graph.vocab_size)

    @cached_property
    def offset(self) -> NDArray[np.float32] | None:
        """A constant, and weights for the first logits. Together they give what all logits lack."""
        return (
            np.frombuffer(self.read("offset").tobytes(), "<f4") if "offset" in self.spans else None
        )

    def was_made_from(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.graph != self.graph.graph:
            return False
        if not self._version_1_graph:
            return checkpoint.weights_digest == self.origin.weights_digest
        digest = checkpoint.weights.digest(version_1.in_order(checkpoint.graph.tensor_shapes))
        text = self.read("text").tobytes().decode()
        return version_1.fingerprint(self._version_1_graph, text, digest) == self.origin.fingerprint


def is_converted(path: str | Path) -> bool:
    """Whether `path` is a file that begins as a converted model does, damaged or not."""
    return has_signature(Path(path), SIGNATURE)


def tensor_bytes(graph: DeviceGraph) -> int:
    """The size of a converted file, less its header and its other tensors."""
    return sum(_sizes(graph).values())


def write_converted(
    path: Path,
    graph: DeviceGraph,
    origin: Origin,
    pieces: Iterable[NDArray[Any]],
    others: Mapping[str, bytes],
) -> None:
    """`pieces` are the image and then `embed`, cut anywhere. `others` are `text` and any more."""
    sizes = _sizes(graph) | {name: len(data) for name, data in others.items()}
    header = _header(graph, origin, sizes | {"checksum": _CHECKSUM_BYTES})
    checksum = 0
    with path.open("wb") as file:
        for piece in chain([header], (piece.tobytes() for piece in pieces), others.values()):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        assert file.tell() == len(header) + sum(sizes.values())
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))


def _sizes(graph: DeviceGraph) -> dict[str, int]:
    return graph.sections | {"embed": 2 * graph.graph.vocab_size * graph.graph.hidden_size}


def _header(graph: DeviceGraph, origin: Origin, sizes: dict[str, int]) -> bytes:
    """The safetensors header. The library's writer can neither stream nor align to a line."""
    metadata = {"format": "twinmac", "version": str(FORMAT_VERSION)}
    metadata |= {"graph": json.dumps(store_graph(graph)), "source": json.dumps(origin._asdict())}
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, size in sizes.items():
        entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
        offset += size
    entries["embed"] |= {"dtype": "BF16", "shape": graph.graph.tensor_shapes["embed"]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    length = round_up(_LENGTH_BYTES + len(header), LINE_BYTES) - _LENGTH_BYTES
    return length.to_bytes(_LENGTH_BYTES, "little") + header.ljust(length)
