"""Copy one page of the pool to another, through L2. Two lists of one entry say which."""

from itertools import groupby

from twinmac.compiler.assembler import Assembler
from twinmac.compiler.memory.ddr import DdrMap
from twinmac.spec.instruction import PLAIN_ARGUMENTS
from twinmac.spec.isa import Opcode
from twinmac.spec.layout import LINE_BYTES, PAGE_SLOTS, WORD_BYTES


def page_copy_arguments(source: int, target: int) -> list[int]:
    return [*[0] * (PLAIN_ARGUMENTS - 1), source, target]


def emit_page_copy(out: Assembler, ddr: DdrMap) -> None:
    """The halves of L2 take turns, so that a load runs beside the store before it."""
    half_words, half = out.hardware.memory.l2_words // 2, 0
    for symbol, planes in ddr.planes.items():
        offset = 0
        for slot_bytes, alike in groupby(planes):
            size, plane_bytes, left = PAGE_SLOTS * slot_bytes, ddr.slots * slot_bytes, len([*alike])
            lines, words = size // LINE_BYTES, size // WORD_BYTES
            while count := min(left, half_words // words):
                page = {"symbol": symbol, "ddr_offset": offset, "rows": 1, "list_limit": ddr.pages}
                out.emit(Opcode.LOAD, label="copy", **page, list_at=PLAIN_ARGUMENTS, lines=lines,
                         ddr_pitch_lines=lines, ddr_plane_lines=plane_bytes // LINE_BYTES,
                         more_planes=count - 1, dest_reg=half, dest_plane=words)  # fmt: skip
                out.emit(Opcode.STORE, label="copy", **page, list_at=PLAIN_ARGUMENTS + 1,
                         row_bytes=size, ddr_pitch_bytes=size, ddr_plane_bytes=plane_bytes,
                         planes=count, src_reg=half, src_plane=words)  # fmt: skip
                offset, left, half = offset + count * plane_bytes, left - count, half_words - half
