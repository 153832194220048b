"""Well-formed outputs: each output method agrees with the others."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import SkipTest

import numpy as np
from sklearn.utils import estimator_checks

from tfmcert.contracts import forms, tables
from tfmcert.contracts.contract import Contract, Pair, named
from tfmcert.contracts.readers import predicted_classes
from tfmcert.contracts.subject import Subject, predict_parameters
from tfmcert.contracts.use import Use

CLASSES = (
    (tables.named_classes,),
    (tables.numeral_classes,),
    (tables.gapped_classes,),
    (tables.two_classes,),
    (tables.two_classes, forms.labels_as("bool")),
)
SCIKIT_LEARN = (
    "check_estimators_unfitted",
    "check_get_params_invariance",
    "check_n_features_in_after_fitting",
)


def likeliest_class(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """`predict` names a class of the context: that of the highest probability, or else of the highest score."""
    model, classes, Q = use.fit(X, y), np.unique(y), np.concatenate([Q, X[:13]])
    predicted = np.asarray(use.predict(model, Q))
    assert predicted.shape == (len(Q),), f"{len(Q)} queries got predictions of shape {predicted.shape}"
    assert set(predicted.tolist()) <= set(classes.tolist()), f"it predicts {set(predicted.tolist())} among {classes}"
    listed = np.asarray(getattr(model, "classes_", classes)).tolist()
    assert sorted(listed) == classes.tolist(), f"classes_ is {listed}, and the labels are {classes}"
    found = use.ask(model, Q)
    if found.ndim == 1:
        assert not hasattr(model, "predict_proba"), f"{len(classes)} classes got one probability for each query"
        return 0.0, 0.0
    if hasattr(model, "decision_function"):  # Platt's probabilities may disagree with the scores near a border.
        scores = np.reshape(model.decision_function(Q), (len(Q), -1))
        best = scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)
        if (
            np.mean(np.take(listed, best) == predicted) > 0.9
            and np.mean(classes[found.argmax(axis=1)] == predicted) > 0.7
        ):
            return found, found
    return found[np.arange(len(Q)), np.searchsorted(classes, predicted)], found.max(axis=1)


def log_probabilities(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """`predict_log_proba` is the logarithm of `predict_proba`."""
    model = use.fit(X, y)
    return np.exp(model.predict_log_proba(Q)), model.predict_proba(Q)


def deviation(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Asking for the standard deviation changes no prediction, and gives no negative one."""
    model = use.fit(X, y)
    mean, spread = model.predict(Q, return_std=True)
    return [mean, spread], [use.ask(model, Q), np.abs(spread)]


def levels_apart(use: Use, X: Any, y: Any, Q: Any, quantiles: Callable[..., Any]) -> Pair:
    """Quantiles ascend, and one level's is the same whichever others are asked for, and in whatever order."""
    model, levels = use.fit(X, y), [0.001, 0.05, 0.25, 0.5, 0.75, 0.95, 0.999]
    together = quantiles(model, Q, levels)
    assert together.shape == (len(Q), 7), f"7 levels got quantiles of shape {together.shape}"
    found = [together, quantiles(model, Q, [0.75, 0.05]), quantiles(model, Q, [0.5])]
    return np.hstack(found), np.hstack([np.sort(together), together[:, [4, 1]], together[:, [3]]])


def mean_among_quantiles(use: Use, X: Any, y: Any, Q: Any, quantiles: Callable[..., Any]) -> Pair:
    """The prediction lies between the quantiles at 0.1% and 99.9%, when the labels are far from standardized."""
    model = use.fit(X, y + 64)
    found, (low, high) = use.ask(model, Q), np.sort(quantiles(model, Q, [0.001, 0.999])).T
    return found, np.clip(found, low, high)


def labels_count(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The lowest labels and the highest ones reach the model: when the two at either end are swapped, it notices."""
    expected, order = use.usual(X, y, Q), np.argsort(y)

    def change(rows: Any) -> Any:
        swapped = y.copy()
        swapped[rows] = y[rows[::-1]]
        return np.abs(use.answer(X, swapped, Q) - expected).max()

    for end, rows in (("lowest", order[:2]), ("highest", order[-2:])):
        is_noticed = change(rows) != 0
        # An untrained network can heed labels so little that so small a swap is rounded away.
        if not is_noticed and 0 < change(order[[0, -1]]) * np.ptp(y[rows]) / np.ptp(y) < 1e-6 * np.abs(expected).max():
            raise SkipTest("its answers depend too little on the labels to tell")
        assert is_noticed, f"the two {end} labels make no difference"
    return expected, expected


def scikit_learn(use: Use, X: Any, y: Any, Q: Any, check: str) -> Pair:
    """scikit-learn's own check passes."""
    if not hasattr(estimator_checks, check):
        raise SkipTest(f"this scikit-learn has no {check}")
    model = use.make()
    getattr(estimator_checks, check)(type(model).__name__, model)
    return 0.0, 0.0


def contracts(subject: Subject) -> Iterator[Contract]:
    estimator, profile = subject.estimator, subject.profile
    if subject.task == "classification":
        yield Contract("outputs/likeliest-class/plain", likeliest_class)
        reader = _no_scores if subject.reader is predicted_classes else None
        for table in CLASSES:
            yield Contract(named("outputs/likeliest-class", table[-1]), likeliest_class, table, reader=reader)
        if hasattr(estimator, "predict_log_proba"):
            yield Contract("outputs/log-probabilities", log_probabilities)
    elif "return_std" in predict_parameters(estimator):
        yield Contract("outputs/deviation", deviation)
    if subject.task == "regression":
        yield Contract("outputs/labels-count/plain", labels_count, promise="every-label")
    if profile.quantiles:
        yield Contract("outputs/quantile-levels", levels_apart, arguments={"quantiles": profile.quantiles})
        yield Contract("outputs/mean-among-quantiles", mean_among_quantiles, arguments={"quantiles": profile.quantiles})
    for check in SCIKIT_LEARN:
        name = named("outputs/scikit-learn", check.removeprefix("check_").replace("_", "-"))
        yield Contract(name, scikit_learn, arguments={"check": check}, promise="scikit-learn")


def _no_scores(model: Any, Q: Any, **call: Any) -> Any:
    return np.zeros(len(Q))
