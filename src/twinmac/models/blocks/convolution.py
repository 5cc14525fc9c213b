"""A gated short convolution: each channel mixes its last few tokens.

u = conv_b(x) · conv_x(x);  conv_out(conv_c(x) · Σ taps[j] · u[t − last + j])

Its state is `u` of every token, like a KV cache, so that any beginning of a text can be used again
and a rejected guess spoils nothing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from twinmac.models.blocks.block import (
    Axis,
    Block,
    Floats,
    Freedom,
    Linear,
    Scalable,
    Scope,
    Sortable,
)

MAX_TAPS = 8
"""The places of a batch's earlier tokens must fit the argument registers."""
MAX_SIZE = 16_384


@dataclass(frozen=True)
class Convolution(Block):
    kind = "conv"

    size: int
    taps: int
    tap_bias: bool = False

    @property
    def history(self) -> int:
        return self.taps - 1

    def linears(self, hidden: Axis) -> dict[str, Linear]:
        channels = Axis(self.size, 1)
        joined = Linear(channels, hidden, joined_as="conv_in")
        out = Linear(hidden, channels, reads="inner", writes_residual=True)
        return {
            "conv_b": joined,
            "conv_x": joined,
            "conv_c": Linear(channels, hidden),
            "conv_out": out,
        }

    def vectors(self) -> dict[str, Axis]:
        bias = {"taps.bias": Axis(self.size)} if self.tap_bias else {}
        return {"taps.gain": Axis(self.size, self.taps)} | bias

    def state_shape(self, slots: int) -> tuple[int, ...]:
        return slots, self.size

    def least_state_bytes(self, visible: int) -> int:
        return min(self.history, visible - 1) * 2 * self.size

    def freedoms(self) -> tuple[Freedom, ...]:
        writers = "conv_b", "conv_x", "conv_c", "taps"
        return Scalable("conv_c", "conv_out"), Sortable(writers, "conv_out")

    def forward(self, scope: Scope, x: Floats) -> Floats:
        first, (batch, tokens, _) = scope.first, x.shape
        inputs = np.zeros((batch, self.history + tokens, self.size), np.float32)
        inputs[:, self.history :] = scope.linear("conv_b", x) * scope.linear("conv_x", x)
        if scope.state is not None:
            earlier = first.earlier_places(self.history)[::-1]
            inputs[:, self.history - len(earlier) : self.history] = scope.state[:, earlier]
            new = [first.place(first.slot + it) for it in range(tokens)]
            scope.state[:, new] = inputs[:, self.history :]
        mixed = scope.read("taps.bias") if self.tap_bias else 0
        for index, tap in enumerate(scope.read("taps.gain").reshape(self.taps, -1)):
            mixed = mixed + tap * inputs[:, index : index + tokens]
        return scope.linear("conv_out", scope.linear("conv_c", x) * mixed)

    def stored(self) -> dict[str, Any]:
        return {"size": self.size, "taps": self.taps, "tap_bias": self.tap_bias}

    @classmethod
    def from_stored(cls, size: int, taps: int, tap_bias: bool) -> Block:
        return cls(size, taps, tap_bias)
