"""A layer's own embedding of the token, gated: `lookup_out(activation(lookup_gate(x)) · it)`."""

from dataclasses import dataclass
from typing import Any

from twinmac.models.blocks.block import Axis, Block, Floats, Linear, Scope
from twinmac.models.blocks.ffn import Activation, activate, known_activation


@dataclass(frozen=True)
class Lookup(Block):
    kind = "lookup"

    size: int
    activation: Activation

    @property
    def lookup_size(self) -> int:
        return self.size

    def linears(self, hidden: Axis) -> dict[str, Linear]:
        out = Linear(hidden, Axis(self.size), reads="inner", writes_residual=True)
        return {"lookup_gate": Linear(Axis(self.size), hidden), "lookup_out": out}

    def forward(self, scope: Scope, x: Floats) -> Floats:
        gates = activate(scope.linear("lookup_gate", x), self.activation)
        return scope.linear("lookup_out", gates * scope.look_up())

    def stored(self) -> dict[str, Any]:
        return {"size": self.size, "activation": self.activation}

    @classmethod
    def from_stored(cls, size: int, activation: Activation) -> Block:
        return cls(size, known_activation(activation))
