"""The feed-forward network: `down(activation(gate(x)) · up(x))`, or `down(activation(up(x)))`."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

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

Activation = Literal["silu", "gelu"]
"""GELU in its tanh form."""


@dataclass(frozen=True)
class Ffn(Block):
    kind = "ffn"

    size: int
    activation: Activation = "silu"
    gated: bool = True

    @property
    def _widening(self) -> tuple[str, ...]:
        return ("up", "gate") if self.gated else ("up",)

    def linears(self, hidden: Axis) -> dict[str, Linear]:
        down = Linear(hidden, Axis(self.size), reads="inner", writes_residual=True)
        return dict.fromkeys(self._widening, Linear(Axis(self.size), hidden)) | {"down": down}

    def freedoms(self) -> tuple[Freedom, ...]:
        return *[Scalable("up", "down")] * self.gated, Sortable(self._widening, "down")

    def forward(self, scope: Scope, x: Floats) -> Floats:
        inner = activate(scope.linear(self._widening[-1], x), self.activation)
        if self.gated:
            inner *= scope.linear("up", x)
        return scope.linear("down", inner)

    def stored(self) -> dict[str, Any]:
        return {"size": self.size, "activation": self.activation, "gated": self.gated}

    @classmethod
    def from_stored(cls, size: int, activation: Activation, gated: bool) -> Block:
        return cls(size, known_activation(activation), gated)


def known_activation(name: Activation) -> Activation:
    if name not in get_args(Activation):
        raise KeyError(name)
    return name


def activate(x: Floats, kind: Activation) -> Floats:
    """SiLU and GELU are both `x · (1 + tanh(inner)) / 2`."""
    half = 0.5 * x
    gate = np.tanh(half if kind == "silu" else math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
    gate += 1
    gate *= half
    return gate
