"""Seeded draws of context, query and held-out rows."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tfmcert.data.features import encode_features
from tfmcert.data.synthetic import Stream
from tfmcert.data.table import Table
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array

MIN_ROWS = 5
"""With fewer, every curvature is separable at most label vectors, and X_sep says nothing."""
HELD_OUT = 512
MIN_HELD_OUT = 32


@dataclass(frozen=True)
class Context:
    X: pd.DataFrame
    y: Array
    """For classification, this and `y_held_out` hold indices into `classes`."""
    X_query: pd.DataFrame
    X_held_out: pd.DataFrame
    """Rows outside the context, on which accuracy is measured. The queries are the first of them."""
    y_held_out: Array
    classes: NDArray[Any] | None = None
    """The names of all the table's classes, or None for regression. The context may lack some."""

    @property
    def labels(self) -> NDArray[Any]:
        """What an estimator is fitted on: `y` for regression, and otherwise the classes' names or indices.

        Names are used if they are text that sorts as the indices do. So the columns of `predict_proba` are always
        those of `np.unique(y)`, and a baseline does not depend on what the classes are called.
        """
        if self.classes is None:
            return self.y
        indices, names = self.y.astype(int), self.classes.tolist()
        is_sorted_text = all(isinstance(name, str) for name in names) and names == sorted(names)
        return self.classes[indices] if is_sorted_text else indices

    @property
    def digest(self) -> str:
        """Of the values that a model is given. Column names and the file's format do not enter."""
        X, X_held_out = encode_features(self.X, self.X_held_out)
        digest = hashlib.sha256(f"{X.shape} {len(self.X_query)}".encode())
        for values in (X, self.y, X_held_out, self.y_held_out):
            digest.update((np.where(np.isnan(values), np.inf, values) + 0.0).astype("<f8").tobytes())
        return digest.hexdigest()


def draw_context(
    table: Table, rows: int, queries: int, seed: int = 0, index: int = 0, held_out: int = HELD_OUT
) -> Context:
    """Context number `index` of the series that `seed` names."""
    if rows < MIN_ROWS:
        raise InputError(f"too few rows: a context needs at least {MIN_ROWS}, not {rows}")
    if queries < 1 or seed < 0:
        raise InputError("there must be at least one query, and the seed cannot be negative")
    total, spare = len(table.labels), max(queries, MIN_HELD_OUT)
    if total < rows + spare:
        fix = f"use --rows {total - spare} or fewer" if total - spare >= MIN_ROWS else "bring a larger table"
        raise InputError(f"too few rows: {table.name} has {total}, and {rows} are needed plus {spare} held out; {fix}")
    order = Stream(seed, index).permutation(total)
    inside, outside = order[:rows], order[rows : rows + max(queries, held_out)]
    if np.ptp(table.labels[inside]) == 0:
        fault = "has no label variance" if table.classes is None else "holds only one class"
        raise InputError(f"context {index} of {table.name} {fault}; use more --rows or another --seed")
    X = table.features
    return Context(
        X.iloc[inside],
        table.labels[inside],
        X.iloc[outside[:queries]],
        X.iloc[outside],
        table.labels[outside],
        table.classes,
    )
