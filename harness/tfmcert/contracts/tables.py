"""The plain table, and the traits that make it awkward. They are applied in the order in which they stand here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.contracts.case import Choice, Table, Variant, declaring

TRAITS: list[Choice] = []
trait = declaring(TRAITS, "tables", "trait")
degenerate = partial(trait, dominates=True, most_rows=2)
typed = partial(trait, tags=("typed",))
words = partial(typed, "frames", "text", slots=("strings",), cost=1.6)
QUERIES = 7
"""The odd ones are the first two and the last."""


def plain(rows: int = 40, columns: int = 4, classes: int = 0) -> Table:
    """Positive values that float32 holds exactly, and skewed labels or unequal classes."""
    cells = np.random.RandomState(0).uniform(size=(rows + QUERIES, columns + 1))
    signal = 2 * cells[:rows, 0] + cells[:rows, -2] + 0.3 * cells[:rows, -1]
    index = np.arange(columns)
    X = (0.5 + (2 + index % 5) * cells[:, :-1] ** (1 + index % 2)).astype(np.float32).astype(float)
    share = signal.argsort().argsort() / rows
    y = (classes * share**1.3).astype(int) if classes else 3 + np.round(256 * signal**2) / 256
    return X[:rows], y, X[rows:]


def take(part: Any, rows: Any) -> Any:
    return part[rows] if isinstance(part, np.ndarray) else part.iloc[rows].reset_index(drop=True)


def stacked(*parts: Any) -> Any:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else pd.concat(parts, ignore_index=True)


def framed(part: Any) -> Any:
    return pd.DataFrame(part).add_prefix("x") if isinstance(part, np.ndarray) else part


def with_numbers(part: Any, change: Callable[[Any], Any]) -> Any:
    """Change the columns of floats, as one array, and leave the others."""
    if isinstance(part, np.ndarray):
        return change(part.copy())
    part, names = part.copy(), part.select_dtypes("float64").columns
    if len(names):
        part[names] = change(part[names].to_numpy(copy=True))
    return part


def kinds_in(table: Table) -> tuple[str, ...]:
    """Those of a user's table that an estimator need not take."""
    cells = stacked(table[0], table[2])
    kinds = {dtype.kind for dtype in cells.dtypes}
    present = dict(frames=True, flags="b" in kinds, text=kinds - set("biufmM"), dates="M" in kinds)
    present["missing"] = cells.isna().any(axis=None)
    return tuple(kind for kind, is_there in present.items() if is_there)


def sized(name: str, variant: Variant, need: str = "unusual", **fields: Any) -> Choice:
    size = variant.size
    cost = max(1.0, (size.get("rows", 40) + QUERIES) * (size.get("columns", 4) + 4) / (47 * 8))
    needs = (need, "classes") if size.get("classes", 0) > 10 else (need,)
    tags = ("large",) * (cost >= 8) + ("more-rows",) * (size.keys() == {"rows"} and size["rows"] > 100)
    about: dict[str, Any] = dict(slots=tuple(size), needs=needs, tags=tags, cost=cost, implies=variant.table)
    about |= dict(most_rows=1 if cost >= 8 else 3, task="classification" if "classes" in size else None)
    return Choice("tables", name, "trait", variant=variant, aliases=("sizes",), **about | fields)


SIZES = [
    sized("one-row", Variant(size=dict(rows=1)), "tiny", plan="alone"),
    sized("two-rows", Variant(size=dict(rows=2)), "tiny", plan="alone"),
    sized("few-rows", Variant(size=dict(rows=7)), dominates=True, most_rows=3),
    sized("one-column", Variant(size=dict(columns=1)), dominates=True, most_rows=2),
    sized("129-rows", Variant(size=dict(rows=129))),
    sized("17-columns", Variant(size=dict(columns=17)), excludes=("more-rows",)),
    *(sized(f"{count}-rows", Variant(size=dict(rows=count)), plan="search") for count in (12, 13, 33, 64, 65, 257)),
    *(sized(f"{count}-columns", Variant(size=dict(columns=count)), plan="search") for count in (2, 3, 8, 33)),
]
LARGE = {
    "wide": Variant(size=dict(rows=24, columns=130)),
    "long": Variant(size=dict(rows=1100)),
    "many-classes": Variant(size=dict(rows=80, classes=12)),
}
"""For an estimator that does not say where its code path changes."""


@trait("unusual")
def discrete(X: Any, y: Any, Q: Any) -> Table:
    """The last two columns have few values, and the first query has a new one."""
    X[:, -2:], Q[:, -2:] = np.floor(X[:, -2:] / 2), np.floor(Q[:, -2:] / 2)
    Q[0, -1] = 9.0
    return X, y, Q


@trait("unusual", slots=("extremes",))
def outliers(X: Any, y: Any, Q: Any) -> Table:
    X[0, -1], Q[0, 0], Q[1, -1] = 1e4, 1e6, 1e4
    return X, y, Q


@trait("unusual", slots=("extremes",))
def far_queries(X: Any, y: Any, Q: Any) -> Table:
    Q[0], Q[-1] = 30 * Q[0], Q[-1] / 30
    return X, y, Q


