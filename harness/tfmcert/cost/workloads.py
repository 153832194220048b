"""The tables and options on which an estimator's cost is counted."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfmcert.cost.counts import Counts
from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.counter import Count, count
from tfmcert.derivatives.memory import is_exhausted
from tfmcert.errors import AssumptionError, summary
from tfmcert.estimator import (
    is_classifier,
    named_parameters,
    parameters,
    predict,
    repeatable_options,
    seeded,
    with_options,
)
from tfmcert.progress import Progress, silent


class Size(NamedTuple):
    rows: int = 32
    queries: int = 16
    columns: int = 4

    def __str__(self) -> str:
        return f"{self.rows:,} rows, {self.queries:,} queries, {self.columns} columns"


SIZES = (Size(), Size(rows=512), Size(queries=512), Size(columns=32))
"""A small table, and that table grown along each axis in turn."""
SERVED = tuple(Size(queries=queries, columns=2) for queries in (2**8, 2**12, 2**16, 2**18))
"""Packages answer up to tens of thousands of queries at a time, so their bound on memory shows only past that."""
EFFORT, EFFORT_WHEN_BOUNDED, MAX_PEAK = 2, 10, 2**30
"""The most that a further size of `SERVED` may be expected to take, as `Count.effort` and in bytes."""
CLASSES = 3

Options = dict[str, Any]


@dataclass
class _Attempt:
    """The counts of fitting and of predicting, as far as the estimator got."""

    phases: list[Count] = field(default_factory=list)
    error: str | None = None

    @property
    def ran_torch(self) -> bool:
        return any(phase.effort for phase in self.phases)

    @property
    def totals(self) -> list[tuple[int, int]]:
        return [(phase.flops.total(), phase.peak.total()) for phase in self.phases]


def count_workloads(make: Callable[[], Any], progress: Progress = silent) -> Counts:
    """Count `SIZES` by default and with each cache, and then `SERVED` on one member, as far as that is cheap.

    `make` gives a new estimator. The counts are empty if it uses no torch.
    """
    estimator = make()
    routes = [{}, *_caches(estimator)]
    members = {name: size for name, size in parameters(estimator).items() if name.split("__")[-1] == "n_estimators"}
    one_member = dict.fromkeys(members, 1)
    # The first fit loads weights and fills what is built lazily, so its count is not kept.
    first = _attempt(_configured(estimator, one_member), Size(), dry=False)
    if not (first.ran_torch or first.error):
        return Counts()
    real = _attempt(estimator, Size(), dry=False)
    # A loop that waits for an activation to change would never end in a dry count.
    dry = _attempt(estimator, Size(), dry=True, max_effort=2 * max(phase.effort for phase in real.phases))
    may_be_dry = not (real.error or dry.error) and real.totals == dry.totals
    del estimator

    attempts: dict[str, _Attempt] = {}
    plan = [(route, SIZES) for route in routes] + [(route | one_member, SERVED) for route in routes[1:] or routes]
    for index, (options, sizes) in enumerate(plan):
        estimator = _configured(make(), options | one_member)
        _attempt(estimator, Size(), dry=may_be_dry)  # One member is enough to warm it up.
        with_options(estimator, members | options)
        for size, attempt in zip(sizes, _attempts(estimator, sizes, may_be_dry), strict=False):
            attempts[", ".join([str(size), *(f"{name}={value!r}" for name, value in options.items())])] = attempt
        del estimator
        progress((index + 1) / len(plan))
    return _stored(attempts)


def _caches(estimator: Any) -> Iterator[Options]:
    """Each switch named for a cache that is off, and each choice so named that is not taken. None uses a disk."""
    given = parameters(estimator)
    for name, value in given.items():
        owner, _, own_name = name.rpartition("__")
        others = _choices(type(given.get(owner, estimator)), own_name) - {value} if isinstance(value, str) else ()
        for word, choice in [(own_name, True)] if value is False else [(other, other) for other in sorted(others)]:
            if "cache" in word and not re.search("disk|file|dir|path|download|device|clear|no.?cache", word):
                yield {name: choice}


def _choices(kind: type, argument: str) -> set[str]:
    """The strings in the annotations of a constructor's argument. Text is read, since they may be postponed."""
    declared = (named_parameters(vars(base).get("__init__")).get(argument) for base in kind.__mro__)
    return {choice for one in declared if one for choice in re.findall(r"""['"]([\w-]+)['"]""", str(one.annotation))}


