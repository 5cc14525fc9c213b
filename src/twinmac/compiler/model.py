"""A model compiled for one hardware and context: its map of DDR, and a routine for any batch."""

from functools import cached_property
from itertools import takewhile

from twinmac.compiler.assembler import Assembler, Routine
from twinmac.compiler.batches import Batch, engine_opcode
from twinmac.compiler.expression import Runs
from twinmac.compiler.lower.program import ProgramLowering
from twinmac.compiler.memory.ddr import DdrMap
from twinmac.compiler.memory.plan import L2Plan, Shape
from twinmac.errors import TwinmacError, require_range
from twinmac.models.device_graph import DeviceGraph
from twinmac.models.rows import Logits
from twinmac.perf.cycles import predict
from twinmac.spec.config import Hardware
from twinmac.spec.isa import Opcode
from twinmac.spec.program import Program, Report

MAX_CONTEXT = 32_768
"""The cache's strides must fit their 16-bit fields."""
CHECKING_TOKENS = (16, 32)
"""Guesses are checked in batches of up to these sizes, which have routines of their own. The first
serves every position."""
FIRST_BUCKET_POSITIONS = 256
"""Longer batches have a routine for contexts up to this, and one for each doubling."""
SHORTEST_PAIRED = 3 / 8
"""The least share of the array's rows for which two sub-batches are compiled. Each reads all the
weights, and with fewer rows the array would wait for DDR."""
LONGEST_ALONE = 13 / 16
"""A batch that fills more of the array's rows than this is faster as two sub-batches: the SFU's
work that they hide then outweighs the second reading of the weights."""


class CompiledModel:
    """Needs no weights. Each of `sequences` has a cache of `context` tokens. To run a batch:

    1. Once, attach or allocate each segment of `ddr.contents`.
    2. Write a BF16 embedding row for each token to the symbol `input`. What pads it is ignored.
    3. Run what `prepare` gives.
    4. Read a BF16 row from the symbol `logits` for each token that wants one.
    """

    def __init__(
        self, graph: DeviceGraph, hardware: Hardware, context: int, sequences: int = 1
    ) -> None:
        require_range("context", context, 1, min(MAX_CONTEXT, graph.graph.max_positions))
        self.graph, self.hardware = graph, hardware
        self.context, self.sequences = context, sequences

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
        self.ddr = DdrMap(graph, context, sequences, self.max_tokens(0))

    @property
    def speculation_tokens(self) -> int:
        """The most in a batch that checks guesses, at any position."""
        return self._prefill(self.context)[0].shape.tokens

    def max_tokens(self, position: int) -> int:
        """The largest GEMM batch that can start at `position`. GEMV takes one token."""
        ends = [end for end in self._buckets if end > position]
        sizes = [min(self._prefill(end)[-1].shape.tokens, end - position) for end in ends]
        return max(sizes, default=0)

    def prepare(self, batch: Batch) -> tuple[Program, list[int]]:
        """The program for a batch, which is compiled on first use, and its arguments."""
        tokens, (_, position, slot, visible, sequence, _) = len(batch.rows), batch.rows[0]
        if not 0 < visible <= slot + 1:
            raise TwinmacError(f"a row in slot {slot} cannot see {visible} slots")
        first, last = min(position, visible - 1), max(position, slot)
        if first < 0 or last + tokens > self.context:
            raise TwinmacError(
                f"{tokens:,} tokens at position {position:,} do not fit the context of "
                f"{self.context:,}: shorten the text or raise the context"
            )
        gemv = engine_opcode(batch.engine) == Opcode.GEMV
        if tokens > (limit := 1 if gemv else self.max_tokens(last)):
            raise TwinmacError(f"a {batch.engine} batch here has 1 to {limit} tokens, not {tokens}")

        plan, start = self._decode if gemv else self._short, 0
        if tokens > plan.shape.tokens:
            bucket, plan = next(
                (index, it)
                for index, end in enumerate(self._buckets)
                if end >= last + tokens
                for it in self._prefill(end)
                if it.shape.tokens >= tokens
            )
            start = max(self._buckets[bucket - 1] - plan.shape.tokens, 0) if bucket else 0
        routine = self._routine(plan, start if start <= first else 0, batch.logits)
        place = {"slot": slot, "visible": visible, "sequence": sequence}
        return routine.program, routine.arguments(position, tokens, **place)

    def predict(self, batch: Batch) -> tuple[Program, Report]:
        """What the cycle model says of a batch."""
        program, arguments = self.prepare(batch)
        return program, predict(program, arguments, self.hardware)

    def _routine(self, plan: L2Plan, start: int, logits: Logits) -> Routine:
        if plan.shape.tokens == 1 and logits == "all":
            logits = "last"
        if (plan, start, logits) not in self._routines:
            shape = plan.shape
            tokens = range(shape.sub_batches, min(shape.tokens, shape.slots) + 1)
            runs = Runs(tokens, start, shape.slots, self.sequences)
            sizes = {segment.number: segment.size_bytes for segment in self.ddr.segments}
            assembler = Assembler(self.hardware, runs, sizes, self.ddr.symbols)
            ProgramLowering(assembler, self.ddr, plan).emit(logits)
            self._routines[plan, start, logits] = assembler.routine()
        return self._routines[plan, start, logits]

    def _largest(self, sub_batches: int, rows: range, slots: int) -> L2Plan | None:
        """The plan with the most rows, or with as few as half of them if that is not cramped."""
        shapes = (Shape(Opcode.GEMM, sub_batches, count, slots) for count in reversed(rows))
        plans = (L2Plan(self.graph, self.hardware, shape) for shape in shapes)
        fitting = (plan for plan in plans if plan.fits)
        largest = next(fitting, None)
        if not (largest and largest.is_cramped and largest.shape.rows > CHECKING_TOKENS[-1]):
            return largest
        near = takewhile(lambda plan: 2 * plan.shape.rows >= largest.shape.rows, fitting)
        return next((plan for plan in near if not plan.is_cramped), largest)

    @cached_property
    def _short(self) -> L2Plan:
        plan = self._largest(1, range(1, CHECKING_TOKENS[0] + 1), self.context)
        assert plan, "one row needs no more room than decoding does"
        return plan

    def _prefill(self, slots: int) -> list[L2Plan]:
        """For batches that end within `slots`, from the smallest to the largest."""
        if slots not in self._plans:
            most = self.hardware.gemm.max_rows
            double = self._largest(2, range(int(most * SHORTEST_PAIRED), most + 1, 4), slots)
            most_alone = int(most * LONGEST_ALONE) if double else most
            single = self._largest(1, range(1, most_alone + 1), slots)
            checking = self._largest(1, range(1, CHECKING_TOKENS[-1] + 1), slots)
            plans = filter(None, (checking, single, double))
            self._plans[slots] = sorted(plans, key=lambda plan: plan.shape.tokens)
        return self._plans[slots]
