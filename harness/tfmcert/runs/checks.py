"""One comparison of the gate, and its outcome."""

from dataclasses import dataclass
from math import isfinite
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    message: str
    value: float | None = None
    limit: float | None = None


def bound(name: str, value: float | None, side: Literal["at least", "at most"], limit: float, unit: str = "") -> Check:
    """A value that is missing or not a number meets no bound."""
    if value is None or not isfinite(value):
        return Check(
            name,
            False,
            f"{name} was not measured or is not a number; it must be {side} {limit:g}",
            None,
            limit,
        )
    passed = value >= limit if side == "at least" else value <= limit
    return Check(name, passed, f"{name} is {value:.3g}{unit}; it must be {side} {limit:g}", value, limit)
