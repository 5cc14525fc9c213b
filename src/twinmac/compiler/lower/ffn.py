"""Lower an FFN. The whole inner row stays in L2: to split `down` would change where it rounds."""

from twinmac.compiler.lower.block import BlockLowering
from twinmac.compiler.lower.sub_batch import SubBatch
from twinmac.compiler.memory.l2 import Allocator, L2Rows, block_words
from twinmac.compiler.memory.plan import Shape
from twinmac.models.blocks.ffn import Ffn
from twinmac.spec.isa import Opcode, VectorFlags
from twinmac.spec.layout import BLOCK, ceil_div

ACTIVATIONS = {"silu": Opcode.CVO_SILU, "gelu": Opcode.CVO_GELU}
CHUNKS = 16
CHUNK_BLOCKS = 4
"""The activation follows its matmul in at most `CHUNKS` chunks, none shorter than this."""


class FfnLowering(BlockLowering):
    def __init__(self, block: Ffn, hidden_size: int, l2: Allocator, shape: Shape) -> None:
        self.block, self.blocks = block, range(ceil_div(block.size, BLOCK))
        self.chunk_blocks = max(CHUNK_BLOCKS, ceil_div(len(self.blocks), CHUNKS))
        self.inner = l2.activations(shape.rows, block_words(block.size), block.size)
        words = block_words(self.chunk_blocks * BLOCK)
        self.chunks = [l2.take(shape.rows, words) for _ in range(2 if block.gated else 3)]
        self.peaks = l2.scalars(shape.rows, ceil_div(len(self.blocks), self.chunk_blocks))

    def add_to_residual(self, batch: SubBatch) -> None:
        block, own, inner = self.block, batch.buffers, self.inner
        activated = "gate" if block.gated else "up"
        if block.gated:
            batch.linear("up", own.branch, inner)

        def activate(a: L2Rows, to: L2Rows, peak: L2Rows, flags: int = 0) -> None:
            batch.step("activation")
            b = to if block.gated else 1.0
            batch.vector(ACTIVATIONS[block.activation], a, b, to=to, row=peak, flags=flags)

        if batch.is_direct(block.size):
            batch.linear(activated, own.branch, None)
            activate(inner, inner, own.statistic, VectorFlags.from_engine)
        else:
            for index, first in enumerate(self.blocks[:: self.chunk_blocks]):
                chunk, channel = self.chunks[index % len(self.chunks)], first * BLOCK
                length = min(self.chunk_blocks * BLOCK, block.size - channel)
                batch.linear(activated, own.branch, chunk, self.blocks[first:][: self.chunk_blocks])
                to = inner.columns(channel, length)
                activate(chunk.columns(0, length), to, self.peaks.select(index, 1))
            batch.merge_peaks(self.peaks)
        batch.vector(Opcode.CVO_QUANT, inner, own.statistic, to=inner, row=own.scale)
        batch.add_to_residual("down", inner)


LOWERING = FfnLowering
