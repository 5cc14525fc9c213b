"""What an entry of the instruction table in `isa` is made of.

A *formula* is a function of an instruction's `Fields` that uses only `+ - * // & |` and
comparisons. So one and the same serves Python's integers in the interpreter, whole columns in the
compiler, LLVM's values in the emulator and Amaranth's in the decoder.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INSTRUCTION_BYTES = 64
DYNAMIC_OFFSET_BYTES = 12
DYNAMIC_BYTES = (4, 2, 2, 2, 2, 2, 2)
"""Where the dynamic fields begin, and their sizes."""
ARGUMENTS = 4096
PLAIN_ARGUMENTS = 64
"""An instruction can name so many registers, and as many again that move on with a loop."""


class Unit(enum.IntEnum):
    MATRIX = 0
    VECTOR = 1
    STORE = 2


NO_UNIT = len(Unit)
"""Of an instruction that only steers the others."""


@dataclass(frozen=True)
class Field:
    name: str
    size_bytes: int
    meaning: str
    limits: tuple[int, int] | None = None
    """The least and greatest valid value, after the argument is added. Any value if `None`."""
    multiple: int = 1
    names: Any = None
    """The enumeration of its values, or of its flags."""

    @property
    def valid(self) -> tuple[int, int]:
        if self.limits:
            return self.limits
        if self.names:
            values = [int(member) for member in self.names]
            return 0, sum(values) if issubclass(self.names, enum.IntFlag) else max(values)
        return 0, (1 << 8 * self.size_bytes) - 1


OPCODE = Field("opcode", 1, "The operation")
WAITS = (
    Field("wait_matrix", 2, "Matrix instructions that must have finished"),
    Field("wait_vector", 2, "Vector instructions that must have finished"),
    Field("wait_store", 2, "Stores that must have finished"),
    Field("stream_after", 2, "Stores that must have finished before DDR is read"),
)
WAITED_FOR = (*Unit, Unit.STORE)
SELECTORS = tuple(
    Field(
        f"argument_{i}", 1, f"The register added to dynamic field {i}", (0, 2 * PLAIN_ARGUMENTS - 1)
    )
    for i in range(len(DYNAMIC_BYTES))
)
ORDERING = (*WAITS, *SELECTORS)


class Box(NamedTuple):
    """Runs of `size` addresses from `start`, along up to two axes of `(count, stride)`."""

    start: Any
    size: Any
    outer: tuple[Any, Any] = (1, 0)
    inner: tuple[Any, Any] = (1, 0)
    listed: tuple[Any, Any] = (0, 0)
    """For an axis whose indices come from a list, the number that they all lie below."""

    @property
    def hull(self) -> "Box":
        """Holds the addresses for any list."""
        outer, inner = (
            (count * (below == 0) + below, stride)
            for (count, stride), below in zip((self.outer, self.inner), self.listed, strict=True)
        )
        return Box(self.start, self.size, outer, inner)

    @property
    def end(self) -> Any:
        """The address after the last of the hull, or 0 if there is none."""
        reach = sum((count - 1) * stride for count, stride in self.hull[2:4])
        return (self.start + reach + self.size) * (self.size > 0)

    def addresses(self, indices: Any = ()) -> NDArray[np.int64]:
        """`[outer, inner, size]`, of one instruction. `indices` are those of a listed axis."""
        outer, inner = (
            stride * (indices[:count] if below else np.arange(count))
            for (count, stride), below in zip((self.outer, self.inner), self.listed, strict=True)
        )
        return self.start + outer[:, None, None] + inner[:, None] + np.arange(self.size)


class Access(enum.Enum):
    """Addresses count words in L2, and bytes from the base of `segment` in DDR."""

    READS_L2 = enum.auto()
    READS_DDR = enum.auto()
    WRITES_L2 = enum.auto()
    WRITES_DDR = enum.auto()

    @property
    def in_ddr(self) -> bool:
        return self in (Access.READS_DDR, Access.WRITES_DDR)


class Place(NamedTuple):
    """Memory that an instruction touches. The box has size 0 where it does not."""

    access: Access
    box: Callable[[Any], Box]


class Rule(NamedTuple):
    """Joins several fields. An instruction for which it does not hold is malformed."""

    text: str
    """May name fields and the hardware's limits, in braces."""
    holds: Callable[[Any], Any]
    opcodes: tuple[int, ...] = ()
    """Those that it binds, if not all of the format's."""


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    unit: int
    meaning: str
    modes: tuple[Field, ...]
    """Bytes 1 to 3, the first of them `flags`."""
    dynamic: tuple[Field, ...]
    static: tuple[Field, ...]
    places: Mapping[str, Place]
    rules: tuple[Rule, ...]
    implied: Mapping[str, Callable[[Any], Any]]
    """Values that follow from the fields. Those of `COMMON` are 0 unless it has them."""

    @cached_property
    def offsets(self) -> dict[Field, int]:
        """Every field with its byte offset. Bytes that no field covers are ignored."""
        offsets: dict[Field, int] = {}
        parts = {
            0: (OPCODE, *self.modes),
            4: WAITS,
            DYNAMIC_OFFSET_BYTES: self.dynamic,
            DYNAMIC_OFFSET_BYTES + sum(DYNAMIC_BYTES): self.static,
            INSTRUCTION_BYTES - len(SELECTORS): SELECTORS,
        }
        for offset, fields in parts.items():
            for field in fields:
                offsets[field] = offset
                offset += field.size_bytes
        return offsets

    @cached_property
    def flags(self) -> dict[str, int]:
        return {flag.name: int(flag) for flag in self.modes[0].names or ()}

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        """The instruction as a NumPy record: the encoder, and the decoder of software."""
        return np.dtype(
            {
                "names": [field.name for field in self.offsets],
                "formats": [f"<u{field.size_bytes}" for field in self.offsets],
                "offsets": list(self.offsets.values()),
                "itemsize": INSTRUCTION_BYTES,
            }
        )


COMMON = ("sends", "takes", "list_length")
"""The values that an instruction gives to the direct FIFO and takes from it, and its entries."""


class Fields:
    """As attributes: a format's flags, what it implies, and the fields that `read` gives."""

    def __init__(self, form: Format, read: Callable[[str], Any], **limits: Any) -> None:
        vars(self).update(limits, _form=form, _read=read)

    def __getattr__(self, name: str) -> Any:
        if name in self._form.flags:
            value = (self.flags & self._form.flags[name]) != 0
        elif name in self._form.implied:
            value = self._form.implied[name](self)
        else:
            value = 0 if name in COMMON else self._read(name)
        setattr(self, name, value)
        return value


def select(index: Any, values: Mapping[Any, Any]) -> Any:
    """`values[index]` in a formula, or 0."""
    return sum((index == int(key)) * value for key, value in values.items())
