"""One layer in memory: measuring its inputs, and the exact rescalings that those suggest."""

import numpy as np

from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import RESIDUAL, Floats, Multiplied, Scalable, Sortable
from twinmac.models.reference import FloatModel, Flow
from twinmac.quantize.rotate import Rotated, Selection, Tensors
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

    def __init__(self, rotated: Rotated, index: int) -> None:
        graph, self._rotated, self._prefix = rotated.graph, rotated, f"layers.{index}."
        self.index, self.blocks, self.tensors = index, graph.layers[index], rotated.layer(index)
        self.linears = {
            name: it for block in self.blocks for name, it in graph.linears(block).items()
        }
        self.inputs = {
            name: (block.kind, linear.reads)
            for block in self.blocks
            for name, linear in graph.linears(block).items()
        }
        """What each linear reads."""
        self.hessians: dict[Input, Floats] = {}
        """The mean of `xᵀx` for each input `x`."""
        self._samples: dict[Input, Floats] = {}

    @property
    def model(self) -> FloatModel:
        return FloatModel(self._rotated.graph, self)

    def read(self, name: str, rows: Selection = slice(None)) -> Floats:
        if name.startswith(self._prefix):
            return self.tensors[name.removeprefix(self._prefix)][rows]
        return self._rotated.read(name, rows)

    def run(self, flow: Flow) -> None:
        """Take a batch through the layer, and measure `hessians`."""
        self.hessians, (sequences, length) = {}, flow.tokens.shape
        first_readers: dict[Input, str] = {}

        def observe(name: str, inputs: Floats) -> None:
            key, rows = self.inputs[name], inputs.reshape(-1, inputs.shape[-1])
            if name == first_readers.setdefault(key, name):
                product = rows.T @ rows
                if self.hessians.setdefault(key, product) is not product:
                    self.hessians[key] += product
                if self.linears[name].reads == RESIDUAL:
                    self._samples[key] = rows.copy()

        step = ceil_div(sequences, min(sequences, ceil_div(flow.tokens.size, _BATCH_TOKENS)))
        for first in reversed(range(0, sequences, step)):
            self.model.layer(self.index, flow.part(slice(first, first + step)), observe)
        for hessian in self.hessians.values():
            hessian /= sequences * length
        if not all(np.isfinite(it).all() for it in (flow.hidden, *self.hessians.values())):
            raise TwinmacError("a float layer overflows on the calibration text: check its weights")

    def balance(self, pre_norm_gains: bool, shared: Tensors) -> None:
        """Even out the sizes of values that share a scale on the device. Call it after `run`.

        `shared` keeps the factors by which keys have grown, for later layers that read them.
        """
        for block in self.blocks:
            for freedom in block.freedoms():
                if isinstance(freedom, Multiplied):
                    owner = self.index if block.state_layer is None else block.state_layer
                    if owner == self.index:
                        shared[str(owner)] = self._grow_keys(freedom)
                    self._scale_heads(
                        freedom.left, freedom.normed, np.reciprocal(shared[str(owner)])
                    )
                elif isinstance(freedom, Scalable):
                    self._even_out(*freedom)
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

    def _grow_keys(self, freedom: Multiplied) -> Floats:
        """Share each channel's size, or each RoPE pair's, since a head of either has one scale.

        Returns the factors, for each head or for all.
        """
        (left, right, normed, shifts), tensors = freedom, self.tensors
        axis = self.linears[right].outputs

        def heads(name: str) -> Floats:
            values = self.model.linear(self._prefix + name, self._samples[self.inputs[name]])
            if normed:
                by_norm = values.reshape(len(values), -1, len(tensors[f"{name}_norm.gain"]))
                values = self.model.norm(f"{self._prefix}{name}_norm", by_norm)
            return values.reshape(len(values), -1, axis.size)

        q, k = heads(left), heads(right)
        if shifts and not normed and not axis.pairs and f"{right}.bias" in tensors:
            mean = k.mean(axis=0)  # It adds the same to all of a query's scores.
            tensors[f"{right}.bias"] -= mean.ravel()
            k -= mean

        groups = len(tensors[f"{right}_norm.gain"]) // axis.size if normed else k.shape[1]
        partners = np.arange(axis.size)
        partners[: 2 * axis.pairs] = np.roll(partners[: 2 * axis.pairs], axis.pairs)
        energies = (
            np.square(x).reshape(len(x), groups, -1, axis.size).mean((0, 2)) for x in (q, k)
        )
        q_sizes, k_sizes = (_sizes((it + it[:, partners]) / 2) for it in energies)
        factors = ((q_sizes * k_sizes) ** _KEY_SHARE / k_sizes).astype(np.float32)
        self._scale_heads(right, normed, factors)
        return factors

    def _scale_heads(self, name: str, normed: bool, factors: Floats) -> None:
        for own in [f"{name}_norm.gain"] if normed else [f"{name}.weight", f"{name}.bias"]:
            if (values := self.tensors.get(own)) is not None:
                each = factors.repeat(len(values) // factors.size, axis=0).ravel()
                self.tensors[own] = (values.T * each).T

    def _even_out(self, writer: str, reader: str) -> None:
        """A huge channel would flatten the 31 that share its exponent, and lose its weights."""
        hessian, weights = self.hessians[self.inputs[reader]], self.tensors[f"{reader}.weight"]
        gain = balancing_gain(hessian, weights)
        hessian *= gain
        hessian *= gain[:, None]
        weights /= gain
        self._scale_heads(writer, False, gain[None])

    def _sort(self, writers: tuple[str, ...], reader: str) -> None:
        """Put the busiest channels first, where the most weights remain to absorb errors."""
        hessian = self.hessians[self.inputs[reader]]
        order = np.argsort(-hessian.diagonal(), kind="stable")
        self.hessians[self.inputs[reader]] = hessian[np.ix_(order, order)]
        for name, values in self.tensors.items():
            if name.partition(".")[0] in writers:
                by_channel = values.reshape(-1, len(order), *values.shape[1:])
                self.tensors[name] = by_channel[:, order].reshape(values.shape)
        self.tensors[f"{reader}.weight"] = self.tensors[f"{reader}.weight"][:, order]


def balancing_gain(hessian: Floats, weights: Floats) -> Floats:
    """The BF16 gain that gives each input the size of the weights which it then meets."""
    weight_sizes = np.sqrt(np.square(weights).mean(axis=0)) + _TINY
    gain = np.sqrt(weight_sizes / _sizes(hessian.diagonal()))
    return from_bf16(to_bf16(gain / np.median(gain)))


def _sizes(energies: Floats) -> Floats:
    """Their roots, with a floor: a channel that slept through calibration may wake later."""
    return np.sqrt(np.maximum(energies, np.median(energies) / 16)) + _TINY
