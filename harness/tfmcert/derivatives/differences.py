"""Claimed derivatives against finite differences, with a tolerance that the differences set themselves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array

STEP_FACTORS = (1, 4, 1 / 4, 16, 1 / 16, 64, 1 / 64)
"""Multiples of the cube root of the roundoff, which balances truncation and rounding. The likeliest come first."""
MAX_STEP = 0.5
BEHIND = 0.7549
"""The step back over the step ahead. Equal steps would round in mirror image, and could echo the centre's error."""


@dataclass(frozen=True)
class Comparison:
    """How far each row of a claim lies from the finite differences."""

    gaps: Array
    """The smallest distance at any step that was tried."""
    disagreement: float
    """The largest relative gap that neither the differences' own error nor the tolerance excuses, or zero."""


@dataclass
class FiniteDifferences:
    """The derivatives of `function` at `labels` along each row of `directions`. No step is computed twice."""

    function: Callable[[Array], Array]
    labels: Array
    centre: Array
    """The function's value at the labels."""
    directions: Array
    roundoff: float
    _estimates: dict[float, Array] = field(default_factory=dict)

    def steps(self) -> Iterator[float]:
        return (step for factor in STEP_FACTORS if (step := factor * self.roundoff ** (1 / 3)) < MAX_STEP)

    @property
    def steps_taken(self) -> int:
        return len(self._estimates)

    def at(self, step: float) -> Array:
        """Return the slopes of the parabolas through three points, with the directions on the last axis.

        With b = `BEHIND`, a slope is (b^2 (f(h) - f(0)) - (f(-b h) - f(0))) / (b (1 + b) h).
        """
        if step not in self._estimates:
            ahead, behind = (
                np.stack([self.function(self.labels + move * v) - self.centre for v in self.directions], axis=-1)
                for move in (step, -BEHIND * step)
            )
            self._estimates[step] = (BEHIND**2 * ahead - behind) / (BEHIND * (1 + BEHIND) * step)
        return self._estimates[step]

    def compare(self, claimed: Array, levels: Array) -> Comparison:
        """Judge each row of `claimed` on its own, where `levels` holds the size of the values behind the row.

        A claim is wrong when differences at two steps agree with each other far better than any does with it.
        The search ends at the first step that is within the tolerance.
        """
        gaps, allowed = np.full(len(claimed), np.inf), self.roundoff ** (1 / 3) * _row_norms(claimed)
        for step in self.steps():
            gaps = np.fmin(gaps, _row_norms(self.at(step) - claimed))
            if all(gaps <= allowed):
                return Comparison(gaps, 0.0)
        errors = [
            _row_norms(self.at(fine) - self.at(coarse)) + self.roundoff * levels / coarse
            for fine, coarse in pairwise(sorted(self.steps()))
        ]
        wrong = ~(gaps <= allowed + 4 * np.fmin.reduce(errors))
        scale = np.maximum(_row_norms(claimed), gaps)
        with np.errstate(invalid="ignore"):  # an infinite gap counts as a whole one
            return Comparison(gaps, float(np.nan_to_num(gaps[wrong] / scale[wrong], nan=1.0).max(initial=0.0)))


def _row_norms(rows: Array) -> Array:
    return np.array([norm(row) for row in rows])
