"""`check_contracts`, and its form for pytest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from tfmcert.contracts.contract import Contract, Task
from tfmcert.contracts.judge import Judge
from tfmcert.contracts.known import KnownFailures, read_known
from tfmcert.contracts.profile import Profile
from tfmcert.contracts.search import searched
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.suite import Report, Suite
from tfmcert.errors import unknown
from tfmcert.models.model import Model
from tfmcert.models.profiles import applying, profile_of, shipped_failures


def check_contracts(
    estimator: Any,
    *,
    task: Task | None = None,
    only: str | Sequence[str] = (),
    known: KnownFailures = (),
    profile: Profile | dict[str, Any] | None = None,
    search: int = 0,
) -> Report:
    """Check an estimator, or a function that makes one, against every contract. The object itself is not changed.

    `only` holds names or patterns of contracts. `known` gives reasons by name or pattern, or is the path of a file.
    `search` is the number of further tables for Hypothesis to draw.
    """
    suite = suite_for(estimator, task, known, profile)
    return searched(suite, suite.report(suite.selected(only)), search)


def parametrize_with_contracts(
    estimator: Any,
    *,
    task: Task | None = None,
    only: str | Sequence[str] = (),
    known: KnownFailures = (),
    profile: Profile | dict[str, Any] | None = None,
) -> Any:
    """A pytest mark that gives a test the argument `contract`, once for each. The test calls it."""
    import pytest

    suite = suite_for(estimator, task, known, profile)
    cases = [pytest.param(Case(suite, contract), id=contract.name) for contract in suite.selected(only)]
    return pytest.mark.parametrize("contract", cases)


@dataclass(frozen=True, repr=False)
class Case:
    suite: Suite
    contract: Contract

    def __repr__(self) -> str:
        return f"<contract {self.contract.name}>"

    def __call__(self) -> None:
        """Fail if it is broken, xfail if that is known, and skip if it is refused or does not apply."""
        import pytest

        __tracebackhide__ = True
        outcome = self.suite.outcome(self.contract)
        self.suite.warn_of_stale_entries(about=outcome.name)
        if outcome.status == "broken":
            pytest.fail(f"{outcome.name}: {outcome.detail}\n\n{outcome.script}", pytrace=False)
        if outcome.status == "known":
            pytest.xfail(outcome.detail)
        if outcome.status != "holds":
            pytest.skip(f"{outcome.status}: {outcome.detail}")


def suite_of(model: Model, known: KnownFailures = (), keeps_outputs: bool = False) -> Suite:
    """For a model with an adapter, which may declare a `tfmcert_profile` on its estimator's behalf."""
    pinned = model.pinned_options
    make = partial(model.public_estimator, **pinned)
    estimator = make()
    profile = profile_of(estimator, model.task, getattr(model.adapter, "tfmcert_profile", None))
    steady = replace(profile.steady, call={**profile.steady.call, **model.predict_options})
    # Another's estimator may not survive being copied, so its adapter makes each one.
    given = estimator if model.adapter.class_prefix else make
    source = model.public_source(**pinned)
    return suite_for(given, model.task, known, replace(profile, steady=steady), source, keeps_outputs)


def suite_for(
    estimator: Any,
    task: Task | None = None,
    known: KnownFailures = (),
    profile: Profile | dict[str, Any] | None = None,
    source: str = "",
    keeps_outputs: bool = False,
) -> Suite:
    if task not in (None, *get_args(Task)):
        raise unknown("task", str(task), get_args(Task))
    subject = Subject(estimator, partial(profile_of, declared=profile), task)
    shipped = shipped_failures(subject.estimator, subject.task)
    return Suite(
        Judge(subject, keeps_outputs),
        applying(read_known(known or ()), subject.estimator, subject.task),
        shipped,
        source,
    )
