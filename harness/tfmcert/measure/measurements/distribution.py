"""A regressor's predictive distribution on the held-out rows, beside that of a Bayesian ridge regression."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import mean_absolute_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tfmcert.black_box.refitting import Refitter
from tfmcert.errors import AssumptionError, TfmcertWarning, summary
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case
from tfmcert.measure.checks import Check, bound, with_evidence
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Values
from tfmcert.measure.options import Choices
from tfmcert.measure.record import Result
from tfmcert.models.adapter import LEVELS, Forecast
from tfmcert.models.calls import package_call
from tfmcert.models.refits import forecast
from tfmcert.provenance.machine import watching_precision
from tfmcert.quality.scoring import crps

KEPT_LEVELS = (0.01, 0.05, 0.25, 0.75, 0.95, 0.99)
NATS_PER_SHIFT = 10
"""A shift of d moves the log density of N(0, s²) by about d / s. This allows s = 0.1 of the labels' own."""
UNIT = "standard deviations"


def coverage(quantiles: Array, truth: Array, percent: int) -> float:
    """The share of the truth that lies in the central interval of that probability."""
    low, high = quantiles[:, np.isin(LEVELS, [(100 - percent) / 200, (100 + percent) / 200])].T
    return float(np.mean((low <= truth) & (truth <= high)))


def _run(case: Case) -> Values:
    (X, X_held_out), y, model = case.features, case.context.y, case.subject.model
    # Like the accuracy, it is that of what the method looks at: the one member, or else the default ensemble.
    member = partial(model.estimator, default=False) if model and case.setting.method in DERIVATIVES else None
    estimator = (Refitter(member, X, X[:1]) if member else case.refitter).fitted_on(y)
    with watching_precision() as precision:
        found = _standardized(estimator, case)
    if found is None:
        warnings.warn(
            f"{case.setting.model} offers no predictive distribution to measure", TfmcertWarning, stacklevel=2
        )
        return {}
    # The baseline's priors are not free of units, so it is given standardized labels.
    truth, z = ((values - y.mean()) / y.std() for values in (case.context.y_held_out, y))
    ridge = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), BayesianRidge()).fit(X, z)
    linear = forecast(ridge, X_held_out, truth)
    assert linear
    possible = ~np.isneginf(found.log_density)
    # The mode is left out of the readings, since rounding can move it to another bucket.
    kept = np.column_stack([found.quantiles[:, np.isin(LEVELS, KEPT_LEVELS)], found.points["median"]])
    return {
        "crps": crps(found.quantiles, truth),
        "ridge_crps": crps(linear.quantiles, truth),
        "log_score": -found.log_density[possible].mean() if possible.any() else np.nan,
        "ridge_log_score": -linear.log_density.mean(),
        "zero_density": 1 - possible.mean(),
        "coverage_50": coverage(found.quantiles, truth, 50),
        "coverage_90": coverage(found.quantiles, truth, 90),
        **{f"{name}_error": mean_absolute_error(truth, point) for name, point in found.points.items()},
        "quantiles": {"precision": precision.name, "values": kept[: case.setting.queries].round(7).tolist()},
    }


def _standardized(estimator: Any, case: Case) -> Forecast | None:
    """The estimator is fitted on raw labels. Its forecast is given in the standard deviations of the context's."""
    try:
        with package_call():
            raw = forecast(estimator, case.features[1], case.context.y_held_out)
    except Exception as error:
        raise AssumptionError(f"the estimator failed to give its distribution ({summary(error)})") from error
    if raw is None:
        return None
    if not all(np.isfinite(values).all() for values in (raw.quantiles, *raw.points.values())):
        raise AssumptionError("the estimator's quantiles or point predictions are not finite")
    mean, std = case.context.y.mean(), case.context.y.std()
    return Forecast(
        (raw.quantiles.astype(float) - mean) / std,
        raw.log_density.astype(float) + np.log(std),
        {name: (point.astype(float) - mean) / std for name, point in raw.points.items()},
    )


def _compare(old: Result, new: Result, setting: Choices) -> Iterator[Check]:
    drift, before, after = setting.drift, old.readings["quantiles"], new.readings["quantiles"]

    def change(figure: str) -> float:
        return float(np.diff(np.array([old.figures.get(figure), new.figures.get(figure)], dtype=float))[0])

    if drift.summary_only:
        rise = change("crps") / (old.figures.get("crps") or np.nan)
        check = bound("distribution.crps", "the relative rise in CRPS", rise, "at most", drift.nmse)
        yield with_evidence(check, [result.figures.get("crps") or 0.0 for result in (old, new)], 1e-3)
        return
    gap = float(np.abs(np.subtract(after["values"], before["values"])).max())
    quantiles = bound("distribution.quantiles", "the drift in quantiles", gap, "at most", drift.predictions, f" {UNIT}")
    if before["precision"] != after["precision"]:
        quantiles = replace(quantiles, notes=(f"the precision changed: {before['precision']} -> {after['precision']}",))
    yield with_evidence(quantiles, np.ravel([before["values"], after["values"]]))
    limit = NATS_PER_SHIFT * drift.predictions
    moved = abs(change("log_score"))
    yield with_evidence(
        bound("distribution.log_score", "the drift in log score", moved, "at most", limit, " nats"), [moved]
    )
    name = "the rise in the share of labels with no density"
    yield replace(bound("distribution.zero_density", name, change("zero_density"), "at most", 0), change="moved")


DISTRIBUTION = Measurement(
    name="distribution",
    meaning="Scores of the quantiles, the density and the point predictions on the held-out rows.",
    figures=(
        Figure("crps", "CRPS", UNIT),
        Figure("ridge_crps", "CRPS of Bayesian ridge", UNIT),
        Figure("crps_over_ridge", "CRPS over Bayesian ridge's", shown=False, quotient=("crps", "ridge_crps")),
        Figure("log_score", "log score, of the labels with any density", "nats"),
        Figure("ridge_log_score", "log score of Bayesian ridge", "nats"),
        Figure("zero_density", "share of labels with no density"),
        Figure("coverage_50", "coverage of the 50% interval"),
        Figure("coverage_90", "coverage of the 90% interval"),
        Figure("mean_error", "absolute error of the mean", UNIT, shown=False),
        Figure("median_error", "absolute error of the median", UNIT, shown=False),
        Figure("mode_error", "absolute error of the mode", UNIT, shown=False),
    ),
    readings=("quantiles",),
    run=_run,
    compare=_compare,
)
