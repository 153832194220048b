"""From a data frame of any make and dtypes to what every package accepts: one float matrix, with NaN for a gap."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from tfmcert.errors import InputError, TfmcertWarning
from tfmcert.geometry.manifold import Array

MAX_FEATURES = 5000
FEW_CATEGORIES = 10
TIMES = ("date", "datetime", "datetime64", "timedelta", "timedelta64", "period")


def from_any_make(values: Any, name: str) -> Any:
    """A data frame of another library, such as Polars or Arrow, as pandas. Anything else is returned as it is."""
    if isinstance(values, pd.DataFrame):
        return values
    frame = nw.from_native(values, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise InputError(f"{name} is a lazy frame, whose rows have no fixed order; collect it first")
    return frame.to_pandas() if isinstance(frame, nw.DataFrame) else values


def in_plain_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    """So that equal values are encoded alike, however they were stored."""
    plain = frame.infer_objects()
    for index, dtype in enumerate(plain.dtypes):
        if pd.api.types.is_extension_array_dtype(dtype):
            plain.isetitem(index, _plain(plain.iloc[:, index]).array)
    return plain


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.ArrowDtype):
        column = pa.array(column).to_pandas().rename(column.name)
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.inferred_type in TIMES:
        column = column.astype(object).infer_objects()
    return column.dt.to_timestamp() if isinstance(column.dtype, pd.PeriodDtype) else column


def check_width(name: str, features: int) -> None:
    if features > MAX_FEATURES:
        raise InputError(f"{name} has {features:,} features, and the limit is {MAX_FEATURES:,}; select some")


def encode_features(X: Any, X_query: Any) -> tuple[Array, Array]:
    """A string becomes its rank among the context's values, and dates become days.

    Only the context decides the encoding, so one query cannot change another's prediction.
    """
    X, X_query = from_any_make(X, "X"), from_any_make(X_query, "X_query")
    context, queries = _as_frame(X, "X"), _as_frame(X_query, "X_query")
    if context.shape[1] != queries.shape[1]:
        raise InputError(f"X has {context.shape[1]} features and X_query has {queries.shape[1]}")
    if (
        isinstance(X, pd.DataFrame)
        and isinstance(X_query, pd.DataFrame)
        and not context.columns.equals(queries.columns)
    ):
        if set(context.columns) != set(queries.columns) or context.columns.has_duplicates:
            raise InputError("X and X_query must have the same column names, and in the same order if any repeats")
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
    """By the context's means and standard deviations. A missing value becomes the mean."""
    centre, scale = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
    context, queries = (np.nan_to_num((rows - centre) / np.where(scale > 0, scale, 1.0)) for rows in (X, X_query))
    return context, queries


def _as_frame(values: Any, name: str) -> pd.DataFrame:
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    if np.ndim(values) != 2 or 0 in np.shape(values):
        raise InputError(f"{name} must have shape (rows, features), not {np.shape(values)}")
    check_width(name, np.shape(values)[1])
    return in_plain_dtypes(pd.DataFrame(values.toarray() if sparse.issparse(values) else values))


def with_declared_categories(features: pd.DataFrame) -> pd.DataFrame:
    """Warn once for a whole table of text that looks like quantities, and mark it so that no context warns again."""
    declared = features.copy(deep=False)
    for index, (name, column) in enumerate(features.items()):
        if pd.api.types.infer_dtype(column) == "string":
            if pd.to_numeric(column, errors="coerce").count() < column.count():
                _warn_if_meant_as_numbers(name, column.dropna().unique())
            declared.isetitem(index, column.astype("category"))
    return declared


def _encode(context: pd.Series, queries: pd.Series) -> Array:
    both = pd.concat([context, queries], ignore_index=True)
    if pd.api.types.infer_dtype(both) in ("date", "datetime"):  # as objects, which is how Parquet's dates arrive
        both = pd.to_datetime(both, utc=True)
    if pd.api.types.is_datetime64_any_dtype(both):
        both = both - both[: len(context)].min()
    if pd.api.types.is_timedelta64_dtype(both):
        both = both / pd.Timedelta(days=1)
    try:
        numbers = pd.to_numeric(both)
    except (TypeError, ValueError):
        ranks = {text: rank for rank, text in enumerate(sorted(set(map(str, context.dropna()))))}
        if not isinstance(context.dtype, pd.CategoricalDtype):
            _warn_if_meant_as_numbers(context.name, list(ranks))
        numbers = both.astype(object).map(lambda value: ranks.get(str(value), np.nan))
    if pd.api.types.is_complex_dtype(numbers):
        raise InputError(f"column {context.name!r} holds complex numbers; split it into two columns")
    encoded: Array = numbers.to_numpy(dtype=np.float64, na_value=np.nan)
    return encoded


def look_like_numbers(categories: Collection[str]) -> bool:
    """Numbers with units or currency codes, dates in mixed spellings, or numbers with a stray marker."""
    numeric = sum(bool(re.match(r"\W*\d|\D{1,3}[ $]-?\d", category)) for category in categories)
    return numeric > max(FEW_CATEGORIES, len(categories) / 2)


def _warn_if_meant_as_numbers(column: object, categories: Collection[str]) -> None:
    if look_like_numbers(categories):
        warnings.warn(
            f"column {column!r} is read as categories, though most of its values look like numbers or dates; "
            "if it holds quantities, write them as plain numbers without units, and dates as YYYY-MM-DD",
            TfmcertWarning,
            stacklevel=2,
        )
