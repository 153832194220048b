"""How an output is read from a fitted estimator. Scripts quote these."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def predictions(model: Any, Q: Any, **call: Any) -> Any:
    return np.array(model.predict(Q, **call), dtype=float)


def probabilities(model: Any, Q: Any, **call: Any) -> Any:
    """The columns are put in the sorted order of the classes."""
    found = np.array(model.predict_proba(Q, **call), dtype=float)
    classes = getattr(model, "classes_", ())
    return found[:, np.argsort(classes)] if found.shape[1:] == np.shape(classes) else found


def predicted_classes(model: Any, Q: Any, **call: Any) -> Any:
    """For a classifier without probabilities. A class stands for its rank, or for its number."""
    found = np.asarray(model.predict(Q, **call))
    return 1.0 * (np.searchsorted(np.sort(model.classes_), found) if hasattr(model, "classes_") else found)


def with_quantiles(model: Any, Q: Any, quantiles: Callable[..., Any], **call: Any) -> Any:
    return np.column_stack([predictions(model, Q, **call), quantiles(model, Q, [0.1, 0.5, 0.9])])


def with_deviation(model: Any, Q: Any, reader: Callable[..., Any], **call: Any) -> Any:
    """The deviation is added to the mean, so that every column is in the labels' units."""
    mean, deviation = model.predict(Q, return_std=True, **call)
    return np.column_stack([reader(model, Q, **call), mean + deviation])


def with_classes(model: Any, Q: Any, reader: Callable[..., Any], **call: Any) -> Any:
    """The predicted class stands for its probability, which a tie does not make jump."""
    found, predicted = reader(model, Q, **call), np.asarray(model.predict(Q, **call))
    assert predicted.shape == (len(Q),), f"{len(Q)} queries got classes of shape {predicted.shape}"
    if not hasattr(model, "classes_"):
        return found
    classes = np.sort(model.classes_)
    assert set(predicted.tolist()) <= set(classes.tolist()), f"it predicts {set(predicted.tolist())} among {classes}"
    return np.column_stack([found, found[np.arange(len(Q)), np.searchsorted(classes, predicted)]])


def quantiles_by_keyword(
    model: Any, Q: Any, levels: Sequence[float], keyword: str, method: str = "predict", **call: Any
) -> Any:
    """Estimators give either a row for each query or one for each level."""
    ask = getattr(model, method)
    found = np.array(ask(Q, **{keyword: list(levels)}, **call), dtype=float)
    # A square answer does not show which, and that to a single query does.
    sample = np.array(ask(Q[:1], **{keyword: list(levels)}, **call)) if len(Q) == len(levels) > 1 else found
    is_by_level = sample.ndim > 1 and len(sample) == len(levels)
    return np.reshape(found.T if is_by_level else found, (len(Q), len(levels)))
