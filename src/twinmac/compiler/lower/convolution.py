"""Lower a short convolution.

Each row stores its input in its own slot, and then loads those of the tokens before it by their
places. So the rows may be of any texts and trees. Before a text's beginning lies a slot of zeros.
"""

from twinmac.compiler.lower.block import BlockLowering
from twinmac.compiler.lower.emitter import Listed
from twinmac.compiler.lower.sub_batch import SubBatch
from twinmac.compiler.memory.l2 import Allocator, block_words
from twinmac.compiler.memory.plan import Shape
from twinmac.models.blocks.convolution import Convolution
from twinmac.spec.isa import Opcode
from twinmac.spec.layout import BLOCK, round_up


class ConvolutionLowering(BlockLowering):
    """The store hides under the weights of `conv_c`."""

    spare_slots = 1

    def __init__(self, block: Convolution, hidden_size: int, l2: Allocator, shape: Shape) -> None:
        self.block, self.width = block, (width := round_up(block.size, BLOCK))
        self.both = l2.take(shape.rows, 2 * block_words(width))
        """The outputs of `conv_in`, and later `conv_c`'s and a tap's term."""
        self.halves = self.both.columns(0, width), self.both.columns(width, width)
        self.term = l2.take(shape.rows, block_words(width), width)
        self.inner = l2.activations(shape.rows, block_words(width), width)

    @staticmethod
    def state_planes(block: Convolution) -> list[int]:
        return [2 * round_up(block.size, BLOCK)]

    def update_state(self, batch: SubBatch) -> None:
        row_bytes = 2 * self.width
        batch.step("zeros")
        batch.vector(Opcode.CVO_SCALE, self.inner, 0.0, to=self.inner, tokens=1)
        zeros = batch.state.after(batch.ddr.slots * row_bytes)
        batch.store(self.inner, zeros, row_bytes, row_bytes, rows=1)
        batch.linear("conv_in", batch.buffers.branch, self.both)
        batch.step("append")
        batch.vector(Opcode.CVO_SCALE, *self.halves, to=self.term)
        batch.store(self.term, batch.state, row_bytes, row_bytes, **batch.places._asdict())

    def add_to_residual(self, batch: SubBatch) -> None:
        own, inner, width, last = batch.buffers, self.inner, self.width, self.block.history
        taps = [batch.vectors["taps.gain"].columns(it * width, width) for it in range(last + 1)]
        batch.step("convolution")
        batch.vector(Opcode.CVO_SCALE, self.term, taps[last], to=inner)
        if self.block.tap_bias:
            batch.vector(Opcode.CVO_ADD, inner, batch.vectors["taps.bias"], to=inner)
        batch.linear("conv_c", own.branch, self.halves[0])

        batch.step("convolution")
        for back, first in enumerate(batch.lists.earlier[:last], 1):
            places = Listed(first + batch.first_row, batch.ddr.slots + self.spare_slots)
            term = (self.term, self.halves[1])[back % 2]
            batch.gather_rows(batch.state, places, 2 * width, term)
            batch.vector(Opcode.CVO_SCALE, term, taps[last - back], to=term)
            batch.vector(Opcode.CVO_ADD, inner, term, to=inner)
        batch.vector(Opcode.CVO_SCALE, inner, self.halves[0], to=inner, row=own.statistic)
        batch.vector(Opcode.CVO_QUANT, inner, own.statistic, to=inner, row=own.scale)
        batch.add_to_residual("conv_out", inner)


LOWERING = ConvolutionLowering
