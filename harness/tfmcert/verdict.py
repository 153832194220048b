"""The four verdicts, what each one proves, and the terms that results share with their reports."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import hypot, isnan
from typing import Literal

Verdict = Literal["joint", "nonlinear", "none-found", "undecided"]

MEANING: dict[Verdict, str] = {
    "joint": "One label changes the influence of others, so neither fixed weights nor one label at a time "
    "explains the map; this does not show that the interaction is large or useful.",
    "nonlinear": "Fixed weights are excluded; no joint processing was found, which does not prove there is none.",
    "none-found": "Nothing cleared the noise floor; the tests are one-sided, so this does not prove fixed weights.",
    "undecided": "The measurement cannot be trusted, so it proves nothing either way.",
}

FORMAT_1_FREEDOM = 15.0
"""Records of the first release store no degrees of freedom; these are those of its default sketch."""


@dataclass(frozen=True)
class Source:
    """One layer's operations of one kind, and their share of the joint residual. Shares may be negative."""

    layer: str
    kind: str
    share: float


def share_interval(share: float, error: float, freedom: float = FORMAT_1_FREEDOM) -> tuple[float, float]:
    """Return Student's 95% interval for a standard error with `freedom` degrees of freedom, cut to [0, 1].

    A share and its complement are sums of squares, and a low estimate of one comes with a low error. So each end
    gains the second-order term of the logarithm's interval: s exp(r / s) = s + r + r^2 / 2s + ...
    """
    if isnan(share) or not error:
        return share, share
    from scipy.special import stdtrit  # here, because the pytest plugin loads this module in every test run

    reach = float(stdtrit(freedom, 0.975)) * error
    down, up = (reach + reach**2 / (2 * max(part, reach)) for part in (1 - share, share))
    return max(0.0, share - down), min(1.0, share + up)


def pooled(errors: Sequence[float], freedoms: Sequence[float]) -> tuple[float, float]:
    """Return the standard error of a mean of independent estimates, and its degrees of freedom.

    The errors e add in quadrature. By Welch and Satterthwaite, the freedom is (sum e^2)^2 / sum(e^4 / freedom).
    """
    if not (total := hypot(*errors)):
        return 0.0, 0.0
    parts = zip(errors, freedoms, strict=True)
    return total / len(errors), 1 / sum((error / total) ** 4 / freedom for error, freedom in parts if error)


def judge(joint: float, nonlinear: float, floor: float) -> Verdict:
    """Judge by the statistic that excludes one label at a time, and the one that excludes fixed weights."""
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


@dataclass(frozen=True)
class Fingerprint:
    """Each table has one row per query, in standard deviations of the labels or for a classifier in probability."""

    predictions: list[list[float]]
    sensitivities: list[list[float]]
    curvature: list[list[float]]

    @classmethod
    def of(cls, *tables: Iterable[Iterable[float]]) -> "Fingerprint":
        """Keep seven digits, as stored baselines do."""
        return cls(*([[float(f"{value:.7g}") for value in row] for row in table] for table in tables))
