"""A model compiled for one hardware and context: its map of DDR, and a routine for any batch."""

from dataclasses import replace
from functools import cached_property
from itertools import chain, takewhile

from twinmac.compiler.assembler import Assembler, Routine
from twinmac.compiler.batches import ANYWHERE, Batch, engine_opcode
from twinmac.compiler.expression import Runs
from twinmac.compiler.lower.page_copy import emit_page_copy, page_copy_arguments
from twinmac.compiler.lower.program import ProgramLowering
from twinmac.compiler.memory.ddr import DdrMap
from twinmac.compiler.memory.lists import Lists
from twinmac.compiler.memory.plan import L2Plan, Shape
from twinmac.errors import TwinmacError, require_range
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.rows import Logits, Row
from twinmac.perf.cycles import predict
from twinmac.spec.config import Hardware
from twinmac.spec.isa import SEGMENTS, Opcode
from twinmac.spec.layout import GROUP, PAGE_SLOTS, POOL_PAGES, ceil_div
from twinmac.spec.program import Program, Report

MAX_CONTEXT = 32_768
CHECKING_TOKENS = (16, 32)
"""Batches of up to these sizes have routines for rows of any sequences and positions."""
SHORT_SLOTS = 1024
"""A wide model has one more for rows below this, whose scores leave room for longer stretches."""
FIRST_BUCKET_POSITIONS = 256
"""Longer batches have a routine for contexts up to this, and one for each doubling."""
SHORTEST_PAIRED = 3 / 8
"""The least share of the array's rows for which two sub-batches are compiled. Each reads all the
weights, and with fewer rows the array would wait for DDR."""
LONGEST_ALONE = 13 / 16
"""A batch that fills more of the array's rows than this is faster as two sub-batches: the SFU's
work that they hide then outweighs the second reading of the weights."""


