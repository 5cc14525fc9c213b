"""One layer in memory: measuring its inputs, and the exact rescalings that those suggest."""

from collections import defaultdict
from typing import Any

import numpy as np

from twinmac.errors import TwinmacError
from twinmac.host.workers import in_parallel
from twinmac.models.blocks.block import RESIDUAL, Block, Floats, Multiplied, Scalable, Sortable
from twinmac.models.reference import FloatModel, Flow
from twinmac.quantize.rotate import Rotated, Selection, Tensors
from twinmac.spec.numbers import from_bf16, to_bf16

_BATCH_TOKENS = 512
_SAMPLE_TOKENS = 1024
_KEY_SHARE = 0.35
"""Of the product of a pair's sizes in Q and K, the power left in K: Q has group exponents."""
_UNEVENNESS = 4
"""So much is left as it is: evening out ordinary channels too makes their weights round worse."""
_TINY = np.float32(1e-12)


def batches(flow: Flow) -> list[slice]:
    """Of its sequences: tasks that are large enough for BLAS, and stay in the cache."""
    step = max(_BATCH_TOKENS // flow.tokens.shape[1], 1)
    return [slice(first, first + step) for first in range(0, len(flow.tokens), step)]


class FloatLayer:
    """A layer of a rotated model. Every method leaves the function that it computes as it was."""

    def __init__(self, rotated: Rotated, index: int) -> None:
        graph, self._rotated, self._prefix = rotated.graph, rotated, f"layers.{index}."
        self.index, self.blocks, self.tensors = index, graph.layers[index], rotated.layer(index)
        self.linears = {
            name: it for block in self.blocks for name, it in graph.linears(block).items()
        }
        self.energies: Tensors = {}
        """For the block that last ran, the mean square of each input, by what linears call it."""

    @property
    def model(self) -> FloatModel:
        return FloatModel(self._rotated.graph, self)

    def read(self, name: str, rows: Selection = slice(None)) -> Floats:
        if name.startswith(self._prefix):
            return self.tensors[name.removeprefix(self._prefix)][rows]
        return self._rotated.read(name, rows)

    def run(self, block: Block, flow: Flow) -> Floats:
        """Take a batch through a block, and measure `energies`. Returns the block's updates."""
        model, updates = self.model, np.empty_like(flow.hidden)
        first_tokens = flow.hidden.reshape(-1, updates.shape[-1])[:_SAMPLE_TOKENS]
        self._sample = model.block_input(self.index, block, first_tokens)

        def run(sequences: slice) -> Tensors:
            sums, part = {}, flow.part(sequences)

            def observe(name: str, x: Floats) -> None:
                if (key := self.linears[name].reads) not in sums:
                    sums[key] = np.einsum("bti,bti->i", x, x)

            updates[sequences] = model.update(self.index, block, part, observe)
            model.add(self.index, block, part.hidden, updates[sequences])
            sums["stream"] = np.einsum("bti,bti->i", part.hidden, part.hidden)
            return sums

        energies: dict[str, Any] = defaultdict(int)
        for sums in in_parallel(run, batches(flow)):
            for key, each in sums.items():
                energies[key] += each / flow.tokens.size
        if not all(np.isfinite(it).all() for it in energies.values()):
            raise TwinmacError("a float layer overflows on the calibration text: check its weights")
        self.energies = dict(energies)
        return updates

    def balance(self, block: Block, pre_norm_gains: bool, shared: Tensors) -> None:
        """Even out the sizes of values that share a scale on the device. Call it after `run`.

        `shared` keeps the factors by which keys have grown, for later layers that read them.
        """
        for freedom in block.freedoms():
            if isinstance(freedom, Multiplied):
                owner = self.index if block.state_layer is None else block.state_layer
                if owner == self.index:
                    shared[str(owner)] = self._grow_keys(freedom)
                self._scale_heads(freedom.left, freedom.normed, np.reciprocal(shared[str(owner)]))
            elif isinstance(freedom, Scalable):
                self._even_out(*freedom)
            elif isinstance(freedom, Sortable):
                self._sort(*freedom)
        if pre_norm_gains:
            self._keep_gain(block)

    def _keep_gain(self, block: Block) -> None:
        linears = self._rotated.graph.linears(block)
        weights = [self.tensors[f"{it}.weight"] for it in linears if linears[it].reads == RESIDUAL]
        gain = balancing_gain(self.energies[RESIDUAL], np.concatenate(weights))
        self.tensors[f"{block.kind}_norm.gain"] = gain
        self.energies[RESIDUAL] *= np.square(gain)
        for weight in weights:
            weight /= gain

    def _grow_keys(self, freedom: Multiplied) -> Floats:
        """Share each channel's size, or each RoPE pair's, since a head of either has one scale.

        Returns the factors, for each head or for all.
        """
        (left, right, normed, shifts), tensors = freedom, self.tensors
        axis = self.linears[right].outputs

        def heads(name: str) -> Floats:
            values = self.model.linear(self._prefix + name, self._sample)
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
        energies, weights = (
            self.energies[self.linears[reader].reads],
            self.tensors[f"{reader}.weight"],
        )
        gain = np.minimum(_UNEVENNESS * balancing_gain(energies, weights), np.float32(1))
        energies *= np.square(gain)
        weights /= gain
        self._scale_heads(writer, False, gain[None])

    def _sort(self, writers: tuple[str, ...], reader: str) -> None:
        """Put the busiest channels first, where the most weights remain to absorb errors."""
        energies = self.energies[self.linears[reader].reads]
        order = np.argsort(-energies, kind="stable")
        energies[:] = energies[order]
        for name, values in self.tensors.items():
            if name.partition(".")[0] in writers:
                by_channel = values.reshape(-1, len(order), *values.shape[1:])
                self.tensors[name] = by_channel.take(order, axis=1).reshape(values.shape)
        self.tensors[f"{reader}.weight"] = self.tensors[f"{reader}.weight"].take(order, axis=1)


def balancing_gain(energies: Floats, weights: Floats) -> Floats:
    """The BF16 gain that gives each input the size of the weights which it then meets."""
    weight_sizes = np.sqrt(np.square(weights).mean(axis=0)) + _TINY
    gain = np.sqrt(weight_sizes / _sizes(energies))
    return from_bf16(to_bf16(gain / np.median(gain)))


def _sizes(energies: Floats) -> Floats:
    """Their roots, with a floor: a channel that slept through calibration may wake later."""
    return np.sqrt(np.maximum(energies, np.median(energies) / 16)) + _TINY