def _configured(estimator: Any, options: Options) -> Any:
    return with_options(estimator, repeatable_options(parameters(estimator)) | options)


def _attempt(estimator: Any, size: Size, **counting: Any) -> _Attempt:
    X, X_query = np.vsplit(Stream(*size).normal(size.rows + size.queries, size.columns), [size.rows])
    y: Any = X[:, 0] + np.sin(2 * X[:, 1])
    if is_classifier(estimator):
        y = y.argsort().argsort() * CLASSES // size.rows
    attempt = _Attempt()

    def noting_errors(work: Callable[[], object]) -> None:
        try:
            with seeded(), warnings.catch_warnings(action="ignore"):
                work()
        except (Exception, SystemExit) as error:
            if is_exhausted(error):
                raise
            attempt.error = summary(error)

    gives_only_classes = is_classifier(estimator) and not hasattr(estimator, "predict_proba")
    ask = estimator.predict if gives_only_classes else partial(predict, estimator)
    for work in (partial(estimator.fit, X, y), partial(ask, X_query)):
        if not attempt.error:
            attempt.phases.append(count(partial(noting_errors, work), **counting))
    return attempt


def _attempts(estimator: Any, sizes: tuple[Size, ...], dry: bool) -> Iterator[_Attempt]:
    """One for each size. `SERVED` ends at an error, or when too costly."""
    predictions = list[Count]()
    for size in sizes:
        if sizes is SERVED and len(predictions) > 1 and not _is_affordable(predictions):
            return
        attempt = _attempt(estimator, size, dry=dry)
        if attempt.error and dry:
            attempt = _attempt(estimator, size, dry=False)
        yield attempt
        if sizes is SERVED and attempt.error:
            return
        predictions.append(attempt.phases[-1])


def _is_affordable(served: list[Count]) -> bool:
    """Judges the next size by fitting a q + b q² to the last two. A peak that levels off is allowed more effort."""
    q0, q1, q2 = (size.queries for size in SERVED[len(served) - 2 : len(served) + 1])

    def expected(first: float, second: float) -> float:
        return q2 * (second / q1 + max(0, second / q1 - first / q0) * (q2 - q1) / (q1 - q0))

    peaks, efforts = zip(*((one.peak.total(), one.effort) for one in served[-2:]), strict=True)
    is_bounded = peaks[1] / q1 < 0.75 * peaks[0] / q0
    return expected(*peaks) <= MAX_PEAK and expected(*efforts) <= (EFFORT_WHEN_BOUNDED if is_bounded else EFFORT)


def _stored(attempts: dict[str, _Attempt]) -> Counts:
    raised = {name: attempt.error for name, attempt in attempts.items() if attempt.error}
    counted = {name: attempt.phases for name, attempt in attempts.items() if name not in raised}
    if not any(attempt.ran_torch for attempt in attempts.values()):
        return Counts(raised=raised)
    if not counted:
        raise AssumptionError(f"the estimator's cost cannot be counted, since it raises {next(iter(raised.values()))}")
    fitting, predicting = next(iter(counted.values()))
    weights = fitting.weights | predicting.weights
    modules = sorted(sum((phase.flops + phase.peak for phases in counted.values() for phase in phases), weights))

    def listed(by_module: Counter[str]) -> list[int]:
        return [by_module[module] for module in modules]

    return Counts(
        modules=modules,
        weights=listed(weights),
        flops={name: [listed(phase.flops) for phase in phases] for name, phases in counted.items()},
        peak={name: [listed(phase.peak) for phase in phases] for name, phases in counted.items()},
        raised=raised,
    )
