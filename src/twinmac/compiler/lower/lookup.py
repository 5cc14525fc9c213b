"""Lower a layer's own embedding. It comes with the token's input row."""

from twinmac.compiler.lower.block import BlockLowering
from twinmac.compiler.lower.ffn import ACTIVATIONS
from twinmac.compiler.lower.sub_batch import SubBatch
from twinmac.compiler.memory.l2 import Allocator, block_words
from twinmac.compiler.memory.plan import Shape
from twinmac.models.blocks.lookup import Lookup
from twinmac.spec.isa import Opcode


class LookupLowering(BlockLowering):
    def __init__(self, block: Lookup, hidden_size: int, l2: Allocator, shape: Shape) -> None:
        self.block, words = block, block_words(block.size)
        self.gates = l2.take(shape.rows, words, block.size)
        self.inner = l2.activations(shape.rows, words, block.size)

    def add_to_residual(self, batch: SubBatch) -> None:
        block, own, inner = self.block, batch.buffers, self.inner
        batch.step("lookup")
        batch.load_input(batch.in_layer("input"), inner, block.size)
        batch.linear("lookup_gate", own.branch, self.gates)
        batch.step("activation")
        batch.vector(ACTIVATIONS[block.activation], self.gates, inner, to=inner, row=own.statistic)
        batch.vector(Opcode.CVO_QUANT, inner, own.statistic, to=inner, row=own.scale)
        batch.add_to_residual("lookup_out", inner)


LOWERING = LookupLowering
