"""The loop that fetches, decodes, checks and runs instructions, one after another."""

import numba

from twinmac.devices.emulator import state
from twinmac.devices.emulator.kernels import lists, matmul, team, transfer, vector
from twinmac.devices.emulator.kernels.decode import decode
from twinmac.devices.emulator.kernels.lanes import record_at
from twinmac.host.jit import Record, kernel
from twinmac.spec.instruction import INSTRUCTION_BYTES, Unit
from twinmac.spec.isa import Opcode
from twinmac.spec.program import Fault

MACHINE, OPERATION, PROGRESS = map(
    numba.from_dtype, (state.MACHINE, state.OPERATION, state.PROGRESS)
)

TURN_CLOCKS = 100_000_000
"""The work after which the interpreter returns to Python, which then notices Ctrl-C."""


@kernel
def _enter_loop(machine: Record, op: Record, progress: Record) -> int:
    end = progress.counter + 1 + op.body
    if progress.rounds_left or end > machine.instructions:
        return Fault.MALFORMED.value
    progress.counter += 1
    progress.body_start, progress.body_end, progress.rounds_left = progress.counter, end, op.rounds
    progress.frame, progress.frame_step = op.frame, op.frame_step
    return Fault.NONE.value


@kernel
def _advance(progress: Record) -> None:
    progress.counter += 1
    if progress.rounds_left and progress.counter == progress.body_end:
        progress.rounds_left -= 1
        progress.repeats = progress.rounds_left > 0
        if progress.repeats:
            progress.counter = progress.body_start
        progress.frame = (progress.frame + progress.frame_step) * progress.repeats


@kernel
def _begin(machine: Record, op: Record, progress: Record) -> int:
    """Make the next instruction the operation, or give the `Fault` that the hardware would."""
    fault = decode(machine, op, machine.code + INSTRUCTION_BYTES * progress.counter, progress.frame)
    waits = op.wait_matrix, op.wait_vector, max(op.wait_store, op.stream_after)
    for unit, wait in enumerate(waits):
        if wait > progress.issued[unit]:
            return Fault.MALFORMED.value
    if fault:
        return fault
    if op.opcode == Opcode.LOOP:
        return _enter_loop(machine, op, progress)
    if op.unit != Unit.VECTOR and not lists.is_within_limit(machine, op):
        return Fault.DDR_BOUNDS.value
    if op.takes != progress.fifo_length:
        if op.takes == 0:
            progress.counter -= 1  # It is the matmul before that is left waiting.
        return Fault.STALL.value

    if op.unit == Unit.VECTOR:
        vector.plan(op)
    elif op.unit == Unit.STORE:
        transfer.plan_store(op)
    elif op.opcode == Opcode.LOAD:
        transfer.plan_load(op)
    else:
        matmul.plan(machine, op)
    op.serial += 1
    progress.issued[op.unit] += not progress.repeats
    progress.tasks_left, progress.fifo_length = op.tasks, op.sends
    return Fault.NONE.value


@kernel
def interpret(machine_address: int, thread: int) -> int:
    """The entry of every thread. Thread 0 returns a `Fault`, or `PAUSED` to be called again."""
    machine = record_at(machine_address, MACHINE)
    op, progress = record_at(machine.operation, OPERATION), record_at(machine.progress, PROGRESS)
    if thread:
        team.follow(machine, op, thread)
        return Fault.NONE.value

    clocks = 0
    while progress.counter < machine.instructions:
        if clocks >= TURN_CLOCKS:
            return state.PAUSED
        if progress.tasks_left == 0:
            fault = _begin(machine, op, progress)
            if fault:
                return fault
            if op.opcode == Opcode.LOOP:
                continue
        first_task = op.tasks - progress.tasks_left
        tasks = min(progress.tasks_left, TURN_CLOCKS // op.task_clocks + 1)
        team.lead(machine, op, first_task, first_task + tasks)
        clocks += tasks * op.task_clocks
        progress.tasks_left -= tasks
        if progress.tasks_left == 0:
            if (op.opcode == Opcode.GEMM or op.opcode == Opcode.GEMV) and op.findemax:
                matmul.write_e_max(machine, op)
            _advance(progress)
    if progress.fifo_length:
        progress.counter -= 1
        return Fault.STALL.value
    return Fault.NONE.value
