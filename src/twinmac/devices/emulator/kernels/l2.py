"""Addressing L2, and writing to it."""

from numba import uint8

from twinmac.devices.emulator.kernels.lanes import Vector, lane_numbers, store, where
from twinmac.devices.emulator.kernels.numbers import INTS, to_bits
from twinmac.host.jit import Record, inline
from twinmac.spec.layout import WORD_BYTES


@inline
def address(machine: Record, reg: int) -> int:
    return machine.l2 + WORD_BYTES * reg


@inline
def write_word(machine: Record, reg: int, word: Vector, exponent: int) -> None:
    store(address(machine, reg), word)
    store(machine.exponents + reg, uint8(exponent))


@inline
def write_row_scalar(machine: Record, reg: int, x: Vector) -> None:
    write_word(machine, reg, to_bits(where(lane_numbers(INTS) == 0, x, 0)), 0)
