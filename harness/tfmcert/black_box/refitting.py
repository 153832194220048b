"""A private copy of an estimator, as a function from labels to predictions."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfmcert.black_box.designs import Labels
from tfmcert.errors import AssumptionError, InputError, summary
from tfmcert.estimator import (
    is_classifier,
    parameters,
    predict,
    private_copy,
    repeatable_options,
    scikit_learn_parameters,
    seeded,
    with_options,
)
from tfmcert.geometry.manifold import Array

TIGHTER = 1e4

Change = Callable[[Any, Any], tuple[Any, Any]]
"""From X and X_query to what is used in their place."""


class Refitter:
    """Fits one copy again and again, and counts the fits. The caller's own object is never fitted."""

    def __init__(self, estimator: Any, X: Any, X_query: Any) -> None:
        self.estimator = private_copy(estimator)
        self.is_classifier = is_classifier(self.estimator)
        if self.is_classifier and not hasattr(self.estimator, "predict_proba"):
            raise InputError("a classifier needs predict_proba: a predicted class is a rounding of its scores")
        self.fixed_parameters = repeatable_options(parameters(self.estimator))
        with_options(self.estimator, self.fixed_parameters)
        self.fits = 0
        self.ran_out = False
        """Whether the solver has stopped at its iteration limit, by its own report."""
        self._warned: set[tuple[str, int]] = set()
        self._X, self._X_query = X, X_query
        self._numbers_classes = False
        self._report: Callable[[int], None] = lambda fits: None
        self._seen: dict[bytes, Array] = {}
        self._fitted_on: bytes | None = None

    def __call__(self, labels: Labels) -> Array:
        """Shape (queries, outputs). A label vector that was fitted before costs nothing."""
        if (key := _key(labels)) not in self._seen:
            self._seen[key] = self.afresh(labels)
        return self._seen[key]

    def fitted_on(self, labels: Labels) -> Any:
        """The estimator, fitted on these labels and the features as given. The last fit serves if it was that one."""
        if self._fitted_on != _key(labels):
            self.afresh(labels)
        return self.estimator

    @property
    def history(self) -> Array:
        """Every distinct label vector's predictions, shape (fits, queries, outputs)."""
        return np.array(list(self._seen.values()))

    @property
    def tolerance(self) -> float:
        """The loosest `tol` among the estimator's parameters."""
        return max(_tolerances(self.estimator).values(), default=0.0)

    def afresh(self, labels: Labels, change: Change | None = None) -> Array:
        """Fit and predict, even if these labels were fitted before. `change` alters the features first."""
        self._report(self.fits)
        self.fits, self._fitted_on = self.fits + 1, None
        try:
            X, X_query = change(self._X, self._X_query) if change else (self._X, self._X_query)
            with seeded(), self._heeding_warnings():
                # Copies, because some estimators centre their arguments in place.
                self.estimator.fit(copy.deepcopy(X), self.as_given(labels).copy())
                predictions = predict(self.estimator, copy.deepcopy(X_query))
        except Exception as error:
            if self.fits == 1 and self.is_classifier and labels.dtype.kind in "OU":
                self._numbers_classes = True
                return self.afresh(labels)
            raise AssumptionError(f"the estimator failed ({summary(error)})") from error
        predictions, self._fitted_on = _finite(predictions), None if change else _key(labels)
        return predictions

    @contextmanager
    def _heeding_warnings(self) -> Iterator[None]:
        """Note a solver that ran out of iterations, and pass each warning on once and not once per fit."""
        from sklearn.exceptions import ConvergenceWarning

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            yield
        for warning in caught:
            self.ran_out |= issubclass(warning.category, ConvergenceWarning) and _used_all_iterations(self.estimator)
            if (place := (warning.filename, warning.lineno)) not in self._warned:
                self._warned.add(place)
                warnings.warn_explicit(warning.message, warning.category, *place)

    @contextmanager
    def reporting(self, report: Callable[[int], None]) -> Iterator[None]:
        """Call `report` before each fit, with the number made so far."""
        silent, self._report = self._report, report
        try:
            yield
        finally:
            self._report = silent

    @contextmanager
    def tightened(self) -> Iterator[None]:
        """Divide every `tol` by `TIGHTER` inside the block."""
        loose = _tolerances(self.estimator)
        self.estimator.set_params(**{name: value / TIGHTER for name, value in loose.items()})
        ran_out = self.ran_out
        try:
            with warnings.catch_warnings(action="ignore"):  # The solver may not get that far, and says so.
                yield
        finally:
            self.ran_out, self._fitted_on = ran_out, None
            self.estimator.set_params(**loose)

    def as_given(self, labels: Labels) -> Labels:
        """The labels as the estimator receives them: numbered from zero, if it is a classifier that refuses text."""
        return np.unique(labels, return_inverse=True)[1] if self._numbers_classes else labels

    def predict(self, X: Any) -> Array:
        """The last fit's predictions for other rows."""
        try:
            with seeded():
                predictions = predict(self.estimator, copy.deepcopy(X))
        except Exception as error:
            raise AssumptionError(f"the estimator failed ({summary(error)})") from error
        return _finite(predictions)


def _key(labels: Labels) -> bytes:
    return repr(labels.tolist()).encode() if labels.dtype == object else labels.tobytes()


def _finite(predictions: Array) -> Array:
    if not np.isfinite(predictions).all():
        raise AssumptionError("the estimator's predictions are not finite")
    return predictions


def _tolerances(estimator: Any) -> dict[str, float]:
    named = {
        name: value for name, value in scikit_learn_parameters(estimator).items() if name.rpartition("__")[2] == "tol"
    }
    return {name: value for name, value in named.items() if isinstance(value, float) and value > 0}


def _used_all_iterations(estimator: Any) -> bool:
    """Only a pipeline's last step counts, since the others do not solve for the labels."""
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    used, limit = getattr(last, "n_iter_", None), getattr(last, "max_iter", None)
    return used is not None and limit is not None and bool(0 < limit <= np.max(used))
