"""From an estimator to a verdict. The budget goes to a few contrasts of each test, then to confirming the largest."""

from dataclasses import dataclass, field, replace
from math import ceil, isfinite, nan
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from tfmcert.black_box import designs
from tfmcert.black_box.candidate import CORNERS, ERRORS, MIN_COPIES, Candidate, Cause, Evidence, Floors
from tfmcert.black_box.confirmation import confirm
from tfmcert.black_box.designs import Contrast, Labels
from tfmcert.black_box.refitting import Refitter
from tfmcert.data.synthetic import Stream
from tfmcert.errors import AssumptionError, InputError
from tfmcert.geometry.manifold import Array, as_array, standardize
from tfmcert.progress import Progress
from tfmcert.verdict import Fingerprint, Verdict

LEAST_FREEDOM, CAUTION = 0.25, 0.3
"""A Gaussian contrast has one degree of freedom. Real ones are products of random sums, with far heavier tails."""
REACHES = 16
"""No contrast exceeds twice the predictions' range, but a few fits may see only an eighth of that range."""
FEW = 2
"""So few contrasts may all miss an interaction between a few rows, so the range alone gives the upper end."""

SEED = 20260212
"""Stored fingerprints depend on this, on `Stream` and on `block_permutation`."""

FITS_PER_ROUND, ROUNDS_KEPT_BACK = 5, 3
"""A round is one contrast of each test. Fixed-weight ones are fitted only as needed, so copies get the rest."""
PROBE_FITS, LINEAR_FITS = 2, 2
LEAST_CONFIRMATION = PROBE_FITS + CORNERS * MIN_COPIES
TOO_LARGE_TO_DISMISS = 0.1
"""A contrast of this size that is not confirmed gives `undecided`, and a smaller one `none-found`."""

NOISY = "the predictions are too random, or take too few values, to tell from rounding"
DOUBTS: dict[Cause, str] = {
    "noise": "a contrast of {size:.2g} was not confirmed at nearby labels, so it may be randomness, or rounding that "
    "an ill-conditioned step amplifies; seed the estimator, use float64, or raise the budget",
    "staircase": "a contrast of {size:.2g} cannot be told from a step of coarse rounding; use float32 or finer",
    "solver": "a contrast of {size:.2g} vanishes when tol is tightened: a solver that stops early really is nonlinear "
    "in the labels, though the estimator that it approximates may not be; lower tol, or use a direct solver",
}
RAN_OUT = "; its solver ran out of iterations, which by itself really is nonlinear, so raise max_iter to test the model"
MAY_STOP_EARLY = "; an iterative solver that stops early really is nonlinear, so check that this one converges"

MIN_BUDGET = 18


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


def root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def effect_interval(values: Array, fixed: Array, reach: float) -> tuple[float, float]:
    """A 95% interval for the root mean square contrast over all choices of blocks and permutations.

    `values` has shape (N, queries, columns). The sample's mean square over the true one is taken as chi-squared over
    its k degrees of freedom. If the contrasts' mean squares have mean m and variance v, Satterthwaite's rule gives
    k = 2 N m^2 / v. A few draws mostly miss a heavy tail, so k = 0.3 N m^2 / v is used, kept between N / 4 and N.

    The `fixed` contrast is the same for every seed, so it may only raise the upper end. `reach` is the widest range
    of any output over the permutations that were fitted; it bounds the upper end.
    """
    sample, squares = root_mean_square(values), np.mean(np.concatenate([values, [fixed]]) ** 2, axis=(1, 2))
    steadiness = squares.mean() ** 2 / squares.var(ddof=1) if squares.var() else np.inf
    freedom = len(values) * np.clip(CAUTION * steadiness, LEAST_FREEDOM, 1.0)
    low, high = np.sqrt(freedom / chdtri(freedom, [0.025, 0.975]))
    larger = max(sample, np.sqrt(squares.mean()))
    upper = min(high * larger, REACHES * reach) if len(values) > FEW else REACHES * reach
    return float(min(low, 1.0) * sample), float(max(upper, sample))


def fingerprint_contrast(y: Labels) -> Contrast:
    """The first contrast of every verdict, whatever its seed."""
    return designs.block_permutation(y, np.unique(y, return_inverse=True)[1], Stream(SEED))


