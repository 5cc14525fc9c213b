"""What a block declares. The reference, the quantiser and the converted file need no more.

A block adds to the residual stream what it makes of the stream's norm:

    x = rescale · (x + post_norm(forward(norm(x))))

Each of those three steps may be left out.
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
    pairs: int = 0
    """RoPE turns channel `i` of a head with channel `i + pairs`, for each `i` below this."""
    unit: int = BLOCK
    """The device pads each head with zeros to a multiple of this."""

    @property
    def length(self) -> int:
        return self.size * (self.heads or 1)

    @property
    def device_length(self) -> int:
        return round_up(self.size, self.unit) * self.heads if self.heads else self.size

    @property
    def places(self) -> NDArray[np.intp]:
        """Where the device has each channel. Those of a pair lie side by side."""
        within = np.arange(self.size)
        within[: 2 * self.pairs] = within[: 2 * self.pairs].reshape(-1, 2).T.ravel()
        return (
            np.arange(self.heads or 1)[:, None] * round_up(self.size, self.unit) + within
        ).ravel()

    def arrange(self, values: Floats) -> Floats:
        """The first axis as the device has it."""
        if self._is_in_order:
            return values
        arranged = np.zeros((self.device_length, *values.shape[1:]), values.dtype)
        arranged[self.places] = values
        return arranged

    def restore(self, values: Floats) -> Floats:
        """The other way, without what follows."""
        return values[: self.length] if self._is_in_order else values[self.places]

    @property
    def _is_in_order(self) -> bool:
        return self.length == self.device_length and not self.pairs


class Linear(NamedTuple):
    outputs: Axis
    inputs: Axis
    reads: str = RESIDUAL
    """Or the block's own name for a value inside it."""
    writes_residual: bool = False
    joined_as: str | None = None
    """Linears with the same name here are one matrix on the device."""


class Rotatable(NamedTuple):
    """A head of `writer`'s outputs may be rotated, if `reader`'s inputs are rotated alike.

    All heads of one size get one rotation, so `writer` may be another layer's.
    """

    writer: str
    reader: str


class Sortable(NamedTuple):
    """The outputs of `writers`, linears or vectors, may take the order of `reader`'s inputs."""

    writers: tuple[str, ...]
    reader: str


class Scalable(NamedTuple):
    """An output of `writer` may grow by any factor, if `reader`'s weights for it shrink alike."""

    writer: str
    reader: str


class Multiplied(NamedTuple):
    """Only the dot products of two linears' heads matter, so size may move between them."""

    left: str
    right: str
    normed: bool
    """Each goes through a norm `NAME_norm` first."""
    shifts: bool = True
    """Nor does anything matter that is added to all of one `left`'s products."""


Freedom = Rotatable | Sortable | Scalable | Multiplied
"""A change to a block's tensors that leaves its function as it is, and helps the quantiser."""


class Scope(Protocol):
    """What `Block.forward` works with."""

    first: Row
    """Where the first of the tokens stands. The rest follow it."""
    state: NDArray[Any] | None
    """`[B, *state_shape]`, or `None` where no tokens came before and none will follow."""

    def read(self, name: str) -> Floats: ...

    def linear(self, name: str, x: Floats) -> Floats: ...

    def norm(self, name: str | None, x: Floats) -> Floats:
        """Without a name it has no gain."""
        ...

    def look_up(self) -> Floats:
        """This layer's own embedding of the tokens."""
        ...


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    kind: ClassVar[str]
    """Its name in a converted file. Its norms are `KIND_norm` and `KIND_post_norm`."""
    biases: tuple[str, ...] = ()
    """The linears that have one."""
    pre_norm: bool = True
    post_norm: bool = False
    rescale: bool = False
    """Whether it then multiplies the stream by one number, `KIND_rescale.gain`."""
    state_layer: int | None = None
    """The earlier layer whose state it reads, having none of its own."""

    @property
    def history(self) -> int:
        """How many of the tokens just before its own a row must be told the places of."""
        return 0

    @property
    def lookup_size(self) -> int:
        """Of what it gets from `Scope.look_up`."""
        return 0

    @property
    def long_from(self) -> int | None:
        """In a text of more tokens than this, it treats every token in another way."""
        return None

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

    def state_macs(self, visible: int) -> int:
        """That the engines must do with that state for one token."""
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
