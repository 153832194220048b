"""What the black-box tests return."""

from dataclasses import dataclass, field
from math import nan
from typing import Any

from tfmcert.verdict import Verdict


@dataclass(frozen=True)
class Witness:
    """Fit on each label vector and predict row `query`: the weighted sum would be zero for the excluded class."""

    labels: Any = field(repr=False)
    """Shape (4, n)."""
    coefficients: tuple[float, ...]
    query: int
    column: int | None
    """For a classifier, the column of `predict_proba`."""
    predictions: tuple[float, ...]
    difference: float
    parameters: dict[str, Any]
    """What was changed with `set_params` to make fits repeatable."""


@dataclass(frozen=True, kw_only=True)
class EstimatorCertification:
    """Sizes are in standard deviations of the labels, or for a classifier in probability."""

    verdict: Verdict
    reason: str
    effect: float = nan
    """The root mean square of the joint test's contrasts."""
    effect_interval: tuple[float, float] = (nan, nan)
    """A 95% interval, over the choice of blocks and permutations."""
    nonlinear_effect: float | None = None
    """The same for the fixed-weight test. None where it does not apply."""
    floor: float = nan
    fits: int
    witness: Witness | None = None
    """For `joint` and `nonlinear`, the contrast that proves it."""
