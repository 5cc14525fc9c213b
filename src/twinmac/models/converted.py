"""The converted file: all that the device and the host need of a model, as one safetensors file.

docs/file-format.md describes it. It is written as a stream and read as a memory map, so that
neither needs memory for the whole model.
"""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from twinmac.errors import TwinmacError
from twinmac.host.outputs import has_signature
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.graph import Graph, Layer, Rope
from twinmac.models.text import TextSpec
from twinmac.spec.layout import LINE_BYTES, round_up

FORMAT_VERSION = 1

SIGNATURE = rb'.{8}\{"__metadata__":\{"format":"twinmac"'
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


@dataclass(frozen=True)
class Source:
    """Where a converted model came from."""

    name: str
    fingerprint: str
    settings: dict[str, Any]


@dataclass(frozen=True, eq=False)
class ConvertedModel:
    graph: DeviceGraph
    image: NDArray[np.uint8]
    """`graph.sections` back to back."""
    embed: NDArray[np.uint16]
    text: TextSpec
    source: Source

    @classmethod
    def open(cls, path: str | Path) -> "ConvertedModel":
        """Map a file, once every byte of it has been checked."""
        if not is_converted(path):
            raise TwinmacError(f"{path} is not a converted model: make one with `twinmac convert`")
        damaged = TwinmacError(f"{path} is damaged: delete it, and copy or convert it again")
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata()
        except SafetensorError:
            raise damaged from None
        data = np.fromfile(path, np.uint8)
        if _checksum(zlib.crc32(data[:-_CHECKSUM_BYTES].data)) != bytes(data[-_CHECKSUM_BYTES:]):
            raise damaged
        if metadata["version"] != str(FORMAT_VERSION):
            raise TwinmacError(
                f"{path} has format version {metadata['version']} and this twinmac reads "
                f"version {FORMAT_VERSION}: convert the model again"
            )

        graph = _parse_graph(json.loads(metadata["graph"]))
        header_bytes = _LENGTH_BYTES + int.from_bytes(bytes(data[:_LENGTH_BYTES]), "little")
        ends = np.cumsum([header_bytes, sum(graph.sections.values()), _embed_bytes(graph)])
        _, image, embed, text = np.split(data[:-_CHECKSUM_BYTES], ends)
        return cls(
            graph,
            image,
            embed.view(np.uint16).reshape(graph.graph.tensor_shapes["embed"]),
            TextSpec.from_json(text.tobytes().decode()),
            Source(**json.loads(metadata["source"])),
        )


def is_converted(path: str | Path) -> bool:
    """Whether `path` is a file that begins as a converted model does, damaged or not."""
    return has_signature(Path(path), SIGNATURE)


def tensor_bytes(graph: DeviceGraph) -> int:
    """The size of a converted file, less its header and tokenizer."""
    return sum(graph.sections.values()) + _embed_bytes(graph)


def write_converted(
    path: Path, graph: DeviceGraph, text: TextSpec, source: Source, pieces: Iterable[NDArray[Any]]
) -> None:
    """Write a file from `pieces`: the bytes of the image and then of `embed`, cut anywhere."""
    text_bytes = text.to_json().encode()
    header = _header(graph, source, len(text_bytes))
    checksum = 0
    with path.open("wb") as file:
        for piece in chain([header], (piece.tobytes() for piece in pieces), [text_bytes]):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        assert file.tell() == len(header) + tensor_bytes(graph) + len(text_bytes)
        file.write(_checksum(checksum))


def _header(graph: DeviceGraph, source: Source, text_bytes: int) -> bytes:
    """The safetensors header. The library's writer can neither stream nor align to a line."""
    entries: dict[str, Any] = {
        "__metadata__": {
            "format": "twinmac",
            "version": str(FORMAT_VERSION),
            "graph": json.dumps(asdict(graph)),
            "source": json.dumps(asdict(source)),
        }
    }
    tail = {"embed": _embed_bytes(graph), "text": text_bytes, "checksum": _CHECKSUM_BYTES}
    offset = 0
    for name, size in (graph.sections | tail).items():
        entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
        offset += size
    entries["embed"] |= {"dtype": "BF16", "shape": graph.graph.tensor_shapes["embed"]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    length = round_up(_LENGTH_BYTES + len(header), LINE_BYTES) - _LENGTH_BYTES
    return length.to_bytes(_LENGTH_BYTES, "little") + header.ljust(length)


def _embed_bytes(graph: DeviceGraph) -> int:
    return 2 * graph.graph.vocab_size * graph.graph.hidden_size


def _checksum(crc: int) -> bytes:
    return crc.to_bytes(_CHECKSUM_BYTES, "little")


def _parse_graph(fields: dict[str, Any]) -> DeviceGraph:
    def parse_layer(rope: dict[str, Any] | None, window: int | None) -> Layer:
        return Layer(Rope(tuple(rope["frequencies"]), rope["amplitude"]) if rope else None, window)

    graph = fields["graph"]
    graph["layers"] = tuple(parse_layer(**layer) for layer in graph["layers"])
    graph["biases"] = tuple(graph["biases"])
    return DeviceGraph(Graph(**graph), fields["pre_norm_gains"])
