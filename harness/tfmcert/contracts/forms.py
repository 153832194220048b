"""Steps that keep every value and change how it is held. Scripts quote these, so they use NumPy and pandas alone."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.contracts.contract import Data, Step, step


def cast_features(X: Any, y: Any, Q: Any, dtype: str) -> Data:
    return X.astype(dtype), y, Q.astype(dtype)


def cast_labels(X: Any, y: Any, Q: Any, dtype: str) -> Data:
    return X, y.astype(dtype), Q


def features_as(dtype: str, need: str = "unusual") -> Step:
    return Step(dtype, partial(cast_features, dtype=dtype), frozenset({need}))


def labels_as(dtype: str, need: str = "unusual") -> Step:
    return Step(f"{dtype}-labels", partial(cast_labels, dtype=dtype), frozenset({need}))


@step("unusual")
def whole_context(X: Any, y: Any, Q: Any) -> Data:
    return np.round(35 * X), y, 35 * Q


@step("unusual")
def integer_context(X: Any, y: Any, Q: Any) -> Data:
    return X.astype(int), y, Q


@step()
def fortran_order(X: Any, y: Any, Q: Any) -> Data:
    return np.asfortranarray(X), y, np.asfortranarray(Q)


@step()
def strided(X: Any, y: Any, Q: Any) -> Data:
    """Views that run backwards through every second row of a larger array."""
    X, y, Q = (np.repeat(part[::-1], 2, axis=0)[::-2] for part in (X, y, Q))
    return X, y, Q


@step()
def read_only(X: Any, y: Any, Q: Any) -> Data:
    X, y, Q = X.copy(), y.copy(), Q.copy()
    X.flags.writeable = y.flags.writeable = Q.flags.writeable = False
    return X, y, Q


@step("lists")
def lists(X: Any, y: Any, Q: Any) -> Data:
    return X.tolist(), y.tolist(), Q.tolist()


@step("objects", "markers")
def none_for_missing(X: Any, y: Any, Q: Any) -> Data:
    return np.where(np.isnan(X), None, X), y, np.where(np.isnan(Q), None, Q)


@step("frames")
def frame(X: Any, y: Any, Q: Any) -> Data:
    """The columns' names are not in alphabetical order."""
    names = [f"x{k}" for k in range(X.shape[1], 0, -1)]
    return pd.DataFrame(X, columns=names), y, pd.DataFrame(Q, columns=names)


@step("frames", "unusual")
def numbered_columns(X: Any, y: Any, Q: Any) -> Data:
    numbers = range(X.shape[1], 0, -1)
    return pd.DataFrame(X, columns=numbers), y, pd.DataFrame(Q, columns=numbers)


@step("series")
def series(X: Any, y: Any, Q: Any) -> Data:
    return X, pd.Series(y), Q


@step("frames", "series")
def shuffled_index(X: Any, y: Any, Q: Any) -> Data:
    index = np.roll(np.arange(len(X))[::-1], 3)
    return pd.DataFrame(X).set_axis(index), pd.Series(y, index), pd.DataFrame(Q).set_axis(range(len(Q), 0, -1))


@step("frames", "series", "unusual")
def unlike_indices(X: Any, y: Any, Q: Any) -> Data:
    """The features and the labels are paired by position, whatever their indices say."""
    return pd.DataFrame(X), pd.Series(y, np.arange(len(y))[::-1]), pd.DataFrame(Q)


@step("frames", "series", "unusual")
def repeated_index(X: Any, y: Any, Q: Any) -> Data:
    index = [f"row {k % 3}" for k in range(len(X))]
    return pd.DataFrame(X).set_axis(index), pd.Series(y, index), pd.DataFrame(Q).set_axis(["row 0"] * len(Q))


@step("frames", "extension")
def nullable(X: Any, y: Any, Q: Any) -> Data:
    return pd.DataFrame(X).convert_dtypes(), y, pd.DataFrame(Q).convert_dtypes()


@step("frames", "extension")
def arrow(X: Any, y: Any, Q: Any) -> Data:
    X, Q = (pd.DataFrame(part).convert_dtypes(dtype_backend="pyarrow") for part in (X, Q))
    return X, y, Q


@step("frames", "mixing")
def frame_then_array(X: Any, y: Any, Q: Any) -> Data:
    return pd.DataFrame(X).add_prefix("x"), y, Q


@step("frames", "mixing")
def array_then_frame(X: Any, y: Any, Q: Any) -> Data:
    return X, y, pd.DataFrame(Q).add_prefix("x")


@step("text")
def categories(X: Any, y: Any, Q: Any) -> Data:
    """Each part finds its own categories, so a word has one code in the context and another in the queries."""
    return X.astype({"word": "category"}), y, Q.astype({"word": "category"})


@step("text")
def object_words(X: Any, y: Any, Q: Any) -> Data:
    return X.astype({"word": object}), y, Q.astype({"word": object})


@step("text", "markers")
def none_for_missing_words(X: Any, y: Any, Q: Any) -> Data:
    X, Q = (part.assign(word=part["word"].astype(object).where(part["word"].notna(), None)) for part in (X, Q))
    return X, y, Q


@step("text")
def shared_categories(X: Any, y: Any, Q: Any) -> Data:
    """The queries list the context's categories, in another order and beside an unused one."""
    words = ["unused", *Q["word"].cat.categories.union(X["word"].cat.categories)[::-1]]
    return X, y, Q.assign(word=Q["word"].cat.set_categories(words))


@step("series", "extension")
def nullable_labels(X: Any, y: Any, Q: Any) -> Data:
    return X, pd.Series(y).convert_dtypes(), Q


@step("series", "extension", task="classification")
def categorical_labels(X: Any, y: Any, Q: Any) -> Data:
    """The categories are listed backwards, after an unused one."""
    return X, pd.Series(pd.Categorical(y, categories=["unused", *np.unique(y)[::-1]])), Q
