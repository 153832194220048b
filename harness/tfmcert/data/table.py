"""A table for regression or classification, checked once."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tfmcert.data.features import in_plain_dtypes, with_declared_categories
from tfmcert.errors import InputError, TfmcertWarning, unknown
from tfmcert.geometry.manifold import Array

FEW_CLASSES, MANY_CLASSES = 10, 200
ROWS_PER_CLASS = 4
"""Whole numbers that recur less often than this on average are taken to be quantities."""


@dataclass(frozen=True)
class Table:
    name: str
    target: str
    features: pd.DataFrame
    labels: Array
    """For classification, each row's index into `classes`."""
    classes: NDArray[Any] | None = None
    """The names of the classes, or None for regression."""


def split_target(name: str, frame: pd.DataFrame, target: str | None, *, classes: bool = False) -> Table:
    """Take `target` as the labels, or else the last column. With `classes` its values are numbered."""
    if frame.shape[1] < 2:
        raise InputError(f"{name} has only {frame.shape[1]} column; it needs a target and at least one feature")
    if frame.empty:
        raise InputError(f"{name} has no rows")
    frame = in_plain_dtypes(frame)
    columns = [str(column) for column in frame.columns]
    index = len(columns) - 1 if target is None else _find(target, columns)
    column, where = frame.iloc[:, index], f"the target {columns[index]!r} of {name}"
    labels, names = _classes(column, where) if classes else (_quantities(column, where), None)
    features = with_declared_categories(frame.iloc[:, np.arange(len(columns)) != index])
    return Table(name, columns[index], features, labels, names)


def _quantities(column: pd.Series, where: str) -> Array:
    if pd.api.types.is_datetime64_any_dtype(column):
        raise InputError(f"{where} is not numeric but a date; choose another with --target")
    labels: Array = pd.to_numeric(column, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
    if (text := np.isnan(labels) & column.notna().to_numpy()).any():
        raise InputError(
            f"{where} is not numeric: row {text.argmax() + 1} holds {column.iloc[text.argmax()]!r:.60}; "
            "correct it, choose another column with --target, or use --task classification"
        )
    _refuse_missing(~np.isfinite(labels), where)
    values = np.unique(labels)
    if len(values) == 1:
        raise InputError(f"{where} is constant: no label variance, every value is {labels[0]:g}")
    if len(values) <= min(FEW_CLASSES, len(labels) / (2 * ROWS_PER_CLASS)) and not (values % 1).any():
        warnings.warn(
            f"{where} takes only the values {', '.join(f'{value:g}' for value in values)} and is read as a quantity; "
            "if those are classes, use --task classification",
            TfmcertWarning,
            stacklevel=3,
        )
    return labels


def _classes(column: pd.Series, where: str) -> tuple[Array, NDArray[Any]]:
    try:
        codes, found = pd.factorize(column, sort=True)
    except (TypeError, NotImplementedError) as error:
        raise InputError(f"{where} holds several values in a cell; choose another column with --target") from error
    names = np.array(found.tolist(), dtype=object)
    limit = len(codes) / 2
    if pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column):
        _refuse_missing(~np.isfinite(column.to_numpy(dtype=np.float64, na_value=np.nan)), where)
        whole = not any(name % 1 for name in names)
        names = np.array([int(name) for name in names], dtype=object) if whole else names
        limit = min(MANY_CLASSES, len(codes) / ROWS_PER_CLASS) if whole else 0
    _refuse_missing(codes < 0, where)
    if len(names) == 1:
        raise InputError(f"{where} is constant: every row is of the class {names[0]!r:.60}")
    if len(names) > max(2 * FEW_CLASSES, limit):
        raise InputError(
            f"{where} has {len(names):,} different values in {len(codes):,} rows, so it is continuous or an id and "
            "not classes; choose another column with --target, or use a regressor and --task regression"
        )
    _warn_of_respelled(names, where)
    return codes.astype(np.float64), names


def _warn_of_respelled(names: NDArray[Any], where: str) -> None:
    spellings: dict[str, str] = {}
    for name in map(str, names):
        if (other := spellings.setdefault(name.casefold().strip().rstrip("."), name)) != name:
            warnings.warn(
                f"{where} holds both {other!r:.60} and {name!r:.60}, which are read as two classes; "
                "spell them alike if they are one",
                TfmcertWarning,
                stacklevel=4,
            )
            return


def _refuse_missing(bad: NDArray[np.bool_], where: str) -> None:
    if bad.any():
        raise InputError(
            f"{where} is missing or not finite in {bad.sum()} of {len(bad)} rows, first in row {bad.argmax() + 1}; "
            "remove those rows"
        )


def _find(target: str, columns: list[str]) -> int:
    if target in columns:
        return columns.index(target)
    matches = [index for index, column in enumerate(columns) if column.strip().lower() == target.strip().lower()]
    if len(matches) > 1:
        raise InputError(f"{target!r} could mean any of {[columns[index] for index in matches]}; spell it exactly")
    if not matches:
        raise unknown("column", target, columns)
    return matches[0]
