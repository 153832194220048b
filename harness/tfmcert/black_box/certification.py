"""From anything with `fit` and `predict` to a verdict."""

from dataclasses import dataclass, field
from math import nan
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from tfmcert.black_box import designs, floor
from tfmcert.black_box.designs import Contrast, Labels
from tfmcert.black_box.fingerprint import fingerprint_contrast
from tfmcert.black_box.refitting import Refitter
from tfmcert.data.stream import Stream
from tfmcert.errors import AssumptionError, InputError
from tfmcert.geometry.manifold import Array, as_array, standardize
from tfmcert.progress import Progress, silent
from tfmcert.verdict import Verdict, judge

MIN_BUDGET = 18
REPEATS, REPEATS_IF_RANDOM = 3, 9
"""Fits on the observed labels."""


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
    """A nominal 95% interval, over the choice of blocks and permutations."""
    nonlinear_effect: float | None = None
    """The same for the fixed-weight test. None where it does not apply."""
    floor: float = nan
    fits: int
    witness: Witness | None = None
    """For `joint` and `nonlinear`, the contrast that proves it."""


def certify_estimator(
    estimator: Any,
    X: Any,
    y: Any,
    X_query: Any,
    *,
    budget: int = 40,
    seed: int = 0,
    progress: Progress = silent,
) -> EstimatorCertification:
    """Decide, from at most `budget` fits, whether an estimator processes the labels `y` jointly.

    `estimator` has `fit` and `predict`, or `predict_proba` for a classifier, or is a function that makes such an
    object. One private copy is fitted again and again. `X` and `X_query` are passed to it as they are.
    """
    if np.shape(X)[:1] != np.shape(y)[:1] or np.shape(X)[1:] != np.shape(X_query)[1:] or not np.shape(X_query)[0]:
        raise InputError(f"X {np.shape(X)}, y {np.shape(y)} and X_query {np.shape(X_query)} do not fit together")
    return certify_refitter(Refitter(estimator, X, X_query), y, budget, seed, progress)


def certify_refitter(fit: Refitter, y: Any, budget: int, seed: int, progress: Progress) -> EstimatorCertification:
    """Unless the verdict is `undecided`, `fit` is left fitted on `y` and has seen the fingerprint's labels."""
    if budget < MIN_BUDGET:
        raise InputError(f"the budget must allow at least {MIN_BUDGET} fits")
    labels = _checked(y, fit.is_classifier)
    codes = np.unique(labels, return_inverse=True)[1]
    try:
        if not designs.can_split(codes):
            raise AssumptionError("permuting changes nothing in one of any two blocks: too few rows differ in label")
        return _certify(fit, labels, codes, budget, Stream(seed), progress)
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


def _certify(
    fit: Refitter, y: Labels, codes: designs.Rows, budget: int, stream: Stream, progress: Progress
) -> EstimatorCertification:
    repeats = [fit(y), fit.afresh(y)]
    if not np.array_equal(repeats[0], repeats[1]):
        repeats += [fit.afresh(y) for _ in range(min(REPEATS_IF_RANDOM, budget // 3) - REPEATS)]
    arithmetic = floor.Arithmetic() if fit.is_classifier else floor.probe_arithmetic(fit, y, stream)

    joint: list[Contrast] = []
    linear: list[Contrast] = []
    leaves_values, round_cost = True, 3 if fit.is_classifier else 6
    while fit.fits + round_cost < budget and len(joint) < budget:
        joint.append(designs.block_permutation(y, codes, stream) if joint else fingerprint_contrast(y))
        _evaluate(fit, joint[-1])
        if not fit.is_classifier:
            leaves_values = _add_linear(fit, y, joint[-1], stream, linear, leaves_values, budget)
            round_cost = 5 if leaves_values else 6
        progress(fit.fits / budget)
    repeats.append(fit.afresh(y))  # last, so that state carried from fit to fit shows as randomness

    centre, scale = (0.0, 1.0) if fit.is_classifier else (float(y.mean()), float(y.std()))
    limits = floor.rounding_floor(arithmetic, fit, centre, scale)
    floors = limits + floor.randomness_floor(np.array(repeats), len(joint) + len(linear))
    joint_test, linear_test = (_Test(fit, contrasts, floors) for contrasts in (joint, linear))

    verdict = judge(joint_test.excess, linear_test.excess, 1.0)
    proof = {"joint": joint_test, "nonlinear": linear_test}.get(verdict)
    if proof:
        test = "block-permutation" if verdict == "joint" else "fixed-weight"
        reason = f"a {test} contrast is {proof.excess:.3g} times its noise floor"
    elif floors.min() > scale and max(joint_test.excess, linear_test.excess) > 1e-9:
        verdict, reason = (
            "undecided",
            "the predictions are too random, or take too few values, to tell from rounding",
        )
    else:
        reason = "no contrast clears its noise floor"
    return EstimatorCertification(
        verdict=verdict,
        reason=reason,
        effect=joint_test.size / scale,
        effect_interval=joint_test.interval(scale),
        nonlinear_effect=linear_test.size / scale if linear else None,
        floor=float(floors.max()) / scale,
        fits=fit.fits,
        witness=proof.witness() if proof else None,
    )


def _add_linear(
    fit: Refitter,
    y: Array,
    permuted: Contrast,
    stream: Stream,
    found: list[Contrast],
    leaves_values: bool,
    budget: int,
) -> bool:
    """Add one fixed-weight contrast. Returns whether the estimator accepts labels that were not observed."""
    if leaves_values:
        try:
            contrast = designs.two_diameters(y, permuted.labels[0], stream)
            _evaluate(fit, contrast)
            found.append(contrast)
            return True
        except AssumptionError:
            pass
    if fit.fits + 3 < budget and (arrangements := designs.three_labels(y, stream)):
        _evaluate(fit, arrangements)
        found.append(arrangements)
    return False


def _evaluate(fit: Refitter, contrast: Contrast) -> Array:
    predictions = np.array([fit(labels) for labels in contrast.labels])
    value: Array = np.tensordot(contrast.coefficients, predictions - predictions[0], axes=1)
    return value


class _Test:
    """One test's contrasts, beside the floor of each output."""

    def __init__(self, fit: Refitter, contrasts: list[Contrast], floors: Array) -> None:
        self._fit, self._contrasts = fit, contrasts
        self._values = np.array([_evaluate(fit, contrast) for contrast in contrasts]).reshape(-1, *floors.shape)
        self._ratios = np.abs(self._values) / floors
        self.excess = float(self._ratios.max(initial=0.0))

    @property
    def size(self) -> float:
        return float(np.sqrt((self._values**2).mean()))

    def interval(self, scale: float) -> tuple[float, float]:
        squares = ((self._values / scale) ** 2).mean((1, 2))
        if len(squares) < 2:
            return 0.0, float("inf")
        reach = student.isf(0.025, len(squares) - 1) * squares.std(ddof=1) / np.sqrt(len(squares))
        return float(np.sqrt(max(0.0, squares.mean() - reach))), float(np.sqrt(squares.mean() + reach))

    def witness(self) -> Witness:
        index, query, column = map(int, np.unravel_index(self._ratios.argmax(), self._ratios.shape))
        contrast = self._contrasts[index]
        return Witness(
            labels=np.array([self._fit.as_given(labels) for labels in contrast.labels]),
            coefficients=contrast.coefficients,
            query=query,
            column=column if self._values.shape[2] > 1 else None,
            predictions=tuple(float(self._fit(labels)[query, column]) for labels in contrast.labels),
            difference=float(self._values[index, query, column]),
            parameters=self._fit.fixed_parameters,
        )
