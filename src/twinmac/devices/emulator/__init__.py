"""Runs a binary program on its memory image, bit for bit as `spec.interpreter` does, but fast.

To see what an instruction does, start at `kernels.interpreter` and go on to `kernels.matmul`,
`kernels.vector` or `kernels.transfer`. Each has a `plan`, which cuts an instruction into tasks, and
a `run`.
"""

from twinmac.devices.emulator.device import Emulator

__all__ = ["Emulator"]
