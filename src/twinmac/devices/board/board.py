"""The board as a device: the driver on Linux's files, and a check of the real clocks."""

import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from twinmac.devices.board.memory import DmaMemory
from twinmac.devices.board.uio import Uio
from twinmac.devices.dealing import recall
from twinmac.devices.driver import Driver, check_identity
from twinmac.errors import TwinmacError
from twinmac.spec.board import NAME
from twinmac.spec.config import Clocks, Hardware
from twinmac.spec.registers import CORE_CLOCKS_PER_TICK, address

_MEASURE_S = 0.02
_CLOCK_TOLERANCE = 0.02


class Board(Driver):
    """The NPU in this machine's fabric. Its `hardware.clocks` are those of the loaded bitstream.

    It deals the weight stream as `selftest` found best. `root` holds `dev` and `sys`.
    """

    def __init__(
        self, hardware: Hardware, *, timeout_s: float = 60, root: Path = Path("/")
    ) -> None:
        with ExitStack() as resources:
            transport = Linux(root, resources)
            check_identity(transport, hardware)
            clocks = Clocks(
                core_mhz=_checked_mhz(transport, "core", CORE_CLOCKS_PER_TICK),
                axi_mhz=_checked_mhz(transport, "axi", 1),
            )
            super().__init__(
                replace(hardware, clocks=clocks), transport, "board", timeout_s=timeout_s
            )
            self.deal(recall(self.hardware))
            transport.resources = resources.pop_all()


class Linux(Uio):
    """The `Transport` of the board."""

    def __init__(self, root: Path, resources: ExitStack) -> None:
        super().__init__(root, resources)
        self.resources = resources
        self.allocate = DmaMemory(root, resources).allocate

    def close(self) -> None:
        self.resources.close()


def _checked_mhz(uio: Uio, clock: str, clocks_per_tick: int) -> float:
    def sample() -> tuple[float, float, int]:
        before = time.perf_counter()
        ticks = uio.read_register(address(f"{clock}_ticks"))
        return time.perf_counter() - before, before, ticks

    # Of several samples, the quickest is one that the scheduler did not interrupt.
    _, start_s, start_ticks = min(sample() for _ in range(8))
    time.sleep(_MEASURE_S)
    _, end_s, end_ticks = min(sample() for _ in range(8))
    measured = (end_ticks - start_ticks) % 2**32 * clocks_per_tick / (end_s - start_s) / 1e6

    built = uio.built_mhz(clock)
    if abs(measured - built) > _CLOCK_TOLERANCE * built:
        raise TwinmacError(
            f"the {clock} clock runs at {measured:.0f} MHz, but was built for {built:.0f}: "
            f"load it with its overlay, by `sudo xmutil unloadapp; sudo xmutil loadapp {NAME}`"
        )
    return built
