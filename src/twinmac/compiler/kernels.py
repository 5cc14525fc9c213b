"""The compiler's two sequential loops, for `host.native`."""

import numpy as np
from numpy.typing import NDArray

from twinmac.host.jit import Record, checked
from twinmac.perf import costs
from twinmac.spec.instruction import Unit

Integers = NDArray[np.int64]

_VECTOR = int(Unit.VECTOR)


@checked
def find_conflicts(
    edges: Integers, first_write: int, queue: Integers, latest: Integers, found: Integers
) -> int:
    """Fill `found` for `Extents.conflicts`. A slot touches the cells between its two `edges`."""
    written, touched = latest[0], latest[1]
    count, slots, queues = found.shape
    for index in range(count):
        for slot in range(slots):
            earlier = touched if slot >= first_write else written
            for cell in range(edges[0, slot, index], edges[1, slot, index]):
                for other in range(queues):
                    found[index, slot, other] = max(found[index, slot, other], earlier[cell, other])
        for slot in range(slots):
            for cell in range(edges[0, slot, index], edges[1, slot, index]):
                touched[cell, queue[index]] = index
                if slot >= first_write:
                    written[cell, queue[index]] = index
    return 0


@checked
def merge_strands(
    table: Record,
    rates: Record,
    queue: Integers,
    rank: Integers,
    after: Integers,
    heads: Integers,
    following: Integers,
    done: NDArray[np.float64],
    free: NDArray[np.float64],
    order: Integers,
) -> int:
    """Fill `order` for `schedule.interleave`. `heads` and `following` link each queue's members."""
    count = len(table)
    for index in range(count - 1, -1, -1):
        following[index], heads[queue[index]] = heads[queue[index]], index
    for place in range(count):
        start, chosen = np.inf, count
        for index in heads:
            if index == count:
                continue
            ready = free[table[index].unit]
            for other in after[index]:
                if other >= 0 and queue[other] != queue[index]:
                    ready = max(ready, done[other])
            if ready < start:
                start, chosen = ready, index
            elif ready == start < np.inf:
                is_later = (rank[index], index) > (rank[chosen], chosen)
                if is_later == (table[index].unit == _VECTOR):
                    chosen = index
        busy, latency = costs.busy_and_latency(table[chosen], rates[0])
        free[table[chosen].unit], done[chosen] = start + busy, start + busy + latency
        order[place], heads[queue[chosen]] = chosen, following[chosen]
    return 0
