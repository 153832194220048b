"""A private copy of an estimator, as a function from labels to predictions."""

import copy
import inspect
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tfmcert.black_box.designs import Labels
from tfmcert.errors import AssumptionError, InputError, TfmcertError, summary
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
        self.fixed_parameters = _make_repeatable(self.estimator)
        self.fits = 0
        self.ran_out = False
        """Whether the solver has stopped at its iteration limit, by its own report."""
        self._warned: set[tuple[str, int]] = set()
        self._X, self._X_query = X, X_query
        self._numbers_classes = False
        self._report: Callable[[int], None] = lambda fits: None
        self._seen: dict[bytes, Array] = {}

    def __call__(self, labels: Labels) -> Array:
        """Shape (queries, outputs). A label vector that was fitted before costs nothing."""
        key = repr(labels.tolist()).encode() if labels.dtype == object else labels.tobytes()
        if key not in self._seen:
            self._seen[key] = self.afresh(labels)
        return self._seen[key]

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
        self.fits += 1
        try:
            X, X_query = change(self._X, self._X_query) if change else (self._X, self._X_query)
            with _seeded(), self._heeding_warnings():
                # Copies, because some estimators centre their arguments in place.
                self.estimator.fit(copy.deepcopy(X), self.as_given(labels).copy())
                predictions = predict(self.estimator, copy.deepcopy(X_query))
        except Exception as error:
            if self.fits == 1 and self.is_classifier and labels.dtype.kind in "OU":
                self._numbers_classes = True
                return self.afresh(labels)
            raise AssumptionError(f"the estimator failed ({summary(error)})") from error
        return _finite(predictions)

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
        """With every `tol` divided by `TIGHTER`."""
        loose = _tolerances(self.estimator)
        self.estimator.set_params(**{name: value / TIGHTER for name, value in loose.items()})
        ran_out = self.ran_out
        try:
            with warnings.catch_warnings(action="ignore"):  # The solver may not get that far, and says so.
                yield
        finally:
            self.ran_out = ran_out
            self.estimator.set_params(**loose)

    def as_given(self, labels: Labels) -> Labels:
        """The labels as the estimator receives them: numbered from zero, if it is a classifier that refuses text."""
        return np.unique(labels, return_inverse=True)[1] if self._numbers_classes else labels

    def predict(self, X: Any) -> Array:
        """The last fit's predictions for other rows."""
        try:
            with _seeded():
                predictions = predict(self.estimator, copy.deepcopy(X))
        except Exception as error:
            raise AssumptionError(f"the estimator failed ({summary(error)})") from error
        return _finite(predictions)


def _finite(predictions: Array) -> Array:
    if not np.isfinite(predictions).all():
        raise AssumptionError("the estimator's predictions are not finite")
    return predictions


def predict(estimator: Any, X: Any) -> Array:
    """Shape (rows, 1), or for a classifier (rows, classes) with the classes in sorted order."""
    method = estimator.predict_proba if is_classifier(estimator) else estimator.predict
    # TabDPT draws its ensemble's feature orderings afresh in every call, unless it is given a seed.
    output = method(X, seed=0) if "seed" in inspect.signature(method).parameters else method(X)
    if hasattr(output, "detach"):
        output = output.detach().cpu().double()
    predictions = np.array(output, dtype=np.float64).reshape(np.shape(X)[0], -1)
    classes = getattr(estimator, "classes_", None) if is_classifier(estimator) else None
    return predictions if classes is None else predictions[:, np.argsort(classes)]


def is_classifier(estimator: Any) -> bool:
    from sklearn.base import ClassifierMixin

    return hasattr(estimator, "predict_proba") or isinstance(estimator, ClassifierMixin)


def private_copy(estimator: Any) -> Any:
    """A deep copy of an estimator, or what a factory makes."""
    if isinstance(estimator, type) or (callable(estimator) and not hasattr(estimator, "fit")):
        try:
            with _seeded():
                made = estimator()
        except TfmcertError:
            raise
        except (Exception, SystemExit) as error:
            name = getattr(getattr(estimator, "func", estimator), "__name__", type(estimator).__name__)
            advice = "; a factory must take no arguments" * _needs_arguments(estimator)
            raise InputError(f"{name}() failed ({summary(error)}){advice}") from error
    else:
        try:
            made = copy.deepcopy(estimator)
        except Exception as error:
            raise InputError(
                f"the estimator cannot be copied ({summary(error)}); pass a function that makes one"
            ) from error
    if not (hasattr(made, "fit") and (hasattr(made, "predict") or hasattr(made, "predict_proba"))):
        raise InputError(f"an estimator needs fit and predict, and {type(made).__name__} lacks them")
    return made


def _needs_arguments(factory: Any) -> bool:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _parameters(estimator: Any) -> dict[str, Any]:
    try:
        return dict(estimator.get_params())
    except AttributeError:  # not a scikit-learn estimator, or one that does not store its arguments
        return {}


def _tolerances(estimator: Any) -> dict[str, float]:
    named = {name: value for name, value in _parameters(estimator).items() if name.rpartition("__")[2] == "tol"}
    return {name: value for name, value in named.items() if isinstance(value, float) and value > 0}


def _used_all_iterations(estimator: Any) -> bool:
    """Only a pipeline's last step counts, since the others do not solve for the labels."""
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    used, limit = getattr(last, "n_iter_", None), getattr(last, "max_iter", None)
    return used is not None and limit is not None and bool(0 < limit <= np.max(used))


def _make_repeatable(estimator: Any) -> dict[str, Any]:
    """Seed what is unseeded and switch off warm starts, so that a fit depends on its labels alone."""
    fixed: dict[str, Any] = {}
    for name, value in _parameters(estimator).items():
        if name.rpartition("__")[2] == "random_state" and not isinstance(value, int | np.integer):
            fixed[name] = 0
        elif name.rpartition("__")[2] == "warm_start" and value:
            fixed[name] = False
    if fixed:
        estimator.set_params(**fixed)
    return fixed


@contextmanager
def _seeded() -> Iterator[None]:
    """Start the global generators of Python, NumPy and torch from seed 0, and then give the caller's state back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Only devices in use are forked, since reading another's state would start it.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices):
        random.seed(0)
        np.random.seed(0)
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
