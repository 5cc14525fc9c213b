"""Buffers in L2."""

from dataclasses import dataclass, replace

from twinmac.compiler.expression import Value
from twinmac.spec.config import Hardware
from twinmac.spec.layout import BLOCK, LANES, ceil_div, round_up


def block_words(length: int) -> int:
    """Of BF16 values that a matmul or a load writes: whole blocks."""
    return round_up(length, BLOCK) // LANES


@dataclass(frozen=True)
class L2Rows:
    """For each token, `heads` rows of `length` values. Rows of one value are row scalars."""

    reg: Value
    pitch: int
    length: Value = 1
    heads: int = 1
    step: int = 0

    def columns(self, first: int, length: Value) -> "L2Rows":
        """Some of each row's BF16 values, from a multiple of 16 on."""
        return replace(self, reg=self.reg + first // LANES, length=length)

    def split(self, heads: int, length: int = 1) -> "L2Rows":
        """The start of each row as `heads` rows of `length` BF16 values, or as row scalars."""
        return replace(self, length=length, heads=heads, step=ceil_div(length, LANES))

    def select(self, first: int, heads: int) -> "L2Rows":
        return replace(self, reg=self.reg + first * self.step, heads=heads)

    def grouped(self, heads: int) -> "L2Rows":
        """A matmul's consecutive rows as `heads` for each token."""
        return replace(self, pitch=self.pitch * heads, heads=heads, step=self.pitch)

    def below(self, rows: Value) -> "L2Rows":
        return replace(self, reg=self.reg + rows * self.pitch)


class Allocator:
    """Hands out L2 from `top` upward. Two that start from the same word share that memory."""

    def __init__(self, hardware: Hardware, top: int = 0) -> None:
        self.hardware = hardware
        self.top = top

    @property
    def free_words(self) -> int:
        return self.hardware.memory.l2_words - self.top

    def take(self, rows: int, words: int, length: Value = 1) -> L2Rows:
        self.top += rows * words
        return L2Rows(self.top - rows * words, words, length)

    def scalars(self, tokens: int, heads: int = 1) -> L2Rows:
        return self.take(tokens, heads).split(heads)

    def activations(self, rows: int, words: int, length: Value) -> L2Rows:
        """Rows that an engine reads. They start in consecutive banks, so it leaves some free."""
        return self.take(rows, round_up(words - 1, self.hardware.l2_banks) + 1, length)
