"""How large a contrast can be for a map of the null class, through randomness and rounding alone."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

from tfmcert.black_box.refitting import Refitter
from tfmcert.data.stream import Stream
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import Array, TangentSpace

FALSE_ALARM = 1e-6
"""The chance that Gaussian noise between calls lifts any contrast of a run over the floor."""
BFLOAT16, FLOAT32, FLOAT64 = 2.0**-8, 2.0**-24, 2.0**-53
"""The largest relative error of one rounding."""
TERMS, MARGIN = 4, 2
PROBE_FITS = 4
COARSE_STEP, FINE_STEP = 2.0**-4, 2.0**-14


@dataclass(frozen=True)
class Arithmetic:
    """What is known of an estimator's rounding. Knowing nothing, assume bfloat16 throughout."""

    roughness: float = 1.0
    """From zero to one: how much of the response may pass through coarse rounding."""
    raw_precision: float = BFLOAT16
    """Of the steps that work in the labels' own units, where an offset takes up digits."""
    jump: float | None = None
    """If the response is a staircase, the largest step that small moves of the labels ran into."""


def probe_arithmetic(fit: Refitter, y: Array, stream: Stream) -> Arithmetic:
    """Rounding is repeatable, so repeating a call does not show it. Small moves of the labels do.

    A rounded response ignores a fine step or jumps, so its slope there differs from that over a coarse step.
    And a shift of all labels that is too small for bfloat16 comes through only if raw units are held finer.
    """
    direction = TangentSpace(y).project(stream.normal(len(y))) * y.std()
    shift = FINE_STEP * np.abs(y).max()
    try:
        ahead, behind = fit(y + COARSE_STEP * direction), fit(y - COARSE_STEP * direction)
        fine = (fit(y + FINE_STEP * direction) - fit(y)) / FINE_STEP
        follows_shift = np.mean(np.abs((fit(y + shift) - fit(y)) / shift - 1) < 0.25) > 0.5
    except AssumptionError:  # it accepts only some labels, such as positive ones
        return Arithmetic()
    coarse = (ahead - behind) / (2 * COARSE_STEP)
    mismatch = np.abs(fine - coarse) / np.where(coarse == 0, np.nan, np.abs(coarse))
    roughness = float(np.fmin(1.0, 8 * mismatch).max())
    jump = float(np.abs(ahead + behind - 2 * fit(y)).max()) if np.mean(fine == 0) >= 0.5 else None
    return Arithmetic(roughness, FLOAT32 if follows_shift else BFLOAT16, jump)


def rounding_floor(arithmetic: Arithmetic, fit: Refitter, centre: float, scale: float) -> float:
    """`centre` and `scale` are the labels' mean and deviation."""
    predictions = fit.history
    standardized = max(float(np.abs(predictions - centre).max()), scale)
    raw = max(float(np.abs(predictions).max()), abs(centre) + scale)
    hidden = max(BFLOAT16 * standardized, arithmetic.raw_precision * raw) * arithmetic.roughness
    if arithmetic.jump is not None:  # an average of rounded members lies on no single grid
        hidden = max(hidden, arithmetic.jump, _typical_gap(predictions))
    # An iterative solver stops at a point that depends on all the labels, smoothly.
    solver = 256 * FLOAT64 * raw + max(FLOAT32, 2 * fit.tolerance) * standardized
    return TERMS * MARGIN * (max(hidden, _lattice_spacing(predictions) / 2) + solver)


def _typical_gap(predictions: Array) -> float:
    """Between neighbouring values of one output, which is no less than its staircase's smaller steps."""
    gaps = (np.diff(np.unique(output)) for output in predictions.reshape(len(predictions), -1).T)
    return max((float(np.median(between)) for between in gaps if between.size), default=0.0)


def _lattice_spacing(predictions: Array) -> float:
    """The grid that the predictions lie on, as when they are rounded to two decimals; zero if there is none."""
    values = np.unique(predictions)
    gaps = np.diff(values)
    gaps = gaps[gaps > 64 * FLOAT64 * np.abs(values).max()]
    if not gaps.size:
        return 0.0
    for divisor in range(1, 9):  # the closest two values may be several grid steps apart
        steps = gaps / (gaps.min() / divisor)
        if np.abs(steps - steps.round()).max() < 1e-3:
            return float(gaps.min() / divisor)
    return 0.0


def randomness_floor(repeats: Array, contrasts: int) -> Array:
    """Per output, from fits on the same labels. Student's t allows for how few of them there are."""
    variance = (repeats - repeats[0]).var(axis=0, ddof=1)
    deviation = np.sqrt(np.maximum(variance, variance.mean()))
    quantile = student.isf(FALSE_ALARM / (2 * contrasts * variance.size), len(repeats) - 1)
    floor: Array = quantile * deviation * np.sqrt(2 * TERMS)  # no contrast's coefficients have a larger norm
    return floor
