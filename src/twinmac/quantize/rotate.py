"""The model in another basis: the same logits, from weights that are easier to round.

Each pre-norm becomes a bare RMS norm, with its gain and bias folded into the matrices after it.
Such a norm commutes with a rotation, so the residual stream is rotated at random, and so are the
heads that a block says may be. That spreads large weights and activations over all channels.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from twinmac.errors import TwinmacError
from twinmac.host.workers import in_parallel
from twinmac.models.blocks.block import RESIDUAL, Block, Floats, Linear, Rotatable
from twinmac.models.graph import Graph, Weights
from twinmac.models.reference import FloatModel, normalize

Tensors = dict[str, Floats]
Selection = slice | NDArray[np.intp]

DROWNED_ENERGY = 1 / 32
"""Rotation gives every channel rounding noise in proportion to the mean energy. A median channel
with less than this share of the mean would drown in it. In SmolLM2 and GPT-2 it has over 1/10."""
OUTLIER_ENERGY = 100
"""Where that happens, the channels with this many times the median's energy are set apart."""
SEED = 0


def find_outliers(model: FloatModel, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """The directions of the residual stream that are too large to mix with the rest, as columns.

    They span the outlier channels along their principal axes, as such channels move together.
    """
    graph, width = model.graph, model.graph.hidden_size
    flow = model.begin(tokens)
    found, moments = np.zeros(width, bool), np.zeros((width, width))
    for index in range(len(graph.layers)):
        model.layer(index, flow)
        rows = normalize(flow.hidden, graph.norm_eps).reshape(-1, width)
        moments += rows.T @ rows
        energy = np.square(rows).mean(axis=0)
        if np.median(energy) < DROWNED_ENERGY * energy.mean():
            found |= energy > OUTLIER_ENERGY * np.median(energy)
    return np.eye(width)[:, found] @ np.linalg.eigh(moments[np.ix_(found, found)])[1][:, ::-1]


class Rotated:
    """The `Weights` of `self.graph`. The `outliers` keep axes of their own, the first ones."""

    def __init__(self, graph: Graph, weights: Weights, outliers: NDArray[np.float64]) -> None:
        post_norms = any(block.post_norm for block in graph.blocks)
        if post_norms and graph.norm == "layer":
            raise TwinmacError("the device cannot run a model with both layer norms and post-norms")
        self._original, self._weights = graph.tensor_shapes, weights

        def with_norm_bias(block: Block) -> Block:
            readers = [name for name, it in graph.linears(block).items() if it.reads == RESIDUAL]
            return replace(block, biases=(*block.biases, *readers))

        self.graph = replace(graph, bare_gains=True)
        if graph.norm == "layer":
            self.graph = replace(self.graph.with_blocks(with_norm_bias), norm="rms", head_bias=True)
        self._pre_norms = {"final_norm", *(f"{block.kind}_norm" for block in graph.blocks)}
        self._linears: dict[str, tuple[Block, Linear]] = {
            f"layers.{index}.{name}": (block, linear)
            for index, layer in enumerate(graph.layers)
            for block in layer
            for name, linear in graph.linears(block).items()
        }

        random = np.random.default_rng(SEED)
        sizes = dict.fromkeys(
            graph.linears(block)[it.reader].inputs.size
            for block in graph.blocks
            for it in _rotatable(block)
        )
        self._head_bases = {it: _orthogonal(np.empty((it, 0)), random) for it in sizes}
        # A post-norm's gain lies between a matrix and the stream, and fixes the stream's basis.
        self._basis = None
        if not post_norms:
            centring = np.eye(graph.hidden_size) - (graph.norm == "layer") / graph.hidden_size
            self._basis = (centring @ _orthogonal(centring @ outliers, random)).astype(np.float32)
        self.needs_gains = post_norms or outliers.size > 0
        """Whether channels of the stream can still differ widely in size."""

    def read(self, name: str, rows: Selection = slice(None)) -> Floats:
        if name in ("embed", "positions", "layer_embed_mix.weight"):
            return self._turn(self._weights.read(name, rows))
        module, _, kind = name.rpartition(".")
        layer, _, part = module.rpartition(".")
        if part in self._pre_norms:
            return np.ones(self.graph.hidden_size, np.float32)[rows]
        if module == "head":
            return self._fold("final_norm", module, kind, rows)
        if module not in self._linears:
            return self._weights.read(name, rows)

        block, linear = self._linears[module]
        if linear.reads == RESIDUAL:
            values = self._fold(f"{layer}.{block.kind}_norm", module, kind, slice(None))
        else:
            values = self._weights.read(name)
        if linear.writes_residual:
            values = self._turn(values.T).T
        for writer, reader in _rotatable(block):
            if part == writer:
                values = self._turn_heads(values.T, linear.outputs.size).T
            if part == reader and kind == "weight":
                values = self._turn_heads(values, linear.inputs.size)
        return values[rows]

    def layer(self, index: int) -> Tensors:
        """A layer's tensors, under names without its prefix."""
        prefix = f"layers.{index}."
        names = [name for name in self.graph.tensor_shapes if name.startswith(prefix)]
        tensors = in_parallel(lambda name: np.ascontiguousarray(self.read(name)), names)
        return {name.removeprefix(prefix): it for name, it in zip(names, tensors, strict=True)}

    def _fold(self, norm: str, module: str, kind: str, rows: Selection) -> Floats:
        """The weight or bias of a matrix that takes over the gain and bias of `norm`."""
        read = self._weights.read
        weight = read(f"{module}.weight", rows)
        if kind == "weight":
            has_gain = f"{norm}.gain" in self._original
            return self._turn(weight * read(f"{norm}.gain") if has_gain else weight)
        bias = np.zeros(len(weight), np.float32)
        if f"{module}.bias" in self._original:
            bias += read(f"{module}.bias", rows)
        if f"{norm}.bias" in self._original:
            bias += weight @ read(f"{norm}.bias")
        return bias

    def _turn(self, values: Floats) -> Floats:
        return values if self._basis is None else values @ self._basis

    def _turn_heads(self, values: Floats, size: int) -> Floats:
        basis = self._head_bases[size].astype(np.float32)
        return (values.reshape(-1, size) @ basis).reshape(values.shape)


def _rotatable(block: Block) -> list[Rotatable]:
    return [freedom for freedom in block.freedoms() if isinstance(freedom, Rotatable)]


def _orthogonal(first: NDArray[np.float64], random: np.random.Generator) -> NDArray[np.float64]:
    """A random orthogonal matrix whose leading columns span those of `first`."""
    size, count = first.shape
    return np.linalg.qr(np.hstack([first, random.standard_normal((size, size - count))])).Q
