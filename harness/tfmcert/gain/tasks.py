"""A family of tasks by name, on synthetic features or on a table's."""

from typing import Any

import numpy as np

from tfmcert.data.features import encode_features, standardize_features
from tfmcert.data.stream import Stream
from tfmcert.errors import InputError, unknown
from tfmcert.geometry.manifold import Array
from tfmcert_controls.families import FAMILIES, FEATURES, QUERIES, ROWS, Family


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
