"""Running one batch of a pass: on a device, or in float on the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.batches import ANYWHERE, Batch
from twinmac.compiler.memory.ddr import STATE
from twinmac.compiler.model import CompiledModel
from twinmac.devices.device import Device, Launch
from twinmac.errors import TwinmacError
from twinmac.models.blocks.block import Floats
from twinmac.models.converted import ConvertedModel
from twinmac.models.reference import FloatModel
from twinmac.models.rows import Row
from twinmac.models.settings import MAX_SIZE
from twinmac.perf.timeline import Run
from twinmac.perf.usage import Usage
from twinmac.runtime.logits import LogitRows, lay_out
from twinmac.runtime.pool import Copy, Pool
from twinmac.runtime.prices import PriceList
from twinmac.spec.layout import PAGE_SLOTS
from twinmac.spec.numbers import from_bf16

_FLOAT_BATCH_TOKENS = 256
_NO_LOGITS = np.zeros((0, 0), np.int16)


class Outcome(NamedTuple):
    logits: LogitRows
    run: Run | None = None

    def add_to(self, usage: Usage, follows: bool = False) -> None:
        """The host's time counts if the pass `follows` straight on another."""
        if self.run:
            usage.add(self.run, follows)
        else:
            usage.passes += 1


class Runner(ABC):
    """A pass has three steps, so that the host can work while a device does.

    By default nothing happens before `finish`. A pass that is never finished is given up.
    """

    vocab_size: int
    pages: int
    """Of its pool."""
    long_from: int = MAX_SIZE
    logit_bits: type = np.int16
    """The integers that hold its logits' bits."""

    def new_pool(self) -> Pool:
        return Pool(self.pages, self.long_from)

    @abstractmethod
    def max_tokens(self, position: int | None) -> int:
        """The most rows of a plain text from `position` on, or else of any rows."""

    def prompt_rows(self, position: int) -> int:
        """The most rows of prompts, up to that position, in a pass that others are waiting for."""
        return self.max_tokens(ANYWHERE)

    def prepare_copies(self) -> None:  # noqa: B027
        """Do now what the first would otherwise take."""

    def copy_pages(self, copies: list[Copy]) -> list[Outcome]:
        """Make some copies, and clear their list. Returns any runs that this took."""
        runs = [self.copy_page(*it) for it in copies]
        copies.clear()
        return list(filter(None, runs))

    @abstractmethod
    def copy_page(self, source: int, target: int) -> Outcome | None: ...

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


class _Plan(NamedTuple):
    launch: Launch
    logit_rows: list[int]


class DeviceRunner(Runner):
    """The host's share: write the embedding rows, ring the doorbell, read some logits."""

    def __init__(self, model: ConvertedModel, compiled: CompiledModel, device: Device) -> None:
        self.compiled, self.device = compiled, device
        self._model, self._ddr = model, compiled.ddr
        self.vocab_size, self.pages = compiled.graph.head.outputs, compiled.ddr.pages
        self.prices, self.long_from = PriceList(compiled), compiled.graph.graph.long_from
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

    def prompt_rows(self, position: int) -> int:
        return self.prices.prompt_rows(position)

    def prepare_copies(self) -> None:
        self.device.prepare(*self.compiled.page_copy(0, 0), False)

    def copy_page(self, source: int, target: int) -> Outcome:
        program, arguments = self.compiled.page_copy(source, target)
        report = self.device.run(program, arguments)
        return Outcome(LogitRows(_NO_LOGITS, NotImplemented), Run(program, arguments, report))

    def prepare(self, batch: Batch, trace: bool = False) -> _Plan:
        launch = self.device.prepare(*self.compiled.prepare(batch), trace)
        return _Plan(launch, batch.logit_rows)

    def start(self, plan: _Plan, tokens: Sequence[int]) -> None:
        self._plan = plan
        self.write_input(tokens)
        self.device.start(plan.launch)

    def finish(self) -> Outcome:
        launch, rows = self._plan
        report, bits = self.device.wait(), self._logit_bits(rows)
        run = Run(launch.program, launch.registers, report)
        return Outcome(LogitRows(bits, partial(self._logit_values, bits, rows)), run)

    def write_input(self, tokens: Sequence[int]) -> None:
        row_bytes, embedding = self._ddr.input_row_bytes, self._model.embedding
        rows = b"".join([embedding(token).ljust(row_bytes, b"\0") for token in tokens])
        self.device.write(*self._ddr.symbols["input"], np.frombuffer(rows, np.uint8))

    def read_logits(self, batch: Batch) -> NDArray[np.uint8]:
        return self._logit_bits(batch.logit_rows)[batch.logit_rows].view(np.uint8).ravel()

    def _logit_bits(self, rows: list[int]) -> NDArray[np.int16]:
        """Up to the last of some rows."""
        count, row_bytes = rows[-1] + 1 if rows else 0, self._ddr.logits_row_bytes
        memory = self.device.view(*self._ddr.symbols["logits"], count * row_bytes)
        return np.ndarray((count, row_bytes // 2), np.int16, memory)

    def _logit_values(self, bits: NDArray[np.int16], rows: list[int]) -> Floats:
        return from_bf16(bits[rows, : self.vocab_size].view(np.uint16))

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

    def __init__(self, model: FloatModel, pages: int) -> None:
        self._model, self.vocab_size, self.pages = model, model.graph.vocab_size, pages
        self._pool, self.long_from = model.new_cache(1, pages * PAGE_SLOTS), model.graph.long_from

    def copy_page(self, source: int, target: int) -> None:
        old, new = (slice(it * PAGE_SLOTS, (it + 1) * PAGE_SLOTS) for it in (source, target))
        for state in self._pool.states.values():
            state[..., new, :] = state[..., old, :]

    def max_tokens(self, position: int | None) -> int:
        return _FLOAT_BATCH_TOKENS

    def finish(self) -> Outcome:
        batch, tokens = self._batch, self._batch.tokens
        hidden = [
            self._model.forward([tokens[it.start : it.stop]], self._pool, batch.rows[it.start])[0]
            for it in batch.stretches(Row.follows, len(tokens))
        ]
        logits, rows = np.empty((0, self.vocab_size), np.float32), batch.logit_rows
        if rows:
            kept = np.concatenate(hidden)[batch.first_logit_row :][: rows[-1] + 1]
            logits = self._model.logits(kept)
        return Outcome(LogitRows(lay_out(logits), lambda: logits[rows]))
