"""One pass of a model over a batch of tokens: on a device, or in float on the host."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from twinmac.compiler.assembler import Routine
from twinmac.compiler.cycles import predict
from twinmac.compiler.lower import Logits
from twinmac.compiler.model import MAX_CONTEXT, CompiledModel, Engine
from twinmac.devices.device import Device
from twinmac.errors import TwinmacError, require_count, require_range
from twinmac.models.converted import ConvertedModel
from twinmac.models.graph import Graph
from twinmac.models.reference import FloatModel
from twinmac.runtime import defaults
from twinmac.runtime.usage import Usage
from twinmac.spec.layout import ceil_div
from twinmac.spec.numbers import from_bf16
from twinmac.spec.program import Report

Floats = NDArray[np.float32]

_FLOAT_BATCH_TOKENS = 256


class Batch(NamedTuple):
    engine: Engine
    tokens: int
    position: int
    logits: Logits

    @property
    def logit_rows(self) -> int:
        return {"none": 0, "last": 1, "all": self.tokens}[self.logits]


def plan_batches(
    max_tokens: Callable[[int], int],
    positions: range,
    logits: Logits,
    engine: Engine | None = None,
) -> Iterator[Batch]:
    """Cut `positions` into batches. Unless `engine` is given, a token by itself takes GEMV."""
    position = positions.start
    while position < positions.stop:
        most, left = 1 if engine == "gemv" else max_tokens(position), positions.stop - position
        # A short last batch would wait for its weights, so it shares with the one before.
        tokens = ceil_div(left, 2) if most < left < 1.5 * most else min(most, left)
        wanted = logits == "all" or position + tokens == positions.stop
        natural = "gemv" if tokens == 1 else "gemm"
        yield Batch(engine or natural, tokens, position, logits if wanted else "none")
        position += tokens


def predict_pass(compiled: CompiledModel, batch: Batch) -> tuple[Routine, Report]:
    """What the cycle model says of a batch."""
    routine = compiled.program(*batch)
    arguments = routine.arguments(batch.position, batch.tokens)
    return routine, predict(routine.program, arguments, compiled.hardware)


def choose_context(graph: Graph, context: int | None) -> int:
    limit = min(graph.max_positions, MAX_CONTEXT)
    if context is None:
        return min(defaults.CONTEXT, limit)
    require_range("context", context, 1, limit)
    return int(context)


def check_lengths(prompt_tokens: int, new_tokens: int, context: int) -> None:
    require_count("prompt-tokens", prompt_tokens)
    require_count("new-tokens", new_tokens)
    if prompt_tokens + new_tokens > context:
        raise TwinmacError(
            f"{prompt_tokens:,} + {new_tokens:,} tokens do not fit the context of {context:,}: "
            "use fewer, or raise the context"
        )


class Decoder(Protocol):
    def max_tokens(self, position: int) -> int:
        """The largest batch that can start at `position`."""
        ...

    def run(self, batch: Batch, tokens: Sequence[int], usage: Usage) -> Floats:
        """Put `tokens` in the KV cache at `batch.position`. Returns `batch.logit_rows` rows."""
        ...


class DeviceDecoder:
    """The host's share: write the embedding rows, ring the doorbell, read the logits."""

    def __init__(self, model: ConvertedModel, compiled: CompiledModel, device: Device) -> None:
        self.compiled = compiled
        self.device = device
        self._embed = np.asarray(model.embed)
        try:
            for segment in compiled.segments:
                contents = segment.contents(model.image)
                if contents is None:
                    device.allocate(segment.number, segment.size_bytes)
                else:
                    device.attach(segment.number, contents)
        except TwinmacError as error:
            total_mb = sum(segment.size_bytes for segment in compiled.segments) / 1e6
            raise TwinmacError(f"the model needs {total_mb:,.0f} MB in all, and {error}") from None

    def max_tokens(self, position: int) -> int:
        return self.compiled.max_tokens(position)

    def run(self, batch: Batch, tokens: Sequence[int], usage: Usage) -> Floats:
        routine = self.compiled.program(*batch)
        self.write_input(tokens)
        arguments = routine.arguments(batch.position, batch.tokens)
        usage.add(routine, self.device.run(routine.program, arguments, trace=usage.trace))
        rows = (
            self.read_logits(batch).view(np.uint16).reshape(-1, self.compiled.logits.row_bytes // 2)
        )
        return from_bf16(rows[:, : len(self._embed)])

    def write_input(self, tokens: Sequence[int]) -> None:
        rows = np.zeros((len(tokens), self.compiled.input.row_bytes // 2), np.uint16)
        rows[:, : self._embed.shape[1]] = self._embed[list(tokens)]
        self.device.write(*self.compiled.input.address, rows)

    def read_logits(self, batch: Batch) -> NDArray[np.uint8]:
        logits = self.compiled.logits
        return self.device.read(*logits.address, batch.logit_rows * logits.row_bytes)

    def read_kv_cache(self) -> list[NDArray[np.uint8]]:
        """Each layer's bytes."""
        return [self.device.read(*at.address, at.size_bytes) for at in self.compiled.kv_cache]

    def write_kv_cache(self, layers: Sequence[NDArray[np.uint8]]) -> None:
        for at, contents in zip(self.compiled.kv_cache, layers, strict=True):
            self.device.write(*at.address, contents)


class FloatDecoder:
    def __init__(self, model: FloatModel, context: int) -> None:
        self._model = model
        self._cache = model.new_cache(1, context)

    def max_tokens(self, position: int) -> int:
        return _FLOAT_BATCH_TOKENS

    def run(self, batch: Batch, tokens: Sequence[int], usage: Usage) -> Floats:
        usage.passes += 1
        self._cache.length = batch.position
        hidden = self._model.forward([tokens], self._cache)[0]
        if not batch.logit_rows:
            return np.empty((0, self._model.graph.vocab_size), np.float32)
        return self._model.logits(hidden[-batch.logit_rows :])
