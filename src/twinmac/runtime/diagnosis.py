"""Where a broken conversion loses the float model.

The device runs a text up to some point, and the float model goes on from what it finds in L2. The
loss of the logits jumps where the fault lies. That finds the block, and then the step within it.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.batches import Batch
from twinmac.devices.backends import ModelledDevice
from twinmac.models.blocks.block import RESIDUAL, Floats
from twinmac.models.converted import ConvertedModel
from twinmac.models.converted.unpacked import unpack_layer
from twinmac.models.divergence import compare
from twinmac.models.reference import FloatModel, Flow
from twinmac.models.rows import Row
from twinmac.runtime.runner import DeviceRunner
from twinmac.spec.instruction import INSTRUCTION_BYTES
from twinmac.spec.layout import GROUP, LANES, ceil_div
from twinmac.spec.numbers import from_bf16
from twinmac.spec.program import Label
from twinmac.spec.table import decode

_BATCH_ROWS = 16
_BLOCKS = {"attn": "attention", "ffn": "FFN", "conv": "convolution"}
_INNER_STEPS = {"attn": "its scores and their mix of the values", "conv": "its taps"}


class Diagnosis:
    """`runner` has just run `rows`, for which the float model's logits are `wanted`."""

    def __init__(
        self,
        model: ConvertedModel,
        rotated: FloatModel,
        runner: DeviceRunner,
        device: ModelledDevice,
        rows: list[Row],
        wanted: Floats,
    ) -> None:
        self._model, self._rotated, self._runner, self._device = model, rotated, runner, device
        self._rows, self._wanted, graph = rows, wanted, rotated.graph
        self._blocks = [(index, it) for index, layer in enumerate(graph.layers) for it in layer]
        self._unpacked = lru_cache(1)(partial(unpack_layer, model.graph, read=model.read))
        self._exact = self._run(rotated, self._begin(), range(len(self._blocks)))

    def place(self, whole_loss: float) -> str:
        """A sentence that names the layer and the step."""
        loss_after = cache(lambda count: self._loss(self._residual(count), count))
        counts = range(len(self._blocks) + 1)
        count = bisect_left(counts, True, key=lambda it: loss_after(it) > whole_loss / 2)
        if count not in counts[1:]:
            return f"The loss arises in the {'head' if count else 'embedding'}"
        steps = self._steps(count - 1) | {"adding to the residual stream": loss_after(count)}
        jumps = np.diff([loss_after(count - 1), *steps.values()])
        index, block = self._blocks[count - 1]
        return (
            f"{jumps.max():.3g} of that arises in the {_BLOCKS.get(block.kind, block.kind)} of "
            f"layer {index}, in {list(steps)[jumps.argmax()]}"
        )

    def read(self, name: str, rows: slice | NDArray[np.intp] = slice(None)) -> Floats:
        """As `Weights`, those of the converted layers."""
        if not name.startswith("layers."):
            return self._rotated.weights.read(name, rows)
        _, index, own = name.split(".", 2)
        return self._unpacked(int(index))[own][rows]

    def _steps(self, number: int) -> dict[str, float]:
        """The loss as more and more of one block is the device's."""
        (index, block), device = self._blocks[number], self._model.graph
        rounded, linears = FloatModel(self._rotated.graph, self), device.graph.linears(block)
        before = self._run(rounded, self._begin(), range(number))
        residual, inputs = self._residual(number), dict[str, Floats]()

        def loss() -> float:
            flow = replace(before, hidden=residual.copy())
            rounded.block(index, block, flow, lambda name, _: inputs.get(name))
            return self._loss(flow.hidden, number + 1)

        losses = {"the rounding of its weights": loss()}
        inner = _INNER_STEPS.get(block.kind, "its activation")
        for step, is_first in (("the rounding of its input", True), (inner, False)):
            for name, linear in linears.items():
                if (linear.reads == RESIDUAL) == is_first:
                    label = Label(linear.joined_as or name, index)
                    values = self._input(label, linear.inputs.device_length)[
                        ..., linear.inputs.places
                    ]
                    if is_first and device.pre_norm_gains:
                        gain = self._model.read(f"layers.{index}.{block.kind}_norm.gain")
                        values /= from_bf16(gain.view(np.uint16))[: values.shape[-1]]
                    inputs[name] = values
            losses[step] = loss()
        return losses

    def _begin(self) -> Flow:
        return self._rotated.begin([[row.token for row in self._rows]])

    def _run(self, model: FloatModel, flow: Flow, numbers: range) -> Flow:
        for number in numbers:
            model.block(*self._blocks[number], flow)
        return flow

    def _loss(self, hidden: Floats, done: int) -> float:
        """If the float model goes on from there, after so many blocks."""
        states = {name: it.copy() for name, it in self._exact.states.items()}
        flow = replace(self._exact, hidden=hidden.copy(), states=states)
        self._run(self._rotated, flow, range(done, len(self._blocks)))
        return compare(self._wanted, self._rotated.logits(flow.hidden[0]))[0]

    def _residual(self, done: int) -> Floats:
        """The device's, after so many blocks. Each norm begins by reading it."""
        size, label = self._rotated.graph.hidden_size, Label("final norm")
        if done < len(self._blocks):
            label = Label(f"{self._blocks[done][1].kind} norm", self._blocks[done][0])

        def read(instruction: Any, row: int) -> Floats:
            first = instruction["src_reg"] + row * instruction["src_pitch"]
            return from_bf16(
                self._device.l2[first:][: ceil_div(size, LANES)].view(np.uint16).ravel()
            )[:size]

        return self._before(label, read)

    def _input(self, label: Label, length: int) -> Floats:
        """What a matrix is given."""
        l2, exponents = self._device.l2, self._device.exponents

        def read(instruction: Any, row: int) -> Floats:
            first = instruction["src_reg"] + row * instruction["src_pitch"]
            words = slice(first, first + ceil_div(length, GROUP))
            scale = from_bf16(l2[instruction["a_scale_reg"] + row].view(np.uint16)[:1])
            values = l2[words].view(np.int8).astype(np.float32)
            return (values * np.ldexp(scale, exponents[words])[:, None]).ravel()

        return self._before(label, read)

    def _before(self, label: Label, read: Callable[[Any, int], Floats]) -> Floats:
        """Run each batch up to the first instruction with a label that reads L2, and read too."""
        found, size = [], min(_BATCH_ROWS, self._runner.max_tokens(None))
        for start in range(0, len(self._rows), size):
            batch = Batch("gemm", self._rows[start : start + size])
            program, arguments = self._runner.compiled.prepare(batch)
            instruction = next(
                it
                for it in decode(program, arguments)
                if program.labels[it["instruction"]] == label and it["src_pitch"]
            )
            self._runner.write_input(batch.tokens)
            code = program.code[: int(instruction["instruction"]) * INSTRUCTION_BYTES]
            self._device.run(replace(program, code=code), arguments)
            found += [read(instruction, row) for row in range(len(batch.rows))]
        return np.array([found], np.float32)
