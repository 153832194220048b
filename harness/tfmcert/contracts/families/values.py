"""The same values, in every dtype, container, memory layout and index."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import SkipTest

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.contract import Contract, Data, Pair, Step, named
from tfmcert.contracts.forms import features_as, labels_as
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use

SINGLE, HALF = 5e-3, 5e-2
"""The floors for float32 and float16 inputs: an estimator may compute in them, and its solver then stops elsewhere."""
OBJECTS = features_as("object", "objects")
WORDS = (frames.mixed,)
MISSING_WORDS = (frames.mixed, frames.missing_words)
CASES: tuple[tuple[tuple[Step, ...], tuple[Step, ...]], ...] = (
    ((), (OBJECTS, forms.fortran_order, forms.strided, forms.read_only, forms.lists)),
    ((), (forms.frame, forms.numbered_columns, forms.shuffled_index, forms.unlike_indices, forms.repeated_index)),
    ((), (forms.arrow, forms.frame_then_array, forms.array_then_frame)),
    ((), (forms.series, forms.nullable_labels)),
    ((tables.whole,), (features_as("int64"), forms.nullable)),
    ((tables.beyond_int32,), (features_as("int64"),)),
    ((tables.binary,), (OBJECTS,)),
    ((forms.whole_context,), (forms.integer_context,)),
    ((tables.missing,), (OBJECTS, forms.none_for_missing, forms.frame, forms.read_only)),
    ((tables.missing, forms.frame), (forms.nullable,)),
    ((forms.frame,), (OBJECTS,)),
    (WORDS, (forms.categories, forms.object_words, forms.shuffled_index, frames.numbered_labels)),
    ((frames.dates,), (frames.numbered_labels, frames.other_time_units)),
    (MISSING_WORDS, (forms.categories, forms.none_for_missing_words, forms.nullable)),
    ((*WORDS, forms.categories), (forms.shared_categories, frames.numbered_labels)),
    ((tables.whole_labels,), (labels_as("int64"), labels_as("object", "objects"))),
    ((tables.two_classes,), (labels_as("bool"), labels_as("float64"))),
    ((tables.named_classes,), (labels_as("object", "objects"), forms.categorical_labels)),
)
"""Each table, with the forms in which it must give the same answers."""
NARROW: tuple[tuple[tuple[Step, ...], Step], ...] = (
    ((), features_as("float32")),
    ((tables.missing,), features_as("float32")),
    ((tables.whole,), features_as("uint8")),
    ((tables.binary,), features_as("bool")),
    ((tables.whole_labels,), labels_as("float32")),
    ((tables.whole_labels,), labels_as("uint8")),
)


def unchanged(use: Use, X: Any, y: Any, Q: Any, change: Callable[..., Data]) -> Pair:
    """The same table, put another way, gives the same answers."""
    expected = use.usual(X, y, Q)
    return use.answer(*change(X, y, Q)), expected


def column_of_labels(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Labels of shape (n, 1) give the same answers, in a column or not."""
    expected = use.usual(X, y, Q)
    return use.answer(X, y[:, None], Q).ravel(), expected.ravel()


def columns_by_name(use: Use, X: Any, y: Any, Q: Any, takes_frames: bool) -> Pair:
    """An estimator that knows the columns' names matches the queries' columns to them, or refuses another order."""
    model = use.fit(X, y)
    if not (takes_frames or hasattr(model, "feature_names_in_")):
        raise SkipTest("it keeps no names of columns")
    return use.ask(model, Q[Q.columns[::-1]]), use.ask(model, Q)


def same(table: tuple[Step, ...], form: Step, **rest: Any) -> Contract:
    return Contract(named("values", form, *table), unchanged, table, {"change": form}, **rest)


def contracts(subject: Subject) -> Iterator[Contract]:
    for table, changes in CASES:
        for form in changes:
            yield same(table, form)
    for table, form in NARROW:
        yield same(table, form, floor=SINGLE, rounding="all")
    yield same((tables.whole,), features_as("float16"), floor=HALF, promise="half-precision")
    if reader := subject.every_output:
        for contract in (same((), forms.frame), same((tables.whole_labels,), labels_as("int64"))):
            yield replace(contract, name=contract.name.replace("values", "values/every-output"), reader=reader)
    yield Contract("values/label-column", column_of_labels, needs=frozenset({"column"}))
    declared = {"takes_frames": "frames" in subject.profile.accepts}
    yield Contract(
        "values/reordered-columns", columns_by_name, (forms.frame,), declared, needs=frozenset({"reordered"})
    )
