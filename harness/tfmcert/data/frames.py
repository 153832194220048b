"""Data frames of any make, and columns of any dtype, as plain pandas."""

from typing import Any

import narwhals as nw
import pandas as pd
import pyarrow as pa

from tfmcert.errors import InputError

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
