"""What a block declares. The reference, the quantiser and the converted file need no more.

A block adds to the residual stream what it makes of the stream's norm:

    x += post_norm(forward(norm(x)))
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.models.rows import Row
from twinmac.spec.layout import BLOCK, round_up

Floats = NDArray[np.float32]

RESIDUAL = "residual"
"""The input that is the normalised residual stream."""


class Axis(NamedTuple):
    """The channels along one side of a tensor: `size` of them, or so many in each of `heads`."""

    size: int
    heads: int | None = None
    paired: bool = False
    """RoPE turns channel `i` of a head with channel `i + size / 2`."""

    @property
    def length(self) -> int:
        return self.size * (self.heads or 1)

    @property
    def device_length(self) -> int:
        return round_up(self.size, BLOCK) * self.heads if self.heads else self.size

    def arrange(self, values: Floats) -> Floats:
        """The first axis as the device has it: pairs side by side, and heads padded with zeros."""
        if not self.heads:
            return values
        heads = values.reshape(self.heads, self.size, -1)
        if self.paired:
            heads = heads[:, np.arange(self.size).reshape(2, -1).T.ravel()]
        padded = np.pad(heads, ((0, 0), (0, -self.size % BLOCK), (0, 0)))
        return padded.reshape(-1, *values.shape[1:])


class Linear(NamedTuple):
    outputs: Axis
    inputs: Axis
    reads: str = RESIDUAL
    """Or the block's own name for a value inside it."""
    writes_residual: bool = False
    joined_as: str | None = None
    """Linears with the same name here are one matrix on the device."""


class Rotatable(NamedTuple):
    """A head of `writer`'s outputs may be rotated, if `reader`'s inputs are rotated alike."""

    writer: str
    reader: str


class Sortable(NamedTuple):
    """The outputs of `writers` may take any order that `reader`'s inputs take too."""

    writers: tuple[str, ...]
    reader: str


class Multiplied(NamedTuple):
    """Only the dot products of two linears' heads matter, so size may move between them."""

    left: str
    right: str
    normed: bool
    """Each goes through a norm `NAME_norm` first."""


Freedom = Rotatable | Sortable | Multiplied
"""A change to a block's tensors that leaves its function as it is, and helps the quantiser."""


class Scope(Protocol):
    """What `Block.forward` works with."""

    first: Row
    """Where the first of the tokens stands. The rest follow it."""
    state: NDArray[Any] | None
    """`[B, *state_shape]`, or `None` where no tokens came before and none will follow."""

    def read(self, name: str) -> Floats: ...

    def linear(self, name: str, x: Floats) -> Floats: ...

    def norm(self, name: str, x: Floats) -> Floats: ...


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    kind: ClassVar[str]
    """Its name in a converted file. Its norms are `KIND_norm` and `KIND_post_norm`."""
    biases: tuple[str, ...] = ()
    """The linears that have one."""
    post_norm: bool = False

    @abstractmethod
    def linears(self, hidden: Axis) -> dict[str, Linear]:
        """In the order in which the device runs them. No other block of a layer has these names."""

    def vectors(self) -> dict[str, Axis]:
        """Any other tensors, such as gains."""
        return {}

    def state_shape(self, slots: int) -> tuple[int, ...]:
        """Of what it keeps of a sequence's earlier tokens. The slots are the last axis but one."""
        return (0,)

    def least_state_bytes(self, visible: int) -> int:
        """That the device must read for one token, which the roofline counts."""
        return 0

    def freedoms(self) -> tuple[Freedom, ...]:
        return ()

    @abstractmethod
    def forward(self, scope: Scope, x: Floats) -> Floats:
        """The float reference, from `[B, T, hidden]` to the same."""

    @abstractmethod
    def stored(self) -> dict[str, Any]:
        """As JSON for a converted file, but for the members above. Released keys never change."""

    @classmethod
    @abstractmethod
    def from_stored(cls, *_: Any, **keys: Any) -> "Block":
        """From those keys and no others."""
