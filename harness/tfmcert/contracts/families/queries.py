"""The same query alone, in a batch, reordered and beside odd ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.contract import Contract, Pair, named
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use

ALONE = (
    (tables.missing_in_queries,),
    (tables.missing,),
    (tables.nearly_empty,),
    (tables.constant_in_context,),
    (tables.discrete,),
    (tables.duplicates,),
    (tables.far_queries,),
    (tables.missing_in_queries, forms.frame),
    (frames.mixed,),
    (frames.mixed, frames.missing_words),
    (frames.mixed, frames.numeric_words),
    (frames.mixed, frames.untyped_cells),
)
"""In each of these tables the odd queries are the first two and the last."""


def alone(use: Use, X: Any, y: Any, Q: Any, rows: Sequence[int] = (0, 1, -1)) -> Pair:
    """A query gets the same answer alone as in a batch."""
    model = use.fit(X, y)
    together = use.ask(model, Q.copy())[list(rows)]
    singly = [use.ask(model, Q.take([row], axis=0)) for row in rows]
    assert singly[0].shape == together[:1].shape, f"one query got an output of shape {singly[0].shape}"
    return np.concatenate(singly), together


def retyped(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A query gets the same answer in a data frame of its own, where a missing word makes a column of floats."""
    model = use.fit(X, y)
    expected = use.ask(model, Q.copy())[1:2]
    return use.ask(model, pd.DataFrame(Q.to_dict("records")[1:2])), expected


def reordered(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The answers follow their queries, in any order and however often one is asked."""
    model, rows = use.fit(X, y), [5, 2, 2, 6, 0, 3, 1]
    expected = use.ask(model, Q.copy())[rows]
    return use.ask(model, Q.take(rows, axis=0)), expected


def beside(use: Use, X: Any, y: Any, Q: Any, value: float) -> Pair:
    """An odd query leaves the answers to the others alone."""
    model = use.fit(X, y)
    expected = use.ask(model, Q.copy())
    return use.ask(model, np.insert(Q, 0, value, axis=0))[1:], expected


def among(use: Use, X: Any, y: Any, Q: Any, count: int) -> Pair:
    """A query gets the same answer among any number of them."""
    model, rows = use.fit(X, y), np.random.RandomState(0).randint(len(Q), size=count)
    expected = use.ask(model, Q.copy())[rows]
    return use.ask(model, Q[rows]), expected


def at_edges(use: Use, X: Any, y: Any, Q: Any, counts: Sequence[int]) -> Pair:
    """A query gets the same answer where the queries fill their chunks exactly, and where one is left over."""
    model, rows = use.fit(X, y), np.random.RandomState(0).randint(len(Q), size=max(counts))
    expected, many = use.ask(model, Q.copy())[rows], Q.take(rows, axis=0)
    many = many.reset_index(drop=True) if isinstance(many, pd.DataFrame) else many
    found = [use.ask(model, many[:count]) for count in counts]
    for count, answers in zip(counts, found, strict=True):
        assert len(answers) == count, f"{count} queries got {len(answers)} answers"
    return np.concatenate(found), np.concatenate([expected[:count] for count in counts])


def context_as_queries(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The context itself, as the very array that was fitted, is answered like any other queries."""
    model = use.fit(X, y)
    expected = use.ask(model, np.concatenate([X, Q]))[: len(X)]
    return use.ask(model, X), expected


def contracts(subject: Subject) -> Iterator[Contract]:
    yield Contract("queries/alone/plain", alone, reader=subject.full_reader)
    for table in ALONE:
        yield Contract(named("queries/alone", *table), alone, table)
    if "text" in subject.profile.accepts:
        yield Contract("queries/retyped", retyped, (frames.mixed, frames.missing_words))
    yield Contract("queries/reordered/plain", reordered, reader=subject.full_reader)
    yield Contract("queries/reordered/mixed", reordered, (frames.mixed,))
    for name, value, need in (("far", 1e6, "unusual"), ("missing", np.nan, "missing"), ("infinite", np.inf, "invalid")):
        yield Contract(named("queries/beside", name), beside, (), {"value": value}, needs=frozenset({need}))
    yield Contract("queries/as-many-as-columns", among, arguments={"count": 4})
    many = {"count": subject.profile.many_queries}
    yield Contract("queries/many", among, arguments=many, needs=frozenset({"unusual"}))
    edges = Contract(
        "queries/chunk-edges/plain", at_edges, (), {"counts": [1000, 1001, 1024]}, needs=frozenset({"unusual"})
    )
    yield edges
    yield replace(edges, name="queries/chunk-edges/frame", table=(forms.frame,), arguments={"counts": [1025]})
    if reader := subject.every_output:
        yield replace(edges, name="queries/chunk-edges/every-output", arguments={"counts": [1025]}, reader=reader)
        yield Contract("queries/alone/every-output", alone, reader=reader)
    yield Contract("queries/context-itself", context_as_queries)
