"""Matmuls for the testbenches, with the results that `spec.interpreter` defines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.export.bundles.testbench import Transfer, pack, split, with_last
from twinmac.rtl.standalone.matmul_jobs import job_layout
from twinmac.spec.interpreter import requantise, rescale, value
from twinmac.spec.isa import MatmulFlags, Output
from twinmac.spec.layout import BLOCK, GROUP
from twinmac.spec.numbers import MAX_GROUP_EXPONENT, to_bf16
from twinmac.spec.weights import INT4

REQUANT = {"requant_shift": 6, "requant_s": 2867, "requant_r": 700_001}
"""These spread the results of `Matmul.random` over INT8."""


def _by_block(values: NDArray[Any], lanes: int) -> NDArray[Any]:
    """`[rows, channels]` in the order of the streams: `[beats, lanes]`."""
    return values.reshape(len(values), -1, BLOCK).transpose(1, 0, 2).reshape(-1, lanes)


@dataclass(frozen=True)
class Matmul:
    """Whole groups and whole blocks."""

    activations: NDArray[np.int8]
    """`[rows, groups, GROUP]`"""
    exponents: NDArray[np.int8]
    """`[rows, groups]`"""
    weights: NDArray[np.int8]
    """`[channels, groups, GROUP]`"""
    sub_scales: NDArray[np.int8]
    """`[channels, groups]`"""
    channel_scales: NDArray[np.uint16]
    biases: NDArray[np.uint16]
    token_scales: NDArray[np.uint16]
    cores: int = 0
    head_parallel: bool = False
    flags: int = 0
    output: Output = Output.RAW
    requant_shift: int = 0
    requant_s: int = 0
    requant_r: int = 0

    @classmethod
    def random(cls, seed: int, rows: int, blocks: int, groups: int, **settings: Any) -> "Matmul":
        """With both scales applied, results lie mostly within ±8."""
        rng, channels = np.random.default_rng(seed), blocks * BLOCK
        return cls(
            rng.integers(-128, 128, (rows, groups, GROUP), np.int8),
            rng.integers(0, MAX_GROUP_EXPONENT + 1, (rows, groups), np.int8),
            rng.integers(-8, 8, (channels, groups, GROUP), np.int8),
            rng.integers(-128, 128, (channels, groups), np.int8),
            to_bf16(rng.normal(0, 2**-12, channels)),
            to_bf16(rng.normal(0, 1, channels)),
            to_bf16(rng.normal(0, 2**-10, rows)),
            **settings,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """Rows, blocks and groups."""
        return len(self.activations), len(self.weights) // BLOCK, self.weights.shape[1]

    def tiles(self) -> bytes:
        return INT4.pack(self.weights.reshape(len(self.weights), -1), self.sub_scales).tobytes()

    def sums(self) -> NDArray[np.int64]:
        """`[rows, channels]`, like the two below."""
        dots = np.einsum("mgk,ngk->mng", self.activations, self.weights, dtype=np.int64)
        return ((dots * self.sub_scales) << self.exponents[:, None]).sum(axis=2)

    def scaled(self) -> NDArray[np.uint16]:
        """The BF16 results."""
        s = value(self.channel_scales) if self.flags & MatmulFlags.w_scale else 1
        t = value(self.token_scales)[:, None] if self.flags & MatmulFlags.a_scale else 1
        bias = value(self.biases) if self.flags & MatmulFlags.bias else 0
        return to_bf16(rescale(self.sums(), s, t) + bias)

    def results(self) -> NDArray[Any]:
        """In the format of `output`."""
        if self.output != Output.INT8:
            return self.sums() if self.output == Output.RAW else self.scaled()
        return requantise(value(self.scaled()), self.requant_shift, self.requant_s, self.requant_r)

    def job(self, post_process: bool) -> int:
        fields = vars(self) | dict(zip(("rows", "blocks", "tiles"), self.shape, strict=True))
        layout = job_layout(post_process)
        return pack([fields[name] for name, _ in layout], [field.width for _, field in layout])

    def sum_words(self, lanes: int) -> list[int]:
        return split(_by_block(self.sums(), lanes).tobytes(), 8 * lanes)

    def post_process_transfers(self, lanes: int) -> Iterator[Transfer]:
        """What the post-process takes beside the sums, and what it gives."""
        tables = np.broadcast_arrays(self.channel_scales, self.biases, self.token_scales[:, None])
        scales, biases, tokens = (_by_block(table, lanes) for table in tables)
        for beat in np.hstack([scales, biases, tokens[:, :1]]):
            yield "constants", (int.from_bytes(beat.tobytes(), "little"),)
        words = split(_by_block(self.results(), lanes).tobytes(), 2 * lanes)
        yield from with_last("results", [(word,) for word in words])
        if self.flags & MatmulFlags.findemax:
            for largest in (_by_block(self.scaled(), lanes) & 0x7FFF).max(axis=1):
                yield "largest", (largest,)