class CompiledModel:
    """Needs no weights. Sequences of up to `context` tokens share a pool of `pages`, by default
    enough for one. To run a batch:

    1. Once, attach or allocate each segment of `ddr.contents`.
    2. Write a BF16 embedding row for each token to the symbol `input`. What pads it is ignored.
    3. Run what `prepare` gives.
    4. Read a BF16 row from the symbol `logits` for each of the batch's `logit_rows`.
    """

    def __init__(
        self,
        graph: DeviceGraph,
        hardware: Hardware,
        context: int,
        pages: int | None = None,
        segments: range = range(SEGMENTS),
    ) -> None:
        require_range("context", context, 1, min(MAX_CONTEXT, graph.graph.max_positions))
        self.graph, self.hardware = graph, hardware
        self.context, least_pages = context, ceil_div(context, PAGE_SLOTS)
        pages = least_pages if pages is None else pages
        require_range("pages", pages, least_pages, POOL_PAGES)

        self._decode = L2Plan(graph, hardware, Shape(Opcode.GEMV, 1, 1, context))
        if not self._decode.fits:
            raise TwinmacError(
                f"one token of this model with a context of {context:,} does not fit "
                f"{hardware.memory.l2_kib} KiB of L2: use a shorter context or a larger L2"
            )
        self._buckets = [FIRST_BUCKET_POSITIONS]
        while self._buckets[-1] < context:
            self._buckets.append(2 * self._buckets[-1])
        self._buckets[-1] = context
        self._plans: dict[int, list[L2Plan]] = {}
        self._routines: dict[tuple[L2Plan, int, Logits], Routine] = {}
        self.ddr = DdrMap(graph, context, pages, max(map(self.max_tokens, (0, ANYWHERE))), segments)

    def max_tokens(self, position: int | None) -> int:
        """The most rows of a plain text that GEMM takes from `position` on, or of any rows."""
        anywhere = self._checking[-1].shape.tokens
        if position is None:
            return anywhere
        ends = [end for end in self._buckets if end > position]
        sizes = [min(self._prefill(end)[-1].shape.tokens, end - position) for end in ends]
        return max([*sizes, min(anywhere, self.context - position), 0])

    def prepare(self, batch: Batch) -> tuple[Program, list[int]]:
        """The program for a batch, which is compiled on first use, and its arguments."""
        rows, tokens = batch.rows, len(batch.rows)
        places = list(map(self._checked_place, rows))
        if len(set(places)) < tokens:
            raise TwinmacError("two rows of a batch have the same place in the pool")
        gemv = engine_opcode(batch.engine) == Opcode.GEMV
        plans, start = [self._decode] if gemv else self._checking, 0
        last = max(row.slot for row in rows)
        plan = next(
            (it for it in plans if it.shape.tokens >= tokens and it.shape.slots > last), None
        )
        if not plan:
            first = rows[0].slot
            limit = 1 if gemv else self.max_tokens(first if batch.is_plain else ANYWHERE)
            if tokens > limit:
                raise TwinmacError(
                    f"a {batch.engine} batch here has 1 to {limit} tokens, not {tokens}"
                )
            bucket, plan = next(
                (index, it)
                for index, end in enumerate(self._buckets)
                if end >= first + tokens
                for it in self._prefill(end)
                if it.shape.tokens >= tokens
            )
            start = max(self._buckets[bucket - 1] - plan.shape.tokens, 0) if bucket else 0
            start *= start <= first and not plan.shape.loops
        routine = self._routine(plan, start, batch.logits)
        lists = Lists.of(plan.shape.tokens, self.graph.graph.history)
        return routine.program, lists.arguments(routine, batch, places, self.ddr)

    def page_copy(self, source: int, target: int) -> tuple[Program, list[int]]:
        """The same for a run that copies all the state of one page to another."""
        return self._page_copy, page_copy_arguments(source, target)

    @cached_property
    def _page_copy(self) -> Program:
        emit_page_copy(assembler := self._assembler(Runs()), self.ddr)
        return assembler.routine().program

    def _assembler(self, runs: Runs) -> Assembler:
        sizes = {segment.number: segment.size_bytes for segment in self.ddr.segments}
        return Assembler(self.hardware, runs, sizes, self.ddr.symbols)

    def _checked_place(self, row: Row) -> int:
        _, position, slot, hidden, pages, _, is_long = row
        if not (0 <= position < self.context and 0 <= slot < self.context):
            raise TwinmacError(
                f"tokens at position {max(position, slot):,} do not fit the context of "
                f"{self.context:,}: shorten the text or raise the context"
            )
        if is_long and len(self.ddr.table_rows) < 2:
            raise TwinmacError(f"no text in a context of {self.context:,} is long")
        if hidden >> slot % GROUP:
            raise TwinmacError(f"a row in slot {slot} can hide only earlier slots of its group")
        if slot // PAGE_SLOTS >= len(pages) or not 0 <= pages[slot // PAGE_SLOTS] < self.ddr.pages:
            raise TwinmacError(f"slot {slot} has none of the pool's {self.ddr.pages} pages")
        return row.place(slot)

    def predict(self, batch: Batch) -> tuple[Program, Report]:
        """What the cycle model says of a batch."""
        program, arguments = self.prepare(batch)
        return program, predict(program, arguments, self.hardware)

    def _routine(self, plan: L2Plan, start: int, logits: Logits) -> Routine:
        if plan.shape.tokens == 1 and logits == "all":
            logits = "last"
        if (plan, start, logits) not in self._routines:
            shape = plan.shape
            # Where there are loops, only their rounds have a position.
            end = shape.tokens if shape.loops else shape.slots
            runs = Runs(
                range(shape.sub_batches, min(shape.tokens, end, self.ddr.batch_tokens) + 1),
                start,
                end,
            )
            ProgramLowering(assembler := self._assembler(runs), self.ddr, plan).emit(logits)
            self._routines[plan, start, logits] = assembler.routine()
        return self._routines[plan, start, logits]

    def _largest(self, sub_batches: int, rows: range, slots: int) -> L2Plan | None:
        """The plan with the most rows, or with as few as half of them if that is not cramped."""
        shapes = (Shape(Opcode.GEMM, sub_batches, count, slots) for count in reversed(rows))
        plans = (L2Plan(self.graph, self.hardware, shape) for shape in shapes)
        fitting = (plan for plan in plans if plan.fits)
        largest = next(fitting, None)
        if not largest:
            return None
        # Room for many streams is worth more than a full array in attention.
        bearable = int(largest.shape.rows <= CHECKING_TOKENS[-1])
        near = takewhile(lambda plan: 2 * plan.shape.rows >= largest.shape.rows, fitting)
        return next((plan for plan in chain([largest], near) if plan.cramp <= bearable), largest)

    @cached_property
    def _checking(self) -> list[L2Plan]:
        few, many = (range(1, it + 1) for it in CHECKING_TOKENS)
        small, large = (self._largest(1, rows, self.context) for rows in (few, many))
        assert small and large, "one row needs no more room than decoding does"
        short = L2Plan(
            self.graph, self.hardware, replace(large.shape, slots=min(SHORT_SLOTS, self.context))
        )
        return [small, short, large] if short.round_tokens > large.round_tokens else [small, large]

    def _prefill(self, slots: int) -> list[L2Plan]:
        """For batches that end within `slots`, from the smallest to the largest."""
        if slots not in self._plans:
            most = self.hardware.gemm.max_rows
            double = self._largest(2, range(int(most * SHORTEST_PAIRED), most + 1, 4), slots)
            most_alone = int(most * LONGEST_ALONE) if double else most
            single = self._largest(1, range(1, most_alone + 1), slots)
            plans = filter(None, (single, double))
            self._plans[slots] = sorted(plans, key=lambda plan: plan.shape.tokens)
        return self._plans[slots]
