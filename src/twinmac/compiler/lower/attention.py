"""Lower attention.

A *cohort* is some of a KV head's query heads. They share one pass over its cache, as a matmul's
rows: row `t · size + h` is head `h` of token `t`.
"""

from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from twinmac.compiler.expression import PAGES, Value, clamp, units
from twinmac.compiler.lower.block import BlockLowering, SharedTable
from twinmac.compiler.lower.emitter import Listed, MatmulWeights
from twinmac.compiler.lower.positions import RopeTable, has_key_offsets, key_offsets
from twinmac.compiler.lower.sub_batch import Stretch, SubBatch
from twinmac.compiler.memory.l2 import Allocator, L2Rows, block_words
from twinmac.compiler.memory.plan import Shape
from twinmac.models.blocks.attention import Attention, Rope
from twinmac.spec.isa import MAX_BODY, OPEN_BLOCKS, MatmulFlags, Opcode, StoreFlags, VectorFlags
from twinmac.spec.layout import (
    BLOCK,
    GROUP,
    LANES,
    LINE_BYTES,
    PAGE_SLOTS,
    WORD_BYTES,
    ceil_div,
    round_up,
)
from twinmac.spec.numbers import KV_LIMIT
from twinmac.spec.weights import KEYS, VALUES

PACKED_PEAK = KV_LIMIT - 0.5
"""What a head's largest magnitude becomes in the cache. Rounding can add another half."""
QUERY_PIECES = 4
COHORT_INSTRUCTIONS = 12
"""The most, without a cap or a gate."""


