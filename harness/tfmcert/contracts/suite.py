"""All the contracts of one estimator, and the report on them."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfmcert.contracts.contract import Contract, Outcome, Task
from tfmcert.contracts.families import FAMILIES
from tfmcert.contracts.families.tables import PLAIN
from tfmcert.contracts.judge import ROUNDINGS, Judge
from tfmcert.contracts.known import Known, matches
from tfmcert.contracts.script import script
from tfmcert.contracts.subject import Subject
from tfmcert.errors import TfmcertWarning, unknown
from tfmcert.progress import Progress, silent


@dataclass(frozen=True, repr=False)
class Report:
    """What `check_contracts` found."""

    contracts: tuple[Outcome, ...]
    task: Task
    options: Mapping[str, Any]
    """The options that were set on the estimator for every contract."""
    stale: tuple[str, ...] = ()
    """The patterns of known failures that no longer fail."""

    @property
    def passed(self) -> bool:
        return not self.broken

    @property
    def broken(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.contracts if outcome.status == "broken")

    @property
    def counts(self) -> str:
        counts = Counter(outcome.status for outcome in self.contracts)
        words = {"holds": "hold", "broken": "broken", "known": "known", "refused": "refused", "skipped": "skipped"}
        return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if status in counts)  # type: ignore[index]

    def __repr__(self) -> str:
        return "\n".join([f"contracts: {self.counts}", *(f"  {each.name}: {each.detail}" for each in self.broken)])


@dataclass
class Suite:
    judge: Judge
    known: Sequence[Known] = ()
    """The caller's entries, which warn when they are stale."""
    shipped: Sequence[Known] = ()
    """Those that come with tfmcert. A user can do nothing about a stale one, so it is only reported."""
    source: str = ""
    """Python that defines `make(**options)`, for the scripts, where the estimator itself does not tell."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.contracts = {contract.name: contract for contract in contracts_for(self.judge.subject)}

    def selected(self, only: str | Sequence[str] = ()) -> list[Contract]:
        only = [only] if isinstance(only, str) else only or ()
        for pattern in only:
            if not any(matches(name, [pattern]) for name in self.contracts):
                raise unknown("contract", pattern, self.contracts)
        return [each for name, each in self.contracts.items() if (matches(name, only) if only else not each.is_large)]

    def outcome(self, contract: Contract) -> Outcome:
        if contract.name not in self.outcomes:
            self.outcomes[contract.name] = self._judged(contract)
        return self.outcomes[contract.name]

    def report(self, contracts: Sequence[Contract], progress: Progress = silent) -> Report:
        outcomes = []
        for contract in contracts:
            outcomes.append(self.outcome(contract))
            progress(len(outcomes) / len(contracts))
        subject = self.judge.subject
        stale = (*self.warn_of_stale_entries(), *self._stale(self.shipped, unmatched=False))
        return Report(tuple(outcomes), subject.task, subject.steady, stale)

    def warn_of_stale_entries(self, about: str | None = None) -> list[str]:
        stale = [each for each in self._stale(self.known, unmatched=True) if about is None or matches(about, [each])]
        for pattern in stale:
            message = f"the known failure {pattern!r} matches no contract that fails; remove it"
            warnings.warn(message, TfmcertWarning, stacklevel=4)
        return stale

    def _judged(self, contract: Contract) -> Outcome:
        if contract.name != PLAIN and self.outcome(self.contracts[PLAIN]).crashed:
            return Outcome(contract.name, "skipped", detail=f"it fails on {PLAIN}")
        entries = [entry for entry in (*self.known, *self.shipped) if matches(contract.name, entry.contracts)]
        # Further roundings guard against a false alarm, which an expected failure cannot raise.
        outcome = self.judge(contract, 1 if entries else ROUNDINGS)
        if outcome.status != "broken":
            return outcome
        outcome = replace(outcome, script=script(self.judge, contract, outcome, self.source))
        for entry in entries:
            if entry.excuses(outcome):
                return replace(outcome, status="known", detail=entry.reason)
        return outcome

    def _stale(self, entries: Sequence[Known], unmatched: bool) -> Iterator[str]:
        for pattern in (pattern for entry in entries if not entry.sometimes for pattern in entry.contracts):
            covered = [self.outcomes.get(name) for name in self.contracts if matches(name, [pattern])]
            excuses_nothing = all(each and each.status not in ("broken", "known") for each in covered)
            if excuses_nothing and (unmatched or any(each and each.status == "holds" for each in covered)):
                yield pattern


def contracts_for(subject: Subject) -> Iterator[Contract]:
    for contract in (*(each for family in FAMILIES for each in family(subject)), *subject.profile.contracts):
        if all(step.task in (None, subject.task) for step in contract.steps):
            yield contract
