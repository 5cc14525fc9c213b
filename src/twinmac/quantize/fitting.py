"""Rounding a block so that it makes up for the errors before it.

Two streams go through the model: the float one, and one through the weights as they were rounded.
Each matrix is first moved to give, from the second's inputs, what it gave in the first. The last
matrix of a block is moved to bring the whole residual stream back. Each token counts by its
`importance`.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import combinations_with_replacement, product

import numpy as np

from twinmac.host.workers import in_parallel
from twinmac.models.blocks.block import RESIDUAL, Block, Floats, Multiplied
from twinmac.models.device_graph import DeviceGraph, Matrix, join_matrix, split_matrix
from twinmac.models.reference import Flow
from twinmac.quantize.gptq import Quantized, Rounder
from twinmac.quantize.layer import FloatLayer, batches
from twinmac.quantize.rotate import Tensors
from twinmac.spec.layout import BLOCK, ceil_div, round_up

FIRST_TOKEN = 8
"""Its importance to attention, where every later token looks at it."""

_TASK_CHANNELS = 1024

Rounded = dict[str, list[Quantized]]
"""Each matrix, in runs of channels."""


def channel_runs(channels: int, most: int = _TASK_CHANNELS) -> list[slice]:
    """Whole blocks, in at least two runs."""
    step = round_up(ceil_div(channels, max(ceil_div(channels, most), 2)), BLOCK)
    return [slice(first, min(first + step, channels)) for first in range(0, channels, step)]


def moments(left: Floats, right: Floats) -> Floats:
    """The mean of `leftᵀ · right` over their rows."""
    found = np.empty((left.shape[1], right.shape[1]), np.float32)

    def tile(where: tuple[slice, slice]) -> None:
        found[where] = left[:, where[0]].T @ right[:, where[1]] / np.float32(len(left))
        if left is right:
            found[where[::-1]] = found[where].T

    rows, columns = map(channel_runs, found.shape)
    in_parallel(
        tile, combinations_with_replacement(rows, 2) if left is right else product(rows, columns)
    )
    return found


def fit_to_stream(rounded: Floats, exact: Floats) -> tuple[Floats, Rounder, Floats]:
    """From both streams' inputs: the Hessian, its rounder, and what to multiply any matrix by."""
    hessian = moments(rounded, rounded)
    rounder = Rounder(hessian)
    drift = moments(exact - rounded, rounded)
    return hessian, rounder, rounder.solve(drift) + np.eye(len(hessian), dtype=np.float32)


def round_matrices(
    device: DeviceGraph,
    layer: FloatLayer,
    names: list[str],
    round_run: Callable[[Floats, slice, Matrix], Quantized],
) -> Rounded:
    """`round_run` gets some channels of a matrix, and which they are."""
    matrices = {name: device.layers[layer.index].matrices[name] for name in names}
    joined = {
        name: join_matrix(it, layer.linears, layer.tensors, "weight")
        for name, it in matrices.items()
    }
    tasks = [(name, run) for name in names for run in channel_runs(len(joined[name]))]
    parts = in_parallel(lambda it: round_run(joined[it[0]][it[1]], it[1], matrices[it[0]]), tasks)
    return {
        name: [it for task, it in zip(tasks, parts, strict=True) if task[0] == name]
        for name in names
    }


class _ReachedError(Exception):
    pass


class BlockFitter:
    """Takes both streams through one block, and leaves its rounded weights in `layer`."""

    def __init__(
        self, device: DeviceGraph, layer: FloatLayer, block: Block, importance: Floats
    ) -> None:
        self._device, self._layer, self._block, self._model = device, layer, block, layer.model
        self._roots = np.sqrt(importance)[..., None]
        self._linears = device.graph.linears(block)

    def run(self, exact: Flow, rounded: Flow, shared: Tensors) -> Rounded:
        layer, block, before = self._layer, self._block, exact.hidden.copy()
        wanted = layer.run(block, exact)
        layer.balance(block, self._device.pre_norm_gains, shared)
        if not block.post_norm:
            wanted += before
            wanted -= rounded.hidden
        found = self._fit_first(before, rounded)
        writer = next(name for name, it in self._linears.items() if it.writes_residual)
        inner = self._input_of(writer, rounded)
        if self._linears[writer].reads != RESIDUAL:
            found |= self._fit_writer(writer, inner, wanted)

        def finish(part: slice) -> None:
            update = self._model.linear(f"layers.{layer.index}.{writer}", inner[part])
            self._model.add(layer.index, block, rounded.hidden[part], update)

        in_parallel(finish, batches(rounded))
        return found

    def _fit_first(self, before: Floats, rounded: Flow) -> Rounded:
        """The matrices that read the residual stream."""
        roots, block, index = self._roots.copy(), self._block, self._layer.index
        if any(isinstance(it, Multiplied) for it in block.freedoms()):
            roots[:, 0] *= FIRST_TOKEN**0.5

        def inputs(hidden: Floats) -> Floats:
            return (self._model.block_input(index, block, hidden) * roots).reshape(
                -1, hidden.shape[-1]
            )

        _, rounder, change = fit_to_stream(*in_parallel(inputs, (rounded.hidden, before)))
        names = [it.joined_as or name for name, it in self._linears.items() if it.reads == RESIDUAL]
        return self._round(names, lambda weights, _, it: rounder.round(weights @ change, it.format))

    def _fit_writer(self, name: str, inner: Floats, wanted: Floats) -> Rounded:
        inner *= self._roots
        wanted -= self._layer.tensors.get(f"{name}.bias", 0)
        wanted *= self._roots
        x = self._linears[name].inputs.arrange(inner.reshape(-1, inner.shape[-1]).T).T
        hessian, crossed = moments(x, x), moments(wanted.reshape(len(x), -1), x)
        inner /= self._roots
        rounder = Rounder(hessian)

        def round_run(weights: Floats, run: slice, matrix: Matrix) -> Quantized:
            moved = weights + rounder.solve(np.subtract(crossed[run], weights @ hessian))
            return rounder.round(moved, matrix.format)

        return self._round([name], round_run)

    def _round(
        self, names: list[str], round_run: Callable[[Floats, slice, Matrix], Quantized]
    ) -> Rounded:
        layer = self._layer
        found = round_matrices(self._device, layer, list(dict.fromkeys(names)), round_run)
        for name, parts in found.items():
            values = np.concatenate(in_parallel(lambda it: it.values, parts))
            split = split_matrix(
                self._device.layers[layer.index].matrices[name], layer.linears, values
            )
            layer.tensors |= {
                f"{own}.weight": np.ascontiguousarray(it) for own, it in split.items()
            }
        return found

    def _input_of(self, name: str, flow: Flow) -> Floats:
        """Run the block as far as one of its linears."""
        found = np.empty((*flow.tokens.shape, self._linears[name].inputs.length), np.float32)

        def run(part: slice) -> None:
            def observe(reached: str, x: Floats) -> None:
                if reached == name:
                    found[part] = x
                    raise _ReachedError

            with suppress(_ReachedError):
                self._model.update(self._layer.index, self._block, flow.part(part), observe)

        in_parallel(run, batches(flow))
        return found
