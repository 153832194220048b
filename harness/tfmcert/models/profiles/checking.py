"""`check_contracts`, its form for pytest, and the suite of an estimator or of a model."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tfmcert.contracts.case import PAIRS, Case
from tfmcert.contracts.findings import Report
from tfmcert.contracts.known import KnownFailures, read_known
from tfmcert.contracts.profile import Profile
from tfmcert.contracts.space import Space
from tfmcert.contracts.specimen import Specimen, weight_bytes
from tfmcert.contracts.suite import Suite
from tfmcert.contracts.upgrade import Saved
from tfmcert.data.table import RawTable
from tfmcert.estimator import Task, Template, constructor_defaults
from tfmcert.models.model import Model
from tfmcert.models.profiles import applying, profile_of, shipped_failures
from tfmcert.models.refits import device_of, kept_weights

SAMPLE = 320
"""The rows of a user's table that are used. A quarter of them are the queries."""


def check_contracts(
    estimator: Any,
    *,
    task: Task | None = None,
    only: str | Sequence[str] = (),
    known: KnownFailures = (),
    profile: Profile | dict[str, Any] | None = None,
    search: int = 0,
    timeout: float | None = None,
) -> Report:
    """Check an estimator, or a function that makes one, against every contract. The object itself is not changed.

    `only` holds names or patterns of contracts. `known` gives reasons by name or pattern, or is the path of a file.
    `search` is the number of further cases for Hypothesis to draw, and `timeout` the seconds that one may take.
    """
    with closing(suite_for(specimen_for(estimator, task, profile), known, timeout=timeout)) as suite:
        return suite.report(*suite.selected(only), search=search)


def parametrize_with_contracts(
    estimator: Any,
    *,
    task: Task | None = None,
    only: str | Sequence[str] = (),
    known: KnownFailures = (),
    profile: Profile | dict[str, Any] | None = None,
    timeout: float | None = None,
) -> Any:
    """A pytest mark that gives a test the argument `contract` to call: once for each, and once for all the pairs."""
    import pytest

    suite = suite_for(specimen_for(estimator, task, profile), known, timeout=timeout)
    cases, has_pairs = suite.selected(only)
    tests = [ContractTest(suite, name, case) for name, case in cases.items()]
    tests += [ContractTest(suite, PAIRS, None)] * has_pairs
    return pytest.mark.parametrize("contract", tests, ids=[test.name for test in tests])


@dataclass(frozen=True, repr=False)
class ContractTest:
    suite: Suite
    name: str
    case: Case | None

    def __repr__(self) -> str:
        return f"<contract {self.name}>"

    def __call__(self) -> None:
        """Fail if it is broken or undecided, xfail if that is known, and skip if it is refused or does not apply."""
        import pytest

        __tracebackhide__ = True
        report = self.suite.report({} if self.case is None else {self.name: self.case}, pairs=self.case is None)
        own = next((each for each in report.contracts if each.name == self.name), None)
        if own and own.status == "known":
            pytest.xfail(own.detail)
        if failures := [*report.findings, *(each for each in report.contracts if each.status == "undecided")]:
            pytest.fail("\n\n".join(f"{each.name}: {each.detail}\n\n{each.script}" for each in failures), pytrace=False)
        if own and own.status != "holds":
            pytest.skip(f"{own.status}: {own.detail}")


def specimen_for(estimator: Any, task: Task | None = None, profile: Profile | dict[str, Any] | None = None) -> Specimen:
    template = Template(estimator, task)
    example = template.example
    declared, kept = profile_of(example, template.task, profile), kept_weights(example)
    return Specimen(
        template, declared, kept_weights=kept, device=device_of(example), weight_bytes=weight_bytes(example)
    )


def specimen_of(model: Model) -> Specimen:
    """For a model with an adapter, which may declare a `tfmcert_profile` on its estimator's behalf."""
    declared = getattr(model.adapter, "tfmcert_profile", None)
    # What the constructor takes is pinned by the profile, which can also leave it at its default.
    own = constructor_defaults(model.adapter.estimator_class) if model.adapter.class_prefix else {}
    pinned = {name: value for name, value in model.pinned_options.items() if name not in own}
    make = partial(model.public_estimator, **pinned)
    # Another's estimator may not survive being copied, so its adapter makes each one.
    template = Template(make() if model.adapter.class_prefix else make, model.task)
    profile = profile_of(template.example, model.task, declared)
    steady = replace(profile.steady, call={**profile.steady.call, **model.predict_options})
    return Specimen(
        template,
        replace(profile, steady=steady),
        model.public_source(**pinned) if weight_bytes(template.example) or not model.adapter.class_prefix else "",
        model.kept,
        model.fast_arithmetic,
        is_untrained=model.checkpoint.kind == "random",
        device=model.device,
        weight_bytes=model.weight_bytes,
    )


def suite_for(
    specimen: Specimen, known: KnownFailures = (), table: RawTable | None = None, saved: Saved | None = None, **how: Any
) -> Suite:
    """`table` is a sample of the user's own, and `saved` what an earlier side has saved."""
    if table:
        split = len(table.y) - max(7, len(table.y) // 4)
        # The relations take their odd queries from the front.
        queries = table.X.iloc[split:]
        queries = queries.iloc[np.argsort(-queries.isna().sum(axis=1).to_numpy(), kind="stable")]
        labels = np.asarray(table.y.iloc[:split].tolist(), dtype=float if table.task == "regression" else None)
        specimen.own_table = table.X.iloc[:split], labels, queries.reset_index(drop=True)
    example, task = specimen.example, specimen.task
    space = Space(specimen, saved, table.digest if table else "")
    return Suite(
        specimen, space, applying(read_known(known or ()), example, task), shipped_failures(example, task), **how
    )
