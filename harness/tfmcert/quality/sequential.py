"""An interval for the mean change in loss that holds whenever one stops, and the rule for stopping.

Task i gives d_i = log(new loss / old loss). The tables take turns, so after whole rounds the mean μ of E[d_i] is the
average over the tables. Let c_i be a guess at d_i from the same table's earlier tasks. Since 1 + x ≤ exp(x),

    W(λ) = Π (1 + λ (d_i - c_i)) · exp(-λ Σ (E[d_i] - c_i))

is a supermartingale for any stake λ, and so is an average over stakes. By Ville's inequality it ever reaches 1 / p with
probability at most p. Positive stakes thus rule out a low μ, and negative ones a high μ. The guesses take the spread
between tables out of the width.

No d_i is clipped. One that would make a factor negative ruins that stake, and leaves the work to smaller ones, so a
heavy tail widens the interval. The level is proven while |d_i - c_i| ≤ 1, a factor of 2.7 in the ratio of the losses.
No method can bound a tail that it has not seen: `LEAST_TO_PASS` says how rare a fault must be to stay unseen.
"""

import math
from bisect import insort
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.optimize import brentq

from tfmcert.quality.result import QualityVerdict

LEVEL = 0.05
STAKES = 0.5 ** np.arange(12)
WEIGHTS = STAKES / STAKES.sum()
SIGNED_STAKES = np.array([STAKES, -STAKES])
LEAST_TO_PASS = 150
"""A fault that strikes one task in 50 shows in so many with probability 0.95."""
CLEAR = 1.645
"""An estimate so many standard errors past a limit is worth acting on. This steers the stopping, and no verdict."""


@dataclass(frozen=True)
class Estimate:
    """The mean log ratio, its standard error and its interval, beside the margin on the same scale."""

    mean: float
    error: float
    low: float
    high: float
    margin: float
    tasks: int

    @property
    def verdict(self) -> QualityVerdict:
        if self.high < self.margin:
            return "better" if self.high < 0 else "no-worse"
        return "worse" if self.low > 0 else "undecided"

    def is_settled(self, budget: int) -> bool:
        """Not at `worse` while the loss may well be inside the margin, nor at `no-worse` with a gain about to show."""
        if self.verdict == "worse":
            return self.low > self.margin or self.mean - CLEAR * self.error > self.margin
        if self.verdict == "undecided" or self.tasks < LEAST_TO_PASS:
            return False
        high_at_budget = self.mean + (self.high - self.mean) * math.sqrt(self.tasks / budget)
        return self.verdict == "better" or max(self.mean + CLEAR * self.error, high_at_budget) >= 0

    @property
    def tasks_needed(self) -> float:
        """A forecast for the progress bar, from a width that shrinks as the root of the tasks."""
        distance = max(self.mean, self.margin - self.mean)
        return max(LEAST_TO_PASS, self.tasks * ((self.high - self.low) / (2 * distance)) ** 2)


class Evidence:
    """The log ratios so far. `level` is the chance that the interval ever misses their expectation."""

    def __init__(self, margin: float, level: float = LEVEL) -> None:
        self._margin, self._level = math.log1p(margin), level
        self._ratios: dict[str, list[float]] = {}
        self._log_products = np.zeros_like(SIGNED_STAKES)
        self._guesses = self._squares = 0.0
        self.tasks = 0

    def add(self, table: str, log_ratio: float) -> None:
        earlier = self._ratios.setdefault(table, [0.0])  # The guess is the median of these and zero.
        guess = (earlier[len(earlier) // 2] + earlier[(len(earlier) - 1) // 2]) / 2
        with np.errstate(divide="ignore"):
            self._log_products += np.log(np.maximum(1 + SIGNED_STAKES * (log_ratio - guess), 0))
        insort(earlier, log_ratio)
        self._guesses += guess
        self._squares += (log_ratio - guess) ** 2
        self.tasks += 1

    @property
    def by_table(self) -> dict[str, float]:
        return {table: sum(ratios) / (len(ratios) - 1) for table, ratios in self._ratios.items()}

    def estimate(self) -> Estimate:
        centre, (rise, fall) = self._guesses / self.tasks, map(self._least_shift, self._log_products)
        mean = fmean(self.by_table.values(), [len(ratios) - 1 for ratios in self._ratios.values()])
        error = math.sqrt(self._squares) / self.tasks
        return Estimate(mean, error, centre + rise, centre - fall, self._margin, self.tasks)

    def _least_shift(self, log_products: np.ndarray) -> float:
        """The mean of E[d_i] - c_i at which the stakes' average W reaches 2 / level. Any less is ruled out."""
        excess, slopes = log_products + np.log(WEIGHTS * self._level / 2), STAKES * self.tasks
        # At the first end one stake alone is past the limit, and at the second all together fall short of it.
        ends = [np.max((excess + slack) / slopes) for slack in (-1, math.log(len(STAKES)) + 1)]
        return float(brentq(lambda shift: np.logaddexp.reduce(excess - slopes * shift), *ends))
