"""The plain table, and the steps that make it awkward. Scripts quote these, so they use NumPy alone."""

from typing import Any

import numpy as np

from tfmcert.contracts.contract import Data, step


def plain(rows: int = 40, columns: int = 4, classes: int = 0, seed: int = 0) -> Data:
    """Positive values that float32 holds exactly, skewed labels or unequal classes, and seven queries."""
    cells = np.random.RandomState(seed).uniform(size=(rows + 7, columns + 1))
    signal = 2 * cells[:rows, 0] + cells[:rows, -2] + 0.3 * cells[:rows, -1]
    index = np.arange(columns)
    X = (0.5 + (2 + index % 5) * cells[:, :-1] ** (1 + index % 2)).astype(np.float32).astype(float)
    share = signal.argsort().argsort() / rows
    y = (classes * share**1.3).astype(int) if classes else 3 + np.round(256 * signal**2) / 256
    return X[:rows], y, X[rows:]


@step("missing")
def missing(X: Any, y: Any, Q: Any) -> Data:
    X[1::5, 0] = X[2::7, -1] = Q[0, 0] = Q[1, -1] = Q[-1] = np.nan
    return X, y, Q


@step("missing")
def missing_in_queries(X: Any, y: Any, Q: Any) -> Data:
    Q[0, 0] = Q[1, -1] = Q[-1] = np.nan
    return X, y, Q


@step("missing")
def missing_in_every_row(X: Any, y: Any, Q: Any) -> Data:
    X[np.arange(len(X)), np.arange(len(X)) % X.shape[1]] = np.nan
    return X, y, Q


@step("missing", "unusual")
def empty_column(X: Any, y: Any, Q: Any) -> Data:
    return np.insert(X, 0, np.nan, axis=1), y, np.insert(Q, 0, np.nan, axis=1)


@step("unusual")
def constant_column(X: Any, y: Any, Q: Any) -> Data:
    return np.insert(X, 0, 7.0, axis=1), y, np.insert(Q, 0, 7.0, axis=1)


@step("unusual")
def constant_in_context(X: Any, y: Any, Q: Any) -> Data:
    X[:, 0] = Q[0, 0] = 7.0
    return X, y, Q


@step("missing", "unusual")
def nearly_empty(X: Any, y: Any, Q: Any) -> Data:
    """One column is empty in the context alone, and one has a single value beside its missing cells."""
    X[:, 1 % X.shape[1]] = np.nan
    X[:, -1] = np.where(np.arange(len(X)) % 3, 2.0, np.nan)
    Q[0, -1] = 2.0
    return X, y, Q


@step("featureless")
def all_constant(X: Any, y: Any, Q: Any) -> Data:
    return np.full_like(X, 7.0), y, np.full_like(Q, 7.0)


@step("unusual")
def duplicates(X: Any, y: Any, Q: Any) -> Data:
    """Rows repeat with other labels, and the first queries repeat a row of the context."""
    X[1::4] = Q[:2] = X[0]
    return X, y, Q


@step("unusual")
def discrete(X: Any, y: Any, Q: Any) -> Data:
    """The last two columns have few values, and the first query has a new one."""
    X[:, -2:], Q[:, -2:] = np.floor(X[:, -2:] / 2), np.floor(Q[:, -2:] / 2)
    Q[0, -1] = 9.0
    return X, y, Q


@step("unusual")
def whole(X: Any, y: Any, Q: Any) -> Data:
    return np.round(35 * X), y, np.round(35 * Q)


@step("unusual")
def beyond_int32(X: Any, y: Any, Q: Any) -> Data:
    return np.round(35 * X) * 2**28, y, np.round(35 * Q) * 2**28


@step("unusual")
def binary(X: Any, y: Any, Q: Any) -> Data:
    return 1.0 * (X > 1.5), y, 1.0 * (Q > 1.5)


@step("unusual")
def negative(X: Any, y: Any, Q: Any) -> Data:
    return X - 4, (y - 64 if y.dtype.kind == "f" else y), Q - 4


@step("unusual")
def outliers(X: Any, y: Any, Q: Any) -> Data:
    X[0, -1], Q[0, 0], Q[1, -1] = 1e4, 1e6, 1e4
    return X, y, Q


@step("unusual")
def far_queries(X: Any, y: Any, Q: Any) -> Data:
    Q[0], Q[-1] = 30 * Q[0], Q[-1] / 30
    return X, y, Q


@step("invalid")
def beyond_float32(X: Any, y: Any, Q: Any) -> Data:
    X[0, -1], Q[0, 0] = 1e40, -1e40
    return X, y, Q


@step("invalid")
def infinite(X: Any, y: Any, Q: Any) -> Data:
    X[0, -1], Q[0, 0] = np.inf, -np.inf
    return X, y, Q


@step("unusual")
def sorted_by_label(X: Any, y: Any, Q: Any) -> Data:
    order = np.argsort(y, kind="stable")[::-1]
    return X[order], y[order], Q


@step("unusual", task="regression")
def constant_labels(X: Any, y: Any, Q: Any) -> Data:
    return X, np.full_like(y, 5.0), Q


@step("unusual", task="regression")
def outlying_labels(X: Any, y: Any, Q: Any) -> Data:
    y[::16] += 300
    return X, y, Q


@step("unusual", task="regression")
def mostly_zero_labels(X: Any, y: Any, Q: Any) -> Data:
    return X, np.where(y > np.quantile(y, 0.8), y, 0.0), Q


@step("unusual", task="regression")
def whole_labels(X: Any, y: Any, Q: Any) -> Data:
    return X, np.round(16 * y), Q


@step("invalid", task="regression")
def missing_label(X: Any, y: Any, Q: Any) -> Data:
    y[0] = np.nan
    return X, y, Q


@step("unusual", task="classification")
def two_classes(X: Any, y: Any, Q: Any) -> Data:
    return X, np.minimum(y, 1), Q


@step("tiny", task="classification")
def one_class(X: Any, y: Any, Q: Any) -> Data:
    return X, np.zeros_like(y), Q


@step("unusual", task="classification")
def rare_class(X: Any, y: Any, Q: Any) -> Data:
    """The last class has a single row."""
    y[-1] = y.max() + 1
    return X, y, Q


@step("names", task="classification")
def named_classes(X: Any, y: Any, Q: Any) -> Data:
    """The names differ in length, and sort as the numbers did."""
    return X, np.array([f"{chr(97 + k)}{'x' * k}" for k in y]), Q


@step("unusual", task="classification")
def gapped_classes(X: Any, y: Any, Q: Any) -> Data:
    return X, 7 * y - 5, Q


@step("names", task="classification")
def numeral_classes(X: Any, y: Any, Q: Any) -> Data:
    """The names are text that looks like numbers, and sorts unlike them."""
    return X, (8 * y + 2).astype(str), Q
