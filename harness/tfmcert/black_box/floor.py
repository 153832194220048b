"""How large a contrast can be through rounding and randomness alone. Sizes are in the predictions' units."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from tfmcert.geometry.manifold import Array

FALSE_ALARM = 1e-5
"""The chance that Gaussian noise lifts a contrast over its floor at any output."""
BFLOAT16, FLOAT32, FLOAT64 = 2.0**-8, 2.0**-24, 2.0**-53
"""The largest relative error of one rounding."""
ERRORS = 8
"""A contrast adds four errors, and a floor is twice their worst case."""


@dataclass(frozen=True)
class Floors:
    """What is known or assumed before any contrast is fitted again."""

    least: float
    """Float32, a solver's stated tolerance, and any grid that the predictions lie on."""
    bfloat16: float
    """In standardized units."""
    raw_bfloat16: float
    """In the labels' own units, where an offset takes up digits."""


def floors_of(predictions: Array, centre: float, scale: float, tolerance: float) -> Floors:
    """`predictions` has shape (fits, queries, columns). `centre` and `scale` are the labels' mean and deviation."""
    magnitude = max(float(np.abs(predictions - centre).max()), scale)
    raw = max(float(np.abs(predictions).max()), abs(centre) + scale)
    arithmetic = 256 * FLOAT64 * raw + max(FLOAT32, 2 * tolerance) * magnitude
    return Floors(
        least=ERRORS * (_grid_spacing(predictions) / 2 + arithmetic),
        bfloat16=ERRORS * BFLOAT16 * magnitude,
        raw_bfloat16=ERRORS * BFLOAT16 * raw,
    )


def of_classes(probabilities: Array) -> float:
    """Bfloat16 is assumed, since no nudge of the labels can show it. And only rounding can move the sum from one."""
    unbalanced = np.ptp(probabilities.sum(axis=2), axis=0).max() if probabilities.shape[2] > 1 else 0.0
    return ERRORS * float(max(BFLOAT16 * max(1.0, np.abs(probabilities).max()), unbalanced))


def _grid_spacing(predictions: Array) -> float:
    """The grid that the predictions lie on, as when they are rounded to two decimals; zero if there is none."""
    values = np.unique(predictions)
    gaps = np.diff(values)
    gaps = gaps[gaps > 64 * FLOAT64 * np.abs(values).max()]
    if not gaps.size:
        return 0.0
    for divisor in range(1, 9):  # The closest two values may be several grid steps apart.
        steps = gaps / (gaps.min() / divisor)
        if np.abs(steps - steps.round()).max() < 1e-3:
            return float(gaps.min() / divisor)
    return 0.0


def scatter(values: Array, times: Array | None = None) -> tuple[Array, int]:
    """Each output's standard deviation about its mean, or about a straight line in `times`, and its freedom.

    `values` has shape (points, series, queries, columns); each series has its own mean or line.
    """
    design = np.ones((len(values), 1)) if times is None else np.vander(times, 2)
    centred = values - values[0]
    residuals = centred - np.tensordot(design @ np.linalg.pinv(design), centred, axes=1)
    freedom = (len(values) - design.shape[1]) * values.shape[1]
    return np.sqrt((residuals**2).sum(axis=(0, 1)) / max(freedom, 1)), freedom


def noise_floor(deviation: Array, freedom: int, tests: int) -> Array:
    """Student's bound for so many tests, given each output's estimated deviation. None counts as below the average."""
    if freedom < 1:
        return np.full_like(deviation, np.inf)
    pooled = np.maximum(deviation, np.sqrt(np.mean(deviation**2)))
    floor: Array = -stdtrit(freedom, FALSE_ALARM / (2 * tests)) * pooled
    return floor
