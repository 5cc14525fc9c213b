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
from twinmac.models.blocks.block import Block, Floats
from twinmac.models.graph import Graph, Weights
from twinmac.models.rows import Row

Observer = Callable[[str, Floats], Floats | None]
"""Is shown the name of each linear and its input `[B, T, inputs]`. It may give another input."""

_SLICE_VALUES = 1 << 20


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

    states: dict[str, NDArray[Any]]
    slots: int
    length: int = 0
    """Where the next tokens go unless they say otherwise. Lower it to forget the latest."""


@dataclass
class Flow:
    """A batch on its way through the layers."""

    tokens: NDArray[np.intp]
    hidden: Floats
    """The residual stream, `[B, T, hidden_size]`."""
    states: dict[str, NDArray[Any]]
    """What blocks keep, by names such as `3.attn`. Without a cache, only what later ones read."""
    first: Row

    def part(self, sequences: slice) -> "Flow":
        """A view."""
        states = {name: it[sequences] for name, it in self.states.items()}
        return Flow(self.tokens[sequences], self.hidden[sequences], states, self.first)


class FloatModel:
    """`forward` is `begin` and then each `layer`. Call those yourself to go a layer at a time."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        self.graph = graph
        self.weights = weights

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike = np.float32) -> Cache:
        states = {
            _state_name(index, block): np.zeros((batch, *shape), dtype)
            for index, layer in enumerate(self.graph.layers)
            for block in layer
            if math.prod(shape := block.state_shape(slots))
        }
        return Cache(states, slots)

    def forward(
        self, tokens: ArrayLike, cache: Cache | None = None, first: Row | None = None
    ) -> Floats:
        """Run `[B, T]` tokens from `first` on, or after those in the cache, and add them to it."""
        flow = self.begin(tokens, cache, first)
        for index in range(len(self.graph.layers)):
            self.layer(index, flow)
        if cache:
            cache.length = flow.first.slot + flow.tokens.shape[1]
        return flow.hidden

    def logits(self, hidden: Floats) -> Floats:
        """The final norm and the head, for any leading axes."""
        logits, cap = self.linear("head", self.norm("final_norm", hidden)), self.graph.logit_cap
        return np.tanh(logits / np.float32(cap)) * np.float32(cap) if cap else logits

    def begin(
        self, tokens: ArrayLike, cache: Cache | None = None, first: Row | None = None
    ) -> Flow:
        graph, ids = self.graph, np.asarray(tokens, np.intp)
        (batch, count), start = ids.shape, first.position if first else cache.length if cache else 0
        end = start + count
        first = first or Row(0, start, start, is_long=end > graph.long_from)
        if not ids.size or ids.min() < 0 or ids.max() >= graph.vocab_size:
            raise TwinmacError(f"give at least one token id, each below {graph.vocab_size}")
        if end > graph.max_positions:
            raise TwinmacError(f"{end} tokens exceed the model's limit of {graph.max_positions}")
        if cache and first.place(first.slot + count - 1) >= cache.slots:
            raise TwinmacError(f"the context of {cache.slots} tokens is full")
        hidden = self.weights.read("embed", ids.ravel()).reshape(batch, count, -1)
        if graph.learned_positions:
            hidden += self.weights.read("positions", slice(start, end))
        if cache:
            return Flow(ids, hidden, cache.states, first)
        borrowers = (it for it in graph.blocks if it.state_layer is not None)
        shapes = {_state_name(0, it): (batch, *it.state_shape(count)) for it in borrowers}
        return Flow(ids, hidden, {it: np.zeros(shapes[it], np.float32) for it in shapes}, first)

    def layer(self, index: int, flow: Flow, observe: Observer | None = None) -> None:
        for block in self.graph.layers[index]:
            self.block(index, block, flow, observe)

    def block(self, index: int, block: Block, flow: Flow, observe: Observer | None = None) -> None:
        """One of layer `index`, in place."""
        self.add(index, block, flow.hidden, self.update(index, block, flow, observe))

    def block_input(self, index: int, block: Block, hidden: Floats) -> Floats:
        name = f"layers.{index}.{block.kind}_norm"
        if block.pre_norm:
            return self.norm(name, hidden)
        return hidden * self.weights.read(f"{name}.gain") if self.graph.bare_gains else hidden

    def update(self, index: int, block: Block, flow: Flow, observe: Observer | None) -> Floats:
        """What a block's last matrix gives."""
        scope = _Scope(self, index, block, flow, observe)
        return block.forward(scope, self.block_input(index, block, flow.hidden))

    def add(self, index: int, block: Block, hidden: Floats, update: Floats) -> None:
        prefix = f"layers.{index}.{block.kind}"
        hidden += self.norm(f"{prefix}_post_norm", update) if block.post_norm else update
        if block.rescale:
            hidden *= self.weights.read(f"{prefix}_rescale.gain")

    def layer_embeddings(self, tokens: NDArray[np.intp], layers: range) -> Floats:
        """`[len(tokens), len(layers), lookup_size]`"""
        read, size = self.weights.read, self.graph.lookup_size
        columns = slice(layers.start * size, layers.stop * size)
        mixed = read("embed", tokens) @ read("layer_embed_mix.weight", columns).T
        values = self.norm("layer_embed_norm", mixed.reshape(len(tokens), -1, size))
        values += read("layer_embed", tokens)[:, columns].reshape(values.shape)
        return values * np.float32(0.5**0.5)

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


def _state_name(layer: int, block: Block) -> str:
    return f"{layer if block.state_layer is None else block.state_layer}.{block.kind}"


class _Scope:
    def __init__(
        self, model: FloatModel, layer: int, block: Block, flow: Flow, observe: Observer | None
    ) -> None:
        self._model, self._layer, self._tokens, self._observe = model, layer, flow.tokens, observe
        self.first, self.state = flow.first, flow.states.get(_state_name(layer, block))

    def read(self, name: str) -> Floats:
        return self._model.weights.read(f"layers.{self._layer}.{name}")

    def linear(self, name: str, x: Floats) -> Floats:
        if self._observe and (replaced := self._observe(name, x)) is not None:
            x = replaced
        return self._model.linear(f"layers.{self._layer}.{name}", x)

    def norm(self, name: str | None, x: Floats) -> Floats:
        if name is None:
            return normalize(x, self._model.graph.norm_eps)
        return self._model.norm(f"layers.{self._layer}.{name}", x)

    def look_up(self) -> Floats:
        tokens, places = np.unique(self._tokens, return_inverse=True)
        own = range(self._layer, self._layer + 1)
        return self._model.layer_embeddings(tokens, own)[places.reshape(self._tokens.shape), 0]
