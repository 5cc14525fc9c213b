"""Where a model lies in DDR: its weights, its blocks' state, inputs, logits and tables."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.assembler import Address
from twinmac.compiler.lower.block import TableRows, lowering_of, shared_tables
from twinmac.errors import TwinmacError
from twinmac.models.converted import ConvertedModel
from twinmac.models.device_graph import DeviceGraph
from twinmac.spec.isa import SEGMENTS
from twinmac.spec.layout import PAGE_SLOTS, logit_row_length

SEGMENT_BYTES = 256 << 20
"""A segment is one DMA buffer. Only a model too large for the board gets longer ones."""
LONGEST_SEGMENT_BYTES = 2 << 30

WEIGHTS, STATE, EXCHANGE, TABLES = "weights", "KV cache", "input and logits", "tables"

Piece = dict[str, int]
"""Symbols that lie back to back in one segment, with their sizes in bytes."""


class Segment(NamedTuple):
    number: int
    name: str
    symbols: Piece

    @property
    def size_bytes(self) -> int:
        return sum(self.symbols.values())


class DdrMap:
    """`symbols` has the address of each section, and of these:

    - `layers.N.KIND.state`: a block's part of the pool, which has `slots`.
    - `input`: a BF16 row for each token of a batch, padded to whole blocks.
      `layers.N.input` is where a layer's own embedding begins in it.
    - `logits`: the same, with the maxima that `spec.layout.SPAN` describes.
    - `tables.I` and `layers.N.KIND.table`: a BF16 row for each of `table_rows`.
    """

    def __init__(
        self,
        graph: DeviceGraph,
        context: int,
        pages: int,
        batch_tokens: int,
        numbers: range = range(SEGMENTS),
    ) -> None:
        self.graph, self.context, self.batch_tokens = graph, context, batch_tokens
        self.pages, self.slots = pages, pages * PAGE_SLOTS
        self.input_row_bytes = 2 * graph.input_length
        self.logits_row_bytes = 2 * logit_row_length(graph.head.outputs)
        long_from = graph.graph.long_from
        self.table_rows: TableRows = (long_from, context) if context > long_from else (context,)
        self.tables = {table: f"tables.{index}" for index, table in enumerate(shared_tables(graph))}
        self._blocks = {
            f"layers.{index}.{block.kind}": block
            for index, layer in enumerate(graph.graph.layers)
            for block in layer
        }
        self.planes = {
            f"{name}.state": lowering_of(block).state_planes(block)
            if block.state_layer is None
            else []
            for name, block in self._blocks.items()
        }
        exchange = {"input": self.input_row_bytes, "logits": self.logits_row_bytes}
        states, tables = {}, {symbol: table.length for table, symbol in self.tables.items()}
        for name, block in self._blocks.items():
            slots = self.slots + lowering_of(block).spare_slots
            states[f"{name}.state"] = sum(self.planes[f"{name}.state"]) * slots
            tables[f"{name}.table"] = lowering_of(block).table_length(block)
        self.segments = _cut(
            {
                WEIGHTS: _image_pieces(graph),
                STATE: [{name: size} for name, size in states.items() if size],
                EXCHANGE: [{name: batch_tokens * size for name, size in exchange.items()}],
                TABLES: [
                    {name: 2 * sum(self.table_rows) * it} for name, it in tables.items() if it
                ],
            },
            numbers,
        )
        self.symbols: dict[str, Address] = {}
        for segment in self.segments:
            offset = 0
            for name, size in segment.symbols.items():
                self.symbols[name], offset = Address(segment.number, offset), offset + size
        number, offset = self.symbols["input"]
        for index in range(len(graph.layers) if graph.graph.lookup_size else 0):
            self.symbols[f"layers.{index}.input"] = Address(
                number, offset + 2 * graph.input_column(index)
            )

    def contents(self, model: ConvertedModel) -> Iterator[tuple[Segment, NDArray[np.uint8] | None]]:
        """Each segment, with what to attach to it, or `None` if it is to be allocated."""
        tables = {symbol: table.rows(self.table_rows) for table, symbol in self.tables.items()}
        image_offset = 0
        for segment in self.segments:
            contents = None
            if segment.name == WEIGHTS:
                contents = model.read_image(image_offset, segment.size_bytes)
                image_offset += segment.size_bytes
                tables |= self._prepare_blocks(segment, contents)
            elif segment.name == TABLES:
                contents = np.concatenate([tables.pop(it) for it in segment.symbols], axis=None)
            yield segment, None if contents is None else contents.view(np.uint8)

    def _prepare_blocks(
        self, segment: Segment, contents: NDArray[np.uint8]
    ) -> dict[str, NDArray[np.uint16]]:
        """The tables of the blocks in a segment, to make which they may change their vectors."""
        tables = {}
        for name, block in self._blocks.items():
            layer = int(name.split(".")[1])
            lengths = self.graph.layers[layer].vectors
            starts = {it: self.symbols[f"layers.{layer}.{it}"] for it in lengths}
            if (
                f"{name}.table" in self.symbols
                and next(iter(starts.values())).segment == segment.number
            ):
                vectors = {
                    it: contents[starts[it].offset :].view(np.uint16)[: lengths[it]]
                    for it in lengths
                }
                hidden = self.graph.graph.hidden_size
                tables[f"{name}.table"] = lowering_of(block).table(
                    block, vectors, hidden, self.table_rows
                )
        return tables


def _image_pieces(graph: DeviceGraph) -> list[Piece]:
    """A layer stays whole, and the head is cut into slabs."""
    pieces: dict[str, Piece] = {}
    for name, size in graph.sections.items():
        if name == "head.tiles":
            for index, slab in enumerate(graph.slabs):
                pieces[f"{name}.{index}"] = {f"{name}.{index}": slab.size_bytes}
        else:
            pieces.setdefault(".".join(name.split(".")[:2]), {})[name] = size
    return list(pieces.values())


def _cut(pieces: dict[str, list[Piece]], numbers: range) -> list[Segment]:
    """Into the shortest segments of which there are enough."""
    limit_bytes = SEGMENT_BYTES
    while limit_bytes <= LONGEST_SEGMENT_BYTES:
        segments: list[Segment] = []
        for name, own in pieces.items():
            room_bytes = -1
            for piece in own:
                if sum(piece.values()) > room_bytes:
                    segments.append(Segment(numbers.start + len(segments), name, {}))
                    room_bytes = limit_bytes
                segments[-1].symbols.update(piece)
                room_bytes -= sum(piece.values())
        longest_bytes = max(segment.size_bytes for segment in segments)
        if len(segments) <= len(numbers) and longest_bytes <= LONGEST_SEGMENT_BYTES:
            return segments
        limit_bytes *= 2
    weights, state = (sum(sum(it.values()) for it in pieces[name]) for name in (WEIGHTS, STATE))
    raise TwinmacError(
        f"the model needs {weights / 2**30:.1f} GiB for weights and {state / 2**30:.1f} GiB for "
        f"its KV cache, more than {len(numbers)} segments of {LONGEST_SEGMENT_BYTES >> 30} GiB "
        "hold: use a smaller model or context"
    )
