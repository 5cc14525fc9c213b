"""What the compiler needs to know of a kind of block."""

import importlib
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.memory.l2 import Allocator
from twinmac.models.blocks.block import Block
from twinmac.models.device_graph import DeviceGraph

if TYPE_CHECKING:
    from twinmac.compiler.lower.sub_batch import SubBatch
    from twinmac.compiler.memory.plan import Shape

Bf16 = NDArray[np.uint16]


TableRows = tuple[int, ...]
"""How many positions a table has: for short texts, and then for any long ones."""


class SharedTable(Protocol):
    """A row for each position that several layers use. A batch loads its rows once."""

    @property
    def length(self) -> int:
        """Of a row: a multiple of 64."""
        ...

    def rows(self, positions: TableRows) -> Bf16: ...


class BlockLowering(ABC):
    """Takes its buffers from L2 when it is made, and emits a block for any sub-batch and layer.

    When it begins, `branch` holds the quantised norm of the residual, with its token scale.
    """

    keeps_sfu_busy: ClassVar[bool] = False
    """More than the array. The scheduler puts such a block beside one that does not."""
    cramp = 0
    """L2 was too small for it to fill the array (1), or even to keep both busy at once (2). A plan
    with fewer rows may be faster."""
    spare_slots: ClassVar[int] = 0
    """Of its own, after the pool's in its last plane."""
    round_tokens: int | None = None
    """The most that it takes in one round of a loop."""

    @abstractmethod
    def __init__(self, block: Any, hidden_size: int, l2: Allocator, shape: "Shape") -> None: ...

    @staticmethod
    def state_planes(block: Any) -> list[int]:
        """Its part of the pool is planes, one after another, each with so many bytes a slot."""
        return []

    @staticmethod
    def shared_tables(block: Any) -> list[SharedTable]:
        return []

    @staticmethod
    def table_length(block: Any) -> int:
        """Of a row in a table that follows from the layer's own vectors, if it has one."""
        return 0

    @staticmethod
    def table(block: Any, vectors: dict[str, Bf16], hidden_size: int, positions: TableRows) -> Bf16:
        """That table, made as the model is loaded. It may change `vectors` to suit."""
        raise NotImplementedError

    def update_state(self, batch: "SubBatch") -> None:  # noqa: B027
        """Emit all that later tokens depend on. A batch without logits may end after this."""

    @abstractmethod
    def add_to_residual(self, batch: "SubBatch") -> None:
        """Emit the rest."""


def lowering_of(block: Block) -> type[BlockLowering]:
    name = type(block).__module__.rpartition(".")[2]
    return importlib.import_module(f"{__package__}.{name}").LOWERING


def shared_tables(graph: DeviceGraph) -> list[SharedTable]:
    blocks = dict.fromkeys(graph.graph.blocks)
    return list(
        dict.fromkeys(it for block in blocks for it in lowering_of(block).shared_tables(block))
    )
