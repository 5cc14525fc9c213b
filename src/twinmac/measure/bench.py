"""Measured rates: prefill and plain decode, speculation apart from them, and one large product."""

import gc
from contextlib import closing
from typing import Any

import numpy as np

from twinmac.compiler.matmul import CompiledMatmul
from twinmac.devices.backends import open_device
from twinmac.host.progress import progress
from twinmac.perf.usage import Usage
from twinmac.runtime.context import check_lengths
from twinmac.runtime.generation import Generation
from twinmac.runtime.guessing import CheckingCost
from twinmac.runtime.matmul import run_product
from twinmac.runtime.model import Model
from twinmac.runtime.sampling import Sampler
from twinmac.spec.config import Hardware
from twinmac.spec.isa import Output

MATMUL_SHAPE = (512, 2048, 2048)

SPECULATION_PROMPTS = {
    "editing": (
        "Correct the spelling in this text:\n\n"
        "The ferry leaves the harbor at seven every morning and reaches the iland an hour later. "
        "Most of its passengers are teachers, nurses and builders who work there during the week. "
        "In winter the crossing is often cancelled becuase of high winds, and then the school "
        "stays closed until the weather improves and the boat can sail again."
    ),
    "open": "Why do leaves change colour in autumn?",
}


class _Rehearsal(Generation):
    """Decodes a token a pass to the end, and in each pass checks `guesses` that prove wrong."""

    def __init__(self, model: Model, prompt: list[int], passes: int, guesses: int) -> None:
        super().__init__(model.session, model.text, prompt, Sampler(), passes + 1, None)
        self._stop_ids, self._most_tokens = frozenset(), passes + 1
        self._expected_rows = 1 + guesses
        self.prefill.trace = self.decode.trace = True

    def start_from(self, other: "_Rehearsal") -> None:
        """Take over the first token, whose state has been copied to this one's device."""
        self.prefill, self.token_ids = other.prefill, other.token_ids[:1]
        self._session.cached = list(self.prompt_ids)
        self._under_way = self.token_ids + self._guess()
        position = len(self.prompt_ids)
        self._session.start(self._prepare(position), position, self._under_way)

    def step(self) -> None:
        self.decode.trace = not self.token_ids
        self._step()

    def _guess(self) -> list[int]:
        return [0] * (self._expected_rows - 1)

    def _confirms(self, token: int, guess: int | None) -> bool:
        return False


def measure_phases(
    model: Model, prompt_tokens: int, new_tokens: int, decode_only: bool = False, guesses: int = 0
) -> tuple[Usage, Usage]:
    """A prompt, and then one pass a token. Cycles do not depend on which tokens they are.

    The prompt and the first new token are traced. With `decode_only` the emulator reads the prompt
    and the device starts from the KV cache that it leaves.
    """
    check_lengths(prompt_tokens, new_tokens, model.context, guesses)
    vocab_size = model.source.graph.vocab_size
    prompt = np.random.default_rng(0).integers(vocab_size, size=prompt_tokens).tolist()
    if model.backend != "rtl":  # So that the wall times leave out compiling and paging in.
        _Rehearsal(model, prompt, 1, guesses).finish()
    model.session.cached = []
    gc.collect()  # Or the traces may set off a full collection while the clock runs.

    answer = _Rehearsal(model, prompt, new_tokens, guesses)
    if decode_only:
        with model.emulated() as emulated:
            (reader := _Rehearsal(emulated, prompt, 0, 0)).step()
            model.device_runner.write_state(emulated.device_runner.read_state())
        answer.start_from(reader)
    else:
        answer.step()
    with progress("Measuring", new_tokens) as advance:
        for _ in range(new_tokens):
            answer.step()
            advance(1)
    return answer.prefill, answer.decode


def compare_speculation(model: Model, prompt: str, new_tokens: int) -> dict[str, Any]:
    """One answer without guesses and with them, guessing wherever it saves the device cycles."""
    prompt_ids = model.encode(prompt)[-max(model.context // 2, 1) :]
    plain, guessed = (
        Generation(model.session, model.text, prompt_ids, Sampler(), new_tokens, cost).finish()
        for cost in (None, CheckingCost(model.compiled))
    )
    clock_mhz = model.hardware.clocks.core_mhz
    return {
        "plain": plain.decode.figures(clock_mhz),
        "speculative": guessed.decode.figures(clock_mhz),
        "speedup": plain.decode.cycles / guessed.decode.cycles if guessed.decode.cycles else 1.0,
        "same_tokens": plain.token_ids == guessed.token_ids,
    }


def measure_matmul(backend: str, hardware: Hardware) -> dict[str, Any]:
    """From INT8 activations in DDR to BF16 results in DDR, on the array."""
    rows, depth, channels = MATMUL_SHAPE
    random = np.random.default_rng(0)
    a = random.integers(-128, 128, (rows, depth), np.int8)
    w = random.integers(-8, 8, (depth, channels), np.int8)
    compiled = CompiledMatmul(rows, depth, channels, "gemm", hardware, Output.BF16)
    with closing(open_device(backend, hardware)) as device:
        product = run_product(device, compiled, a, w)
    macs_per_clock = rows * depth * channels / product.cycles
    return {
        "shape": list(MATMUL_SHAPE),
        "cycles": product.cycles,
        "ddr_bytes": product.ddr_bytes,
        "macs_per_clock": macs_per_clock,
        "share": macs_per_clock / hardware.gemm.macs_per_clock,
    }