@trait("invalid", slots=("extremes",), plan="alone")
def beyond_float32(X: Any, y: Any, Q: Any) -> Table:
    X[0, -1], Q[0, 0] = 1e40, -1e40
    return X, y, Q


@trait("invalid", slots=("extremes",), plan="alone")
def infinite(X: Any, y: Any, Q: Any) -> Table:
    X[0, -1], Q[0, 0] = np.inf, -np.inf
    return X, y, Q


@trait("unusual", slots=("values",))
def whole(X: Any, y: Any, Q: Any) -> Table:
    return np.round(35 * X), y, np.round(35 * Q)


@trait("unusual", slots=("values",), plan="alone")
def whole_context(X: Any, y: Any, Q: Any) -> Table:
    return np.round(35 * X), y, 35 * Q


@trait("unusual", slots=("values",), plan="alone")
def beyond_int32(X: Any, y: Any, Q: Any) -> Table:
    return np.round(35 * X) * 2**28, y, np.round(35 * Q) * 2**28


@trait("unusual", slots=("values",), plan="alone")
def binary(X: Any, y: Any, Q: Any) -> Table:
    return 1.0 * (X > 1.5), y, 1.0 * (Q > 1.5)


@trait("unusual", slots=("values",))
def negative(X: Any, y: Any, Q: Any) -> Table:
    return X - 4, (y - 64 if y.dtype.kind == "f" else y), Q - 4


@trait("unusual")
def duplicates(X: Any, y: Any, Q: Any) -> Table:
    """Rows repeat with other labels, and the first queries repeat a row of the context."""
    X[1::4] = Q[:2] = X[0]
    return X, y, Q


@trait("unusual", slots=("idle",), excludes=("one-column",))
def constant_in_context(X: Any, y: Any, Q: Any) -> Table:
    X[:, 0] = Q[0, 0] = 7.0
    return X, y, Q


@degenerate("featureless", slots=("values", "extremes"), excludes=("missing", "typed"))
def all_constant(X: Any, y: Any, Q: Any) -> Table:
    return np.full_like(X, 7.0), y, np.full_like(Q, 7.0)


@trait("missing", slots=("gaps",))
def missing(X: Any, y: Any, Q: Any) -> Table:
    X[1::5, 0] = X[2::7, -1] = Q[0, 0] = Q[1, -1] = Q[-1] = np.nan
    return X, y, Q


@trait("missing", slots=("gaps",))
def missing_in_queries(X: Any, y: Any, Q: Any) -> Table:
    Q[0, 0] = Q[1, -1] = Q[-1] = np.nan
    return X, y, Q


@trait("missing", slots=("gaps",), plan="alone")
def missing_in_every_row(X: Any, y: Any, Q: Any) -> Table:
    X[np.arange(len(X)), np.arange(len(X)) % X.shape[1]] = np.nan
    return X, y, Q


@trait("missing", "unusual", slots=("gaps",), excludes=("one-column",))
def nearly_empty(X: Any, y: Any, Q: Any) -> Table:
    """One column is empty in the context alone, and one has a single value beside its missing cells."""
    X[:, 1 % X.shape[1]] = np.nan
    X[:, -1] = np.where(np.arange(len(X)) % 3, 2.0, np.nan)
    Q[0, -1] = 2.0
    return X, y, Q


def idle_column(X: Any, y: Any, Q: Any, value: float) -> Table:
    if isinstance(X, np.ndarray):
        return np.insert(X, 0, value, axis=1), y, np.insert(Q, 0, value, axis=1)
    X, Q = (part.assign(idle=value)[["idle", *part.columns]] for part in (X, Q))
    return X, y, Q


trait("missing", "unusual", name="empty-column", slots=("idle",))(partial(idle_column, value=np.nan))
trait("unusual", name="constant-column", slots=("idle",))(partial(idle_column, value=7.0))


@trait("unusual")
def sorted_by_label(X: Any, y: Any, Q: Any) -> Table:
    order = np.argsort(y, kind="stable")[::-1]
    return X[order], y[order], Q


@degenerate("unusual", slots=("labels",), task="regression")
def constant_labels(X: Any, y: Any, Q: Any) -> Table:
    return X, np.full_like(y, 5.0), Q


@trait("unusual", slots=("labels",), task="regression")
def outlying_labels(X: Any, y: Any, Q: Any) -> Table:
    y[::16] += 300
    return X, y, Q


@trait("unusual", slots=("labels",), task="regression")
def mostly_zero_labels(X: Any, y: Any, Q: Any) -> Table:
    return X, np.where(y > np.quantile(y, 0.8), y, 0.0), Q


@trait("unusual", slots=("labels",), task="regression")
def whole_labels(X: Any, y: Any, Q: Any) -> Table:
    return X, np.round(16 * y), Q


@trait("invalid", slots=("labels",), task="regression", plan="alone")
def missing_label(X: Any, y: Any, Q: Any) -> Table:
    y[0] = np.nan
    return X, y, Q


