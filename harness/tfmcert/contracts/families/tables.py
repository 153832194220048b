"""Awkward tables: each is answered with well-formed outputs, or refused on purpose."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfmcert.contracts import frames, tables
from tfmcert.contracts.ambient import seed_everything
from tfmcert.contracts.contract import Contract, Pair, Variant, named
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use

PLAIN = "tables/plain"
"""One fit and one prediction. Where it crashes, no other contract is tried."""
FEATURES = (
    tables.missing,
    tables.missing_in_every_row,
    tables.empty_column,
    tables.nearly_empty,
    tables.constant_column,
    tables.constant_in_context,
    tables.all_constant,
    tables.duplicates,
    tables.discrete,
    tables.outliers,
    tables.beyond_float32,
    tables.infinite,
    frames.mixed,
    frames.identifiers,
    frames.dates,
)
LABELS = (
    tables.negative,
    tables.sorted_by_label,
    tables.constant_labels,
    tables.outlying_labels,
    tables.mostly_zero_labels,
    tables.missing_label,
    tables.two_classes,
    tables.one_class,
    tables.rare_class,
)
WORDS = (
    frames.numeric_words,
    frames.numbered_categories,
    frames.missing_flags,
    frames.only_words,
    frames.untyped_cells,
    frames.words_among_numbers,
    frames.empty_then_words,
    frames.constant_then_words,
    frames.words_then_numbers,
    frames.repeated_labels,
)
SMALL = {
    "one-row": ("tiny", dict(rows=1)),
    "two-rows": ("tiny", dict(rows=2)),
    "few-rows": ("unusual", dict(rows=7)),
    "one-column": ("unusual", dict(columns=1)),
}


def well_formed(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Each query gets a finite prediction, or one probability for each class, which sum to one."""
    found = use.usual(X, y, Q)
    assert found.shape[:1] == (len(Q),), f"{len(Q)} queries got outputs of shape {found.shape}"
    if found.ndim == 1:
        return found, found
    if np.asarray(y).dtype.kind == "f":  # The prediction is followed by ascending quantiles.
        assert found.shape[1] == 4, f"{len(Q)} queries got predictions of shape {found.shape}"
        return found, np.column_stack([found[:, 0], np.sort(found[:, 1:])])
    classes = len(np.unique(y))
    assert classes in (1, found.shape[1]), f"{classes} classes got {found.shape[1]} probabilities"
    return found, found.clip(0) / found.clip(0).sum(axis=1, keepdims=True)


def repeatable(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Two fits agree, whatever the global random state."""
    expected = use.usual(X, y, Q)
    seed_everything(1)
    return use.ask(use.fit(X, y), Q), expected


def contracts(subject: Subject) -> Iterator[Contract]:
    yield Contract(PLAIN, well_formed)
    for table in FEATURES:
        yield Contract(named("tables", table), well_formed, (table,))
    for table in LABELS:
        yield Contract(named("tables", table), well_formed, (table,), reader=subject.full_reader)
    yield Contract("tables/mixed-and-missing", well_formed, (tables.missing, frames.mixed, frames.missing_words))
    yield Contract("tables/missing-dates", well_formed, (frames.dates, frames.missing_dates))
    for table in WORDS:
        yield Contract(named("tables", table), well_formed, (frames.mixed, table))
    for name, (need, size) in SMALL.items():
        yield Contract(named("tables", name), well_formed, variant=Variant(size=size), needs=frozenset({need}))
