"""What an estimator learns of an easy table is not lost to its ensemble, to more rows, or to the order of classes."""

from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import SkipTest

import numpy as np
import scipy

from tfmcert.contracts import tables
from tfmcert.contracts.contract import Contract, Pair, Variant, named
from tfmcert.contracts.families.sizes import sizes
from tfmcert.contracts.profile import variants
from tfmcert.contracts.readers import predicted_classes
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use

SKILL = 0.25
"""The loss of skill that counts. Members and class names may differ a little, and a misplaced class loses far more."""
UNUSUAL = frozenset({"unusual"})


def giving_away(X: Any, y: Any) -> Any:
    """Features that show each row's label as an angle, under a little noise."""
    angle = 2 * np.pi * y / (y.max() + 1) if y.dtype.kind == "i" else (y - y.min()) / np.ptp(y)
    return X / 20 + 2 + np.cos(angle[:, None] + np.pi / 2 * np.arange(X.shape[1]))


def skill(answers: Any, truth: Any) -> float:
    """The mean probability of the true class, or the share of the labels' variance that is explained."""
    if answers.ndim == 2:
        return float(answers[np.arange(len(truth)), truth].mean())
    return max(0.0, float(1 - np.mean((answers - truth) ** 2) / truth.var()))


def still_learns(use: Use, X: Any, y: Any, Q: Any, rotate: int = 0) -> Pair:
    """What the plainest setting learns of a table that gives its labels away, this one learns too."""
    X, held = giving_away(X, y), np.arange(len(X)) % 4 == 0
    renamed = (y + rotate) % (y.max() + 1) if rotate else y
    if len(np.unique(y[~held])) < len(np.unique(y)) and y.dtype.kind == "i":
        raise SkipTest("a class has too few rows")
    expected = skill(use.usual(X[~held], y[~held], X[held]), y[held])
    return min(skill(use.answer(X[~held], renamed[~held], X[held]), renamed[held]), expected), expected


def learns_from_more(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """What is learnt from the first 60 rows of a table that gives its labels away is learnt from all of them too."""
    X = giving_away(X, y)
    queries, truth = X[-40:] + 0.01, y[-40:]
    expected = skill(use.usual(X[:60], y[:60], queries), truth)
    return min(skill(use.answer(X, y, queries), truth), expected), expected


def columns_in_place(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """On a table that gives its classes away, no other order of the probabilities' columns fits them better."""
    classes, codes = np.unique(y, return_inverse=True)
    digits = codes[:, None] // 3 ** (np.arange(X.shape[1]) % int(np.ceil(np.log(len(classes)) / np.log(3)))) % 3
    X = X / 20 + digits
    found = use.answer(X, y, X + 0.01)
    assert found.shape == (len(X), len(classes)), f"{len(classes)} classes got probabilities of shape {found.shape}"
    # Row k is the mean answer for class k. An estimator that learns nothing has the same trace in every order.
    confusion = np.stack([found[codes == code].mean(axis=0) for code in range(len(classes))])
    best = scipy.optimize.linear_sum_assignment(np.nan_to_num(confusion), maximize=True)
    return np.trace(confusion) / len(classes), confusion[best].mean()


def contracts(subject: Subject) -> Iterator[Contract]:
    profile, scored = subject.profile, partial(Contract, floor=SKILL, is_skill=True)
    if profile.plainest:
        ensemble = variants(profile.options).get("ensemble", Variant())
        yield scored("outputs/learns/ensemble", still_learns, variant=ensemble, usual=profile.plainest)
    if subject.reader is predicted_classes:
        return
    if subject.task == "classification":
        yield scored("outputs/learns/renamed", still_learns, (), {"rotate": 1}, needs=UNUSUAL)
        for table in (tables.two_classes, tables.numeral_classes):
            yield scored(named("outputs/columns", table), columns_in_place, (table,), needs=UNUSUAL)
    for name, size in sizes(subject).items():
        if "classes" in size.size:
            yield scored(named("outputs/columns", name), columns_in_place, variant=size, needs=UNUSUAL)
        elif size.size.get("rows", 0) > 200:
            yield scored(named("outputs/learns", name), learns_from_more, variant=size, needs=UNUSUAL)
