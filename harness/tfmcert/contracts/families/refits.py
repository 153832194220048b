"""No memory of earlier fits."""

from collections.abc import Iterator
from typing import Any
from unittest import SkipTest

import numpy as np

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.contract import Contract, Data, Pair, named, step
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.tables import plain
from tfmcert.contracts.use import Use

EARLIER = (
    tables.nearly_empty,
    forms.frame,
    frames.mixed,
    tables.one_class,
    tables.constant_labels,
    tables.named_classes,
)


def refit(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A fit forgets an earlier one on other values, even if they lay in the very same arrays."""
    expected = use.usual(X, y, Q)
    features, labels = 2 * X[::-1] + 1, (3 * y + 9 if y.dtype.kind == "f" else np.sort(y))
    model = use.fit(features, labels)
    use.ask(model, Q.copy())
    features[:], labels[:] = X, y
    model.fit(features, labels)
    return use.ask(model, Q), expected


def refit_labels(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A fit forgets an earlier one on the same features with other labels."""
    expected = use.usual(X, y, Q)
    model = use.fit(X, np.roll(y, 1))
    use.ask(model, Q)
    model.fit(X, y)
    return use.ask(model, Q), expected


def refit_shape(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """A fit forgets an earlier one with fewer rows and classes, and more columns."""
    expected = use.usual(X, y, Q)
    other_X, other_y, other_Q = plain(30, 5, 0 if y.dtype.kind == "f" else 2, seed=1)
    try:
        model = use.fit(other_X, other_y)
        use.ask(model, other_Q)
    except (ValueError, TypeError, AssertionError, RuntimeError) as error:
        raise SkipTest(f"it does not take the earlier table ({error})") from error
    model.fit(X, y)
    return use.ask(model, Q), expected


def refit_after(use: Use, X: Any, y: Any, Q: Any, earlier: Any) -> Pair:
    """A fit forgets an earlier one on an awkward table."""
    expected = use.usual(X, y, Q)
    model = use.fit(*earlier(X.copy(), y.copy(), Q.copy())[:2])
    model.fit(X, y)
    return use.ask(model, Q), expected


def refit_alike(use: Use, X: Any, y: Any, Q: Any, earlier: Any) -> Pair:
    """A fit forgets what an earlier one, on a table of the same kind, found of words, fillers, scales and classes."""
    expected = use.usual(X, y, Q)
    other_X, other_y, other_Q = earlier(X.copy(), y.copy(), Q.copy())
    model = use.fit(other_X, other_y)
    use.ask(model, other_Q)
    model.fit(X, y)
    if y.dtype.kind == "U":
        predicted = set(np.ravel(use.predict(model, Q)).tolist())
        assert predicted <= set(y.tolist()), f"it predicts {predicted}, and the classes are now {np.unique(y)}"
    return use.ask(model, Q), expected


@step()
def other_values(X: Any, y: Any, Q: Any) -> Data:
    return 2 * X + 1, (3 * y + 9 if y.dtype.kind == "f" else y), 2 * Q + 1


@step()
def other_words(X: Any, y: Any, Q: Any) -> Data:
    renamed = {"red": "amber", "blue": "new"}
    return X.assign(word=X["word"].replace(renamed)), y, Q.assign(word=Q["word"].replace(renamed))


@step(task="classification")
def other_names(X: Any, y: Any, Q: Any) -> Data:
    return X, np.char.upper(y), Q


def contracts(subject: Subject) -> Iterator[Contract]:
    yield Contract("memory/refit", refit, reloads=True)
    yield Contract("memory/refit-labels", refit_labels)
    yield Contract("memory/refit-shape", refit_shape)
    for table in EARLIER:
        yield Contract(named("memory/refit-after", table), refit_after, arguments={"earlier": table})
    for steps, earlier in (
        ((), other_values),
        ((tables.missing,), other_values),
        ((frames.mixed,), other_words),
        ((tables.named_classes,), other_names),
    ):
        name = named("memory/refit-after", earlier, *steps)
        yield Contract(name, refit_alike, steps, {"earlier": earlier}, reader=subject.every_output)
