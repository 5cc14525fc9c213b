"""Lower attention.

A *cohort* is some of a KV head's query heads. They share one pass over its cache, as a matmul's
rows: row `t · size + h` is head `h` of token `t`.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from twinmac.compiler.expression import Value, clamp, units
from twinmac.compiler.lower.block import BlockLowering, SharedTable
from twinmac.compiler.lower.emitter import MatmulWeights
from twinmac.compiler.lower.positions import RopeTable, has_key_offsets, key_offsets
from twinmac.compiler.lower.sub_batch import SubBatch
from twinmac.compiler.memory.l2 import Allocator, L2Rows, block_words
from twinmac.compiler.memory.plan import Shape
from twinmac.models.blocks.attention import Attention
from twinmac.spec.isa import Opcode, StoreFlags, VectorFlags
from twinmac.spec.layout import BLOCK, GROUP, LANES, LINE_BYTES, WORD_BYTES, round_up
from twinmac.spec.numbers import KV_LIMIT
from twinmac.spec.weights import KEYS, VALUES

PACKED_PEAK = KV_LIMIT - 0.5
"""What a head's largest magnitude becomes in the cache. Rounding can add another half."""


class CacheLayout(NamedTuple):
    """The byte offsets in one sequence's KV cache of a layer. `slots` is a multiple of 64.

    keys      [head][group of 32 dimensions][slot][32]    INT8
    values    [head][block of 64 dimensions][slot][64]    INT8
    scales    [key heads, then value heads][slot]         BF16
    """

    block: Attention
    slots: int

    def keys(self, head: int = 0) -> int:
        return head * round_up(self.block.head_size, BLOCK) * self.slots

    def values(self, head: int = 0) -> int:
        return self.keys(self.block.kv_heads + head)

    def scales(self, row: int = 0) -> int:
        return self.values(self.block.kv_heads) + row * 2 * self.slots


