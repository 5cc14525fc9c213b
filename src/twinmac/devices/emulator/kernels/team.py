"""Running an operation's tasks on several threads.

Thread 0 leads. It deals the tasks out as *claims*, a run of them on each thread's ticket, and a
thread that has used up its own ticket takes from the others. So nobody waits for a thread that is
not running, unless that stopped in the middle of a claim.
"""

from typing import Any

from numba import int64, types

from twinmac.devices.emulator.kernels import matmul, products, transfer, vector
from twinmac.devices.emulator.kernels.lanes import INT32, INT64, Typed, call, prefetch, primitive
from twinmac.devices.emulator.state import FINISHED, OPERATION, SCRATCH_BYTES, TICKET
from twinmac.host.jit import Record, inline, kernel
from twinmac.spec.instruction import Unit
from twinmac.spec.isa import Opcode
from twinmac.spec.layout import LINE_BYTES

SHARED_CLOCKS = 4000
"""Less work than this is over before another thread could help."""
CLAIM_CLOCKS = 32_000
LEADER_POLLS, SLEEP_US = 200_000, 50
"""A wait this long means that a follower has lost its core, which the leader then frees."""
FOLLOWER_POLLS = 3_000_000
"""A millisecond or two: enough to stay awake from one token to the next."""
LOOK_AHEAD_BYTES = 256 * 1024
OPERATION_BYTES = OPERATION.itemsize


def _pointer(builder: Any, address: Typed) -> Any:
    return builder.inttoptr(address.value, INT64.as_pointer())


@primitive(lambda _: int64)
def _acquire(builder: Any, _: Any, address: Typed) -> Any:
    return builder.load_atomic(_pointer(builder, address), "acquire", 8)


@primitive(lambda *_: types.none)
def _release(builder: Any, _: Any, address: Typed, number: Typed) -> None:
    builder.store_atomic(number.value, _pointer(builder, address), "release", 8)


@primitive(lambda *_: int64)
def _fetch_add(builder: Any, _: Any, address: Typed, number: Typed) -> Any:
    return builder.atomic_rmw("add", _pointer(builder, address), number.value, "acq_rel")


@primitive(lambda: types.none)
def _sleep(builder: Any, _: Any) -> None:
    call(builder, "usleep", INT32, INT32(SLEEP_US))


@inline
def _share(count: int, part: int, parts: int) -> int:
    """Where one of the nearly equal parts of `count` begins."""
    return count * part // parts


@inline
def _scratch(machine: Record, thread: int) -> int:
    return machine.scratches + SCRATCH_BYTES * thread


@inline
def _is_open(ticket: int) -> bool:
    """A ticket is the next claim, with the end of its run in the upper half."""
    return ticket & 0xFFFFFFFF < ticket >> 32


@kernel
def _run_tasks(machine: Record, op: Record, thread: int, first_task: int, end_task: int) -> None:
    if op.unit == Unit.VECTOR:
        vector.run(machine, op, _scratch(machine, thread), first_task, end_task)
    elif op.unit == Unit.STORE:
        transfer.run_store(machine, op, first_task, end_task)
    elif op.opcode == Opcode.LOAD:
        transfer.run_load(machine, op, first_task, end_task)
    else:
        matmul.run(machine, op, _scratch(machine, thread), first_task, end_task)


@kernel
def _take_claims(machine: Record, op: Record, thread: int) -> tuple[int, int]:
    """Returns how many it took, and the address after their tiles or 0.

    The operation stays as it is until every claim is finished, so it is read only under a claim.
    """
    taken, after_tiles = 0, 0
    for other in range(thread, thread + machine.threads):
        ticket_address = _scratch(machine, other % machine.threads) + TICKET
        while _is_open(_acquire(ticket_address)):
            ticket = _fetch_add(ticket_address, 1)
            if _is_open(ticket):
                claim, tasks = ticket & 0xFFFFFFFF, op.end_task - op.first_task
                first, end = _share(tasks, claim, op.claims), _share(tasks, claim + 1, op.claims)
                _run_tasks(machine, op, thread, op.first_task + first, op.first_task + end)
                taken += 1
                if op.opcode == Opcode.GEMV and op.weights == products.TILES:
                    after_tiles = products.block_address(machine, op, op.blocks)
                if thread:
                    _fetch_add(machine.scratches + FINISHED, 1)
    return taken, after_tiles


@kernel
def lead(machine: Record, op: Record, first_task: int, end_task: int) -> None:
    """Run some of the operation's tasks, with the team where that pays."""
    tasks, threads = end_task - first_task, machine.threads
    clocks = tasks * op.task_clocks
    if min(tasks, threads) == 1 or clocks < SHARED_CLOCKS:
        _run_tasks(machine, op, 0, first_task, end_task)
        return
    claims = min(threads * (clocks // (threads * CLAIM_CLOCKS) + 1), tasks)
    op.first_task, op.end_task, op.claims = first_task, end_task, claims
    awaited = _acquire(machine.scratches + FINISHED) + claims
    for part in range(threads):
        first, end = _share(claims, part, threads), _share(claims, part + 1, threads)
        _release(_scratch(machine, threads - 1 - part) + TICKET, end << 32 | first)
    awaited -= _take_claims(machine, op, 0)[0]
    polls = 0
    while _acquire(machine.scratches + FINISHED) < awaited:
        polls += 1
        if polls > LEADER_POLLS:
            _sleep()


@kernel
def follow(machine: Record, op: Record, thread: int) -> None:
    """Help the leader until it has had nothing to share for a while.

    A model's matrices lie in the order of their use, and the last thread is dealt the start of
    each. So while it waits, it fetches what follows the last one.
    """
    polls, ahead, limit = 0, 0, 0
    while polls < FOLLOWER_POLLS:
        polls += 1
        if _is_open(_acquire(_scratch(machine, thread) + TICKET)):
            for offset in range(0, OPERATION_BYTES, LINE_BYTES):
                prefetch(machine.operation + offset)
            polls, after_tiles = 0, _take_claims(machine, op, thread)[1]
            if after_tiles and thread == machine.threads - 1:
                ahead, limit = after_tiles, after_tiles + LOOK_AHEAD_BYTES
        elif ahead < limit:
            prefetch(ahead)
            ahead += LINE_BYTES
