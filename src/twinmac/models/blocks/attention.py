"""Causal attention with grouped queries.

q, k, v = q(x), k(x), v(x);  q, k = rope(q_norm(q)), rope(k_norm(k))     by head
o(softmax(score_scale · q·kᵀ, causal and windowed) · v)
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmac.models.blocks.block import (
    Axis,
    Block,
    Floats,
    Freedom,
    Linear,
    Multiplied,
    Rotatable,
    Scope,
)
from twinmac.models.rows import IN_ORDER, Row
from twinmac.spec.layout import BLOCK, GROUP, LANES

_QUERY_BLOCK = 128
_OPTIONS = ("joint_norm", "v_norm", "score_cap", "gated", "packed")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians a position for each pair, with any scaling applied. Other channels stay still."""
    amplitude: float = 1.0
    long: tuple[int, tuple[float, ...]] | None = None
    """LongRoPE: all of a text of more than so many tokens takes these frequencies instead."""
    growth: tuple[float, int] | None = None
    """`β` and `n`: a query grows by `1 + β · ln(1 + position // n)`."""

    @property
    def for_keys(self) -> "Rope":
        return replace(self, growth=None)

    def turns(self, positions: NDArray[np.integer], is_long: bool) -> NDArray[np.complexfloating]:
        """What multiplies each pair, taken as a complex number, at each position."""
        angles = np.outer(positions, self.long[1] if self.long and is_long else self.frequencies)
        beta, period = self.growth or (0, 1)
        sizes = self.amplitude * (1 + beta * np.log1p(positions[:, None] // period))
        return sizes * (np.cos(angles) + 1j * np.sin(angles))


@dataclass(frozen=True)
class Attention(Block):
    kind = "attn"

    heads: int
    kv_heads: int
    head_size: int
    score_scale: float
    rope: Rope | None = None
    window: int | None = None
    """How many positions a token sees, itself included."""
    qk_norm: bool = False
    joint_norm: bool = False
    """That norm takes all heads together, and has gains for each."""
    v_norm: bool = False
    """By head, without a gain."""
    score_cap: float | None = None
    """Scores become `cap · tanh(score / cap)`."""
    gated: bool = False
    """Each head's result is multiplied by the sigmoid of its output of `g`."""
    packed: bool = False
    """Its matrices pad a head to a multiple of 32, not of 64."""

    def _heads(self, count: int, turned: bool = False, unit: int = BLOCK) -> Axis:
        pairs = len(self.rope.frequencies) if self.rope and turned else 0
        return Axis(self.head_size, count, pairs, unit)

    def linears(self, hidden: Axis) -> dict[str, Linear]:
        unit, linears = GROUP if self.packed else BLOCK, {}
        if self.state_layer is None:
            for name in "kv":
                outputs = self._heads(self.kv_heads, name == "k", unit)
                linears[name] = Linear(outputs, hidden, joined_as="kv")
        if self.gated:  # A word of L2 for each head makes them row scalars.
            linears["g"] = Linear(Axis(1, self.heads, unit=LANES), hidden)
        return linears | {
            "q": Linear(self._heads(self.heads, True, unit), hidden),
            "o": Linear(hidden, self._heads(self.heads, unit=unit), "mixed", writes_residual=True),
        }

    def vectors(self) -> dict[str, Axis]:
        heads = {"q": self.heads} | ({"k": self.kv_heads} if self.state_layer is None else {})
        return {
            f"{name}_norm.gain": self._heads(count if self.joint_norm else 1, turned=True)
            for name, count in heads.items()
            if self.qk_norm
        }

    @property
    def long_from(self) -> int | None:
        return self.rope.long[0] if self.rope and self.rope.long else None

    def state_shape(self, slots: int) -> tuple[int, ...]:
        return 2, self.kv_heads, slots, self.head_size

    def least_state_bytes(self, visible: int) -> int:
        """An INT8 key and value for each head, each with a BF16 scale."""
        return min(self.window or visible, visible) * 2 * self.kv_heads * (self.head_size + 2)

    def state_macs(self, visible: int) -> int:
        return min(self.window or visible, visible) * 2 * self.heads * self.head_size

    def freedoms(self) -> tuple[Freedom, ...]:
        return Rotatable("v", "o"), Multiplied("q", "k", self.qk_norm, shifts=not self.score_cap)

    def forward(self, scope: Scope, x: Floats) -> Floats:
        batch, tokens, _ = x.shape
        by_head = batch, tokens, -1, self.head_size

        def turned(name: str, rope: Rope | None) -> Floats:
            y = scope.linear(name, x)
            if self.qk_norm:
                y = scope.norm(f"{name}_norm", y if self.joint_norm else y.reshape(by_head))
            return apply_rope(y.reshape(by_head), rope, scope.first) if rope else y.reshape(by_head)

        q, (new, seen) = turned("q", self.rope), _places(scope.first, tokens)
        kept: Any = None
        if self.state_layer is None:
            k, v = turned("k", self.rope and self.rope.for_keys), scope.linear("v", x)
            v = scope.norm(None, v.reshape(by_head)) if self.v_norm else v.reshape(by_head)
            kept = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if scope.state is not None:
            keys, values = scope.state.swapaxes(0, 1)
            if kept:
                keys[:, :, new], values[:, :, new] = kept
            kept = [np.asarray(it[:, :, seen], np.float32) for it in (keys, values)]
        mixed = attention(q, kept[0], kept[1], self.score_scale, self.window, self.score_cap)
        if self.gated:
            gates = (1 + np.tanh(scope.linear("g", x) / 2)) / 2
            mixed *= gates.repeat(self.head_size, axis=-1)
        return scope.linear("o", mixed)

    def stored(self) -> dict[str, Any]:
        rope = self.rope and [self.rope.frequencies, self.rope.amplitude]
        shape = [self.heads, self.kv_heads, self.head_size]
        keys = {"shape": shape, "scale": self.score_scale, "rope": rope, "window": self.window}
        options = {name: getattr(self, name) for name in _OPTIONS}
        if self.rope:
            options |= {"long_rope": self.rope.long, "query_growth": self.rope.growth}
        return keys | {"qk_norm": self.qk_norm} | {key: it for key, it in options.items() if it}

    @classmethod
    def from_stored(
        cls,
        shape: Any,
        scale: float,
        rope: Any,
        long_rope: Any = None,
        query_growth: Any = None,
        **options: Any,
    ) -> Block:
        heads, kv_heads, size = shape
        long = long_rope and (long_rope[0], tuple(long_rope[1]))
        rope = rope and Rope(tuple(rope[0]), rope[1], long, query_growth and (*query_growth,))
        return cls(heads, kv_heads, size, scale, rope, **options)


def _places(first: Row, tokens: int) -> tuple[Any, Any]:
    """In the pool: those of some rows that follow one another, and all that the last one sees."""
    end = first.slot + tokens
    if first.pages is IN_ORDER and not first.hidden:
        return slice(first.slot, end), slice(end)
    new = [first.place(slot) for slot in range(first.slot, end)]
    return new, [*reversed(first.earlier_places(first.slot)), *new]


def apply_rope(x: Floats, rope: Rope, first: Row) -> Floats:
    """Turn `[B, T, heads, head_size]`."""
    turns = rope.turns(first.position + np.arange(x.shape[1]), first.is_long)[:, None]
    cos, sin, pairs = turns.real.astype(np.float32), turns.imag.astype(np.float32), turns.shape[-1]
    left, right, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
    turned = [left * cos - right * sin, right * cos + left * sin, rest]
    return np.concatenate(turned, axis=-1, dtype=np.float32)


def attention(
    q: Floats,
    k: Floats,
    v: Floats,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
) -> Floats:
    """Causal attention of the last T of S positions, as `[B, T, heads · head_size]`.

    `q` is `[B, T, heads, head_size]`; `k` and `v` are `[B, kv_heads, S, head_size]`.
    """
    batch, tokens, heads, size = q.shape
    kv_heads, start = k.shape[1], k.shape[2] - tokens
    q = (q * scale).reshape(batch, tokens, kv_heads, heads // kv_heads, size)
    mixed = np.empty_like(q)
    for first in range(0, tokens, _QUERY_BLOCK):
        block = slice(first, first + _QUERY_BLOCK)
        queries = q[:, block].swapaxes(1, 2)
        positions = start + np.arange(tokens)[block]
        reach = window or k.shape[2]
        seen = slice(max(0, positions[0] + 1 - reach), positions[-1] + 1)

        scores = queries.reshape(batch, kv_heads, -1, size) @ k[:, :, seen].swapaxes(2, 3)
        if cap:
            scores = cap * np.tanh(scores / cap)
        ages = positions.repeat(heads // kv_heads)[:, None] - np.arange(seen.start, seen.stop)
        scores += np.where((ages >= 0) & (ages < reach), 0, -np.inf).astype(np.float32)
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        sums = scores @ v[:, :, seen] / scores.sum(-1, keepdims=True)
        mixed[:, block] = sums.reshape(queries.shape).swapaxes(1, 2)
    return mixed.reshape(batch, tokens, -1)