class CacheLayout(NamedTuple):
    """The byte offsets in a layer's part of the pool, whose `slots` are whole pages.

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


class Seen(NamedTuple):
    """What a stretch reads of the cache: `length` slots, of which its first row sees `visible`."""

    row: Value
    pages: Listed
    visible: Value
    length: Value


class CohortBuffers:
    def __init__(self, l2: Allocator, rows: int, width: int, slots: int) -> None:
        self.queries = l2.activations(rows, width // GROUP, width)
        self.scores = l2.activations(rows, block_words(slots), slots)
        self.query_scale, self.peak, self.scale = (l2.scalars(rows) for _ in range(3))


class AttentionLowering(BlockLowering):
    """The append comes first, and hides under the weights of `q`."""

    keeps_sfu_busy = True

    def __init__(self, block: Attention, hidden_size: int, l2: Allocator, shape: Shape) -> None:
        self.block, self.shape, rows = block, shape, shape.rows
        self.width = width = round_up(block.head_size, BLOCK)
        heads, kv_heads, words = block.heads, 2 * block.kv_heads, block_words(width)
        own_rows = rows if block.state_layer is None else 0
        self.kv = l2.take(own_rows, kv_heads * words).split(kv_heads, width)
        self.packed = l2.take(own_rows, kv_heads * width // GROUP)
        self.kv_scales = l2.scalars(own_rows, kv_heads)
        self.gates = l2.take(rows, block_words(heads * LANES) * block.gated).split(heads)
        self.stride = round_up(block.head_size, GROUP) if block.packed else width
        """From head to head in its matrices."""
        self.packed_kv = L2Rows(start := l2.top, block_words(kv_heads * self.stride))
        """What `kv` gives if heads are packed, in the memory of the queries."""
        self.q = l2.activations(rows, heads * words, 0).split(heads, width)
        """The quantised input of `o`, in the memory of `pieces`."""
        alone = shape.engine == Opcode.GEMM and shape.sub_batches == 1
        most = QUERY_PIECES if alone and not (block.joint_norm or block.packed) else 1
        count = max(it for it in range(1, most + 1) if block.kv_heads % it == 0)
        pitch = heads // count * words if count > 1 else self.q.pitch
        self.pieces = [
            L2Rows(self.q.reg + it * rows * pitch, pitch).split(heads // count, width)
            for it in range(count)
        ]
        """The queries. With no other sub-batch to fill the time, RoPE follows them in pieces."""
        self.spare = l2.take(rows, heads * words).split(heads, width)
        """RoPE's second term, and later each cohort's results."""
        l2.top = max(l2.top, start + block.packed * rows * self.packed_kv.pitch)
        offset_words = block_words(self.table_length(block))
        self.key_offsets = l2.take(rows, offset_words).split(block.kv_heads, width)
        self.peaks, self.factors = (l2.scalars(rows, max(heads, kv_heads)) for _ in range(2))

        # A load stops the array, so one brings all heads' scales where L2 can spare the room.
        scale_words = block_words(shape.slots)
        self.scales_at_once = kv_heads * scale_words <= l2.hardware.memory.l2_words // 8
        self.scales = l2.take(kv_heads if self.scales_at_once else 4, scale_words)

        start = l2.top
        for size, tokens, at_once in self._choices(l2.hardware.max_rows(shape.engine)):
            self.cohort_size, self.cohorts, self.round_tokens = size, heads // size, tokens
            l2.top = start
            self.under_way = [
                CohortBuffers(l2, tokens * size, width, shape.slots) for _ in range(at_once)
            ]
            self.cramp = 2 if at_once == 1 else int(tokens < rows and tokens * size < GROUP)
            if l2.free_words >= 0:
                break
        self.window = block.window if block.window and block.window < shape.slots else 0
        is_short = (self.round_tokens or 1) <= (OPEN_BLOCKS - 1) * BLOCK + 1
        self.settles = is_short and not self.window and not block.score_cap
        """Every row sees all but the last blocks, so the matmul can find its maximum there."""

    def _choices(self, most_rows: int) -> list[tuple[int, int, int]]:
        """A cohort's heads, its tokens, and how many cohorts L2 holds at once; the best first.

        With two at once, one's softmax runs beside the other's matmuls. Two sub-batches are long
        enough to fill the array with one head. One sub-batch reads the cache least with them all.
        """
        shape, sharing = self.shape, self.block.heads // self.block.kv_heads
        if shape.sub_batches > 1:
            return [(1, shape.rows, 2)]
        sizes = [size for size in range(min(sharing, most_rows), 0, -1) if sharing % size == 0]
        longest = range(min(shape.rows, most_rows // sizes[0]), 1, -1)
        return [*product(sizes[:1], longest, [2]), *product(sizes, [1], (2, 1))]

    @staticmethod
    def state_planes(block: Attention) -> list[int]:
        blocks = block.kv_heads * ceil_div(block.head_size, BLOCK)
        return [GROUP] * 2 * blocks + [BLOCK] * blocks + [2] * 2 * block.kv_heads

    @staticmethod
    def shared_tables(block: Attention) -> list[SharedTable]:
        ropes = (block.rope, block.rope.for_keys) if block.rope else ()
        return [RopeTable(it, round_up(block.head_size, BLOCK)) for it in ropes]

    @staticmethod
    def table_length(block: Attention) -> int:
        return block.kv_heads * round_up(block.head_size, BLOCK) if has_key_offsets(block) else 0

    table = staticmethod(key_offsets)

    def update_state(self, batch: SubBatch) -> None:
        """Compute the keys and values, and add them to the cache."""
        if (block := self.block).state_layer is not None:
            return
        heads, layout = block.kv_heads, CacheLayout(block, batch.ddr.slots)
        keys, offsets_bytes = self.kv.select(0, heads), 2 * self.table_length(self.block)
        if offsets_bytes:
            batch.step("key offsets")
            table = batch.in_layer("attn.table")
            batch.gather_rows(table, batch.positions, offsets_bytes, self.key_offsets)
        self._project(batch, "kv", self.kv, self.packed_kv)
        batch.step("keys")
        self._finish_heads(batch, keys, "k_norm.gain", block.rope and block.rope.for_keys)
        if offsets_bytes:
            batch.vector(Opcode.CVO_ADD, keys, self.key_offsets, to=keys, row=self.peaks)

        batch.step("append")
        peaks, factors = (it.select(0, 2 * heads) for it in (self.peaks, self.factors))
        values, value_peaks = (it.select(heads, heads) for it in (self.kv, peaks))
        if block.v_norm:
            batch.normalise(values, block.head_size, None, value_peaks, factors)
        else:
            batch.vector(Opcode.CVO_REDUCE_ABSMAX, values, row=value_peaks)
        batch.vector(Opcode.CVO_RECIP, peaks, PACKED_PEAK, to=factors)
        packed = replace(self.packed, step=self.width // GROUP)
        batch.vector(Opcode.CVO_PACK, self.kv, factors, to=packed)
        batch.vector(Opcode.CVO_RECIP, factors, 1.0, to=self.kv_scales)

        def store(source: L2Rows, offset: int, row_bytes: int, flags: int = 0) -> None:
            sizes = row_bytes, row_bytes, layout.slots * row_bytes
            target, places = batch.state.after(offset), batch.places._asdict()
            batch.store(source, target, *sizes, flags=flags, **places)

        def planes(first_head: int, size: int) -> L2Rows:
            rows = packed.select(first_head, heads * self.width // size)
            return replace(rows, step=size // WORD_BYTES)

        store(self.kv_scales, layout.scales(), 2, StoreFlags.scalar)
        store(planes(0, GROUP), layout.keys(), GROUP)
        store(planes(heads, BLOCK), layout.values(), BLOCK)

    def add_to_residual(self, batch: SubBatch) -> None:
        """The queries against the cache, and then `o`."""
        block = self.block
        if block.gated:  # A sigmoid is 1 / (1 + exp(−g)).
            batch.linear("g", batch.buffers.branch, self.gates)
            batch.step("gates")
            batch.vector(Opcode.CVO_SCALE, self.gates, -1.0, to=self.gates)
            batch.vector(Opcode.CVO_EXP, self.gates, to=self.gates)
        for index, piece in enumerate(self.pieces):
            count = piece.heads * self.width // BLOCK
            blocks = range(index * count, (index + 1) * count) if self.pieces[1:] else None
            self._project(batch, "q", piece, self.spare, blocks)
            batch.step("queries")
            self._finish_heads(batch, piece, "q_norm.gain", block.rope, index * piece.heads)

        lead = len(self.under_way) - 1
        in_a_loop = MAX_BODY // (COHORT_INSTRUCTIONS + block.gated + bool(block.score_cap))
        for first in range(0, self.cohorts, in_a_loop):
            end = min(first + in_a_loop, self.cohorts)
            batch.step("scores")
            with batch.each_stretch() as stretch:
                seen = self._seen(batch, stretch)
                for index in range(first - lead, end):
                    if index + lead < end:
                        self._scores(batch, seen, index + lead, index + lead == first)
                    if index >= first:
                        self._softmax(batch, seen, index)
                        self._mix(batch, seen, index)

        self._quantise_results(batch)
        batch.give_way()
        batch.add_to_residual("o", self.q)

    def _project(
        self, batch: SubBatch, name: str, to: L2Rows, spare: L2Rows, blocks: range | None = None
    ) -> None:
        """Heads that are packed in their matrix go through `spare`, and get their zeros."""
        batch.linear(name, batch.buffers.branch, spare if self.block.packed else to, blocks)
        if self.block.packed:
            batch.step("spread heads")
            heads = spare.split(to.heads, self.stride)
            batch.vector(Opcode.CVO_ADD, heads, to=to)
            if rest := self.width - self.stride:
                zeros = to.columns(self.stride, rest)
                batch.vector(Opcode.CVO_SCALE, heads.columns(0, rest), 0.0, to=zeros)

    def _finish_heads(
        self, batch: SubBatch, x: L2Rows, gain: str, rope: Rope | None, first: int = 0
    ) -> None:
        """Any QK-norm and RoPE, in place. Leaves each head's largest magnitude in `peaks`."""
        block, width, peaks = self.block, self.width, self.peaks.select(first, x.heads)
        if block.qk_norm:
            joined = x.heads if block.joint_norm else 1
            rows = x.split(x.heads // joined, joined * width)
            batch.normalise(
                rows, joined * block.head_size, batch.vectors[gain], peaks, self.factors
            )
        if rope:
            table = batch.buffers.tables[RopeTable(rope, width)]
            cos, sin = table.columns(0, width), table.columns(width, width)
            batch.vector(Opcode.CVO_SCALE, x, sin, to=self.spare, flags=VectorFlags.swap_pairs)
            batch.vector(Opcode.CVO_SCALE, x, cos, to=x)
            batch.vector(Opcode.CVO_ADD, x, self.spare, to=x, row=peaks)
        elif block.joint_norm or not block.qk_norm:
            batch.vector(Opcode.CVO_REDUCE_ABSMAX, x, row=peaks)

    def _seen(self, batch: SubBatch, stretch: Stretch) -> Seen:
        """It begins with a page, so groups align with slots."""
        page: Value = 0
        if self.window:
            # A guess's position may lie as far back as the start of its slot's group.
            least = stretch.slot // GROUP * GROUP if self.shape.loops else stretch.slot
            page = clamp(least + 1 - self.window, 0) // PAGE_SLOTS
        visible = stretch.slot + 1 - page * PAGE_SLOTS
        pages = Listed(PAGES + page, batch.ddr.pages)
        return Seen(stretch.row, pages, visible, visible - 1 + batch.tokens)

    def _cohort(self, index: int) -> tuple[CohortBuffers, int, L2Rows, L2Rows]:
        """A cohort's buffers, its KV head, and that head's scales of keys and of values."""
        heads = self.block.kv_heads
        head = index * heads // self.cohorts
        rows = (head, heads + head) if self.scales_at_once else (head % 2 * 2, head % 2 * 2 + 1)
        keys, values = map(self.scales.below, rows)
        return self.under_way[index % len(self.under_way)], head, keys, values

    def _load_scales(self, batch: SubBatch, seen: Seen, first: int, count: int, to: L2Rows) -> None:
        """Some of the cache's rows of scales, page by page."""
        layout = CacheLayout(self.block, batch.ddr.slots)
        batch.load(
            batch.state.after(layout.scales(first)),
            L2Rows(to.reg, block_words(PAGE_SLOTS)),
            units(seen.length, PAGE_SLOTS),
            2 * PAGE_SLOTS // LINE_BYTES,
            2 * PAGE_SLOTS,
            more_planes=count - 1,
            ddr_plane_lines=(layout.scales(1) - layout.scales()) // LINE_BYTES,
            dest_plane=to.pitch,
            **seen.pages._asdict(),
        )

    def _scores(self, batch: SubBatch, seen: Seen, index: int, is_first: bool) -> None:
        layout, size = CacheLayout(self.block, batch.ddr.slots), self.cohort_size
        (own, head, scales, value_scales), kv_heads = self._cohort(index), self.block.kv_heads
        piece, first = divmod(index * size, self.pieces[0].heads)
        batch.step("scores")
        batch.vector(
            Opcode.CVO_QUANT,
            self.pieces[piece].select(first, size).below(seen.row),
            self.peaks.select(index * size, size).below(seen.row),
            to=own.queries.grouped(size),
            row=own.query_scale.grouped(size),
            factor=self.block.score_scale / (self.block.score_cap or 1),
        )
        if self.scales_at_once and is_first:
            self._load_scales(batch, seen, 0, 2 * kv_heads, self.scales)
        elif not self.scales_at_once and (is_first or head != self._cohort(index - 1)[1]):
            self._load_scales(batch, seen, head, 1, scales)
            self._load_scales(batch, seen, kv_heads + head, 1, value_scales)
        keys = MatmulWeights(
            batch.state.after(layout.keys(head)),
            KEYS,
            units(seen.length, BLOCK),
            self.width // GROUP,
            block_stride_lines=KEYS.lines,
            group_stride_lines=layout.slots * GROUP // LINE_BYTES,
        )
        batch.matmul(
            keys,
            own.queries,
            own.scores,
            token_scales=own.query_scale,
            channel_scales=scales,
            peaks=own.peak if self.settles else None,
            flags=MatmulFlags.settled * self.settles,
            rows=batch.tokens * size,
            **seen.pages._asdict(),
        )

    def _softmax(self, batch: SubBatch, seen: Seen, index: int) -> None:
        """Leaves quantised probabilities times V's scales. The sum goes into the token scale."""
        (own, _, _, scales), length = self._cohort(index), seen.length
        scores = own.scores.columns(0, length).grouped(self.cohort_size)
        peak, scale = (it.grouped(self.cohort_size) for it in (own.peak, own.scale))
        mask = {"flags": VectorFlags.causal, "window": self.window}
        if self.shape.sub_batches == 1:
            mask |= {"flags": VectorFlags.causal | VectorFlags.tree}
            mask |= {"list_at": batch.lists.hidden + seen.row}

        def masked(opcode: Opcode, b: L2Rows | float, first: Value = 0, **options: Any) -> None:
            """Of the scores from block `first` on."""
            place = {"src_reg": scores.reg + first * (BLOCK // LANES)}
            place |= {"length": length - first * BLOCK, "visible": seen.visible - first * BLOCK}
            batch.vector(opcode, scores, b, row=peak, **place, **mask, **options)

        batch.step("softmax")
        if cap := self.block.score_cap:
            batch.vector(Opcode.CVO_TANH, scores, cap, to=scores)
        if self.settles:
            first_open = clamp(units(length, BLOCK) - OPEN_BLOCKS, 0)
            masked(Opcode.CVO_REDUCE_MAX, peak, first_open, factor=-1.0)
        else:
            masked(Opcode.CVO_REDUCE_MAX, 0.0, factor=-1.0)
        masked(Opcode.CVO_EXP_SCALE, L2Rows(scales.reg, 0, length), to=scores)
        batch.vector(Opcode.CVO_QUANT, scores, peak, to=scores, row=scale)
        # The sum is the second value of the peak's word.
        batch.vector(Opcode.CVO_RECIP, peak, scale, to=scale, flags=VectorFlags.swap_pairs)
        if self.block.gated:
            gates = self.gates.select(index * self.cohort_size, self.cohort_size).below(seen.row)
            batch.vector(Opcode.CVO_RECIP, gates, scale, to=scale, addend=1.0)

    def _mix(self, batch: SubBatch, seen: Seen, index: int) -> None:
        layout = CacheLayout(self.block, batch.ddr.slots)
        own, head, _, _ = self._cohort(index)
        values = MatmulWeights(
            batch.state.after(layout.values(head)),
            VALUES,
            self.width // BLOCK,
            units(seen.length, GROUP),
            block_stride_lines=layout.slots * BLOCK // LINE_BYTES,
            group_stride_lines=VALUES.lines,
        )
        results = L2Rows(self._results.select(index, 1).below(seen.row).reg, self.width // LANES)
        batch.step("mix")
        batch.matmul(
            values,
            own.scores,
            results,
            token_scales=own.scale,
            peaks=self._result_peaks.select(index, 1).below(seen.row),
            rows=batch.tokens * self.cohort_size,
            **seen.pages._asdict(),
        )

    @property
    def _results(self) -> L2Rows:
        """Cohort after cohort, a row for each token of all the cohort's heads."""
        length = self.cohort_size * self.width
        words = length // LANES
        return L2Rows(self.spare.reg, words, length, self.cohorts, self.shape.rows * words)

    @property
    def _result_peaks(self) -> L2Rows:
        """Likewise, with a word for each head."""
        size = self.cohort_size
        return L2Rows(self.factors.reg, size, size * LANES, self.cohorts, self.shape.rows * size)

    def _quantise_results(self, batch: SubBatch) -> None:
        """Gather the cohorts' results into one row for each token, under one token scale."""
        own, results = batch.buffers, self._results
        batch.step("quantise heads")
        batch.vector(Opcode.CVO_REDUCE_ABSMAX, self._result_peaks, row=self.peaks)
        batch.merge_peaks(self.peaks.select(0, self.cohorts))
        peak = replace(own.statistic, step=0)
        words = self.stride // GROUP
        gathered = replace(self.q, step=self.cohort_size * words)
        if self.block.packed:
            for head in range(self.cohort_size):
                part, to = (
                    results.columns(head * self.width, self.stride),
                    gathered.reg + head * words,
                )
                batch.vector(Opcode.CVO_QUANT, part, peak, to=replace(gathered, reg=to))
        else:
            batch.vector(Opcode.CVO_QUANT, results, peak, to=gathered)
        # The token scale follows from the peak alone.
        batch.vector(Opcode.CVO_QUANT, peak, peak, to=self.factors, row=own.scale)


LOWERING = AttentionLowering