@trait("unusual", slots=("labels", "classes"), task="classification", tags=("class-count",))
def two_classes(X: Any, y: Any, Q: Any) -> Table:
    return X, np.minimum(y, 1), Q


@degenerate("tiny", slots=("labels", "classes"), task="classification")
def one_class(X: Any, y: Any, Q: Any) -> Table:
    return X, np.zeros_like(y), Q


@trait("unusual", slots=("labels", "classes"), task="classification")
def rare_class(X: Any, y: Any, Q: Any) -> Table:
    """The last class has a single row."""
    y[-1] = y.max() + 1
    return X, y, Q


@trait("names", slots=("class-names",), task="classification")
def named_classes(X: Any, y: Any, Q: Any) -> Table:
    """The names differ in length, and sort as the numbers did."""
    return X, np.array([f"{chr(97 + k)}{'x' * k}" for k in y]), Q


@trait("unusual", slots=("class-names",), task="classification")
def gapped_classes(X: Any, y: Any, Q: Any) -> Table:
    return X, 7 * y - 5, Q


@trait("names", slots=("class-names",), task="classification")
def numeral_classes(X: Any, y: Any, Q: Any) -> Table:
    """The names are strings that look like numbers, and sort unlike them."""
    return X, (8 * y + 2).astype(str), Q


def _with_column(table: Table, name: str, context: Any, queries: Any) -> Table:
    X, y, Q = table
    return framed(X).assign(**{name: context}), y, framed(Q).assign(**{name: queries})


def _with_words(table: Table, *names: Any, dtype: str | None = None) -> Table:
    """The queries lack the third word of the context, and bring a fourth."""
    codes = np.arange(len(table[0])) % 3, [3, 1, 1, 0, 1, 0, 0]
    return _with_column(table, "word", *(pd.Series([names[code] for code in part], dtype=dtype) for part in codes))


def _blanked(table: Table, name: str) -> Table:
    X, y, Q = table
    X, Q = (part.assign(**{name: part[name].mask(part.index % 6 == 1)}) for part in (X, Q))
    return X, y, Q


@words(implies=("flags",))
def mixed(*table: Any) -> Table:
    return _with_words(table, "red", "green", "blue", "new")


@words(plan="alone")
def familiar_words(*table: Any) -> Table:
    """The plainest strings: the queries have only those of the context."""
    return _with_words(table, "red", "blue", "red", "blue")


@words("unusual")
def numeric_words(*table: Any) -> Table:
    """The strings of the context all look like numbers, and a query's does not."""
    return _with_words(table, "10", "2", "02", "new")


@words("unusual")
def numbered_categories(*table: Any) -> Table:
    return _with_words(table, 30, -1, 7, 0, dtype="category")


@words("unusual")
def identifiers(X: Any, y: Any, Q: Any) -> Table:
    """Every row has a string of its own."""
    return _with_column((X, y, Q), "word", [f"row {row}" for row in range(len(X))], "row 1")


@words("jumbled", plan="alone")
def words_among_numbers(*table: Any) -> Table:
    return _with_words(table, 1, "green", "blue", "new")


@words("missing", "retyped")
def empty_then_words(*table: Any) -> Table:
    """A column is empty in the context, and so of floats, and has strings in the queries."""
    return _with_column(table, "word", np.nan, mixed(*table)[2]["word"])


@words("retyped", plan="alone")
def constant_then_words(*table: Any) -> Table:
    return _with_column(table, "word", 1.0, mixed(*table)[2]["word"])


@words("retyped", plan="alone")
def words_then_numbers(*table: Any) -> Table:
    return _with_column(table, "word", mixed(*table)[0]["word"], np.arange(QUERIES))


@typed("missing", implies=("mixed",))
def missing_words(*table: Any) -> Table:
    return _blanked(table, "word")


@typed("frames", "flags", cost=1.1)
def flags(X: Any, y: Any, Q: Any) -> Table:
    return _with_column((X, y, Q), "flag", *(framed(part).iloc[:, 0] > 1.5 for part in (X, Q)))


@typed("extension", "missing", implies=("flags",))
def missing_flags(X: Any, y: Any, Q: Any) -> Table:
    return _blanked((X.astype({"flag": "boolean"}), y, Q.astype({"flag": "boolean"})), "flag")


@typed("frames", "dates", cost=1.1)
def dates(X: Any, y: Any, Q: Any) -> Table:
    days = pd.to_datetime(18_000 + 137 * np.arange(len(X) + len(Q)) % 500, unit="D").as_unit("s")
    return _with_column((X, y, Q), "day", days[: len(X)], days[len(X) :])


@typed("missing", "unusual", implies=("dates",))
def missing_dates(X: Any, y: Any, Q: Any) -> Table:
    """They have a time zone too."""
    X, Q = (part.assign(day=part["day"].dt.tz_localize("Etc/GMT-9")) for part in (X, Q))
    return _blanked((X, y, Q), "day")


@typed("unusual", implies=("mixed",), plan="alone")
def only_words(X: Any, y: Any, Q: Any) -> Table:
    return X[["word"]], y, Q[["word"]]
