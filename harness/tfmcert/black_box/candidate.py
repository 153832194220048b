"""A contrast that cleared the least floor, and what its copies say of it. Outputs have shape (queries, columns)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from tfmcert.black_box.designs import Contrast
from tfmcert.black_box.refitting import Refitter
from tfmcert.geometry.manifold import Array

FALSE_ALARM = 1e-5
"""The chance that Gaussian noise lifts a contrast over its floor at any output."""
BFLOAT16, FLOAT32, FLOAT64 = 2.0**-8, 2.0**-24, 2.0**-53
"""The largest relative error of one rounding."""
ERRORS = 8
"""A contrast adds four errors, and a floor is twice their worst case."""

CORNERS, MIN_COPIES, MAX_COPIES = 4, 2, 8
PROBED = CORNERS - 1
"""The corner that is tried first, to choose a nudge. In a block permutation it holds the observed labels."""
TURNS = ((0, 1, 2, 3), (2, 3, 1, 0), (3, 0, 2, 1), (1, 2, 0, 3))
"""The order of the corners changes from copy to copy, so that state with a short period cannot favour one."""

Cause = Literal["noise", "staircase", "solver"]
Mask = NDArray[np.bool_]
Refit = Callable[[int, int], Array]
"""From a corner, and the number of a copy counted from one, to the outputs."""


@dataclass(frozen=True)
class Floors:
    """How large rounding can make a contrast, as far as is known before any is fitted again."""

    least: float
    """Float32, a solver's stated tolerance, and any grid that the predictions lie on."""
    bfloat16: float
    """What bfloat16 would give on standardized labels."""
    raw_bfloat16: float
    """What it would give in the labels' own units, where an offset takes up digits."""

    @classmethod
    def of(cls, fit: Refitter, centre: float, scale: float) -> "Floors":
        """`centre` and `scale` are the labels' mean and standard deviation."""
        outputs = fit.history  # Its shape is (fits, queries, columns).
        magnitude = max(float(np.abs(outputs - centre).max()), scale)
        raw = max(float(np.abs(outputs).max()), abs(centre) + scale)
        least = _grid_spacing(outputs) / 2 + 256 * FLOAT64 * raw + max(FLOAT32, 2 * fit.tolerance) * magnitude
        if fit.is_classifier:
            # Bfloat16 is assumed, since no nudge of the labels can show it. Only rounding can move the sum from one.
            unbalanced = float(np.ptp(outputs.sum(axis=2), axis=0).max()) if outputs.shape[2] > 1 else 0.0
            least = max(least, BFLOAT16 * magnitude, unbalanced)
        return cls(ERRORS * least, ERRORS * BFLOAT16 * magnitude, ERRORS * BFLOAT16 * raw)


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


def noise_floor(noise: Array, freedom: int, tests: int) -> Array:
    """Student's bound for so many tests, given each output's estimated noise. None counts as below the average."""
    if freedom < 1:
        return np.full_like(noise, np.inf)
    pooled = np.maximum(noise, np.sqrt(np.mean(noise**2)))
    floor: Array = -stdtrit(freedom, FALSE_ALARM / (2 * tests)) * pooled
    return floor


@dataclass(frozen=True)
class Evidence:
    size: Array
    """For each output, what came back of the contrast; zero where it did not."""
    floor: Array
    cause: Cause = "noise"
    """What the contrast is put down to, should it not clear its floor."""

    def raised_to(self, level: Array | float) -> "Evidence":
        return replace(self, floor=np.maximum(self.floor, level))

    def without(self, on_step: Mask) -> "Evidence":
        """Set aside the outputs that look like a step of coarse rounding."""
        cause = "staircase" if (on_step & (self.size > self.floor)).any() else self.cause
        return Evidence(self.size * ~on_step, self.floor, cause)

    def excess(self, randomness: float = 0.0) -> Array:
        """The size over the floor, given the largest change between two fits on the same labels."""
        excess: Array = self.size / np.maximum(self.floor, ERRORS * randomness)
        return excess


@dataclass(frozen=True)
class Candidate:
    fit: Refitter
    contrast: Contrast
    all_values: Array
    """The values of every contrast of the same test, of shape (contrasts, queries, columns)."""
    floors: Floors
    limit: int
    """What `fit.fits` may reach."""

    @cached_property
    def corners(self) -> Array:
        return np.array([self.fit(labels) for labels in self.contrast.labels])

    @cached_property
    def value(self) -> Array:
        return self.contrast.of(self.corners)

    @cached_property
    def size(self) -> float:
        return float(np.abs(self.value).max())

    @cached_property
    def large(self) -> Mask:
        """The outputs that are followed up."""
        return np.abs(self.value) >= max(self.size / 4, min(self.size, self.floors.least))

    @property
    def left(self) -> int:
        return self.limit - self.fit.fits

    def can_spare(self, fits: int) -> bool:
        """Whether so many fits would leave enough for the fewest copies."""
        return self.left - fits >= CORNERS * MIN_COPIES

    def affordable(self, made: int = 0) -> int:
        """How many copies can be had, if `made` of their fits are at hand."""
        return min((self.left + made) // CORNERS, MAX_COPIES)

    def copies(self, refit: Refit, count: int) -> Array:
        """Shape (copies, 4, queries, columns). It stops early once the contrast has failed to come back."""
        copies = np.empty((count, *self.corners.shape))
        for copy in range(count):
            for corner in TURNS[copy % len(TURNS)]:
                copies[copy, corner] = refit(corner, copy + 1)
            if not self.came_back(copies[: copy + 1]).any():
                return copies[: copy + 1]
        return copies

    def values(self, copies: Array) -> Array:
        return self.contrast.of(copies.swapaxes(0, 1))

    def came_back(self, copies: Array) -> Mask:
        """Where every copy has the contrast's sign and over half its size."""
        kept: Mask = np.all(self.values(copies) * np.sign(self.value) > np.abs(self.value) / 2, axis=0)
        return self.large & kept

    def evidence(self, copies: Array, noise: Array, freedom: int) -> Evidence:
        """Student's test of the copies' mean contrast, given the standard deviation `noise` of one copy."""
        if len(copies) < MIN_COPIES:
            return self.nothing()
        size = self.came_back(copies) * np.minimum(np.abs(self.values(copies).mean(axis=0)), np.abs(self.value))
        return Evidence(size, noise_floor(noise / np.sqrt(len(copies)), freedom, self.large.sum()))

    def about_mean(self, copies: Array, *, with_original: bool = False) -> Evidence:
        """Judge copies that are so close that any difference between them is noise."""
        if len(copies) < MIN_COPIES:
            return self.nothing()
        noise, freedom = scatter(np.concatenate([[self.corners], copies]) if with_original else copies)
        return self.evidence(copies, noise * np.linalg.norm(self.contrast.coefficients), freedom)

    def nothing(self) -> Evidence:
        return Evidence(np.zeros_like(self.value), np.full_like(self.value, self.floors.least))

    def replayed_randomness(self) -> float:
        """Spend the remaining fits on exact repeats, and return the largest change."""
        turns = [corner for order in 2 * TURNS[::-1] for corner in order][: self.left]
        changes = (self.fit.afresh(self.contrast.labels[corner]) - self.corners[corner] for corner in turns)
        return max((float(np.abs(change).max()) for change in changes), default=0.0)
