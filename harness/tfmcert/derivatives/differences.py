"""Claimed derivatives against central differences, with a tolerance that the differences set themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array

STEP_FACTORS = (1, 4, 1 / 4, 16, 1 / 16, 64, 1 / 64)
"""Multiples of the cube root of the roundoff, which balances truncation and rounding. The likeliest first."""
MAX_STEP = 0.5


@dataclass(frozen=True)
class FiniteDifferences:
    labels: Array
    roundoff: float

    def disagreement(
        self, function: Callable[[Array], Array], directions: Array, claimed: Array, levels: Array
    ) -> float:
        """The relative gap between claimed derivatives and central differences; zero if error explains it.

        Each row of `claimed` is judged on its own, and `levels` holds the size of the values behind it.
        A claim is wrong when differences at two steps agree with each other far better than any does with it.
        """
        tolerance = self.roundoff ** (1 / 3)
        estimates: dict[float, Array] = {}
        gaps = np.full(len(claimed), np.inf)
        allowed = tolerance * _row_norms(claimed)
        for step in (factor * tolerance for factor in STEP_FACTORS if factor * tolerance < MAX_STEP):
            slopes = [function(self.labels + step * v) - function(self.labels - step * v) for v in directions]
            estimates[step] = np.stack(slopes, axis=-1).reshape(claimed.shape) / (2 * step)
            gaps = np.fmin(gaps, _row_norms(estimates[step] - claimed))
            if all(gaps <= allowed):
                return 0.0
        errors = [
            _row_norms(estimates[fine] - estimates[coarse]) + self.roundoff * levels / coarse
            for fine, coarse in pairwise(sorted(estimates))
        ]
        wrong = ~(gaps <= allowed + 4 * np.fmin.reduce(errors))
        scale = np.maximum(_row_norms(claimed), gaps)
        return float(np.nan_to_num(gaps[wrong] / scale[wrong], nan=1.0).max(initial=0.0))


def _row_norms(rows: Array) -> Array:
    return np.array([norm(row) for row in rows])
