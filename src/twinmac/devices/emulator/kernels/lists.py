"""An operation's list in the argument registers."""

from numba import int64, uint32

from twinmac.devices.emulator.kernels.lanes import load
from twinmac.host.jit import Record, inline
from twinmac.spec.instruction import ARGUMENTS


@inline
def entry(machine: Record, op: Record, number: int) -> int:
    return int64(load(machine.arguments + 4 * ((op.list_at + number) % ARGUMENTS), uint32))


@inline
def index(machine: Record, op: Record, number: int) -> int:
    """Along the axis that is listed, if one is."""
    return entry(machine, op, number) if op.list_limit else number


@inline
def is_within_limit(machine: Record, op: Record) -> bool:
    largest = -1
    for number in range(op.list_length):
        largest = max(largest, entry(machine, op, number))
    return largest < op.list_limit
