"""The common graph, in which every model family describes itself.

    x = embed[token] (+ positions[position])
    for each layer, for each of its blocks:
        x += block(x)
    logits = head(final_norm(x)), or cap · tanh(that / cap)

Where blocks look one up, each layer has an embedding of its own, a slice of

    (layer_embed[token] + layer_embed_norm(layer_embed_mix(embed[token]))) / √2

Its float tensors have the names of `tensor_shapes`. Matrices are `[outputs, inputs]`, gains
multiply as they stand, and `embed` includes any embedding scale.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Axis, Block, Floats, Linear

Layer = tuple[Block, ...]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Graph:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Layer, ...]
    norm_eps: float
    norm: Literal["rms", "layer"] = "rms"
    """Of the norms before the blocks and the head. A layer norm has a bias, and takes the mean."""
    learned_positions: bool = False
    head_bias: bool = False
    logit_cap: float | None = None
    bare_gains: bool = False
    """Whether a block without a norm before it has that norm's gain. Only the quantiser's do."""

    def linears(self, block: Block) -> dict[str, Linear]:
        return block.linears(Axis(self.hidden_size))

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    @cached_property
    def lookup_size(self) -> int:
        return max(block.lookup_size for block in self.blocks)

    @cached_property
    def history(self) -> int:
        return max(block.history for block in self.blocks)

    @cached_property
    def long_from(self) -> int:
        """A text of more tokens than this is *long*: LongRoPE turns all of it in another way."""
        return min(block.long_from or self.max_positions for block in self.blocks)

    def with_blocks(self, change: Callable[[Block], Block]) -> "Graph":
        return replace(self, layers=tuple(tuple(map(change, layer)) for layer in self.layers))

    @cached_property
    def tensor_shapes(self) -> Shapes:
        hidden, head = self.hidden_size, (self.vocab_size, self.hidden_size)
        shapes: Shapes = {"embed": head}
        if self.learned_positions:
            shapes["positions"] = (self.max_positions, hidden)
        if self.lookup_size:
            width = len(self.layers) * self.lookup_size
            shapes["layer_embed"] = (self.vocab_size, width)
            shapes["layer_embed_mix.weight"] = (width, hidden)
            shapes["layer_embed_norm.gain"] = (self.lookup_size,)
        for index, layer in enumerate(self.layers):
            for block in layer:
                own = {f"layers.{index}.{it}": shape for it, shape in self._shapes(block).items()}
                if twice := own.keys() & shapes:
                    raise TwinmacError(f"two blocks of one layer have the tensor {min(twice)}")
                shapes |= own
        return shapes | self._pre_norm("final_norm") | _linear("head", head, self.head_bias)

    def _shapes(self, block: Block) -> Shapes:
        shapes = self._pre_norm(f"{block.kind}_norm") if block.pre_norm or self.bare_gains else {}
        for name, it in self.linears(block).items():
            shapes |= _linear(name, (it.outputs.length, it.inputs.length), name in block.biases)
        if block.post_norm:
            shapes[f"{block.kind}_post_norm.gain"] = (self.hidden_size,)
        if block.rescale:
            shapes[f"{block.kind}_rescale.gain"] = (1,)
        return shapes | {name: (axis.length,) for name, axis in block.vectors().items()}

    def _pre_norm(self, name: str) -> Shapes:
        kinds = ("gain", "bias") if self.norm == "layer" else ("gain",)
        return {f"{name}.{kind}": (self.hidden_size,) for kind in kinds}


def _linear(name: str, shape: tuple[int, int], has_bias: bool) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if has_bias else {})


class Weights(Protocol):
    """The float tensors of a graph, read on demand."""

    def read(self, name: str, rows: slice | NDArray[np.intp] = ...) -> Floats:
        """A tensor, or some of its rows."""
        ...