class CohortBuffers:
    def __init__(self, l2: Allocator, rows: int, width: int, slots: int) -> None:
        self.queries = l2.activations(rows, width // GROUP, width)
        self.scores = l2.activations(rows, block_words(slots), slots)
        self.query_scale, self.peak, self.total, self.scale = (l2.scalars(rows) for _ in range(4))
        self.cache_scales = l2.take(2, block_words(slots))


class AttentionLowering(BlockLowering):
    """The append comes first, and hides under the weights of `q`."""

    keeps_sfu_busy = True

    def __init__(self, block: Attention, hidden_size: int, l2: Allocator, shape: Shape) -> None:
        self.block, self.shape, rows = block, shape, shape.rows
        self.width = width = round_up(block.head_size, BLOCK)
        heads, kv_heads, words = block.heads, 2 * block.kv_heads, block_words(width)
        self.kv = l2.take(rows, kv_heads * words).split(kv_heads, width)
        self.packed = l2.take(rows, kv_heads * width // GROUP)
        self.kv_scales = l2.scalars(rows, kv_heads)
        self.q = l2.activations(rows, heads * words, 0).split(heads, width)
        """The queries, and later the quantised input of `o`."""
        self.spare = l2.take(rows, heads * words).split(heads, width)
        """RoPE's second term, and later each cohort's results."""
        offset_words = block_words(self.table_length(block))
        self.key_offsets = l2.take(rows, offset_words).split(block.kv_heads, width)
        self.peaks, self.factors = (l2.scalars(rows, max(heads, kv_heads)) for _ in range(2))

        # Two sub-batches are long enough to fill the array. One fills it with more heads, and
        # takes the largest cohorts that L2 holds, two under way at once if it can.
        sharing, start = heads // block.kv_heads, l2.top
        largest = min(sharing, 2 * l2.hardware.max_rows(shape.engine) // rows)
        sizes = [size for size in range(largest, 0, -1) if sharing % size == 0]
        for size, at_once in product(sizes, (2, 1)) if shape.sub_batches == 1 else [(1, 2)]:
            self.cohort_size, self.cohorts, l2.top = size, heads // size, start
            self.under_way = [
                CohortBuffers(l2, rows * size, width, shape.slots) for _ in range(at_once)
            ]
            if l2.free_words >= 0:
                break
        self.window = block.window if block.window and block.window < shape.slots else 0

    @staticmethod
    def state_bytes(block: Attention, slots: int) -> int:
        return CacheLayout(block, slots).scales(2 * block.kv_heads)

    @staticmethod
    def shared_tables(block: Attention) -> list[SharedTable]:
        return [RopeTable(block.rope, round_up(block.head_size, BLOCK))] if block.rope else []

    @staticmethod
    def table_length(block: Attention) -> int:
        return block.kv_heads * round_up(block.head_size, BLOCK) if has_key_offsets(block) else 0

    table = staticmethod(key_offsets)

    def update_state(self, batch: SubBatch) -> None:
        """Compute the keys and values, and add them to the cache."""
        heads, layout = self.block.kv_heads, CacheLayout(self.block, batch.ddr.slots)
        keys, offsets_bytes = self.kv.select(0, heads), 2 * self.table_length(self.block)
        if offsets_bytes:
            batch.step("key offsets")
            batch.load_rows(
                batch.in_layer("attn.table"), batch.position, offsets_bytes, self.key_offsets
            )
        batch.linear("kv", batch.buffers.branch, self.kv)
        batch.step("keys")
        self._finish_heads(batch, keys, "k_norm.gain")
        if offsets_bytes:
            batch.vector(Opcode.CVO_ADD, keys, self.key_offsets, to=keys, row=self.peaks)

        batch.step("append")
        peaks, factors = (it.select(0, 2 * heads) for it in (self.peaks, self.factors))
        values = self.kv.select(heads, heads)
        batch.vector(Opcode.CVO_REDUCE_ABSMAX, values, row=peaks.select(heads, heads))
        batch.vector(Opcode.CVO_RECIP, peaks, PACKED_PEAK, to=factors)
        packed = replace(self.packed, step=self.width // GROUP)
        batch.vector(Opcode.CVO_PACK, self.kv, factors, to=packed)
        batch.vector(Opcode.CVO_RECIP, factors, 1.0, to=self.kv_scales)

        def store(source: L2Rows, offset: int, row_bytes: int, flags: int = 0) -> None:
            target = batch.state.after(offset + batch.slot * row_bytes)
            batch.store(source, target, row_bytes, row_bytes, layout.slots * row_bytes, flags)

        def planes(first_head: int, size: int) -> L2Rows:
            rows = packed.select(first_head, heads * self.width // size)
            return replace(rows, step=size // WORD_BYTES)

        store(self.kv_scales, layout.scales(), 2, StoreFlags.scalar)
        store(planes(0, GROUP), layout.keys(), GROUP)
        store(planes(heads, BLOCK), layout.values(), BLOCK)

    def add_to_residual(self, batch: SubBatch) -> None:
        """The queries against the cache, and then `o`."""
        batch.linear("q", batch.buffers.branch, self.q)
        batch.step("queries")
        self._finish_heads(batch, self.q, "q_norm.gain")

        lead = len(self.under_way) - 1
        for index in range(-lead, self.cohorts):
            if index + lead < self.cohorts:
                self._scores(batch, index + lead)
            if index >= 0:
                self._softmax(batch, index)
                self._mix(batch, index)

        self._quantise_results(batch)
        batch.add_to_residual("o", self.q)

    def _finish_heads(self, batch: SubBatch, x: L2Rows, gain: str) -> None:
        """Any QK-norm and RoPE, in place. Leaves each head's largest magnitude in `peaks`."""
        block, width = self.block, self.width
        if block.qk_norm:
            batch.normalise(x, block.head_size, batch.vectors[gain], self.peaks, self.factors)
        if block.rope:
            table = batch.buffers.tables[RopeTable(block.rope, width)]
            cos, sin = table.columns(0, width), table.columns(width, width)
            batch.vector(Opcode.CVO_SCALE, x, sin, to=self.spare, flags=VectorFlags.swap_pairs)
            batch.vector(Opcode.CVO_SCALE, x, cos, to=x)
            batch.vector(Opcode.CVO_ADD, x, self.spare, to=x, row=self.peaks)
        elif not block.qk_norm:
            batch.vector(Opcode.CVO_REDUCE_ABSMAX, x, row=self.peaks)

    def _seen(self, batch: SubBatch) -> tuple[Value, Value]:
        """The first slot to read, and how many. It begins a block, so groups align with slots."""
        start = clamp(batch.visible - self.window, 0) // BLOCK * BLOCK if self.window else 0
        return start, batch.visible - 1 + batch.tokens - start

    def _cohort(self, index: int) -> tuple[CohortBuffers, int, L2Rows]:
        """A cohort's buffers, its KV head, and that head's two rows of scales."""
        buffers, head = self.under_way, index * self.block.kv_heads // self.cohorts
        return buffers[index % len(buffers)], head, buffers[head % len(buffers)].cache_scales

    def _scores(self, batch: SubBatch, index: int) -> None:
        layout, size = CacheLayout(self.block, batch.ddr.slots), self.cohort_size
        (own, head, scales), (start, length) = self._cohort(index), self._seen(batch)
        batch.step("scores")
        batch.vector(
            Opcode.CVO_QUANT,
            self.q.select(index * size, size),
            self.peaks.select(index * size, size),
            to=own.queries.grouped(size),
            row=own.query_scale.grouped(size),
            factor=self.block.score_scale,
        )
        blocks = units(length, BLOCK)
        if index == 0 or head != self._cohort(index - 1)[1]:
            source = batch.state.after(layout.scales(head) + start * 2)
            to_values = layout.scales(self.block.kv_heads) - layout.scales()
            batch.load(source, scales, 2, blocks * (2 * BLOCK // LINE_BYTES), to_values)
        keys = MatmulWeights(
            batch.state.after(layout.keys(head) + start * GROUP),
            KEYS,
            blocks,
            self.width // GROUP,
            block_stride_lines=KEYS.lines,
            group_stride_lines=layout.slots * GROUP // LINE_BYTES,
        )
        self._matmul(batch, keys, own.queries, own.scores, own.query_scale, scales)

    def _softmax(self, batch: SubBatch, index: int) -> None:
        """Leaves quantised probabilities times V's scales. The sum goes into the token scale."""
        (own, _, scales), (start, length) = self._cohort(index), self._seen(batch)
        scores = own.scores.columns(0, length).grouped(self.cohort_size)
        peak, total, scale = (
            it.grouped(self.cohort_size) for it in (own.peak, own.total, own.scale)
        )
        value_scales = L2Rows(scales.below(1).reg, 0, length)

        def masked(opcode: Opcode, b: L2Rows | float, row: L2Rows, factor: float = 1.0) -> None:
            batch.vector(
                opcode,
                scores,
                b,
                to=None if opcode == Opcode.CVO_REDUCE_MAX else scores,
                row=row,
                factor=factor,
                flags=VectorFlags.causal,
                visible=batch.visible - start,
                window=self.window,
            )

        batch.step("softmax")
        masked(Opcode.CVO_REDUCE_MAX, 0.0, peak, factor=-1.0)
        masked(Opcode.CVO_EXP, peak, total)
        masked(Opcode.CVO_SCALE, value_scales, peak)
        batch.vector(Opcode.CVO_QUANT, scores, peak, to=scores, row=scale)
        batch.vector(Opcode.CVO_RECIP, total, scale, to=scale)

    def _mix(self, batch: SubBatch, index: int) -> None:
        layout = CacheLayout(self.block, batch.ddr.slots)
        (own, head, _), (start, length) = self._cohort(index), self._seen(batch)
        values = MatmulWeights(
            batch.state.after(layout.values(head) + start * BLOCK),
            VALUES,
            self.width // BLOCK,
            units(length, GROUP),
            block_stride_lines=layout.slots * BLOCK // LINE_BYTES,
            group_stride_lines=VALUES.lines,
        )
        results = L2Rows(self._results.select(index, 1).reg, self.width // LANES)
        batch.step("mix")
        self._matmul(batch, values, own.scores, results, own.scale, None)

    def _matmul(
        self,
        batch: SubBatch,
        pages: MatmulWeights,
        a: L2Rows,
        to: L2Rows,
        token_scales: L2Rows,
        channel_scales: L2Rows | None,
    ) -> None:
        """A row for each token and head of a cohort, which may take two instructions."""
        limit = batch.assembler.hardware.max_rows(batch.engine)
        for first in range(0, self.shape.rows * self.cohort_size, limit):
            left = batch.tokens * self.cohort_size - first
            if first:  # No count may be 0, so with no rows left it shrinks to one page of one row.
                needed = clamp(left, 0, 1)
                blocks, groups = ((it - 1) * needed + 1 for it in (pages.blocks, pages.groups))
                pages = pages._replace(blocks=blocks, groups=groups)
            batch.matmul(
                pages,
                a.below(first),
                to.below(first),
                token_scales=token_scales.below(first),
                channel_scales=channel_scales,
                rows=clamp(left, 1, limit),
            )

    @property
    def _results(self) -> L2Rows:
        """Cohort after cohort, a row for each token of all the cohort's heads."""
        length = self.cohort_size * self.width
        words = length // LANES
        return L2Rows(self.spare.reg, words, length, self.cohorts, self.shape.rows * words)

    def _quantise_results(self, batch: SubBatch) -> None:
        """Gather the cohorts' results into one row for each token, under one token scale."""
        own, results = batch.buffers, self._results
        batch.step("quantise heads")
        batch.vector(Opcode.CVO_REDUCE_ABSMAX, results, row=self.peaks)
        batch.merge_peaks(self.peaks.select(0, self.cohorts))
        peak = replace(own.statistic, step=0)
        gathered = replace(self.q, step=results.pitch * LANES // GROUP)
        batch.vector(Opcode.CVO_QUANT, results, peak, to=gathered)
        # The token scale follows from the peak alone.
        batch.vector(Opcode.CVO_QUANT, peak, peak, to=self.factors, row=own.scale)


LOWERING = AttentionLowering
