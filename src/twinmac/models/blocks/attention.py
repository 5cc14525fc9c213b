"""Causal attention with grouped queries.

q, k, v = q(x), k(x), v(x);  q, k = rope(q_norm(q)), rope(k_norm(k))     by head
o(softmax(score_scale · q·kᵀ, causal and windowed) · v)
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
    Multiplied,
    Rotatable,
    Scope,
)
from twinmac.models.rows import IN_ORDER, Row
from twinmac.spec.layout import GROUP

_QUERY_BLOCK = 128


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians a position, for each of the `head_size / 2` pairs, with any scaling applied."""
    amplitude: float = 1.0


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

    def linears(self, hidden: Axis) -> dict[str, Linear]:
        size, paired = self.head_size, self.rope is not None
        return {
            "k": Linear(Axis(size, self.kv_heads, paired), hidden, joined_as="kv"),
            "v": Linear(Axis(size, self.kv_heads), hidden, joined_as="kv"),
            "q": Linear(Axis(size, self.heads, paired), hidden),
            "o": Linear(hidden, Axis(size, self.heads), reads="mixed", writes_residual=True),
        }

    def vectors(self) -> dict[str, Axis]:
        head = Axis(self.head_size, 1, self.rope is not None)
        return {"q_norm.gain": head, "k_norm.gain": head} if self.qk_norm else {}

    def state_shape(self, slots: int) -> tuple[int, ...]:
        return 2, self.kv_heads, slots, self.head_size

    def least_state_bytes(self, visible: int) -> int:
        """An INT8 key and value for each head, each with a BF16 scale."""
        return min(self.window or visible, visible) * 2 * self.kv_heads * (self.head_size + 2)

    def freedoms(self) -> tuple[Freedom, ...]:
        return Rotatable("v", "o"), Multiplied("q", "k", normed=self.qk_norm)

    def forward(self, scope: Scope, x: Floats) -> Floats:
        first, (batch, tokens, _) = scope.first, x.shape
        q, k, v = (scope.linear(it, x).reshape(batch, tokens, -1, self.head_size) for it in "qkv")
        if self.qk_norm:
            q, k = scope.norm("q_norm", q), scope.norm("k_norm", k)
        if self.rope:
            q, k = (apply_rope(it, self.rope, first.position) for it in (q, k))
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if scope.state is not None:
            keys, values = scope.state.swapaxes(0, 1)
            new, seen = _places(first, tokens)
            keys[:, :, new], values[:, :, new] = k, v
            k, v = (np.asarray(it[:, :, seen], np.float32) for it in (keys, values))
        return scope.linear("o", attention(q, k, v, self.score_scale, self.window))

    def stored(self) -> dict[str, Any]:
        rope = self.rope and [self.rope.frequencies, self.rope.amplitude]
        shape = [self.heads, self.kv_heads, self.head_size]
        options = {"rope": rope, "window": self.window, "qk_norm": self.qk_norm}
        return {"shape": shape, "scale": self.score_scale} | options

    @classmethod
    def from_stored(cls, shape: Any, scale: float, rope: Any, window: Any, qk_norm: bool) -> Block:
        heads, kv_heads, size = shape
        rope = Rope(tuple(rope[0]), rope[1]) if rope else None
        return cls(heads, kv_heads, size, scale, rope, window, qk_norm)


def _places(first: Row, tokens: int) -> tuple[Any, Any]:
    """In the pool: those of some rows that follow one another, and all that the last one sees."""
    end = first.slot + tokens
    if first.pages is IN_ORDER and not first.hidden:
        return slice(first.slot, end), slice(end)
    hidden = [first.slot // GROUP * GROUP + it for it in range(GROUP) if first.hidden >> it & 1]
    seen = [first.place(slot) for slot in range(end) if slot not in hidden]
    return seen[-tokens:], seen


def apply_rope(x: Floats, rope: Rope, start: int) -> Floats:
    """Turn `[B, T, heads, head_size]`, whose first token is at position `start`."""
    angles = np.outer(np.arange(start, start + x.shape[1]), rope.frequencies)[:, None]
    cos, sin = ((rope.amplitude * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin))
    first, second = np.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return np.concatenate(turned, axis=-1, dtype=np.float32)


def attention(q: Floats, k: Floats, v: Floats, scale: float, window: int | None = None) -> Floats:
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
        ages = positions.repeat(heads // kv_heads)[:, None] - np.arange(seen.start, seen.stop)
        scores += np.where((ages >= 0) & (ages < reach), 0, -np.inf).astype(np.float32)
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        sums = scores @ v[:, :, seen] / scores.sum(-1, keepdims=True)
        mixed[:, block] = sums.reshape(queries.shape).swapaxes(1, 2)
    return mixed.reshape(batch, tokens, -1)
