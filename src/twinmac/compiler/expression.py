"""Integers that depend on the run: what the dynamic fields of an instruction hold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from twinmac.errors import TwinmacError

Term: TypeAlias = "str | int | tuple[Callable[[Any, Any], Any], Term, Term]"


@dataclass(frozen=True)
class Expression:
    """`term + constant`. Expressions with the same term share an argument register."""

    term: Term
    constant: int = 0

    def __add__(self, other: Value) -> Expression:
        if isinstance(other, Expression):
            return Expression((operator.add, self.term, other.term), self.constant + other.constant)
        return Expression(self.term, self.constant + other)

    def __sub__(self, other: Value) -> Expression:
        return self + other * -1

    def __rsub__(self, other: int) -> Expression:
        return self * -1 + other

    def __mul__(self, other: Value) -> Expression:
        if isinstance(other, Expression):
            return _apply(operator.mul, self, other)
        if other == 1:
            return self
        return Expression((operator.mul, self.term, other), self.constant * other)

    def __floordiv__(self, other: int) -> Expression:
        return _apply(operator.floordiv, self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Value: TypeAlias = int | Expression


class Run(NamedTuple):
    """What varies from one run of a routine to the next: its rows, and the first `Row`'s place."""

    tokens: Any
    position: Any
    slot: Any
    visible: Any
    sequence: Any

    @staticmethod
    def at(position: Any, tokens: Any, sequence: Any = 0) -> Run:
        """The next tokens of a plain text."""
        return Run(tokens, position, position, position + 1, sequence)


TOKENS, POSITION, SLOT, VISIBLE, SEQUENCE = map(Expression, Run._fields)


def _term(value: Value) -> Term:
    if not isinstance(value, Expression):
        return value
    return (operator.add, value.term, value.constant) if value.constant else value.term


def _apply(function: Callable[[Any, Any], Any], left: Value, right: Value) -> Expression:
    return Expression((function, _term(left), _term(right)))


def clamp(value: Value, low: int, high: int = 2**31 - 1) -> Value:
    if isinstance(value, Expression):
        return _apply(np.minimum, _apply(np.maximum, value, low), high)
    return min(max(value, low), high)


def units(value: Value, unit: int) -> Value:
    """How many `unit`s cover `value`."""
    return (value + (unit - 1)) // unit


def evaluate(terms: Sequence[Term], run: Run) -> list[Any]:
    """The terms for one run, or for arrays of runs."""
    known: dict[Any, Any] = run._asdict()

    def value(term: Term) -> Any:
        if isinstance(term, str):
            return known[term]
        if not isinstance(term, tuple):
            return term
        if term not in known:
            function, left, right = term
            known[term] = function(value(left), value(right))
        return known[term]

    return [value(term) for term in terms]


def _variables(term: Term) -> set[str]:
    if isinstance(term, tuple):
        return _variables(term[1]) | _variables(term[2])
    return {term} if isinstance(term, str) else set()


@dataclass(frozen=True)
class Runs:
    """The runs that one program serves: `tokens` rows of any of `sequences`.

    Their positions, their slots and the last slots that they see all lie from `start` to `end`.
    """

    tokens: range = range(1, 2)
    start: int = 0
    end: int = 1
    sequences: int = 1

    def __contains__(self, run: Run) -> bool:
        firsts = run.position, run.slot, run.visible - 1
        is_within = self.start <= min(firsts) and max(firsts) <= self.end - run.tokens
        return run.tokens in self.tokens and is_within and 0 <= run.sequence < self.sequences

    @property
    def corners(self) -> set[Run]:
        """The first and last position of the smallest and the largest batch."""
        sizes, last = (self.tokens[0], self.tokens[-1]), self.sequences - 1
        return {Run.at(at, size, last) for size in sizes for at in (self.start, self.end - size)}

    @property
    def typical(self) -> Run:
        """The largest batch, halfway through its positions."""
        return Run.at((self.start + self.end - self.tokens[-1]) // 2, self.tokens[-1])

    def extremes(self, terms: Sequence[Term]) -> tuple[list[int], list[int]]:
        """The least and the greatest value of each term, found by trying every run.

        To keep that quick, a term may have only one of position, slot and visible.
        """
        if any(len(_variables(term) - {"tokens", "sequence"}) > 1 for term in terms):
            raise TwinmacError("an expression may use only one of POSITION, SLOT and VISIBLE")
        tokens = np.array(self.tokens, np.int32)[:, None]
        positions = np.minimum(np.arange(self.start, self.end, dtype=np.int32), self.end - tokens)
        sequences = np.arange(self.sequences, dtype=np.int32)[:, None, None]
        values = evaluate(terms, Run.at(positions, tokens, sequences))
        return [int(each.min()) for each in values], [int(each.max()) for each in values]
