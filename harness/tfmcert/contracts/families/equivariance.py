"""Equivariance: changes of the table that change the answers in a known way, or not at all."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tfmcert.contracts import frames, tables
from tfmcert.contracts.contract import Contract, Data, Pair, Step, Variant, named
from tfmcert.contracts.families.sizes import sizes
from tfmcert.contracts.families.values import unchanged
from tfmcert.contracts.readers import predicted_classes
from tfmcert.contracts.subject import Subject, predict_parameters
from tfmcert.contracts.use import Use

# Powers of two, so that the changed table holds the same digits and any gap is the estimator's own.
LABELS = {
    "label-shift/moderate": dict(shift=-128.0),
    "label-shift/large": dict(shift=2.0**21 + 0.1),
    "label-scale/moderate": dict(scale=2.0**10),
    "label-scale/large": dict(scale=2.0**32),
    "label-scale/small": dict(scale=2.0**-32),
}
FEATURES = {
    "feature-shift/moderate": dict(shift=-16.0),
    "feature-shift/large": dict(shift=2.0**28),
    "feature-scale/large": dict(scale=2.0**32),
    "feature-scale/small": dict(scale=2.0**-32),
}


def label_units(use: Use, X: Any, y: Any, Q: Any, scale: float = 1.0, shift: float = 0.0) -> Pair:
    """Labels in other units give the same answers in those units."""
    expected = use.usual(X, y, Q)
    return (use.answer(X, scale * y + shift, Q) - shift) / scale, expected


def feature_units(X: Any, y: Any, Q: Any, scale: float = 1.0, shift: float = 0.0) -> Data:
    return scale * X + shift, y, scale * Q + shift


def shuffle_context(X: Any, y: Any, Q: Any) -> Data:
    order = np.random.RandomState(0).permutation(len(X))
    return X[order], y[order], Q


def rotate_columns(X: Any, y: Any, Q: Any) -> Data:
    return np.roll(X, 1, axis=1), y, np.roll(Q, 1, axis=1)


def idle_first_column(X: Any, y: Any, Q: Any, value: float) -> Data:
    X, Q = (part.assign(idle=value)[["idle", *part.columns]] for part in (X, Q))
    return X, y, Q


def rotated_classes(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """When each class takes the next one's name, the probabilities move along with them."""
    expected = use.usual(X, y, Q)
    found = use.answer(X, (y + 1) % (y.max() + 1), Q)
    return np.roll(found, -1, axis=1) if found.ndim == 2 else (found - 1) % (y.max() + 1), expected


def constant_answer(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Labels that are all the same are predicted as that value."""
    found = use.answer(X, y, Q)
    return found, np.full_like(found, y[0])


def contracts(subject: Subject) -> Iterator[Contract]:
    def promised(
        name: str, relation: Any, table: tuple[Step, ...] = (), reader: Any = None, **arguments: Any
    ) -> Contract:
        promise = name.partition("/")[0]
        variant = subject.profile.promised(promise)
        full_name = named("equivariance", name)
        return Contract(full_name, relation, table, arguments, variant, promise=promise, reader=reader, rounding="all")

    if subject.task == "regression":
        for name, units in LABELS.items():
            yield promised(name, label_units, (), subject.full_reader, **units)
        if "return_std" in predict_parameters(subject.estimator):
            yield promised("label-scale/deviation", label_units, (), subject.every_output, scale=2.0**10)
        yield promised("constant-labels", constant_answer, (tables.constant_labels,))
    else:
        yield promised("class-order", rotated_classes)
        # Without `classes_`, a predicted class can be told from another only by its number.
        if subject.reader is not predicted_classes:
            for names in (tables.named_classes, tables.gapped_classes):
                yield Contract(named("equivariance/class-names", names), unchanged, arguments={"change": names})
    for name, units in FEATURES.items():
        yield promised(name, unchanged, change=partial(feature_units, **units))
    yield promised("context-order/plain", unchanged, change=shuffle_context)
    yield promised("context-order/missing", unchanged, (tables.missing, tables.duplicates), change=shuffle_context)
    yield promised("column-order", unchanged, change=rotate_columns)
    yield promised("idle-columns/constant", unchanged, change=tables.constant_column)
    yield promised("idle-columns/empty", unchanged, change=tables.empty_column)
    for name, value, need in (("constant", 7.0, "unusual"), ("empty", np.nan, "missing")):
        idle = Step(name, partial(idle_first_column, value=value), frozenset({need}))
        yield promised(f"idle-columns/{name}-and-mixed", unchanged, (frames.mixed,), change=idle)
    if long := sizes(subject).get("long"):
        variant = Variant(long.options, long.call, size=long.size)
        name, shuffle = "equivariance/context-order/long", {"change": shuffle_context}
        yield Contract(name, unchanged, long.table, shuffle, variant, promise="context-order", rounding="all")
