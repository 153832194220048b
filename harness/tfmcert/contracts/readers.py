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


def quantiles_by_keyword(
    model: Any, Q: Any, levels: Sequence[float], keyword: str, method: str = "predict", **call: Any
) -> Any:
    """Estimators give either one array for each level or one column."""
    found = getattr(model, method)(Q, **{keyword: list(levels)}, **call)
    return np.column_stack(found) if isinstance(found, list) else np.reshape(found, (len(Q), len(levels)))
