"""One layer in memory: measuring its inputs, and the exact rescalings that those suggest."""

from dataclasses import replace

import numpy as np

from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import RESIDUAL, Floats, Multiplied, Sortable
from twinmac.models.graph import Graph
from twinmac.models.reference import FloatModel
from twinmac.quantize.rotate import Selection, Tensors
from twinmac.spec.layout import ceil_div
from twinmac.spec.numbers import from_bf16, to_bf16

_BATCH_TOKENS = 1024
_KEY_SHARE = 0.35
"""Of the product of a pair's sizes in Q and K, the power left in K: Q has group exponents."""
Input = tuple[str, str]
"""A block's kind, and its name for a value that linears read."""
_TINY = np.float32(1e-12)


class FloatLayer:
    """A layer of a rotated model. Every method leaves the function that it computes as it was."""

    def __init__(self, graph: Graph, index: int, tensors: Tensors) -> None:
        self.graph = replace(graph, layers=graph.layers[index : index + 1])
        self.tensors = tensors
        self.linears = {
            name: linear
            for block in self.graph.blocks
            for name, linear in graph.linears(block).items()
        }
        self.inputs = {
            name: (block.kind, linear.reads)
            for block in self.graph.blocks
            for name, linear in graph.linears(block).items()
        }
        """What each linear reads."""
        self.hessians: dict[Input, Floats] = {}
        """The mean of `xᵀx` for each input `x`."""
        self._samples: dict[Input, Floats] = {}

    def read(self, name: str, rows: Selection = slice(None)) -> Floats:
        return self.tensors[name.removeprefix("layers.0.")][rows]

    def run(self, hidden: Floats) -> None:
        """Take the residual stream through the layer, in place, and measure `hessians`."""
        self.hessians = {}
        model, tokens = FloatModel(self.graph, self), hidden.shape[0] * hidden.shape[1]

        first_readers = {self.inputs[name]: name for name in reversed(self.inputs)}

        def observe(name: str, inputs: Floats) -> None:
            key, rows = self.inputs[name], inputs.reshape(-1, inputs.shape[-1])
            if name == first_readers[key]:
                product = rows.T @ rows
                if self.hessians.setdefault(key, product) is not product:
                    self.hessians[key] += product
            if self.linears[name].reads == RESIDUAL:
                self._samples[key] = rows

        for batch in np.array_split(hidden, min(len(hidden), ceil_div(tokens, _BATCH_TOKENS))):
            batch[:] = model.layer(0, batch, observe=observe)
        for hessian in self.hessians.values():
            hessian /= tokens
        if not all(np.isfinite(it).all() for it in (hidden, *self.hessians.values())):
            raise TwinmacError("a float layer overflows on the calibration text: check its weights")

    def balance(self, pre_norm_gains: bool) -> None:
        """Even out the sizes of values that share a scale on the device. Call it after `run`."""
        for block in self.graph.blocks:
            for freedom in block.freedoms():
                if isinstance(freedom, Multiplied):
                    self._share_sizes(*freedom)
                elif isinstance(freedom, Sortable):
                    self._sort(*freedom)
            if pre_norm_gains:
                self._keep_gain(block.kind)

    def _keep_gain(self, kind: str) -> None:
        hessian = self.hessians[kind, RESIDUAL]
        readers = [name for name, key in self.inputs.items() if key == (kind, RESIDUAL)]
        weights = [self.tensors[f"{name}.weight"] for name in readers]
        gain = self.tensors[f"{kind}_norm.gain"] = balancing_gain(hessian, np.concatenate(weights))
        hessian *= np.outer(gain, gain)
        for weight in weights:
            weight /= gain

    def _share_sizes(self, left: str, right: str, normed: bool) -> None:
        """Share each channel's size, or each RoPE pair's, since a head of either has one scale."""
        tensors, model = self.tensors, FloatModel(self.graph, self)
        axis = self.linears[right].outputs

        def heads(name: str) -> Floats:
            samples = self._samples[self.inputs[name]]
            values = model.linear(f"layers.0.{name}", samples).reshape(len(samples), -1, axis.size)
            return model.norm(f"layers.0.{name}_norm", values) if normed else values

        q, k = heads(left), heads(right)
        if not normed and not axis.paired and f"{right}.bias" in tensors:
            mean = k.mean(axis=0)  # It adds the same to all of a query's scores.
            tensors[f"{right}.bias"] -= mean.ravel()
            k -= mean

        groups, pair = 1 if normed else k.shape[1], 2 if axis.paired else 1
        shape = (len(q), groups, -1, pair, axis.size // pair)
        q_sizes, k_sizes = (
            _sizes(np.square(x).reshape(shape).mean(axis=(0, 2, 3))) for x in (q, k)
        )
        factors = np.tile((q_sizes * k_sizes) ** _KEY_SHARE / k_sizes, pair).astype(np.float32)
        if normed:
            tensors[f"{right}_norm.gain"] *= factors[0]
            tensors[f"{left}_norm.gain"] /= factors[0]
        else:
            self._scale_rows(right, factors.ravel())
            self._scale_rows(left, np.reciprocal(factors).repeat(q.shape[1] // groups, 0).ravel())

    def _sort(self, writers: tuple[str, ...], reader: str) -> None:
        """Put the busiest channels first, where the most weights remain to absorb errors."""
        hessian = self.hessians[self.inputs[reader]]
        order = np.argsort(-hessian.diagonal(), kind="stable")
        self.hessians[self.inputs[reader]] = hessian[np.ix_(order, order)]
        for name, values in self.tensors.items():
            if name.partition(".")[0] in writers:
                self.tensors[name] = values[order]
        self.tensors[f"{reader}.weight"] = self.tensors[f"{reader}.weight"][:, order]

    def _scale_rows(self, name: str, factors: Floats) -> None:
        self.tensors[f"{name}.weight"] *= factors[:, None]
        if f"{name}.bias" in self.tensors:
            self.tensors[f"{name}.bias"] *= factors


def balancing_gain(hessian: Floats, weights: Floats) -> Floats:
    """The BF16 gain that gives each input the size of the weights which it then meets."""
    weight_sizes = np.sqrt(np.square(weights).mean(axis=0)) + _TINY
    gain = np.sqrt(weight_sizes / _sizes(hessian.diagonal()))
    return from_bf16(to_bf16(gain / np.median(gain)))


def _sizes(energies: Floats) -> Floats:
    """Their roots, with a floor: a channel that slept through calibration may wake later."""
    return np.sqrt(np.maximum(energies, np.median(energies) / 16)) + _TINY
