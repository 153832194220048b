"""Small prediction tasks. Each depends on its seed and number alone, so two processes draw the same ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.data.sources import EMBEDDED
from tfmcert.data.synthetic import Stream
from tfmcert.data.table import RawTable
from tfmcert.geometry.manifold import Array

FEWEST_ROWS, MOST_ROWS, QUERIES = 40, 200, 128
ROWS_PER_CLASS = 5
"""A context has so many of each class where it can, since some classifiers cross-validate."""
MOST_CLASSES, MOST_COLUMNS = 5, 10
"""Those of an installed table are sampled down to these, which keeps a task cheap and within any model's limits."""
GAPS = "generated/gaps"
"""The one built-in table that a sound estimator may be unable to take."""


@dataclass(frozen=True)
class Problem:
    X: Any
    y: Any
    X_query: Any
    truth: Any
    seed: int
    """For the global generators, and an unseeded estimator's own, while it works on this task."""


def _linear(stream: Stream, X: Array) -> Array:
    return X @ stream.normal(X.shape[1])


def _smooth(stream: Stream, X: Array) -> Array:
    waves: Array = np.cos(0.8 * X[:, :3] @ stream.normal(3, 8) + 2 * np.pi * stream.uniform(8)) @ stream.normal(8)
    return waves


def _steps(stream: Stream, X: Array) -> Array:
    return _linear(stream, np.heaviside(X[:, :4] - 0.5 * stream.normal(X[:, :4].shape[1]), 0))


def _generated(family: str, classify: bool, stream: Stream, rows: int) -> tuple[Array, Array]:
    """A new function for each task. Classes are ranges of its noisy values."""
    X = stream.normal(rows, _between(stream, 16, 28) if family == "wide" else _between(stream, 3, 8))
    if family == "categories":
        X[:, :2] = np.floor(stream.uniform(rows, 2) * [2, 6])
        signal = stream.normal(6)[X[:, 1].astype(int)] + _linear(stream, X[:, [0, 2]])
    elif family == "products":
        signal = X[:, 0] * X[:, 1] + _linear(stream, X[:, :3])
    else:
        signal = {"smooth": _smooth, "steps": _steps}.get(family, _linear)(stream, X[:, :10])
    # The outliers' noise is Student's t with 3 degrees of freedom.
    spread = np.sqrt(np.mean(stream.normal(3, rows) ** 2, axis=0)) if family == "outliers" else 1.0
    y = signal / signal.std() + (0.15 + 0.45 * stream.uniform(1)) * stream.normal(rows) / spread + stream.normal(1)
    if family == "skewed":
        X, y = np.exp(0.6 * X), np.exp(0.5 * y)
    elif family == "units":
        X, y = (X + 3 * stream.normal(X.shape[1])) * 10 ** (4 * stream.uniform(X.shape[1]) - 2), 1000 * (y + 20)
    elif family == "gaps":
        X[stream.uniform(*X.shape) < 0.1] = np.nan
    if classify:
        shares = np.cumsum(0.3 + stream.uniform(_between(stream, 2, MOST_CLASSES)))
        y = stream.permutation(len(shares))[np.searchsorted(np.quantile(y, shares[:-1] / shares[-1]), y)]
    # With the signal always in the first columns, a lucky seed for sampling columns would be a better model.
    return X[:, stream.permutation(X.shape[1])], y


@cache
def _installed(name: str) -> tuple[Array, Any]:
    frame = EMBEDDED[name]()
    target = frame.iloc[:, -1]
    labels = target.to_numpy(float) if target.dtype.kind == "f" else pd.factorize(target, sort=True)[0]
    return frame.iloc[:, :-1].to_numpy(float), labels


def _from_installed(name: str, classify: bool, stream: Stream, rows: int) -> tuple[Array, Array]:
    """For regression, a table of classes gives one of its measurements as the target.

    That gets some noise. Another column can all but determine it, and ratios of losses near zero are wild.
    """
    X, y = _installed(name)
    columns = stream.permutation(X.shape[1])
    if classify:
        y = stream.permutation(int(y.max()) + 1)[y]
        X, y = X[y < MOST_CLASSES], y[y < MOST_CLASSES]
    elif y.dtype.kind != "f":
        measured, columns = X[:, columns[0]], columns[1:]
        y = measured + 0.25 * measured.std() * stream.normal(len(y))
    chosen = stream.permutation(len(y))[:rows]
    return X[np.ix_(chosen, columns[:MOST_COLUMNS])], y[chosen]


FAMILIES = ("linear", "smooth", "steps", "products", "categories", "skewed", "outliers", "units", "wide", "gaps")
INSTALLED = {
    "regression": ("diabetes", "wine", "breast_cancer", "iris", "gp_one_sided"),
    "classification": ("iris", "wine", "breast_cancer", "digits", "synthetic_classes"),
}


def _built_in(task: str) -> dict[str, Callable[[bool, Stream, int], tuple[Array, Array]]]:
    installed = {name: partial(_from_installed, name) for name in INSTALLED[task]}
    return installed | {f"generated/{family}": partial(_generated, family) for family in FAMILIES}


def _from_own(table: RawTable, stream: Stream, rows: int) -> tuple[Any, Any]:
    """Random rows, and one more if they all have one label. Only they are sorted, since a table can be long."""
    keys, labels = stream.uniform(len(table.y)), table.y.to_numpy()
    chosen = np.argpartition(keys, min(rows, len(keys)) - 1)[:rows]
    chosen = chosen[np.argsort(keys[chosen])]
    if np.all(labels[chosen] == labels[chosen[0]]):
        chosen = np.append(chosen, np.argmin(keys + (labels == labels[chosen[0]])))
    return table.X.iloc[chosen], table.y.iloc[chosen]


@dataclass(frozen=True)
class Problems:
    """An endless series in which the tables take turns: the user's `own`, or else the built-in ones."""

    task: str
    seed: int
    own: Sequence[RawTable] = ()

    @property
    def names(self) -> list[str]:
        return [table.name for table in self.own] or list(_built_in(self.task))

    def __getitem__(self, index: int) -> Problem:
        stream, classify, turn = Stream(self.seed, index), self.task == "classification", index % len(self.names)
        rows = round(FEWEST_ROWS * (MOST_ROWS / FEWEST_ROWS) ** stream.uniform(1).item())
        seed = _between(stream, 0, 2**31 - 1)
        if self.own:
            X, y = _from_own(self.own[turn], stream, rows + QUERIES)
        else:
            X, y = _built_in(self.task)[self.names[turn]](classify, stream, rows + QUERIES)
        inside = _in_context(np.asarray(y), rows, classify)
        X = X if self.own else X[:, np.ptp(X[inside], axis=0) != 0]
        return Problem(X[inside], y[inside], X[~inside], np.asarray(y[~inside]), seed)


def _in_context(labels: Any, rows: int, classify: bool) -> Any:
    """A mask of about the first `rows` of shuffled rows, with every class, or two values, and a third left over."""
    strata = pd.factorize(labels)[0] if classify else (labels == labels[0]).astype(int)
    inside = np.arange(len(labels)) < min(rows, 2 * len(labels) // 3)
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        inside[members[: min(ROWS_PER_CLASS, (len(members) + 1) // 2)]] = True
    return inside


def _between(stream: Stream, low: int, high: int) -> int:
    return low + int(stream.uniform(1).item() * (high - low + 1))
