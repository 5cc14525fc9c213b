"""Running one batch of a pass: on a device, or in float on the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.batches import Batch
from twinmac.compiler.memory.ddr import STATE
from twinmac.compiler.model import CompiledModel
from twinmac.devices.device import Device, Launch
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.models.rows import Row
from twinmac.perf.usage import Usage
from twinmac.runtime.logits import LogitRows
from twinmac.spec.numbers import from_bf16
from twinmac.spec.program import Program, Report

_FLOAT_BATCH_TOKENS = 256


class Outcome(NamedTuple):
    logits: LogitRows
    trace: tuple[Program, Report] | None = None

    def add_to(self, usage: Usage, follows: bool = False) -> None:
        """The host's time counts if the pass `follows` straight on another."""
        if self.trace:
            usage.add(*self.trace, follows)
        else:
            usage.passes += 1


class Runner(ABC):
    """A pass has three steps, so that the host can work while a device does.

    By default nothing happens before `finish`. A pass that is never finished is given up.
    """

    vocab_size: int
    logit_bits: type = np.int16
    """The integers that hold its logits' bits."""

    @abstractmethod
    def max_tokens(self, position: int | None) -> int:
        """The most rows of a plain text from `position` on, or else of any rows."""

    def prepare(self, batch: Batch, trace: bool = False) -> Any:
        """A plan, which does not depend on the rows' tokens."""
        return batch

    def start(self, plan: Any, tokens: Sequence[int]) -> None:
        rows = [row._replace(token=token) for row, token in zip(plan.rows, tokens, strict=True)]
        self._batch: Batch = plan._replace(rows=rows)

    @abstractmethod
    def finish(self) -> Outcome:
        """The rows are now in their cache. Those that want logits have them."""

    def run(self, batch: Batch) -> Outcome:
        self.start(self.prepare(batch), batch.tokens)
        return self.finish()


class DeviceRunner(Runner):
    """The host's share: write the embedding rows, ring the doorbell, read some logits."""

    def __init__(self, model: ConvertedModel, compiled: CompiledModel, device: Device) -> None:
        self.compiled, self.device = compiled, device
        self._model, self._ddr = model, compiled.ddr
        self.vocab_size = compiled.graph.head.outputs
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

    def max_tokens(self, position: int | None) -> int:
        return self.compiled.max_tokens(position)

    def prepare(self, batch: Batch, trace: bool = False) -> tuple[Launch, LogitRows]:
        launch = self.device.prepare(*self.compiled.prepare(batch), trace)
        rows = batch.logit_rows
        return launch, LogitRows(partial(self._logit_row, rows), partial(self._logit_values, batch))

    def start(self, plan: tuple[Launch, LogitRows], tokens: Sequence[int]) -> None:
        self._plan = plan
        self.write_input(tokens)
        self.device.start(plan[0])

    def finish(self) -> Outcome:
        launch, logits = self._plan
        return Outcome(logits, (launch.program, self.device.wait()))

    def write_input(self, tokens: Sequence[int]) -> None:
        row_bytes, embedding = self._ddr.input_row_bytes, self._model.embedding
        rows = b"".join([embedding(token).ljust(row_bytes, b"\0") for token in tokens])
        self.device.write(*self._ddr.symbols["input"], np.frombuffer(rows, np.uint8))

    def read_logits(self, batch: Batch) -> NDArray[np.uint8]:
        rows, row_bytes = batch.logit_rows, self._ddr.logits_row_bytes
        size_bytes = (max(rows, default=-1) + 1) * row_bytes
        memory = self.device.view(*self._ddr.symbols["logits"], size_bytes)
        return memory.reshape(-1, row_bytes)[rows].ravel()

    def _logit_row(self, rows: list[int], index: int) -> NDArray[np.int16]:
        (segment, offset), row_bytes = self._ddr.symbols["logits"], self._ddr.logits_row_bytes
        return self.device.view(segment, offset + rows[index] * row_bytes, row_bytes).view(np.int16)

    def _logit_values(self, batch: Batch) -> Floats:
        rows = self.read_logits(batch).view(np.uint16).reshape(-1, self._ddr.logits_row_bytes // 2)
        return from_bf16(rows[:, : self.vocab_size])

    def read_state(self) -> dict[str, NDArray[np.uint8]]:
        """All that the blocks keep of earlier tokens, by symbol."""
        return {
            name: self.device.read(*self._ddr.symbols[name], size) for name, size in self._states
        }

    def write_state(self, state: dict[str, NDArray[np.uint8]]) -> None:
        for name, contents in state.items():
            self.device.write(*self._ddr.symbols[name], contents)


class FloatRunner(Runner):
    logit_bits = np.int32

    def __init__(self, model: FloatModel, slots: int) -> None:
        self._model, self.vocab_size = model, model.graph.vocab_size
        self._pool = model.new_cache(1, slots)

    def max_tokens(self, position: int | None) -> int:
        return _FLOAT_BATCH_TOKENS

    def finish(self) -> Outcome:
        batch, tokens = self._batch, self._batch.tokens
        hidden = [
            self._model.forward([tokens[it.start : it.stop]], self._pool, batch.rows[it.start])[0]
            for it in batch.stretches(Row.follows, len(tokens))
        ]
        logits = np.empty((0, self.vocab_size), np.float32)
        if wanted := batch.wanted:
            logits = self._model.logits(np.concatenate(hidden)[wanted])
        return Outcome(LogitRows.of(logits))
