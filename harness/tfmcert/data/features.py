"""Features as every package accepts them: one float matrix, NaN where a value is missing."""

from typing import Any

import numpy as np
import pandas as pd

from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array


def encode_features(X: Any, X_query: Any) -> tuple[Array, Array]:
    """Text becomes its rank among the context's values, and dates become days.

    Only the context decides the encoding, so one query cannot change another's prediction.
    """
    context, queries = _as_frame(X, "X"), _as_frame(X_query, "X_query")
    if context.shape[1] != queries.shape[1]:
        raise InputError(f"X has {context.shape[1]} features and X_query has {queries.shape[1]}")
    if (
        isinstance(X, pd.DataFrame)
        and isinstance(X_query, pd.DataFrame)
        and not context.columns.equals(queries.columns)
    ):
        if set(context.columns) != set(queries.columns):
            raise InputError("X and X_query must have the same column names")
        queries = queries[context.columns]
    columns = [_encode(context.iloc[:, index], queries.iloc[:, index]) for index in range(context.shape[1])]
    encoded = np.stack(columns, axis=1)
    encoded[np.isinf(encoded)] = np.nan
    seen = pd.DataFrame(encoded[: len(context)])
    if not (seen.nunique() > 1).any():
        raise InputError("no feature varies within the context")
    encoded = encoded[:, seen.notna().any().to_numpy()]  # the packages disagree about empty columns
    return encoded[: len(context)], encoded[len(context) :]


def standardize_features(X: Array, X_query: Array) -> tuple[Array, Array]:
    """By the context's means and deviations. A missing value becomes the mean."""
    centre, scale = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
    context, queries = (np.nan_to_num((rows - centre) / np.where(scale > 0, scale, 1.0)) for rows in (X, X_query))
    return context, queries


def _as_frame(values: Any, name: str) -> pd.DataFrame:
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    if np.ndim(values) != 2 or 0 in np.shape(values):
        raise InputError(f"{name} must have shape (rows, features), not {np.shape(values)}")
    return pd.DataFrame(values).infer_objects()


def _encode(context: pd.Series, queries: pd.Series) -> Array:
    both = pd.concat([context, queries], ignore_index=True)
    if pd.api.types.is_datetime64_any_dtype(both):
        both = both - both[: len(context)].min()
    if pd.api.types.is_timedelta64_dtype(both):
        both = both / pd.Timedelta(days=1)
    try:
        numbers = pd.to_numeric(both)
    except (TypeError, ValueError):
        ranks = {text: rank for rank, text in enumerate(sorted(set(map(str, context.dropna()))))}
        numbers = both.astype(object).map(lambda value: ranks.get(str(value), np.nan))
    encoded: Array = numbers.to_numpy(dtype=np.float64, na_value=np.nan)
    return encoded
