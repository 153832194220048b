"""The four verdicts, what each one proves, and the terms that results share with their reports."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isnan
from typing import Literal

Verdict = Literal["joint", "nonlinear", "none-found", "undecided"]

MEANING: dict[Verdict, str] = {
    "joint": "One label changes the influence of others, so neither fixed weights nor one label at a time "
    "explains the map; this does not show that the interaction is large or useful.",
    "nonlinear": "Fixed weights are excluded; no joint processing was found, which does not prove there is none.",
    "none-found": "Nothing cleared the noise floor; the tests are one-sided, so this does not prove fixed weights.",
    "undecided": "The measurement cannot be trusted, so it proves nothing either way.",
}

COVERAGE_FACTOR = 2.131
"""Student's t at 95% for a sketch's default 16 probes."""


@dataclass(frozen=True)
class Source:
    """One layer's operations of one kind, and their share of the joint residual. Shares may be negative."""

    layer: str
    kind: str
    share: float


def share_interval(share: float, error: float) -> tuple[float, float]:
    if isnan(share):
        return share, share
    return max(0.0, share - COVERAGE_FACTOR * error), min(1.0, share + COVERAGE_FACTOR * error)


def judge(joint: float, nonlinear: float, floor: float) -> Verdict:
    """From the statistic that excludes one label at a time, and the one that excludes fixed weights."""
    if not all(0 <= value < float("inf") for value in (joint, nonlinear, floor)):
        return "undecided"
    if joint > floor:
        return "joint"
    return "nonlinear" if nonlinear > floor else "none-found"


def combine(verdicts: Iterable[Verdict]) -> Verdict:
    """One counterexample excludes a class, so the strongest verdict stands, unless any part is in doubt."""
    found = set(verdicts)
    precedence: tuple[Verdict, ...] = ("undecided", "joint", "nonlinear", "none-found")
    return next((verdict for verdict in precedence if verdict in found), "undecided")
