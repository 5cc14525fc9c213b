"""The common graph in NumPy float32: what a model means before it is quantised.

Weights are read as they are needed and never kept, so memory follows the batch and not the model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.graph import Graph, Weights
from twinmac.models.rows import Row

Observer = Callable[[str, Floats], object]
"""Is shown the name of each of a layer's linears, and its input `[B, T, inputs]`."""

_SLICE_VALUES = 1 << 20
_START = Row(token=0, position=0, slot=0)


def row_slices(shape: tuple[int, ...]) -> list[slice]:
    """Cut a tensor into runs of rows that are small enough to stay in the processor's cache."""
    step = max(1, _SLICE_VALUES // math.prod(shape[1:]))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def normalize(x: Floats, eps: float, centred: bool = False) -> Floats:
    """An RMS norm without its gain; when centred, a layer norm without its gain and bias."""
    if centred:
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps)


@dataclass
class Cache:
    """What the blocks keep of a batch of sequences of one length."""

    states: list[list[NDArray[Any]]]
    """By layer and block."""
    slots: int
    length: int = 0
    """Where the next tokens go unless they say otherwise. Lower it to forget the latest."""


class FloatModel:
    """`hidden` is the residual stream, `[B, T, hidden_size]`.

    `forward` is `embed` and then each `layer`. Call those two yourself to go a layer at a time.
    """

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph = graph
        self.weights = weights

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike = np.float32) -> Cache:
        states = [
            [np.zeros((batch, *block.state_shape(slots)), dtype) for block in layer]
            for layer in self.graph.layers
        ]
        return Cache(states, slots)

    def forward(
        self, tokens: ArrayLike, cache: Cache | None = None, first: Row | None = None
    ) -> Floats:
        """Run `[B, T]` tokens from `first` on, or after those in the cache, and add them to it."""
        length = cache.length if cache else 0
        first = first or Row(token=0, position=length, slot=length)
        hidden = self.embed(tokens, first.position)
        if cache and first.place(first.slot + hidden.shape[1] - 1) >= cache.slots:
            raise TwinmacError(f"the context of {cache.slots} tokens is full")
        for index in range(len(self.graph.layers)):
            hidden = self.layer(index, hidden, cache, first)
        if cache:
            cache.length = first.slot + hidden.shape[1]
        return hidden

    def logits(self, hidden: Floats) -> Floats:
        """The final norm and the head, for any leading axes."""
        return self.linear("head", self.norm("final_norm", hidden))

    def embed(self, tokens: ArrayLike, start: int = 0) -> Floats:
        graph, ids = self.graph, np.asarray(tokens, np.intp)
        end = start + ids.shape[1]
        if not ids.size or ids.min() < 0 or ids.max() >= graph.vocab_size:
            raise TwinmacError(f"give at least one token id, each below {graph.vocab_size}")
        if end > graph.max_positions:
            raise TwinmacError(f"{end} tokens exceed the model's limit of {graph.max_positions}")
        hidden = self.weights.read("embed", ids.ravel()).reshape(*ids.shape, -1)
        if graph.learned_positions:
            hidden = hidden + self.weights.read("positions", slice(start, end))
        return hidden

    def layer(
        self,
        index: int,
        hidden: Floats,
        cache: Cache | None = None,
        first: Row = _START,
        observe: Observer = lambda name, inputs: None,
    ) -> Floats:
        for number, block in enumerate(self.graph.layers[index]):
            state = cache.states[index][number] if cache else None
            scope = _Scope(self, f"layers.{index}.", first, state, observe)
            update = block.forward(scope, scope.norm(f"{block.kind}_norm", hidden))
            if block.post_norm:
                update = scope.norm(f"{block.kind}_post_norm", update)
            hidden = hidden + update
        return hidden

    def norm(self, name: str, x: Floats) -> Floats:
        is_layer_norm = f"{name}.bias" in self.graph.tensor_shapes
        y = normalize(x, self.graph.norm_eps, centred=is_layer_norm)
        y *= self.weights.read(f"{name}.gain")
        return self._add_bias(name, y)

    def linear(self, name: str, x: Floats) -> Floats:
        shape = self.graph.tensor_shapes[f"{name}.weight"]
        inputs = x.reshape(-1, shape[1])
        y = np.empty((len(inputs), shape[0]), np.float32)
        for rows in row_slices(shape):
            np.matmul(inputs, self.weights.read(f"{name}.weight", rows).T, out=y[:, rows])
        return self._add_bias(name, y).reshape(*x.shape[:-1], -1)

    def _add_bias(self, name: str, y: Floats) -> Floats:
        if f"{name}.bias" in self.graph.tensor_shapes:
            y += self.weights.read(f"{name}.bias")
        return y


@dataclass
class _Scope:
    model: FloatModel
    prefix: str
    first: Row
    state: NDArray[Any] | None
    observe: Observer

    def read(self, name: str) -> Floats:
        return self.model.weights.read(self.prefix + name)

    def linear(self, name: str, x: Floats) -> Floats:
        self.observe(name, x)
        return self.model.linear(self.prefix + name, x)

    def norm(self, name: str, x: Floats) -> Floats:
        return self.model.norm(self.prefix + name, x)
