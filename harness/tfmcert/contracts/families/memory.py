"""No memory: of earlier calls, of other estimators, or of being copied."""

import copy
import pickle
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import SkipTest

import numpy as np
import pandas as pd

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.contract import Contract, Pair, named
from tfmcert.contracts.families.refits import other_values, other_words
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use


def earlier_calls(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """An answer does not depend on earlier queries, even in the same array, and is not overwritten by later ones."""
    expected = use.usual(X, y, Q)
    model, queries = use.fit(X, y), 3 * Q[::-1]
    use.ask(model, queries)
    queries[:] = Q
    found = use.ask(model, queries)
    kept = use.predict(model, Q.copy())
    before = np.array(kept)
    use.predict(model, 3 * Q[::-1])
    assert np.array_equal(kept, before), "a later call overwrote the array that an earlier one returned"
    return np.stack([found, use.ask(model, Q)]), np.stack([expected, expected])


def earlier_queries(use: Use, X: Any, y: Any, Q: Any, earlier: Any) -> Pair:
    """An answer does not depend on the words and the missing cells of earlier queries."""
    expected = use.usual(X, y, Q)
    model = use.fit(X, y)
    use.ask(model, earlier(X.copy(), y.copy(), Q.copy())[2][::-1])
    return use.ask(model, Q), expected


def after_an_error(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Queries that are missing or malformed leave no trace, whether they are refused or not."""
    expected = use.usual(X, y, Q)
    model = use.fit(X, y)
    for odd in (np.full_like(Q, np.nan), Q[:, 1:]):
        try:
            use.ask(model, odd)
        except Exception:
            continue
    return use.ask(model, Q), expected


def other_estimator(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """Two estimators share nothing."""
    model = use.fit(X, y)
    expected = use.ask(model, Q)
    labels = 3 * y[::-1] + 9 if y.dtype.kind == "f" else y.max() - y
    if np.array_equal(use.ask(use.fit(X, labels), Q), expected):
        fewer = use.ask(use.fit(X[1:], labels[1:]), Q)
        assert np.array_equal(fewer, expected), "a new estimator gave an earlier one's answers on other labels"
    return use.ask(model, Q), expected


def other_table(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """An estimator's answers are the same after another has been fitted on other features."""
    model = use.fit(X, y)
    expected = use.ask(model, Q)
    use.answer(np.r_[2 * X[:, ::-1] + 1, X[:5]], np.r_[y, y[:5]], 2 * Q[:, ::-1] + 1)
    return use.ask(model, Q), expected


def copied(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A deep copy of a fitted estimator gives its answers, and so does the original afterwards."""
    model = use.fit(X, y)
    expected = use.ask(model, Q)
    return np.stack([use.ask(copy.deepcopy(model), Q), use.ask(model, Q)]), np.stack([expected, expected])


def pickled(use: Use, X: Any, y: Any, Q: Any, passed_in: Sequence[str] = ()) -> Pair:
    """A fitted estimator gives the same answers after a round trip through pickle."""
    unfitted = use.make()
    try:
        pickle.dumps([type(unfitted), *(getattr(unfitted, name, None) for name in passed_in)])
    except (pickle.PicklingError, AttributeError) as error:
        raise SkipTest(f"its class or an argument cannot be imported by name ({error})") from error
    model = use.fit(X, y)
    expected = use.ask(model, Q)
    return use.ask(pickle.loads(pickle.dumps(model)), Q), expected


def copied_unfitted(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A copy of an unfitted estimator is unfitted, and then fits as the original would."""
    expected = use.usual(X, y, Q)
    original = use.make()
    model = copy.deepcopy(original)
    gained = sorted(
        name for name in set(getattr(model, "__dict__", ())) - set(getattr(original, "__dict__", ())) if name[-1] == "_"
    )
    assert not gained, f"the copy looks fitted: it has {', '.join(gained)}"
    model.fit(X, y)
    return use.ask(model, Q), expected


def untouched(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """The caller's features, labels and queries are left as they were."""
    before = copy.deepcopy((X, y, Q))
    found = use.answer(X, y, Q)
    for name, now, then in zip(("features", "labels", "queries"), (X, y, Q), before, strict=True):
        assert np.shape(now) == np.shape(then), f"the caller's {name} were reshaped"
        assert pd.DataFrame(now).equals(pd.DataFrame(then)), f"the caller's {name} were changed"
    return found, found


def own_copy(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """What the caller does to the arrays after the fit does not reach the estimator."""
    expected = use.usual(X, y, Q)
    model = use.fit(X, y)
    X[:], y[:] = X[::-1].copy(), np.roll(y, 1)
    return use.ask(model, Q), expected


def excused(subject: Subject) -> dict[str, list[str]]:
    """The arguments that need not survive pickling. A caller may pass a lambda, but a package's own network must."""
    given = [name for name, value in subject.parameters.items() if not isinstance(value, int | float | str | None)]
    return {"passed_in": [] if subject.profile.arguments else [name for name in given if "__" not in name]}


def contracts(subject: Subject) -> Iterator[Contract]:
    reloading = (other_estimator, other_table, copied, copied_unfitted)
    for relation in (*reloading, earlier_calls, after_an_error):
        yield Contract(named("memory", relation.__name__.replace("_", "-")), relation, reloads=relation in reloading)
    for table, earlier in ((tables.missing, other_values), (frames.mixed, other_words)):
        yield Contract(named("memory/earlier-queries", table), earlier_queries, (table,), {"earlier": earlier})
    own = excused(subject)
    yield Contract("memory/pickled/plain", pickled, (), own, reader=subject.full_reader, reloads=True)
    yield Contract("memory/pickled/missing", pickled, (tables.missing,), own)
    yield Contract("memory/pickled/mixed", pickled, (frames.mixed,), own)
    if subject.every_output:
        yield Contract("memory/pickled/every-output", pickled, (), own, reader=subject.every_output)
    yield Contract("memory/untouched/plain", untouched)
    for steps in (
        (tables.outliers,),
        (tables.missing, tables.nearly_empty),
        (tables.missing_in_queries,),
        (forms.features_as("float32"),),
        (forms.frame, forms.series),
        (forms.fortran_order,),
        (forms.shuffled_index,),
        (frames.mixed, frames.untyped_cells),
        (tables.missing, frames.mixed, frames.missing_words),
    ):
        yield Contract(named("memory/untouched", steps[-1]), untouched, steps)
    yield Contract("memory/own-copy", own_copy, promise="own-copy")
