"""Where a routine's buffers lie in L2."""

from dataclasses import dataclass

from twinmac.compiler.lower.block import BlockLowering, lowering_of, shared_tables
from twinmac.compiler.memory.l2 import Allocator, L2Rows, block_words
from twinmac.models.blocks.block import Block
from twinmac.models.device_graph import SLAB_OUTPUTS, DeviceGraph
from twinmac.spec.config import Hardware
from twinmac.spec.isa import Opcode
from twinmac.spec.layout import LANES, SPAN


@dataclass(frozen=True)
class Shape:
    """Of a routine. It changes the time that a batch takes, never the result."""

    engine: Opcode
    sub_batches: int
    rows: int
    """The most rows in a sub-batch."""
    slots: int
    """The most of its cache that a row can see."""

    @property
    def tokens(self) -> int:
        return self.sub_batches * self.rows

    @property
    def loops(self) -> bool:
        """Whether it takes any rows, a stretch of them in each round of a loop, or a plain text."""
        return self.sub_batches == 1 and self.rows > 1


class SubBatchBuffers:
    """What a sub-batch keeps from one block to the next."""

    def __init__(self, l2: Allocator, graph: DeviceGraph, rows: int) -> None:
        hidden = graph.graph.hidden_size
        self.residual = l2.take(rows, block_words(hidden), hidden)
        self.peak = l2.scalars(rows)
        """The residual's largest magnitude."""
        self.branch = l2.activations(rows, block_words(hidden), hidden)
        """A block's quantised input, and later its output."""
        self.scale = l2.scalars(rows)
        self.statistic = l2.scalars(rows)
        self.tables = {it: l2.take(rows, block_words(it.length)) for it in shared_tables(graph)}


class HeadBuffers:
    """Two chunks, each of logits, maxima, scales and biases: one is stored as the other is made."""

    def __init__(self, l2: Allocator, graph: DeviceGraph, rows: int) -> None:
        self.last = SubBatchBuffers(l2, graph, 1)
        hidden = graph.graph.hidden_size
        self.gain = L2Rows(l2.take(1, block_words(hidden)).reg, 0, hidden)
        span_words = (rows + 2) * block_words(SPAN) + rows
        room_spans = max(l2.free_words // (2 * span_words), 1)
        largest_power_of_two = 1 << (room_spans.bit_length() - 1)
        self.chunk_length = min(SLAB_OUTPUTS, largest_power_of_two * SPAN)
        words, spans = block_words(self.chunk_length), self.chunk_length // SPAN
        self.chunks = [
            (l2.take(rows, words), l2.scalars(rows, spans), l2.take(1, words), l2.take(1, words))
            for _ in range(2)
        ]


class L2Plan:
    """Each sub-batch's own buffers, and then a *region* for each sub-batch.

    Sub-batches run one block apart, so the blocks of the model take turns at the regions, and all
    that have one region share its memory. The head has the memory of all.
    """

    def __init__(self, graph: DeviceGraph, hardware: Hardware, shape: Shape) -> None:
        l2, count = Allocator(hardware), shape.sub_batches
        self.shape = shape
        self.sub_batches = [SubBatchBuffers(l2, graph, shape.rows) for _ in range(count)]
        vector_words = max(sum(layer.vectors.values()) for layer in graph.layers) // LANES
        self.vectors = [l2.take(1, vector_words) for _ in range(count)]
        self.head = HeadBuffers(head := Allocator(hardware, l2.top), graph, shape.rows)

        self.lowerings: dict[tuple[int, Block], BlockLowering] = {}
        """By region."""
        for region in range(count):
            start = l2.top
            for block in dict.fromkeys(graph.graph.blocks[region::count]):
                own = Allocator(hardware, start)
                self.lowerings[region, block] = lowering_of(block)(
                    block, graph.graph.hidden_size, own, shape
                )
                l2.top = max(l2.top, own.top)
        self.fits = min(l2.free_words, head.free_words) >= 0
        self.cramp = max(it.cramp for it in self.lowerings.values())
        self.round_tokens = min(it.round_tokens or shape.rows for it in self.lowerings.values())
