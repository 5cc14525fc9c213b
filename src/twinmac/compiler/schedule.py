"""Interleave independent strands of a program, so that each unit has work while another waits."""

import numpy as np

from twinmac.compiler.footprints import Extents, Integers
from twinmac.host.native import Kernel
from twinmac.perf.rates import rates_of
from twinmac.spec.config import Hardware
from twinmac.spec.instruction import Unit
from twinmac.spec.table import Table

_merge = Kernel("compiler/kernels.py", "merge_strands")


def interleave(
    table: Table, extents: Extents, strands: Integers, ranks: Integers, hardware: Hardware
) -> Integers:
    """A new order of the instructions with the same result, tuned for the run that `table` shows.

    Each strand keeps its order on each unit. Of the instructions that could come next, the one
    that can start first does. On a tie the SFU takes the one of the highest rank, and the other
    units the one of the lowest.
    """
    count, queues = len(table), (int(strands.max()) + 1) * len(Unit)
    queue = strands * len(Unit) + table["unit"]
    after = extents.conflicts(queue, queues).max(axis=1)
    following, order = np.empty((2, count), np.int64)
    state = np.full(queues, count), following, np.full(count, np.inf), np.zeros(len(Unit))
    _merge(table, rates_of(hardware), queue, ranks, after, *state, order)
    return order
