"""Copy one page of the pool to another, through L2. Lists name the pages, or their slots."""

from itertools import groupby
from typing import Any

from twinmac.compiler.assembler import Assembler
from twinmac.compiler.memory.ddr import DdrMap
from twinmac.spec.instruction import PLAIN_ARGUMENTS
from twinmac.spec.isa import Opcode
from twinmac.spec.layout import LINE_BYTES, PAGE_SLOTS, WORD_BYTES

_LIST_ENTRIES = 1 + PAGE_SLOTS


def page_copy_arguments(source: int, target: int) -> list[int]:
    lists = ((it, *range(it * PAGE_SLOTS, (it + 1) * PAGE_SLOTS)) for it in (source, target))
    return [0] * (PLAIN_ARGUMENTS - 1) + [entry for it in lists for entry in it]


def emit_page_copy(out: Assembler, ddr: DdrMap) -> None:
    """The halves of L2 take turns, so that a load runs beside the store before it."""
    half_words, half = out.hardware.memory.l2_words // 2, 0

    def copy(size: int, rows: int, planes: int, plane_bytes: int, entry: int, **where: Any) -> None:
        nonlocal half
        lines, words, first = size // LINE_BYTES, size // WORD_BYTES, PLAIN_ARGUMENTS + entry
        out.emit(Opcode.LOAD, label="copy", **where, list_at=first, rows=rows, lines=lines,
                 ddr_pitch_lines=lines, ddr_plane_lines=plane_bytes // LINE_BYTES,
                 more_planes=planes - 1, dest_reg=half, dest_pitch=words,
                 dest_plane=words)  # fmt: skip
        out.emit(Opcode.STORE, label="copy", **where, list_at=first + _LIST_ENTRIES, rows=rows,
                 row_bytes=size, ddr_pitch_bytes=size, ddr_plane_bytes=plane_bytes, planes=planes,
                 src_reg=half, src_pitch=words, src_plane=words)  # fmt: skip
        half = half_words - half

    for symbol, planes in ddr.planes.items():
        offset = 0
        for slot_bytes, alike in groupby(planes):
            plane_bytes, left = ddr.slots * slot_bytes, len([*alike])
            most_slots = half_words * WORD_BYTES // slot_bytes
            while left:
                count, where = 1, {"symbol": symbol, "ddr_offset": offset}
                if slot_bytes <= LINE_BYTES:
                    count = min(left, most_slots // PAGE_SLOTS)
                    size = PAGE_SLOTS * slot_bytes
                    copy(size, 1, count, plane_bytes, 0, list_limit=ddr.pages, **where)
                else:  # Its pages and planes lie further apart than the fields can say.
                    for first in range(0, PAGE_SLOTS, most_slots):
                        rows = min(most_slots, PAGE_SLOTS - first)
                        copy(slot_bytes, rows, 1, 0, 1 + first, list_limit=ddr.slots, **where)
                offset, left = offset + count * plane_bytes, left - count
