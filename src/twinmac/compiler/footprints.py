"""What each instruction of a program reads and writes, and the order that this imposes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from twinmac.host.native import Kernel
from twinmac.spec.instruction import NO_UNIT, Access, Box, Format, Unit
from twinmac.spec.isa import ALL_FORMATS
from twinmac.spec.table import Table, by_format, unroll

Integers = NDArray[np.int64]


def _names(form: Format, access: Access) -> list[str]:
    return [name for name, place in form.places.items() if place.access == access]


_ACCESSES = [it for it in Access for _ in range(max(len(_names(f, it)) for f in ALL_FORMATS))]
SLOTS = {access: [i for i, it in enumerate(_ACCESSES) if it == access] for access in Access}
"""All formats' places share a few *slots*: as many for each access as any needs, reads first."""
DDR_SLOTS = SLOTS[Access.READS_DDR] + SLOTS[Access.WRITES_DDR]
PLACE_NAMES = {
    form: {
        slot: name for it in Access for slot, name in zip(SLOTS[it], _names(form, it), strict=False)
    }
    for form in ALL_FORMATS
}
_find_conflicts = Kernel("compiler/kernels.py", "find_conflicts")


class Footprints:
    """The members of each place's hull, by slot and instruction. An unused slot has size 0.

    The instructions' fields must be within their limits.
    """

    def __init__(self, table: Table) -> None:
        self._members = np.zeros((6, len(_ACCESSES), len(table)), np.int64)
        for form, indices, fields in by_format(table):
            for slot, name in PLACE_NAMES[form].items():
                start, size, outer, inner, _ = form.places[name].box(fields).hull
                for member, value in zip(self._members, (start, size, *outer, *inner), strict=True):
                    member[slot, indices] = value
        self.start, self.size = self._members[:2]
        self.counts, self.strides = self._members[2::2], self._members[3::2]

    def box(self, *at: int) -> Box:
        """Of one slot and instruction, or of all."""
        start, size, *axes = (member[at] for member in self._members)
        return Box(start, size, (axes[0], axes[1]), (axes[2], axes[3]))

    @cached_property
    def end(self) -> Integers:
        return self.box().end


@dataclass(frozen=True)
class Extents:
    """The first address and the end of each footprint over all runs, by slot and instruction.

    L2 and the DDR segments lie side by side in one space. The gaps between an operand's rows count
    as touched, so the order that follows is safe, and exact for buffers that do not interleave.
    """

    start: Integers
    end: Integers

    @staticmethod
    def between(least: Footprints, greatest: Footprints, table: Table) -> "Extents":
        """From the footprints with every dynamic field at its least, and at its greatest."""
        space = np.zeros_like(least.start)
        space[DDR_SLOTS] = (table["segment"].astype(np.int64) + 1) << 48
        start = least.start + space
        return Extents(start, np.where(greatest.size > 0, greatest.end + space, start))

    def conflicts(self, queue: Integers, queues: int) -> Integers:
        """For each instruction, slot and queue, the last earlier instruction of that queue which
        wrote what the slot touches or read what it writes; −1 if there is none."""
        used, bounds = self.end > self.start, np.stack([self.start, self.end])
        addresses = np.unique(bounds[:, used])
        edges = np.zeros(bounds.shape, np.int64)
        edges[:, used] = np.searchsorted(addresses, bounds[:, used])
        latest, found = (
            np.full((2, len(addresses), queues), -1),
            np.full((*used.T.shape, queues), -1),
        )
        _find_conflicts(edges, SLOTS[Access.WRITES_L2][0], queue.astype(np.int64), latest, found)
        return found


def required_waits(extents: Extents, table: Table) -> Integers:
    """The least safe value of each of `instruction.WAITS`, by instruction."""
    unit = table["unit"].astype(np.int64)
    ordinal = np.zeros(len(table) + 1, np.int64)
    for each in Unit:
        ordinal[:-1][unit == each] = 1 + np.arange(np.count_nonzero(unit == each))
    counts = ordinal[extents.conflicts(unit, len(Unit))]
    stream_after = counts[:, SLOTS[Access.READS_DDR], Unit.STORE].max(axis=1)
    counts[:, SLOTS[Access.READS_DDR]] = 0
    # Every unit writes in order, and only the matrix unit reads before it has finished writing.
    own = counts[:, SLOTS[Access.READS_L2], Unit.MATRIX].max(axis=1) * (unit == Unit.MATRIX)
    waits = counts.max(axis=1)
    waits = np.where(unit[:, None] == np.arange(len(Unit)), own[:, None], waits)
    return np.column_stack([waits, stream_after])


def waits_in_loops(extents: Extents, table: Table, waits: Integers) -> Integers:
    """Waits for any number of rounds, from those that one round requires."""
    unit, waits = table["unit"], waits.copy()
    rows, _, gains = unroll(table, [2] * np.count_nonzero(unit == NO_UNIT))
    is_repeat = np.append(False, rows[1:] <= np.maximum.accumulate(rows)[:-1])
    body = rows[is_repeat]

    # A wait for something before the loop would hold up later rounds. A unit starts in order, so it
    # has mostly waited for that already.
    already = np.zeros_like(waits)
    for each in Unit:
        own = np.flatnonzero(unit == each)
        already[own[1:]] = np.maximum.accumulate(waits[own[:-1]])
    waits[body] *= waits[body] > already[body]

    twice = required_waits(Extents(extents.start[:, rows], extents.end[:, rows]), table[rows])
    waits[body] = np.maximum(waits[body], (twice - gains)[is_repeat])
    return waits
