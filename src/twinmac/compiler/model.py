"""A model compiled for one hardware and context: its memory map, and a routine for any batch."""

from functools import cached_property
from typing import Literal

from twinmac.compiler.assembler import Assembler, Routine
from twinmac.compiler.expression import Runs
from twinmac.compiler.lower import Logits, Lowering
from twinmac.compiler.placement import Placement
from twinmac.compiler.workspace import Workspace, fit
from twinmac.errors import TwinmacError
from twinmac.models.device_graph import DeviceGraph
from twinmac.spec.config import Hardware
from twinmac.spec.isa import Opcode

Engine = Literal["gemm", "gemv"]
ENGINES = {"gemm": Opcode.GEMM, "gemv": Opcode.GEMV}

MAX_CONTEXT = 32_768
"""The cache's strides must fit their 16-bit fields."""
SHORT_BATCH_TOKENS = 32
FIRST_BUCKET_POSITIONS = 256
"""Longer batches have a routine for contexts up to this, and one for each doubling."""


def engine_opcode(engine: str) -> Opcode:
    if engine not in list(ENGINES):
        raise TwinmacError(f"there is no engine {engine!r}: use {' or '.join(ENGINES)}")
    return ENGINES[engine]


class CompiledModel:
    """Needs no weights. To run a batch:

    1. Once, attach or allocate each of `segments`.
    2. Write a BF16 embedding row for each token to `input`. What pads a row is ignored.
    3. Run `routine.program` with `routine.arguments(position, tokens)`.
    4. Read BF16 rows from `logits`: one for each token, or the last token's alone in row 0.

    `kv_cache` has a location for each layer, laid out as `placement.cache` says.
    """

    def __init__(self, graph: DeviceGraph, hardware: Hardware, context: int) -> None:
        limit = min(MAX_CONTEXT, graph.graph.max_positions)
        if not 1 <= context <= limit:
            raise TwinmacError(f"a context of {context:,} tokens cannot work: use 1 to {limit:,}")
        self.graph = graph
        self.hardware = hardware
        self.context = context

        decode = fit(graph, hardware, Opcode.GEMV, 1, 1, context)
        if decode is None:
            raise TwinmacError(
                f"one token of this model with a context of {context:,} does not fit "
                f"{hardware.memory.l2_kib} KiB of L2: use a shorter context or a larger L2"
            )
        self._decode = decode
        self._buckets = [FIRST_BUCKET_POSITIONS]
        while self._buckets[-1] < context:
            self._buckets.append(2 * self._buckets[-1])
        self._buckets[-1] = context
        self._spaces: dict[int, list[Workspace]] = {}
        self._routines: dict[tuple[Workspace, Logits], Routine] = {}

        self.placement = Placement(graph, context, self.max_tokens(0))
        self.segments = tuple(self.placement.segments)
        self.input = self.placement.input
        self.logits = self.placement.logits
        self.kv_cache = self.placement.kv_cache

    @property
    def speculation_tokens(self) -> int:
        """One GEMM routine serves every batch of up to this many tokens, at every position."""
        return self._short.plan.tokens

    def max_tokens(self, position: int) -> int:
        """The largest GEMM batch that can start at `position`. GEMV takes one token."""
        ends = [end for end in self._buckets if end > position]
        sizes = [min(self._prefill(end)[-1].plan.tokens, end - position) for end in ends]
        return max(sizes, default=0)

    def program(self, engine: Engine, tokens: int, position: int, logits: Logits) -> Routine:
        """The routine for such a batch, compiled on first use."""
        if logits not in ("none", "last", "all"):
            raise TwinmacError(f"logits = {logits!r} cannot work: use none, last or all")
        if position < 0 or position + tokens > self.context:
            raise TwinmacError(
                f"{tokens:,} tokens at position {position:,} do not fit the context of "
                f"{self.context:,}: shorten the text or raise the context"
            )
        gemv = engine_opcode(engine) == Opcode.GEMV
        limit = 1 if gemv else self.max_tokens(position)
        if not 1 <= tokens <= limit:
            raise TwinmacError(f"a {engine} batch here has 1 to {limit} tokens, not {tokens}")

        fewest, start = 1, 0
        if gemv or tokens <= self.speculation_tokens:
            space = self._decode if gemv else self._short
        else:
            bucket = next(i for i, end in enumerate(self._buckets) if end >= position + tokens)
            spaces = self._prefill(self._buckets[bucket])
            space = next(space for space in spaces if space.plan.tokens >= tokens)
            fewest = space.plan.sub_batches
            start = max(self._buckets[bucket - 1] - space.plan.tokens, 0) if bucket else 0
        if space.plan.tokens == 1 and logits == "all":
            logits = "last"

        if (space, logits) not in self._routines:
            end = space.plan.positions
            runs = Runs(range(fewest, min(space.plan.tokens, end) + 1), start, end)
            sizes = {segment.number: segment.size_bytes for segment in self.segments}
            assembler = Assembler(self.hardware, runs, sizes)
            Lowering(assembler, self.placement, space).emit(logits)
            self._routines[space, logits] = assembler.routine()
        return self._routines[space, logits]

    def _largest(self, sub_batches: int, rows: range, positions: int) -> Workspace | None:
        for count in reversed(rows):
            if space := fit(self.graph, self.hardware, Opcode.GEMM, sub_batches, count, positions):
                return space
        return None

    @cached_property
    def _short(self) -> Workspace:
        space = self._largest(1, range(1, SHORT_BATCH_TOKENS + 1), self.context)
        assert space, "one row needs no more room than decoding does"
        return space

    def _prefill(self, positions: int) -> list[Workspace]:
        """For batches that end within `positions`, from the smallest to the largest.

        Below half of its rows the array waits for DDR, so two sub-batches only pay when they can
        be longer than that. They then overtake one at about 13/16 of its rows.
        """
        if positions not in self._spaces:
            most = self.hardware.gemm.max_rows
            double = self._largest(2, range(most * 5 // 8, most + 1, 4), positions)
            most_alone = most * 13 // 16 if double else most
            single = self._largest(1, range(1, most_alone + 1), positions)
            self._spaces[positions] = [space for space in (single, double) if space]
        return self._spaces[positions]
