"""An estimator's losses on one task, each over that of the constant forecast that the context's labels give."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_regressor

from tfmcert import estimator
from tfmcert.contracts.refusals import is_refusal
from tfmcert.derivatives.memory import is_exhausted
from tfmcert.errors import InputError, UnavailableError, summary
from tfmcert.geometry.manifold import Array
from tfmcert.models.adapter import LEVELS
from tfmcert.models.calls import KeptWeights
from tfmcert.models.refits import adapter_of, forecast, kept_weights
from tfmcert.quality.tasks import Problem
from tfmcert.quality.trial import BRIER, CRPS, ERROR_RATE, SQUARED_ERROR, Answer

FLOOR = 1e-4
"""Added to a regressor's relative loss, so that two nearly perfect fits are equal. A classifier gets one more error."""


class _BadOutputError(Exception):
    """Its message is ours, and quotes no cell."""


class Scorer:
    """Fits a new copy of one estimator to each task that it is given."""

    def __init__(self, given: Any, task: estimator.Task | None = None, kept: KeptWeights | None = None) -> None:
        self.template = estimator.Template(given, task)
        with suppress(AttributeError):  # Only scikit-learn's estimators have tags.
            if task == "classification" and is_regressor(example := self.template.example):
                raise InputError(f"{type(example).__name__} is a regressor; its task is regression")
        self.template.fresh()  # One that cannot be copied is bad input, and not a failure at a task.
        # One seed can be lucky on every table, so an estimator that was given none gets a new one for each task.
        self._seeds = [name for name in self.template.repeatable if name.endswith(("random_state", "seed"))]
        self._kept = kept or kept_weights(self.template.example)

    def __call__(self, problem: Problem, *, is_private: bool = False) -> Answer:
        """An estimator's error can quote a cell, so with `is_private` only its type is told."""
        score = _classifier_losses if self.template.task == "classification" else _regressor_losses
        try:
            with estimator.seeded(problem.seed), self._kept, warnings.catch_warnings(action="ignore"):
                model = self.template.fresh(**dict.fromkeys(self._seeds, problem.seed))
                model.fit(deepcopy(problem.X), deepcopy(problem.y))
                losses = score(model, problem)
            return Answer(
                dict(zip(losses, _checked(list(losses.values()), "losses", len(losses)).tolist(), strict=True))
            )
        except _BadOutputError as error:
            return Answer(failure=str(error))
        except (Exception, SystemExit) as error:
            if is_exhausted(error):
                raise UnavailableError("a side ran out of memory") from error
            is_refused = is_refusal(error, ["missing"] if np.asarray(pd.isna(problem.X)).any() else [])
            return Answer(failure=type(error).__name__ if is_private else summary(error), is_refusal=is_refused)


def _regressor_losses(model: Any, problem: Problem) -> dict[str, float]:
    labels, truth = np.asarray(problem.y, dtype=float), np.asarray(problem.truth, dtype=float)
    points = _checked(_output(model.predict, problem), "predictions", len(truth))
    # The context's labels join the constant forecast's loss, which is then never zero.
    pooled = np.concatenate([labels, truth])
    losses = {SQUARED_ERROR: np.mean((points - truth) ** 2) / np.mean((pooled - labels.mean()) ** 2) + FLOOR}
    if (found := _quantiles(model, problem)) is None:
        return losses
    found = _checked(found, "quantiles", len(truth), len(LEVELS))
    return {CRPS: crps(found, truth) / crps(np.quantile(labels, LEVELS), pooled) + FLOOR} | losses


def crps(quantiles: Array, truth: Array) -> float:
    """CRPS = 2 ∫ pinball(τ) dτ, by the midpoint rule. `quantiles` has shape (rows, len(LEVELS))."""
    excess = truth[:, None] - quantiles
    return 2 * float(np.mean(excess * (LEVELS - (excess < 0))))


def _quantiles(model: Any, problem: Problem) -> Any:
    """By the estimator's declared profile, its signature, its package's adapter or `return_std`, if by any."""
    profile, X = getattr(model, "tfmcert_profile", None), deepcopy(problem.X_query)
    if declared := (profile.get("quantiles") if isinstance(profile, Mapping) else getattr(profile, "quantiles", None)):
        return declared(model, X, LEVELS.tolist())
    if estimator.quantile_call(model):
        return estimator.quantiles(model, X, LEVELS.tolist())
    # A subclass's `predict` may lack the package's arguments. In the package's own, any error is a failure.
    adapter = adapter_of(model)
    is_overridden = adapter and type(model).predict is not adapter.estimator_class.predict
    with suppress(TypeError) if is_overridden else nullcontext():
        found = forecast(model, X, np.asarray(problem.truth, dtype=float))
        return found and found.quantiles


def _classifier_losses(model: Any, problem: Problem) -> dict[str, float]:
    classes, counts = np.unique(np.asarray(problem.y), return_counts=True)
    shares, truth = counts / counts.sum(), np.asarray(problem.truth)[:, None] == classes  # (queries, classes)
    rows, losses = np.arange(len(truth)), {}
    if hasattr(model, "predict_proba"):
        probabilities = _checked(estimator.predict(model, deepcopy(problem.X_query)), "probabilities", *truth.shape)
        errors = errors_of_likeliest = np.sum(~truth[rows, probabilities.argmax(axis=1)])
    if hasattr(model, "predict"):
        predicted = np.asarray(_output(model.predict, problem)).reshape(-1, 1) == classes
        if predicted.shape != truth.shape or not predicted.any(axis=1).all():
            raise _BadOutputError("it does not predict one of the context's classes for each query")
        errors = np.sum(~truth[predicted])
    if hasattr(model, "predict_proba"):
        # `predict` can be wrong where the probabilities are right. Each such error costs what a confident one would.
        brier = np.sum((probabilities - truth) ** 2) + 2 * max(0, errors - errors_of_likeliest)
        losses[BRIER] = (brier + 1) / (np.sum((shares - truth) ** 2) + 1)
    return losses | {ERROR_RATE: (errors + 1) / (np.sum(~truth[:, shares.argmax()]) + 1)}


def _output(method: Any, problem: Problem) -> Any:
    return method(deepcopy(problem.X_query), **estimator.call_seed(method))


def _checked(output: Any, name: str, *shape: int) -> Array:
    values: Array = estimator.as_floats(output)
    if values.shape not in (shape, (*shape, 1)):
        raise _BadOutputError(f"its {name} have shape {values.shape}, and not {shape}")
    if not np.isfinite(values).all():
        raise _BadOutputError(f"its {name} are not finite")
    return values.reshape(shape)
