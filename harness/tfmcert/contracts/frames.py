"""Steps that turn a table into data frames with columns of other kinds. Scripts quote these."""

from typing import Any

import numpy as np
import pandas as pd

from tfmcert.contracts.contract import Data, step


@step("frames", "text")
def mixed(X: Any, y: Any, Q: Any) -> Data:
    """Numbers, text and truth values. The queries lack one word of the context, and bring a new one."""
    words = np.array(["red", "green", "blue", "new"], dtype=object)
    context = pd.DataFrame(X).add_prefix("x").assign(word=words[np.arange(len(X)) % 3], flag=X[:, 0] > 1.5)
    queries = pd.DataFrame(Q).add_prefix("x").assign(word=words[[3, 1, 1, 0, 1, 0, 0]], flag=Q[:, 0] > 1.5)
    return context, y, queries


@step("frames", "text")
def familiar_words(X: Any, y: Any, Q: Any) -> Data:
    """The plainest text: the queries have only words of the context."""
    X, Q = (pd.DataFrame(part).add_prefix("x") for part in (X, Q))
    return X.assign(word=np.where(X.index % 2, "red", "blue")), y, Q.assign(word="red")


@step("missing")
def missing_words(X: Any, y: Any, Q: Any) -> Data:
    return X.assign(word=X["word"].mask(X.index % 6 == 1)), y, Q.assign(word=Q["word"].mask(Q.index == 1))


@step("frames", "text", "unusual")
def identifiers(X: Any, y: Any, Q: Any) -> Data:
    """Every row has a word of its own."""
    context, queries = pd.DataFrame(X).add_prefix("x"), pd.DataFrame(Q).add_prefix("x")
    return context.assign(id=[f"row {i}" for i in context.index]), y, queries.assign(id="row 1")


@step("frames", "dates")
def dates(X: Any, y: Any, Q: Any) -> Data:
    context, queries = (pd.DataFrame(part).add_prefix("x") for part in (X, Q))
    for part in (context, queries):
        part["x0"] = pd.to_datetime(18_000 + (100 * part["x0"]).round(), unit="D")
    return context, y, queries


@step("unusual")
def other_time_units(X: Any, y: Any, Q: Any) -> Data:
    return X.assign(x0=X["x0"].dt.as_unit("ns")), y, Q.assign(x0=Q["x0"].dt.as_unit("ms"))


@step("missing", "unusual")
def missing_dates(X: Any, y: Any, Q: Any) -> Data:
    """They have a time zone too."""
    X, Q = (part.assign(x0=part["x0"].dt.tz_localize("Etc/GMT-9").mask(part.index % 6 == 1)) for part in (X, Q))
    return X, y, Q


@step("unusual")
def numeric_words(X: Any, y: Any, Q: Any) -> Data:
    """The words of the context all look like numbers, and a query's does not."""
    digits = {"red": "10", "green": "2", "blue": "02"}
    return X.assign(word=X["word"].replace(digits)), y, Q.assign(word=Q["word"].replace(digits))


@step("unusual")
def numbered_categories(X: Any, y: Any, Q: Any) -> Data:
    numbers = {"red": 30, "green": -1, "blue": 7, "new": 0}
    X, Q = (part.assign(word=part["word"].map(numbers).astype("category")) for part in (X, Q))
    return X, y, Q


@step("extension", "missing")
def missing_flags(X: Any, y: Any, Q: Any) -> Data:
    X, Q = (part.assign(flag=part["flag"].astype("boolean").mask(part.index % 6 == 1)) for part in (X, Q))
    return X, y, Q


@step("unusual")
def only_words(X: Any, y: Any, Q: Any) -> Data:
    return X[["word"]], y, Q[["word"]]


@step("untyped")
def untyped_cells(X: Any, y: Any, Q: Any) -> Data:
    """Numbers, words and truth values lie in one array of objects."""
    return X.to_numpy(dtype=object), y, Q.to_numpy(dtype=object)


@step("jumbled")
def words_among_numbers(X: Any, y: Any, Q: Any) -> Data:
    X, Q = (part.assign(word=[1 if word == "red" else word for word in part["word"]]) for part in (X, Q))
    return X, y, Q


@step("retyped")
def empty_then_words(X: Any, y: Any, Q: Any) -> Data:
    """A column is empty in the context, and so of floats, and has words in the queries."""
    return X.assign(word=np.nan), y, Q


@step("retyped")
def constant_then_words(X: Any, y: Any, Q: Any) -> Data:
    return X.assign(word=1.0), y, Q


@step("retyped")
def words_then_numbers(X: Any, y: Any, Q: Any) -> Data:
    return X, y, Q.assign(word=np.arange(len(Q)))


@step("unusual")
def numbered_labels(X: Any, y: Any, Q: Any) -> Data:
    """The columns are labelled by numbers that are not their positions."""
    numbers = range(10 * X.shape[1], 0, -10)
    return X.set_axis(numbers, axis=1), y, Q.set_axis(numbers, axis=1)


@step("repeated")
def repeated_labels(X: Any, y: Any, Q: Any) -> Data:
    labels = [X.columns[-1], *X.columns[1:]]
    return X.set_axis(labels, axis=1), y, Q.set_axis(labels, axis=1)
