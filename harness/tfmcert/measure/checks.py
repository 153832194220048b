"""One comparison of the gate, and its outcome."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Literal

Direction = Literal["at least", "at most"]
Change = Literal["new", "worse", "moved", "missing", "shared", "fixed", "not compared", "accepted"]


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
    """Further lines for a failure."""
    measurement: str | None = None
    """The measurement that it rests on, if not the verdict's method. The gate fills it in."""
    undecided: bool = False
    """It did not pass because it could not be judged."""
    change: Change | None = None
    """From the old side to the new. A measurement says `moved` where its outputs are bound to differ after
    retraining, and the gate fills in the rest."""
    kind: str = ""
    """Two failures of one check are the same failure only if this is equal."""
    cause: str = ""
    """Failures that share one are shown as one finding. For a contract it is the name of the smallest case."""
    script: str = field(default="", repr=False)
    """Python that reproduces a failure."""
    evidence: tuple[float, ...] = field(default=(), repr=False)
    """Both sides' numbers, which tell one change from another when it is accepted."""
    slack: float = field(default=1.0, repr=False)
    """How far a rerun may move each of those. Scale them so that it is usually near 1."""


def bound(key: str, name: str, value: float | None, direction: Direction, limit: float, unit: str = "") -> Check:
    """A value that is missing or not a number meets no bound."""
    required = f"it must be {direction} {limit:g}"
    if value is None or not isfinite(value):
        return Check(key, name, False, f"{name} was not measured or is not a number; {required}", None, limit)
    passed = value >= limit if direction == "at least" else value <= limit
    return Check(key, name, passed, f"{name} is {value:.3g}{unit}; {required}", value, limit)


def undecided(key: str, message: str) -> Check:
    return Check(key, key, False, message, undecided=True)


def with_evidence(check: Check, numbers: Iterable[float], unit: float | None = None) -> Check:
    """For a check of outputs that may move: a rerun moves the `numbers` by well under `unit`, by default its limit."""
    return replace(check, change="moved", evidence=tuple(x / (unit or check.limit or 1e-6) for x in numbers), slack=0.5)