def black_box_fingerprint(fit: Refitter, y: Labels) -> Fingerprint:
    """The responses to permuting each of two blocks, and their contrast. After a verdict this costs no fit."""
    y = np.asarray(y, dtype=None if fit.is_classifier else np.float64)
    centre, scale = (0.0, 1.0) if fit.is_classifier else (y.mean(), y.std())
    both, first, second, neither = ((fit(labels) - centre) / scale for labels in fingerprint_contrast(y).labels)
    return Fingerprint.of(neither, np.hstack([first - neither, second - neither]), both - first - second + neither)


@dataclass(frozen=True)
class Examined:
    """What became of one test's largest contrast."""

    contrast: Contrast
    size: float
    least_floor: float
    evidence: Evidence
    randomness: float = 0.0
    """The largest change when its fits were repeated exactly."""


class Search:
    def __init__(self, fit: Refitter, y: Labels, budget: int, seed: int) -> None:
        self.fit, self.y, self.stream = fit, y, Stream(seed)
        self.limit = fit.fits + budget - 1  # The last fit is kept for the observed labels.
        self.centre, self.scale = (0.0, 1.0) if fit.is_classifier else (float(y.mean()), float(y.std()))
        # Stored effects depend on the order of these draws, and on the number of rounds.
        self.draw = np.zeros(0) if fit.is_classifier else self.stream.normal(len(y))
        self.joint, self.diameters = [fingerprint_contrast(y)], []
        codes = np.unique(y, return_inverse=True)[1]
        for _ in range(ceil(budget / FITS_PER_ROUND) - ROUNDS_KEPT_BACK):
            self.joint.append(designs.block_permutation(y, codes, self.stream))
            if not fit.is_classifier:
                self.diameters.append(designs.two_diameters(y, self.joint[-1].labels[0], self.stream))
        self.linear: list[Contrast] = []
        self.refuses_new_values = False

    def run(self) -> EstimatorCertification:
        observed, (effect, interval) = self.fit(self.y), self.effect()
        if self._left >= LINEAR_FITS + LEAST_CONFIRMATION:
            self._add_linear()
        tests: dict[Verdict, Examined] = {"joint": self._examine(self.joint, 0.0)}
        if tests["joint"].evidence.excess().max() <= 1 and not self.fit.is_classifier:
            # Whatever the joint test left unconfirmed is noise to this one.
            noise = 4 * tests["joint"].size
            self._extend_linear(noise)
            if self.linear:
                tests["nonlinear"] = self._examine(self.linear, noise)
        # Last, so that state carried from fit to fit shows as randomness.
        drift = float(np.abs(self.fit.afresh(self.y) - observed).max())
        randomness = max(drift, *(examined.randomness for examined in tests.values()))
        verdict, reason, level, witness = self._judge(tests, randomness)
        return EstimatorCertification(
            verdict=verdict,
            reason=reason,
            effect=effect,
            effect_interval=interval,
            nonlinear_effect=root_mean_square(self._values(self.linear) / self.scale) if self.linear else None,
            floor=level / self.scale,
            fits=self.fit.fits,
            witness=witness,
        )

    def effect(self) -> tuple[float, tuple[float, float]]:
        """The joint effect and its interval, from the contrasts that the seed drew."""
        values = self._values(self.joint) / self.scale
        reach = np.ptp([self.fit(labels) for contrast in self.joint for labels in contrast.labels], axis=0).max()
        return root_mean_square(values[1:]), effect_interval(values[1:], values[0], float(reach) / self.scale)

    @property
    def _left(self) -> int:
        return self.limit - self.fit.fits

    def _values(self, contrasts: list[Contrast]) -> Array:
        """Shape (contrasts, queries, columns)."""
        return np.array([c.of(np.array([self.fit(labels) for labels in c.labels])) for c in contrasts])

    def _add_linear(self) -> bool:
        """Fit one more fixed-weight contrast, and say whether there was one."""
        if not self.diameters:
            return False
        contrast = self.diameters.pop(0)
        if not self.refuses_new_values:
            try:
                self._values([contrast])
            except AssumptionError:
                self.refuses_new_values = True
        if self.refuses_new_values:
            is_affordable = self._left >= CORNERS - 1 + CORNERS * MIN_COPIES
            if not (is_affordable and (arrangements := designs.three_labels(self.y, self.stream))):
                return False
            contrast = arrangements
            self._values([contrast])
        self.linear.append(contrast)
        return True

    def _extend_linear(self, noise: float) -> None:
        """Once a contrast is promising, one more copy of it is worth more than another contrast."""
        while True:
            promising = self.linear and np.abs(self._values(self.linear)).max() > max(noise, self._floors.bfloat16)
            reserve = LEAST_CONFIRMATION + CORNERS if promising else CORNERS * MIN_COPIES if self.linear else 0
            if self._left < LINEAR_FITS + reserve or not self._add_linear():
                return

    @property
    def _floors(self) -> Floors:
        return Floors.of(self.fit, self.centre, self.scale)

    def _examine(self, contrasts: list[Contrast], noise: float) -> Examined:
        values, floors = self._values(contrasts), self._floors
        contrast = contrasts[int(np.abs(values).max(axis=(1, 2)).argmax())]
        least = max(noise, floors.least)
        candidate = Candidate(self.fit, contrast, values, replace(floors, least=least), self.limit)
        if candidate.size <= least:
            return Examined(contrast, candidate.size, least, candidate.nothing())
        evidence = confirm(candidate, self.draw)
        randomness = candidate.replayed_randomness() if evidence.excess().max() > 1 else 0.0
        return Examined(contrast, candidate.size, least, evidence, randomness)

    def _judge(self, tests: dict[Verdict, Examined], randomness: float) -> tuple[Verdict, str, float, Witness | None]:
        drift = ERRORS * randomness
        caveat = RAN_OUT if self.fit.ran_out else MAY_STOP_EARLY if self.fit.tolerance else ""
        for verdict, examined in tests.items():
            excess = examined.evidence.excess(randomness)
            query, column = map(int, np.unravel_index(excess.argmax(), excess.shape))
            if excess[query, column] > 1:
                design = "block-permutation" if verdict == "joint" else "fixed-weight"
                reason = f"a {design} contrast is {excess[query, column]:.3g} times its noise floor"
                level = max(float(examined.evidence.floor[query, column]), drift)
                witness = self._witness(examined.contrast, query, column)
                return verdict, reason + caveat, level, witness
        largest = max(examined.size for examined in tests.values())
        floors = (float(examined.evidence.floor.min()) for examined in tests.values())
        level = max(drift, 2 * largest, *filter(isfinite, floors))
        for examined in tests.values():
            cause, size = examined.evidence.cause, examined.size / self.scale
            is_large = examined.size > max(TOO_LARGE_TO_DISMISS * self.scale, examined.least_floor)
            if is_large or (cause == "solver" and examined.size == largest):
                reason = DOUBTS[cause].format(size=size) + ("" if cause == "solver" else caveat)
                return "undecided" if is_large else "none-found", reason, level, None
        if level > self.scale and largest > 1e-9 * level:
            return "undecided", NOISY, level, None
        return "none-found", "no contrast clears its noise floor", level, None

    def _witness(self, contrast: Contrast, query: int, column: int) -> Witness:
        corners = np.array([self.fit(labels) for labels in contrast.labels])
        return Witness(
            labels=np.array([self.fit.as_given(labels) for labels in contrast.labels]),
            coefficients=contrast.coefficients,
            query=query,
            column=column if corners.shape[2] > 1 else None,
            predictions=tuple(corners[:, query, column].tolist()),
            difference=float(contrast.of(corners)[query, column]),
            parameters=self.fit.fixed_parameters,
        )


def certify_refitter(fit: Refitter, y: Any, budget: int, seed: int, progress: Progress) -> EstimatorCertification:
    """Unless the verdict is `undecided`, `fit` has afterwards seen the fingerprint's labels."""
    if budget < MIN_BUDGET:
        raise InputError(f"the budget must allow at least {MIN_BUDGET} fits")
    labels = _checked(y, fit.is_classifier)
    codes = np.unique(labels, return_inverse=True)[1]
    try:
        if not designs.can_split(codes):
            raise AssumptionError("permuting changes nothing in one of any two blocks: too few rows differ in label")
        with fit.reporting(lambda fits: progress(fits / budget)):
            return Search(fit, labels, budget, seed).run()
    except AssumptionError as error:
        return EstimatorCertification(verdict="undecided", reason=str(error), fits=fit.fits)


def _checked(y: Any, is_classifier: bool) -> Labels:
    if not is_classifier:
        standardize(y)
        return as_array(y, "labels")
    labels = np.asarray(y)
    if labels.ndim != 1 or pd.isna(labels).any() or len(set(labels.tolist())) < 2:
        raise InputError("a classifier's labels must be a vector of at least two classes, with none missing")
    return labels
