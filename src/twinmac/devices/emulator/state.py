"""The records that Python shares with the kernels."""

from itertools import accumulate

import numpy as np

from twinmac.spec import isa
from twinmac.spec.config import GemmConfig, Hardware
from twinmac.spec.instruction import COMMON, Format, Unit
from twinmac.spec.layout import BLOCK, GROUP, LANES, LINE_BYTES

MAX_ROWS = GemmConfig(arrays=4).max_rows
TASK_ROWS = 32
"""A matmul's task is one block of at most this many rows, whose sums fit the host's first cache."""
CORRECTION, EXPONENT, PACKED_BYTES = GROUP, GROUP + 4, GROUP + 8
"""One group of one row as the dot product wants it: its values, a correction and its exponent."""
QUADS, QUAD_BYTES = GROUP // 4, 4 * BLOCK
SUB_SCALES, STEP_BYTES = QUADS * QUAD_BYTES, (QUADS + 1) * QUAD_BYTES
"""A *step* is a tile or page likewise: *quads* of four weights for each channel, and sub-scales."""
STEPS = 4
"""The terms of so many add up to 32 bits."""


LIMITS = tuple(Hardware().limits)


def members(form: Format) -> list[str]:
    """What decoding an instruction of this format gives."""
    fields = (field.name for field in form.offsets)
    return list(dict.fromkeys(["unit", *COMMON, *fields, *form.flags, *form.implied]))


def _integers(*names: str) -> list[tuple[str, str]]:
    return [(name, "i8") for name in dict.fromkeys(names)]


OPERATION = np.dtype(
    _integers(
        *(name for form in isa.ALL_FORMATS for name in members(form)),
        "serial",  # differs from that of every earlier operation
        "tasks",  # the parts in which it is run
        "task_clocks",  # roughly what one of them costs the host
        "first_task",  # from here on: the tasks that the team is sharing
        "end_task",
        "claims",
    )
)
"""A decoded instruction. Members that its format lacks are left over from earlier ones."""

MACHINE = np.dtype(
    [
        *_integers("l2", "exponents", "fifo", "functions", "arguments", "code"),
        *_integers("operation", "progress", "scratches"),
        *_integers("l2_words", *LIMITS),
        *_integers("instructions", "threads"),
        ("segment_base", "i8", isa.SEGMENTS),
        ("segment_bytes", "i8", isa.SEGMENTS),
        ("segment_writable", "i8", isa.SEGMENTS),
    ]
)
"""The addresses of the device's memories, and the run that it was given. Only Python writes it."""

PROGRESS = np.dtype(
    [
        *_integers("counter", "tasks_left", "fifo_length"),
        *_integers("body_start", "body_end", "rounds_left", "repeats", "frame", "frame_step"),
        ("issued", "i8", len(Unit)),
    ]
)
"""How far a run has come. All zeros is its start."""

PAUSED = -1
"""What the interpreter returns in place of a `Fault` when it has more to do."""

# A *scratch* is one thread's own memory. These are the offsets of its parts.
TICKET, FINISHED, PACKED_KEY, NIBBLES, UNPACKED, SUMS, PEAKS, VALUES, PACKED, SCRATCH_BYTES = (
    accumulate(
        [
            2 * LINE_BYTES,  # the claims dealt to the thread
            2 * LINE_BYTES,  # the leader's counts the claims that followers have finished
            2 * LINE_BYTES,  # the operation and band whose activations are packed
            BLOCK * GROUP // 2,  # a tile's weights, widened from fewer bits
            STEPS * STEP_BYTES,
            TASK_ROWS * BLOCK * 8,  # a task's sums
            MAX_ROWS * LANES * 4,  # the largest magnitudes in each row of a matmul
            (isa.MAX_COUNT + 1) * 4,  # a row of a vector operation
            TASK_ROWS * isa.MAX_GROUPS * PACKED_BYTES,  # a band's activations
        ],
        initial=0,
    )
)
