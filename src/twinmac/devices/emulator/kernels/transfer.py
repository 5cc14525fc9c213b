"""`LOAD` and `STORE`. A task is one row."""

from twinmac.devices.emulator.kernels import l2, lists
from twinmac.devices.emulator.kernels.lanes import clear, copy
from twinmac.host.jit import Record, kernel
from twinmac.spec.layout import LINE_BYTES

ROW_CLOCKS, BYTES_PER_CLOCK = 20, 8


@kernel
def plan_load(op: Record) -> None:
    op.tasks = op.planes * op.rows
    op.task_clocks = ROW_CLOCKS + LINE_BYTES * op.lines // BYTES_PER_CLOCK


@kernel
def run_load(machine: Record, op: Record, first_task: int, end_task: int) -> None:
    base = machine.segment_base[op.segment] + op.ddr_offset
    for task in range(first_task, end_task):
        plane, row = task // op.rows, task % op.rows
        reg = op.dest_reg + plane * op.dest_plane + row * op.dest_pitch
        line = plane * op.ddr_plane_lines + lists.index(machine, op, row) * op.ddr_pitch_lines
        copy(l2.address(machine, reg), base + LINE_BYTES * line, LINE_BYTES * op.lines)
        clear(machine.exponents + reg, 2 * op.lines)


@kernel
def plan_store(op: Record) -> None:
    op.tasks = op.planes * op.rows
    op.task_clocks = ROW_CLOCKS + op.row_bytes // BYTES_PER_CLOCK


@kernel
def run_store(machine: Record, op: Record, first_task: int, end_task: int) -> None:
    base = machine.segment_base[op.segment] + op.ddr_offset
    for task in range(first_task, end_task):
        plane, row = task // op.rows, task % op.rows
        source = l2.address(machine, op.src_reg + plane * op.src_plane + row * op.src_pitch)
        offset = plane * op.ddr_plane_bytes + lists.index(machine, op, row) * op.ddr_pitch_bytes
        copy(base + offset, source, op.row_bytes)
