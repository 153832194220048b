"""One comparison of the gate, and its outcome."""

from dataclasses import dataclass
from math import isfinite
from typing import Literal

Side = Literal["at least", "at most"]


@dataclass(frozen=True)
class Check:
    key: str
    """What programs match on, such as `drift.curvature`. It is the same whether the check passes or fails."""
    name: str
    passed: bool
    message: str
    """One line."""
    value: float | None = None
    limit: float | None = None
    notes: tuple[str, ...] = ()
    """Further lines for a failure, such as a script that reproduces it."""
    measurement: str | None = None
    """The measurement that it rests on, if not the verdict's method. The gate fills it in."""


def bound(key: str, name: str, value: float | None, side: Side, limit: float, unit: str = "") -> Check:
    """A value that is missing or not a number meets no bound."""
    required = f"it must be {side} {limit:g}"
    if value is None or not isfinite(value):
        return Check(key, name, False, f"{name} was not measured or is not a number; {required}", None, limit)
    passed = value >= limit if side == "at least" else value <= limit
    return Check(key, name, passed, f"{name} is {value:.3g}{unit}; {required}", value, limit)
