"""The converted file: all that the device and the host need of a model, as one safetensors file.

docs/file-format.md describes it. It is written as a stream and read a part at a time, so that
neither needs memory for the whole model.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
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
from twinmac.models.converted.input_rows import record_type, unpack_row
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
_MOST_HEADER_BYTES = 100_000_000
"""As in safetensors."""
_KEPT_ROWS, _KEPT_BYTES = 4096, 16 << 20
_COPY_BYTES = 4 << 20

Piece = bytes | NDArray[Any]


class Origin(NamedTuple):
    """Where a converted model came from."""

    name: str
    fingerprint: str
    settings: dict[str, Any]
    weights_digest: str | None = None

    @property
    def row_seed(self) -> int:
        """Of the checksums in `inputs`."""
        return zlib.crc32(self.fingerprint.encode())


class ConvertedModel:
    """A file, checked up to any `inputs`. `spans` says where each tensor lies."""

    def __init__(self, path: str | Path) -> None:
        if not is_converted(path):
            raise TwinmacError(f"{path} is not a converted model: make one with `twinmac convert`")
        self.path, self._file = path, CheckedFile(Path(path))
        try:
            unchecked = _read_header(self._file.read_unchecked)
            end = (
                sum(unchecked[1]["checksum"])
                if "inputs" in unchecked[1]
                else self._file.whole_bytes
            )
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._damaged() from None
        if not isinstance(end, int) or not 0 < end <= self._file.whole_bytes:
            raise self._damaged()
        self._file.check(end)
        if self._file.crc != _CRC_OF_A_SOUND_FILE:
            raise self._damaged()
        metadata, self.spans = _read_header(self._file.read_bytes)
        if max(map(sum, self.spans.values())) != self._file.whole_bytes:
            raise self._damaged()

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
        for name, size_bytes in (_sizes(self.graph) | _unchecked_sizes(self.graph)).items():
            if self.spans.get(name, (0, None))[1] != size_bytes:
                raise TwinmacError(f"{path} has no tensor {name} of {size_bytes:,} bytes")
        self.origin = Origin(*map(source.get, Origin._fields))
        kept_rows = min(_KEPT_ROWS, _KEPT_BYTES // (2 * self.graph.input_length))
        self.embedding = lru_cache(kept_rows)(self._row_reader())
        """A token's input row, in BF16."""

    def _row_reader(self) -> Callable[[int], bytes]:
        file, graph, damaged = self._file, self.graph.graph, self._damaged()
        start, size_bytes = self.spans["inputs" if graph.lookup_size else "embed"]
        row_bytes = size_bytes // graph.vocab_size
        if not graph.lookup_size:
            return lambda token: file.read_bytes(start + token * row_bytes, row_bytes)
        columns, seed = self.read("inputs.scale").view("<f4"), self.origin.row_seed

        def read(token: int) -> bytes:
            record = file.read_unchecked(start + token * row_bytes, row_bytes)
            if not (row := unpack_row(record, columns, int(token), seed)):
                raise copy(damaged)
            return row

        return read

    def _damaged(self) -> TwinmacError:
        return TwinmacError(f"{self.path} is damaged: delete it, and copy or convert it again")

    def save_with(self, path: Path, more: Mapping[str, bytes]) -> None:
        """Write a copy that has some more tensors."""
        sizes, file = _sizes(self.graph), self._file

        def pieces(names: Iterable[str], read: Callable[[int, int], bytes]) -> Iterator[bytes]:
            for start, size in map(self.spans.__getitem__, names):
                for at in range(0, size, _COPY_BYTES):
                    yield read(start + at, min(_COPY_BYTES, size - at))

        names = [it for it in self.spans if it not in {*sizes, "checksum", "inputs"}]
        others = {name: self.read(name).tobytes() for name in names} | dict(more)
        inputs = pieces(_unchecked_sizes(self.graph), file.read_unchecked)
        write_converted(
            path, self.graph, self.origin, pieces(sizes, file.read_bytes), others, inputs
        )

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

    @property
    def check(self) -> dict[str, Any] | None:
        """What its conversion found when it compared it with the float model."""
        return json.loads(self.read("check").tobytes()) if "check" in self.spans else None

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
    return sum((_sizes(graph) | _unchecked_sizes(graph)).values())


def write_converted(
    path: Path,
    graph: DeviceGraph,
    origin: Origin,
    pieces: Iterable[Piece],
    others: Mapping[str, bytes],
    inputs: Iterable[Piece] = (),
) -> None:
    """`pieces` are the image and then `embed` or `inputs.scale`, cut anywhere. `others` are `text`
    and any more."""
    sizes = _sizes(graph) | {name: len(data) for name, data in others.items()}
    header = _header(graph, origin, sizes | {"checksum": _CHECKSUM_BYTES} | _unchecked_sizes(graph))
    checksum = 0
    with path.open("wb") as file:
        for piece in chain([header], map(_as_bytes, pieces), others.values()):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        assert file.tell() == len(header) + sum(sizes.values())
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))
        file.writelines(map(_as_bytes, inputs))


def _as_bytes(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else piece.tobytes()


def _read_header(read: Callable[[int, int], bytes]) -> tuple[dict[str, str], version_1.Spans]:
    length = min(int.from_bytes(read(0, _LENGTH_BYTES), "little"), _MOST_HEADER_BYTES)
    header = json.loads(read(_LENGTH_BYTES, length))
    metadata = header.pop("__metadata__")
    edges = {name: entry["data_offsets"] for name, entry in header.items()}
    return metadata, {it: (_LENGTH_BYTES + length + a, b - a) for it, (a, b) in edges.items()}


def _unchecked_sizes(graph: DeviceGraph) -> dict[str, int]:
    """Of what follows the checksum."""
    size_bytes = graph.graph.vocab_size * record_type(graph.input_length).itemsize
    return {"inputs": size_bytes} if graph.graph.lookup_size else {}


def _sizes(graph: DeviceGraph) -> dict[str, int]:
    if graph.graph.lookup_size:
        return graph.sections | {"inputs.scale": 4 * graph.input_length}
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
    if "embed" in entries:
        entries["embed"] |= {"dtype": "BF16", "shape": graph.graph.tensor_shapes["embed"]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    length = round_up(_LENGTH_BYTES + len(header), LINE_BYTES) - _LENGTH_BYTES
    return length.to_bytes(_LENGTH_BYTES, "little") + header.ljust(length)
