"""What a device is given, and what it gives back."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.spec.instruction import ARGUMENTS, INSTRUCTION_BYTES
from twinmac.spec.isa import MAX_INSTRUCTIONS

Arguments: TypeAlias = "Sequence[int] | NDArray[np.uint32]"
"""For registers 1, 2, …"""
Spans: TypeAlias = "np.recarray[Any, Any]"


class Label(NamedTuple):
    """What an instruction is for."""

    step: str
    layer: int | None = None

    def __str__(self) -> str:
        return self.step if self.layer is None else f"layer {self.layer} {self.step}"


@dataclass(frozen=True, eq=False)
class Program:
    code: bytes
    hardware_hash: int
    labels: tuple[Label, ...] = field(default=(), repr=False)
    """For people: one for each instruction, or none."""

    def __len__(self) -> int:
        return len(self.code) // INSTRUCTION_BYTES

    def require_loadable(self, hardware_hash: int) -> None:
        """Refuse a program for other hardware, or of a size that no program has."""
        if self.hardware_hash != hardware_hash:
            raise TwinmacError(
                f"the program is for other hardware ({self.hardware_hash:08x}, "
                f"not {hardware_hash:08x}): compile it again"
            )
        if len(self.code) % INSTRUCTION_BYTES or len(self) > MAX_INSTRUCTIONS:
            raise TwinmacError(
                f"no program has {len(self.code)} bytes: "
                f"one holds {MAX_INSTRUCTIONS:,} instructions of {INSTRUCTION_BYTES} at most"
            )


def require_arguments(arguments: Arguments) -> NDArray[np.uint32]:
    """All the argument registers, with `arguments` from register 1 on."""
    if len(arguments) >= ARGUMENTS:
        raise TwinmacError(
            f"{len(arguments):,} arguments are too many: the most is {ARGUMENTS - 1:,}"
        )
    registers = np.zeros(ARGUMENTS, np.uint32)
    registers[1 : 1 + len(arguments)] = np.asarray(arguments, np.int64)
    return registers


def spans_of(instructions: NDArray[Any], times: NDArray[Any]) -> Spans:
    """When each that ran started and finished, in core clocks from the doorbell."""
    fields = [(name, np.int64) for name in ("instruction", "start_cycle", "end_cycle")]
    return np.rec.fromarrays([instructions, *times.T], dtype=np.dtype(fields))


@dataclass(frozen=True)
class Report:
    """What one run took."""

    source: Literal["rtl", "model", "board"]
    counters: dict[str, int]
    """By the names in `registers.COUNTERS`."""
    spans: "Spans | None" = field(default=None, repr=False, compare=False)
    """Only where a trace was asked for."""
    host_seconds: float = field(default=0.0, compare=False)
    """From the interrupt of the run before to the doorbell of this one."""

    @property
    def cycles(self) -> int:
        return self.counters["cycles"]

    @property
    def ddr_bytes(self) -> int:
        return 64 * self.counters["read_lines"] + 32 * self.counters["written_words"]


class Fault(enum.IntEnum):
    """The values of the `fault` register."""

    NONE = 0
    MALFORMED = 1
    DDR_BOUNDS = 2
    L2_BOUNDS = 3
    AXI_READ = 4
    AXI_WRITE = 5
    STALL = 6
    ABORTED = 7


FAULT_MEANINGS = {
    Fault.MALFORMED: "it is malformed",
    Fault.DDR_BOUNDS: "it addresses DDR outside its segment",
    Fault.L2_BOUNDS: "it addresses L2 past its end",
    Fault.AXI_READ: "DDR answered a read with an error",
    Fault.AXI_WRITE: "DDR answered a write with an error",
    Fault.STALL: "nothing moved until the watchdog ran out",
    Fault.ABORTED: "the host stopped the run",
}


class DeviceFaultError(TwinmacError):
    """A run that the device ended early."""

    def __init__(self, fault: Fault, instruction: int) -> None:
        super().__init__(
            f"the device stopped at instruction {instruction} "
            f"(address {instruction * INSTRUCTION_BYTES:#x}): {FAULT_MEANINGS[fault]}"
        )
        self.fault = fault
        self.instruction = instruction
