"""Cutting the rows of a pass into batches, each of which one run of a routine serves."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from twinmac.errors import TwinmacError
from twinmac.models.rows import Logits, Row, text_rows
from twinmac.spec.isa import Opcode
from twinmac.spec.layout import ceil_div

Engine = Literal["gemm", "gemv"]


def engine_opcode(engine: object) -> Opcode:
    if engine not in ("gemm", "gemv"):
        raise TwinmacError(f"there is no engine {engine!r}: use gemm or gemv")
    return Opcode.GEMM if engine == "gemm" else Opcode.GEMV


class Batch(NamedTuple):
    """Rows that each follow the one before. All give logits, or the last, or none."""

    engine: Engine
    rows: Sequence[Row]

    @staticmethod
    def of(rows: Sequence[Row], engine: Engine | None = None) -> "Batch":
        """Unless `engine` is given, a row by itself takes GEMV."""
        return Batch(engine or ("gemv" if len(rows) == 1 else "gemm"), rows)

    @property
    def tokens(self) -> list[int]:
        return [row.token for row in self.rows]

    @property
    def logits(self) -> Logits:
        first, last = self.rows[0].wants_logits, self.rows[-1].wants_logits
        return "all" if first else "last" if last else "none"

    @property
    def logit_rows(self) -> int:
        return {"none": 0, "last": 1, "all": len(self.rows)}[self.logits]


def checking_batch(position: int, tokens: int) -> Batch:
    """The shape of a pass of decode: a token and any guesses after it, all with logits."""
    return Batch.of(text_rows([0] * tokens, position, "all"))


def plan_batches(
    rows: Sequence[Row], max_rows: Callable[[int], int], engine: Engine | None = None
) -> Iterator[Batch]:
    """`max_rows` says how many rows can start at a position."""
    for stretch in _stretches(rows):
        done = 0
        while left := len(stretch) - done:
            first = stretch[done]
            most = 1 if engine == "gemv" else max(max_rows(max(first.position, first.slot)), 1)
            # A short last batch would wait for its weights, so it shares with the one before.
            count = ceil_div(left, 2) if most < left < 1.5 * most else min(most, left)
            yield Batch.of(stretch[done : done + count], engine)
            done += count


def _stretches(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """The longest runs of rows that could be one batch, if there were no limit to its size."""
    start = 0
    for index in range(1, len(rows)):
        before, row = rows[index - 1], rows[index]
        all_want = rows[start].wants_logits and row.wants_logits
        if not row.follows(before) or (before.wants_logits and not all_want):
            yield rows[start:index]
            start = index
    yield rows[start:]
