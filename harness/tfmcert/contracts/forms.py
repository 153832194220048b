"""The forms in which a table is handed over. Each keeps every value, and is applied last, to one part at a time."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.contracts.case import Choice, declaring

FORMS: list[Choice] = []
SAME = "The same values give the same answers in another dtype, container, layout or index."
form = declaring(FORMS, "values", "form", parts="XQ", statement=SAME, cost=0.0)
labels = partial(form, parts="y")
in_frame = partial(form, implies=("frame",))
SINGLE, HALF = 5e-3, 5e-2
"""The floors for float32 and float16 inputs: an estimator may compute in them, and its solver then stops elsewhere."""


def cast(part: Any, dtype: str) -> Any:
    """Of a data frame, only the columns of floats are cast."""
    is_frame = isinstance(part, pd.DataFrame)
    return part.astype(dict.fromkeys(part.select_dtypes("float64"), dtype) if is_frame else dtype)


def _cast_features(dtype: str, need: str = "unusual", name: str = "", **fields: Any) -> None:
    form(need, name=name or dtype, slots=("dtype",), **fields)(partial(cast, dtype=dtype))


def _cast_labels(dtype: str, need: str = "unusual", **fields: Any) -> None:
    labels(need, name=f"{dtype}-labels", slots=("label-dtype",), **fields)(partial(cast, dtype=dtype))


_cast_features("object", "objects", excludes=("typed",))
# Beside an outlier a solver in float32 stops far earlier, and a query at a million magnifies the difference.
_cast_features("float32", floor=SINGLE, excludes=("outliers",))
_cast_features("int64", implies=("whole",), excludes=("missing", "invalid", "retyped"))
_cast_features("int64", name="int64/beyond-int32", implies=("beyond-int32",), plan="alone")
_cast_features("int64", name="integer-context", implies=("whole-context",), parts="X", plan="alone")
_cast_features("uint8", implies=("whole",), floor=SINGLE, plan="alone")
_cast_features("bool", implies=("binary",), floor=SINGLE, plan="alone")
_COARSE: dict[str, Any] = dict(floor=HALF, promise="half-precision", dominates=True, most_rows=3)
_cast_features("float16", implies=("whole",), excludes=("extremes",), **_COARSE)
_cast_labels("int64", implies=("whole-labels",))
_cast_labels("float32", implies=("whole-labels",), floor=SINGLE)
_cast_labels("uint8", implies=("whole-labels",), floor=SINGLE, plan="alone")
_cast_labels("bool", implies=("two-classes",), excludes=("class-names",))
_cast_labels("float64", task="classification", excludes=("class-names",))
_cast_labels("object", "objects", implies=("named-classes",))
_cast_labels("object", "objects", task="regression")


@form("markers", implies=("object", "missing"))
def none_for_missing(part: Any) -> Any:
    return np.where(pd.isna(part), None, part)


@form(slots=("layout",), excludes=("typed",))
def fortran_order(part: Any) -> Any:
    return np.asfortranarray(part) if isinstance(part, np.ndarray) else part


@form(slots=("layout",), parts="XyQ")
def strided(part: Any) -> Any:
    """A view that runs backwards through every second row of a larger array."""
    return np.repeat(part[::-1], 2, axis=0)[::-2] if isinstance(part, np.ndarray) else part


@form(parts="XyQ")
def read_only(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        part.flags.writeable = False
    return part


@form("lists", slots=("container", "label-container"), parts="XyQ", excludes=("typed",))
def lists(part: Any) -> Any:
    return np.asarray(part).tolist()


@form("frames", slots=("container",), cost=0.3)
def frame(part: Any) -> Any:
    """The columns' names are not in alphabetical order."""
    names = [f"x{number}" for number in range(part.shape[1], 0, -1)]
    return pd.DataFrame(part, columns=names) if isinstance(part, np.ndarray) else part


mixing = partial(form, "frames", "mixing", slots=("container",), excludes=("typed",), plan="alone")
mixing(name="frame-then-array", parts="X")(frame)
mixing(name="array-then-frame", parts="Q")(frame)


@in_frame("extension", slots=("dtype",), excludes=("retyped",))
def nullable(part: Any, backend: str = "numpy_nullable") -> Any:
    return part.convert_dtypes(convert_integer=False, dtype_backend=backend)


in_frame("extension", name="arrow", slots=("dtype",), excludes=("retyped",))(partial(nullable, backend="pyarrow"))
in_frame("extension", name="nullable/whole", slots=("dtype",), implies=("frame", "whole"), excludes=("invalid",))(
    partial(cast, dtype="Int64")
)


@form(slots=("string-dtype",), implies=("mixed",))
def categories(part: Any) -> Any:
    """Each part finds its own categories, so a string has one code in the context and another in the queries."""
    return part.astype({"word": "category"})


@form(implies=("categories",), parts="Q")
def shared_categories(part: Any) -> Any:
    """The queries list the context's categories, in another order and beside an unused one."""
    listed = part["word"].cat.categories.union(["red", "green", "blue", "unused"])
    return part.assign(word=part["word"].cat.set_categories(listed[::-1]))


@form(slots=("string-dtype",), implies=("mixed",), excludes=("nullable", "arrow"))
def object_words(part: Any) -> Any:
    return part.astype({"word": object})


@form("markers", slots=("string-dtype",), implies=("missing-words",))
def none_for_missing_words(part: Any) -> Any:
    return part.assign(word=part["word"].astype(object).where(part["word"].notna(), None))


@form("unusual", implies=("dates",), parts="Q", excludes=("arrow",))
def other_time_units(part: Any) -> Any:
    return part.assign(day=part["day"].dt.as_unit("ms"))


@in_frame("unusual", slots=("column-names",), aliases=("numbered-labels",))
def numbered_columns(part: Any) -> Any:
    """The columns are named by numbers that are not their positions."""
    return part.set_axis(range(10 * part.shape[1], 0, -10), axis=1)


@labels("series", slots=("label-container",))
def series(part: Any) -> Any:
    return pd.Series(part)


@labels("series", "extension", slots=("label-container", "label-dtype"))
def nullable_labels(part: Any) -> Any:
    return pd.Series(part).convert_dtypes()


@labels("series", "extension", slots=("label-container", "label-dtype"), implies=("named-classes",))
def categorical_labels(part: Any) -> Any:
    """The categories are listed backwards, after an unused one."""
    return pd.Series(pd.Categorical(part, categories=["unused", *np.unique(part)[::-1]]))


def without_last_axis(answers: Any) -> Any:
    return answers[:, 0] if answers.shape[1:] == (1,) else answers


@labels("column", slots=("label-container",), undo=without_last_axis, plan="alone")
def label_column(part: Any) -> Any:
    return part[:, None]


indexed = partial(form, slots=("index",), parts="XyQ", implies=("frame", "series"))


@indexed()
def shuffled_index(part: Any) -> Any:
    return part.set_axis(np.roll(np.arange(len(part))[::-1], 3))


indexed("unusual", name="unlike-indices", parts="y")(shuffled_index)


@indexed("unusual")
def repeated_index(part: Any) -> Any:
    return part.set_axis([f"row {row % 3}" for row in range(len(part))])


# These two may be read as other values, so they are traits: they need only be answered.
last_trait = declaring(FORMS, "tables", "trait", parts="XQ", implies=("mixed",), plan="alone", excludes=("form",))


@last_trait("untyped")
def untyped_cells(part: Any) -> Any:
    return part.to_numpy(dtype=object)


@last_trait("repeated")
def repeated_labels(part: Any) -> Any:
    return part.set_axis([part.columns[-1], *part.columns[1:]], axis=1)
