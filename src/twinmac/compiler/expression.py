"""Integers that depend on the run: what the dynamic fields of an instruction hold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Term: TypeAlias = "str | int | tuple[Callable[[Any, Any], Any], Term, Term]"
_ON_ARRAYS: dict[Any, Any] = {min: np.minimum, max: np.maximum}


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
    """What varies from one run of a routine to the next, or from one round of a loop."""

    tokens: Any
    position: Any
    """Of the first row's slot in its sequence."""
    pages: Any = 0
    """The register at which that sequence's page table begins."""
    row: Any = 0
    """Of a round: its first, within the batch. It may only move an operand by whole rows."""
    rounds: Any = 1
    wanted: Any = 1
    """How many rows, from the first on, give logits."""


TOKENS, POSITION, PAGES, FIRST_ROW, ROUNDS, WANTED = map(Expression, Run._fields)


def _term(value: Value) -> Term:
    if not isinstance(value, Expression):
        return value
    return (operator.add, value.term, value.constant) if value.constant else value.term


def _apply(function: Callable[[Any, Any], Any], left: Value, right: Value) -> Expression:
    return Expression((function, _term(left), _term(right)))


def clamp(value: Value, low: int, high: int = 2**31 - 1) -> Value:
    if isinstance(value, Expression):
        return _apply(min, _apply(max, value, low), high)
    return min(max(value, low), high)


def units(value: Value, unit: int) -> Value:
    """How many `unit`s cover `value`."""
    return (value + (unit - 1)) // unit


def evaluator(terms: Sequence[Term], on_arrays: bool = False) -> Callable[[Run], list[Any]]:
    """What gives the terms for one run, or for arrays of runs. Shared parts are computed once."""
    places: dict[Term, int] = {name: index for index, name in enumerate(Run._fields)}
    start: list[Any] = []
    steps = []

    def place(term: Term) -> int:
        if term not in places:
            if isinstance(term, tuple):
                function = _ON_ARRAYS.get(term[0], term[0]) if on_arrays else term[0]
                operands = place(term[1]), place(term[2])
                steps.append((len(places), function, *operands))
            places[term] = len(places)
            start.append(term)
        return places[term]

    results = list(map(place, terms))

    def evaluate(run: Run) -> list[Any]:
        values = [*run, *start]
        for target, function, left, right in steps:
            values[target] = function(values[left], values[right])
        return [values[it] for it in results]

    return evaluate


def evaluate(terms: Sequence[Term], run: Run) -> list[Any]:
    return evaluator(terms, on_arrays=True)(run)


@dataclass(frozen=True)
class Runs:
    """The runs that one program serves: `tokens` rows, in slots from `start` to `end`."""

    tokens: range = range(1, 2)
    start: int = 0
    end: int = 1
    batch_rows: int = 0
    """For the rounds of a loop, the rows among which theirs lie."""

    def __contains__(self, run: Run) -> bool:
        tokens, position, _, row, rounds, wanted = run
        is_within = self.start <= position <= self.end - tokens and max(rounds, wanted) <= tokens
        return tokens in self.tokens and is_within and (not row or row + tokens <= self.batch_rows)

    @property
    def corners(self) -> list[Run]:
        """The first and last position of the smallest and the largest batch."""
        sizes = self.tokens[0], self.tokens[-1]
        return [
            Run(size, at, wanted=size) for size in sizes for at in (self.start, self.end - size)
        ]

    @property
    def typical(self) -> Run:
        """The largest batch, halfway through its positions."""
        return Run(self.tokens[-1], (self.start + self.end - self.tokens[-1]) // 2)

    def extremes(self, terms: Sequence[Term]) -> tuple[list[int], list[int]]:
        """The least and the greatest value of each term, over every size and position.

        The other variables are tried at their ends. `row` goes as far as the most tokens let it,
        because the greatest of each term must together describe the furthest that a round reaches.
        """
        most = self.tokens[-1]
        tokens = np.array(self.tokens, np.int32)[:, None]
        positions = np.minimum(np.arange(self.start, self.end, dtype=np.int32), self.end - tokens)
        rows, counts = np.array([[0, max(self.batch_rows - most, 0)], [1, most]])[..., None, None]
        values = evaluate(terms, Run(tokens, positions, 0, rows, counts, counts))
        return [int(np.min(each)) for each in values], [int(np.max(each)) for each in values]
