"""A regression table, checked once."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tfmcert.errors import InputError, unknown
from tfmcert.geometry.manifold import Array


@dataclass(frozen=True)
class Table:
    name: str
    target: str
    features: pd.DataFrame
    labels: Array


def split_target(name: str, frame: pd.DataFrame, target: str | None, *, classes: bool = False) -> Table:
    """Take `target` as the labels, or else the last column. With `classes` its values are numbered."""
    if frame.shape[1] < 2:
        raise InputError(f"{name} has only {frame.shape[1]} column; it needs a target and at least one feature")
    if frame.empty:
        raise InputError(f"{name} has no rows")
    columns = [str(column) for column in frame.columns]
    index = len(columns) - 1 if target is None else _find(target, columns)
    column = frame.iloc[:, index]
    if classes:
        column = pd.Series(pd.factorize(column, sort=True)[0]).where(column.notna().to_numpy())
    if pd.api.types.is_datetime64_any_dtype(column):
        raise InputError(
            f"the target {columns[index]!r} of {name} is not numeric but a date; choose another with --target"
        )
    labels = pd.to_numeric(column, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
    where = f"the target {columns[index]!r} of {name}"
    if (text := np.isnan(labels) & column.notna().to_numpy()).any():
        raise InputError(
            f"{where} is not numeric: row {text.argmax() + 1} holds {column.iloc[text.argmax()]!r}; "
            "correct it, or choose another column with --target"
        )
    if (bad := ~np.isfinite(labels)).any():
        raise InputError(
            f"{where} is missing or not finite in {bad.sum()} of {len(bad)} rows, first in row {bad.argmax() + 1}; "
            "remove those rows"
        )
    if np.ptp(labels) == 0:
        raise InputError(f"{where} is constant: no label variance, every value is {labels[0]:g}")
    return Table(name, columns[index], frame.iloc[:, np.arange(len(columns)) != index], labels)


def _find(target: str, columns: list[str]) -> int:
    if target in columns:
        return columns.index(target)
    matches = [index for index, column in enumerate(columns) if column.strip().lower() == target.strip().lower()]
    if len(matches) > 1:
        raise InputError(f"{target!r} could mean any of {[columns[index] for index in matches]}; spell it exactly")
    if not matches:
        raise unknown("column", target, columns)
    return matches[0]
