"""Running one batch of a pass: on a device, or in float on the host."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.batches import Batch
from twinmac.compiler.memory.ddr import STATE
from twinmac.compiler.model import CompiledModel
from twinmac.devices.device import Device
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.perf.usage import Usage
from twinmac.spec.numbers import from_bf16

_FLOAT_BATCH_TOKENS = 256


class Runner(Protocol):
    def max_tokens(self, position: int) -> int:
        """The largest batch that can start at `position`."""
        ...

    def run(self, batch: Batch, usage: Usage) -> Floats:
        """Put the rows in their cache. Returns the logits of those that want them."""
        ...


class DeviceRunner:
    """The host's share: write the embedding rows, ring the doorbell, read the logits."""

    def __init__(self, model: ConvertedModel, compiled: CompiledModel, device: Device) -> None:
        self.compiled, self.device = compiled, device
        self._model, self._ddr = model, compiled.ddr
        self._states = [
            it
            for segment in self._ddr.segments
            if segment.name == STATE
            for it in segment.symbols.items()
        ]
        for segment, contents in self._ddr.contents(model):
            try:
                if contents is None:
                    device.allocate(segment.number, segment.size_bytes)
                else:
                    device.attach(segment.number, contents)
            except TwinmacError as error:
                total_mb = sum(segment.size_bytes for segment in self._ddr.segments) / 1e6
                raise TwinmacError(
                    f"the model needs {total_mb:,.0f} MB in all, and {error}"
                ) from None

    def max_tokens(self, position: int) -> int:
        return self.compiled.max_tokens(position)

    def run(self, batch: Batch, usage: Usage) -> Floats:
        program, arguments = self.compiled.prepare(batch)
        self.write_input(batch)
        usage.add(program, self.device.run(program, arguments, trace=usage.trace))
        rows = self.read_logits(batch).view(np.uint16).reshape(-1, self._ddr.logits_row_bytes // 2)
        return from_bf16(rows[:, : self.compiled.graph.head.outputs])

    def write_input(self, batch: Batch) -> None:
        embeddings = self._model.embeddings([row.token for row in batch.rows])
        rows = np.zeros((len(embeddings), self._ddr.input_row_bytes // 2), np.uint16)
        rows[:, : embeddings.shape[1]] = embeddings
        self.device.write(*self._ddr.symbols["input"], rows)

    def read_logits(self, batch: Batch) -> NDArray[np.uint8]:
        size_bytes = batch.logit_rows * self._ddr.logits_row_bytes
        return self.device.read(*self._ddr.symbols["logits"], size_bytes)

    def read_state(self) -> dict[str, NDArray[np.uint8]]:
        """All that the blocks keep of earlier tokens, by symbol."""
        return {
            name: self.device.read(*self._ddr.symbols[name], size) for name, size in self._states
        }

    def write_state(self, state: dict[str, NDArray[np.uint8]]) -> None:
        for name, contents in state.items():
            self.device.write(*self._ddr.symbols[name], contents)


class FloatRunner:
    def __init__(self, model: FloatModel, context: int, sequences: int = 1) -> None:
        self._model = model
        self._caches = [model.new_cache(1, context) for _ in range(sequences)]

    def max_tokens(self, position: int) -> int:
        return _FLOAT_BATCH_TOKENS

    def run(self, batch: Batch, usage: Usage) -> Floats:
        usage.passes += 1
        first, tokens = batch.rows[0], [row.token for row in batch.rows]
        hidden = self._model.forward([tokens], self._caches[first.sequence], first)[0]
        if not batch.logit_rows:
            return np.empty((0, self._model.graph.vocab_size), np.float32)
        return self._model.logits(hidden[-batch.logit_rows :])
