"""A model's risk over that of the best one-label-at-a-time map. The proof is in docs/gain.md."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from scipy.stats import t as student

from tfmcert.black_box.refitting import Refitter
from tfmcert.data.features import encode_features, standardize_features
from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import predictions_at
from tfmcert.errors import AssumptionError, InputError, unknown
from tfmcert.gain.reference import TAIL, Reference, cached_reference
from tfmcert.geometry.manifold import Array
from tfmcert.progress import Progress, silent
from tfmcert_controls.families import FAMILIES, FEATURES, QUERIES, ROWS, Family, StandardizedTasks

TASKS, MIN_TASKS, MAX_TASKS = 200, 100, 20_000

Predictor = Callable[[Array], Array]
"""One task's standardized labels (rows,) to its predictions (queries,), in the same units."""


def family_named(name: str, X: Any = None) -> Family:
    """The features depend on no seed, so every model and every trial meets the same reference."""
    if name not in FAMILIES:
        raise unknown("family", str(name), FAMILIES)
    features = Stream(0).normal(ROWS + QUERIES, FEATURES) if X is None else _features_from(X)
    return FAMILIES[name](features, Stream(1))


def _features_from(X: Any) -> Array:
    """A random draw of the rows, with the first `FEATURES` columns that vary in the context, standardized."""
    if np.ndim(X) != 2 or np.shape(X)[0] < ROWS + QUERIES:
        raise InputError(f"the gain needs a table of at least {ROWS + QUERIES} rows, not of shape {np.shape(X)}")
    rows, order = X.iloc if hasattr(X, "iloc") else np.asarray(X), Stream(0).permutation(np.shape(X)[0])
    context, queries = standardize_features(*encode_features(rows[order[:ROWS]], rows[order[ROWS : ROWS + QUERIES]]))
    varying = np.flatnonzero(np.ptp(context, axis=0))[:FEATURES]
    if len(varying) < 2:
        raise InputError(f"the gain needs two features that vary among {ROWS} rows, and this table has one")
    return np.vstack([context, queries])[:, varying]


@dataclass(frozen=True, kw_only=True)
class JointGain:
    """Each ratio is a risk over that of the family's best one-label-at-a-time map, so lower is better."""

    needed: bool
    """Whether the whole interval lies under one. If it does not, nothing is shown either way."""
    ratio: float
    ratio_interval: tuple[float, float]
    """A 99.9% interval over the tasks, widened by the bracket on the best map's risk."""
    fixed_ratio: float
    """The ratio of the best fixed weights."""
    bayes_ratio: float
    """The ratio of the Bayes predictor, which no model can beat."""
    separable_risk: tuple[float, float]
    """The bracket itself, in the squared units of a signal and noise of variance one."""
    tasks: int


def joint_gain(
    estimator: Any,
    family: str = "hidden-pair",
    seed: int = 0,
    *,
    X: Any = None,
    tasks: int = TASKS,
    progress: Progress = silent,
) -> JointGain:
    """Decide, from `tasks` fits, whether a regressor predicts better than any one-label-at-a-time map can.

    `estimator` has `fit` and `predict`, or is a function that makes such an object. One private copy is fitted on
    each task that `seed` draws from `family`. The features are synthetic, or drawn from the table `X`.
    """
    tried = family_named(family, X)
    return try_predictor(refitting(estimator, tried), tried, seed, tasks, progress)


def refitting(estimator: Any, family: Family) -> Predictor:
    """The estimator only ever sees standardized labels, so it gains nothing from knowing a family's mean or scale."""
    fit = Refitter(estimator, family.features[:ROWS], family.features[ROWS:])
    if fit.is_classifier:
        raise InputError("the gain is defined for regressors, and this estimator is a classifier")

    def predict(labels: Array) -> Array:
        predictions = fit.afresh(labels)
        if predictions.shape != (QUERIES, 1):
            raise InputError(f"the estimator must predict one number for each row, not {predictions.shape[1]}")
        return predictions[:, 0]

    return predict


def replaying(g: LabelFunction, labels: torch.Tensor) -> Predictor:
    """A label map on the family's features. `labels` are any that it takes, and give their precision and spread."""
    spread = float(labels.double().std(correction=0))  # It is under one where a package divides by n - 1.
    return lambda standardized: predictions_at(g, torch.as_tensor(standardized * spread).to(labels)) / spread


def try_predictor(
    predict: Predictor, family: Family, seed: int = 0, tasks: int = TASKS, progress: Progress = silent
) -> JointGain:
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"the seed must be a whole number that is not negative, not {seed!r}")
    if not isinstance(tasks, Integral) or not MIN_TASKS <= tasks <= MAX_TASKS:
        raise InputError(f"the gain takes from {MIN_TASKS} to {MAX_TASKS:,} tasks, not {tasks!r}")
    drawn, predictions = draw_trial(family, seed, tasks), []
    for labels in drawn.labels:
        predictions.append(predict(labels))
        progress(len(predictions) / tasks)
    return judge(drawn, np.array(predictions), cached_reference(family))


def draw_trial(family: Family, seed: int, tasks: int = TASKS) -> StandardizedTasks:
    # The key's last number keeps these tasks apart from the reference's and from the features, whatever the seed.
    return family.draw(tasks, Stream(int(seed), 0, 0, 1))


def judge(tasks: StandardizedTasks, predictions: Array, reference: Reference) -> JointGain:
    """With losses m of the model and f of the fitted map, r = sum m / sum f has the standard error of m - r f.

    The fitted map's risk is between one and high / low times the least, which widens the interval upward.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        model, fitted = tasks.losses(predictions), tasks.losses(reference.separable(tasks.labels))
        ratio, count = float(model.sum() / fitted.sum()), len(model)
        error = (model - ratio * fitted).std(ddof=1) / np.sqrt(count) / fitted.mean()
    if not np.isfinite(error):
        raise AssumptionError("the predictions are too large for their squared errors to be added up")
    reach = float(student.isf(TAIL, count - 1) * error)
    upper = (ratio + reach) * reference.high / reference.low
    return JointGain(
        needed=upper < 1,
        ratio=ratio * max(1.0, reference.fresh_risk / reference.risk),
        ratio_interval=(max(0.0, ratio - reach), upper),
        fixed_ratio=max(1.0, reference.fixed_risk / reference.risk),
        bayes_ratio=min(1.0, reference.bayes_risk / reference.risk),
        separable_risk=(reference.low, reference.high),
        tasks=count,
    )
