"""A table for regression or classification, checked once. No warning quotes a cell."""

import hashlib
import unicodedata
import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tfmcert.data.features import in_plain_dtypes, with_declared_categories
from tfmcert.data.synthetic import Stream
from tfmcert.errors import InputError, TfmcertWarning, unknown
from tfmcert.geometry.manifold import Array

Task = Literal["regression", "classification"]
FEW_CLASSES, MANY_CLASSES = 10, 200
ROWS_PER_CLASS = 4
"""Whole numbers that recur less often than this on average are taken to be quantities."""


@dataclass(frozen=True)
class Table:
    """What contexts are drawn from, with its labels as numbers."""

    name: str
    target: str
    features: pd.DataFrame
    labels: Array
    """For classification, each row's index into `classes`."""
    classes: NDArray[Any] | None = None
    """The names of the classes, or None for regression."""


@dataclass(frozen=True, eq=False, repr=False)
class RawTable:
    """A table as its owner's own code would hand it to an estimator."""

    name: str
    target: str
    task: Task
    X: pd.DataFrame
    y: pd.Series
    notes: tuple[str, ...] = ()
    """What was left out or assumed, for the user to read."""

    def sample(self, rows: int, seed: int = 0) -> Self:
        """At most this many of its rows, in a random order."""
        chosen, total = Stream(seed).permutation(len(self.y))[:rows], len(self.y)
        note = [f"a sample of {rows:,} of the {total:,} rows of {self.name} is used"] if rows < total else []
        X, y = (part.iloc[chosen].reset_index(drop=True) for part in (self.X, self.y))
        return replace(self, X=X, y=y, notes=(*self.notes, *note))

    @property
    def digest(self) -> str:
        """Of the names, dtypes and values, in their order."""
        frame = pd.concat([self.X, self.y], axis=1)
        return hashlib.sha256((repr(list(map(str, frame.dtypes))) + frame.to_csv(index=False)).encode()).hexdigest()


def split_target(name: str, frame: pd.DataFrame, target: str | None, *, classes: bool = False) -> Table:
    """Take `target` as the labels, or else the last column. With `classes` its values are numbered."""
    features, column, where = _split(name, in_plain_dtypes(frame), target)
    labels, names = _classes(column, where) if classes else (_quantities(column, where), None)
    return Table(name, str(column.name), with_declared_categories(features), labels, names)


def split_raw(name: str, frame: pd.DataFrame, target: str | None, task: Task | None, at_least: int) -> RawTable:
    """As `split_target`, with nothing encoded. Without a task, the target's values decide it."""
    X, y, where = _split(name, frame, target)
    require_rows(name, len(y), at_least)
    with_declared_categories(X)  # For its warnings.
    plain = in_plain_dtypes(y.to_frame()).iloc[:, 0]
    if task is None:
        is_number = pd.api.types.is_any_real_numeric_dtype(plain)
        task = "regression" if is_number and not _may_be_classes(plain.to_numpy(np.float64)) else "classification"
        if is_number and task == "classification":
            _warn(f"{where} has few values, so they are read as classes; for a quantity, use --task regression")
    if task == "classification":
        _classes(plain, where)
    else:
        labels = _quantities(plain, where)
        y = y if pd.api.types.is_any_real_numeric_dtype(y) else pd.Series(labels, y.index, name=y.name)
    return RawTable(name, str(y.name), task, X.reset_index(drop=True), y.reset_index(drop=True))


def require_rows(name: str, rows: int, at_least: int) -> None:
    if rows < at_least:
        raise InputError(f"{name} is too small: at least {at_least} rows with a target are needed, and it has {rows}")


