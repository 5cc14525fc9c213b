"""The error that twinmac raises for a cause that the user can act on, and the common checks."""

import reprlib
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

LARGEST_NUMBER = 1 << 256
"""Far past any that makes sense. Python cannot even print the largest that a user can write."""


class TwinmacError(Exception):
    """Says in one line what was wrong, where, and what to do. The command line prints it bare."""


def require_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind) or (isinstance(value, bool) and kind in (Integral, Real)):
        shown = "a number" if isinstance(value, int) and _is_huge(value) else reprlib.repr(value)
        raise TwinmacError(f"{name} = {shown} must be {wanted}")


def require_number(name: str, value: Any, whole: bool = False) -> None:
    require_type(name, value, *((Integral, "a whole number") if whole else (Real, "a number")))
    if isinstance(value, int) and _is_huge(value):
        raise TwinmacError(f"{name} has far too many digits")


def require_count(name: str, value: int, least: int = 1) -> None:
    require_number(name, value, whole=True)
    if value < least:
        raise TwinmacError(f"{name} {value} must be {least} or more")


def require_choice(name: str, value: int, choices: Sequence[int]) -> None:
    """Refuse a parameter that cannot work, naming the nearest that would."""
    require_number(name, value, whole=True)
    if value not in choices:
        nearest = min(choices, key=lambda choice: abs(choice - value))
        listed = ", ".join(map(str, choices))
        raise TwinmacError(
            f"{name} = {value} cannot work: use one of {listed} (nearest: {nearest})"
        )


def require_range(name: str, value: float, low: float, high: float, whole: bool = True) -> None:
    """Refuse a parameter outside `low…high`, naming the nearest that would work."""
    require_number(name, value, whole)
    if not low <= value <= high:
        nearest = high if value > high else low
        raise TwinmacError(
            f"{name} = {value} cannot work: use {low} to {high} (nearest: {nearest})"
        )


def _is_huge(value: int) -> bool:
    return abs(value) > LARGEST_NUMBER
