"""Where a batch lies in the argument registers.

After the plain arguments come a list of the rows' positions, one of their places in the pool and
one of their masks. Then come a descriptor for each round of attention, and the page tables.
"""

from typing import NamedTuple

from twinmac.compiler.assembler import Routine
from twinmac.compiler.batches import Batch
from twinmac.compiler.expression import Run
from twinmac.errors import TwinmacError
from twinmac.models.rows import Row
from twinmac.spec.instruction import ARGUMENTS, PLAIN_ARGUMENTS
from twinmac.spec.layout import PAGE_SLOTS, round_up

TABLE_ENTRIES = ARGUMENTS * 5 // 8
"""Page tables of so many entries in all leave room for the rest of any batch."""
_TABLE_ROOM = 8
"""A page table takes a multiple of this, so that the next seldom has to move and be rewritten."""


class Lists(NamedTuple):
    """The first register of each list."""

    positions: int
    places: int
    hidden: int
    descriptors: int

    @staticmethod
    def of(rows: int) -> "Lists":
        return Lists(*range(PLAIN_ARGUMENTS, PLAIN_ARGUMENTS + 4 * rows, rows))

    def arguments(self, routine: Routine, batch: Batch, places: list[int]) -> list[int]:
        """Registers 1, 2, … `places` are those of the rows' slots."""
        rows, wanted = batch.rows, batch.wanted
        loops = bool(routine.rounds.terms)
        most = routine.rounds.runs.tokens[-1] if loops else len(rows)
        stretches = batch.stretches(Row.adjoins, most)
        end = self.descriptors + len(stretches) * len(routine.rounds.terms)
        registers = [0] * end
        _, positions, _, hidden, _, _ = zip(*rows, strict=True)
        for first, entries in zip(self, (positions, places, hidden), strict=False):
            registers[first : first + len(rows)] = entries

        tables: dict[int, int] = {}
        for last in sorted((rows[it[-1]] for it in stretches), key=lambda row: -row.slot):
            tables.setdefault(id(last.pages), last.slot // PAGE_SLOTS + 1)
        starts: dict[int, int] = {}
        descriptors: list[int] = []
        for stretch in stretches:
            row = rows[stretch.start]
            if (key := id(row.pages)) not in starts:
                starts[key], count = len(registers), tables[key]
                registers += row.pages[:count]
                registers += [0] * (round_up(count, _TABLE_ROOM) - count)
            if loops:
                run = Run(len(stretch), row.slot, starts[key], stretch.start)
                descriptors += routine.rounds.values(run)
        registers[self.descriptors : end] = descriptors
        if len(registers) > ARGUMENTS:
            raise TwinmacError(
                f"the page tables of {len(starts)} sequences do not fit {ARGUMENTS:,} registers: "
                "put fewer in a batch"
            )

        counts = {"rounds": len(stretches), "wanted": wanted[-1] + 1 if wanted else 1}
        plain = routine.arguments(0 if loops else rows[0].slot, len(rows), pages=end, **counts)
        registers[1 : 1 + len(plain)] = plain
        return registers[1:]