def _split(name: str, frame: pd.DataFrame, target: str | None) -> tuple[pd.DataFrame, pd.Series, str]:
    """The features and the target of the rows that have one, indexed by their place, and the target's description."""
    if frame.shape[1] < 2:
        raise InputError(f"{name} has only {frame.shape[1]} column; it needs a target and at least one feature")
    if frame.empty:
        raise InputError(f"{name} has no rows")
    columns = [str(column) for column in frame.columns]
    index = len(columns) - 1 if target is None else find_column(target, columns)
    where, frame = f"the target {columns[index]!r} of {name}", frame.reset_index(drop=True)
    missing = frame.iloc[:, index].isna()
    if missing.all():
        raise InputError(f"{where} is empty; choose another column with --target")
    if missing.any():
        _warn(f"{where} is missing in {missing.sum():,} of {len(frame):,} rows, which are left out")
        frame = frame[~missing]
    return frame.iloc[:, np.arange(len(columns)) != index], frame.iloc[:, index].infer_objects(), where


def _may_be_classes(labels: Array) -> bool:
    values = np.unique(labels)
    is_few = len(values) <= min(FEW_CLASSES, len(labels) / (2 * ROWS_PER_CLASS))
    return is_few and np.array_equal(values, values.round())


def _quantities(column: pd.Series, where: str) -> Array:
    if pd.api.types.is_datetime64_any_dtype(column):
        raise InputError(f"{where} is not numeric but a date; choose another with --target")
    labels: Array = pd.to_numeric(column, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
    if (strings := np.isnan(labels) & column.notna().to_numpy()).any():
        row = column.index[strings.argmax()] + 1
        stray = "" if strings.all() else f": row {row} holds {column.iloc[strings.argmax()]!r:.60}"
        raise InputError(
            f"{where} is not numeric{stray}; correct it, choose another column with --target, "
            "or use a classifier and --task classification"
        )
    _refuse_infinite(labels, column.index, where)
    if np.ptp(labels) == 0:
        raise InputError(f"{where} is constant: no label variance; choose another column with --target")
    if _may_be_classes(labels):
        _warn(
            f"{where} takes only {len(np.unique(labels))} values and is read as a quantity; "
            "if those are classes, use --task classification"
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
        _refuse_infinite(column.to_numpy(dtype=np.float64, na_value=np.nan), column.index, where)
        whole = not any(name % 1 for name in names)
        names = np.array([int(name) for name in names], dtype=object) if whole else names
        limit = min(MANY_CLASSES, len(codes) / ROWS_PER_CLASS) if whole else 0
    if len(names) == 1:
        raise InputError(f"{where} is constant: every row is of one class; choose another column with --target")
    if len(names) > max(2 * FEW_CLASSES, limit):
        raise InputError(
            f"{where} has {len(names):,} different values in {len(codes):,} rows, so it is continuous or an id and "
            "not classes; choose another column with --target, or use a regressor and --task regression"
        )
    _warn_of_respelled(names, codes, column.index, where)
    return codes.astype(np.float64), names


def _warn_of_respelled(names: NDArray[Any], codes: NDArray[Any], rows: pd.Index, where: str) -> None:
    spellings: dict[str, int] = {}
    for code, name in enumerate(map(str, names)):
        if (other := spellings.setdefault(loosely(name).rstrip("."), code)) != code:
            first, second = sorted(rows[np.argmax(codes == one)] + 1 for one in (other, code))
            _warn(
                f"{where} has nearly the same name in rows {first} and {second}, which are read as two classes; "
                "spell them alike if they are one"
            )
            return


def _refuse_infinite(labels: Array, rows: pd.Index, where: str) -> None:
    if (bad := ~np.isfinite(labels)).any():
        raise InputError(
            f"{where} is not finite in {bad.sum()} of {len(bad)} rows, first in row {rows[bad.argmax()] + 1}; "
            "remove those rows, or leave their target empty"
        )


def _warn(message: str) -> None:
    warnings.warn(message, TfmcertWarning, stacklevel=4)


def loosely(name: str) -> str:
    """Equal for names that differ only in letter case, spacing or the form of their characters."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(target: str, columns: list[str]) -> int:
    if target in columns:
        return columns.index(target)
    matches = [index for index, column in enumerate(columns) if loosely(column) == loosely(target)]
    if len(matches) > 1:
        raise InputError(f"{target!r} could mean any of {[columns[index] for index in matches]}; spell it exactly")
    if not matches:
        raise unknown("column", target, columns)
    return matches[0]
