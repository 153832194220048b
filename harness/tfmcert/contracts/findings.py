"""From judged cases to what is reported: one finding for each cause, with the known ones excused."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfmcert.contracts import baseline
from tfmcert.contracts.bench import Bench
from tfmcert.contracts.case import PAIRS, SEARCH, Case, Outcome
from tfmcert.contracts.known import Known, matches
from tfmcert.contracts.space import DATA
from tfmcert.estimator import Task

MOST_SCRIPTS = 12


@dataclass(frozen=True, repr=False)
class Report:
    """What `check_contracts` found."""

    contracts: tuple[Outcome, ...]
    task: Task
    options: Mapping[str, Any]
    """The options that were set on the estimator for every contract."""
    stale: tuple[str, ...] = ()
    """The patterns of known failures that no longer fail."""
    not_varied: Mapping[str, str] = field(default_factory=dict)
    """The estimator's arguments that no contract varied, each with the reason."""
    pairs: tuple[int, int] = (0, 0)
    """How many pairs of choices were covered by rows that held, and how many there are to cover."""

    @property
    def passed(self) -> bool:
        """Nothing is broken, and nothing that was asked for went unjudged."""
        return not self.broken and not self.unjudged

    @property
    def broken(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.contracts if outcome.status == "broken")

    @property
    def findings(self) -> tuple[Outcome, ...]:
        """One broken contract for each cause."""
        return tuple(outcome for outcome in self.broken if outcome.finding == outcome.name)

    @property
    def unjudged(self) -> str:
        """Why the check cannot pass even if nothing is broken."""
        if undecided := next((each for each in self.contracts if each.status == "undecided"), None):
            return f"{undecided.name} is undecided: {undecided.detail}"
        is_judged = any(baseline.is_evidence(each.name, each.status) for each in self.contracts)
        return "" if is_judged else "no contract held: all were refused or skipped"

    @property
    def counts(self) -> str:
        counts = Counter("hold" if each.status == "holds" else each.status for each in self.contracts)
        words = ("hold", "broken", "undecided", "known", "refused", "skipped")
        return ", ".join(f"{counts[word]} {word}" for word in words if word in counts)

    def __repr__(self) -> str:
        lines = [f"{each.name}: {each.detail}" for each in self.findings] + [self.unjudged] * bool(self.unjudged)
        return "\n  ".join([f"contracts: {self.counts}", *lines])


@dataclass
class Findings:
    bench: Bench
    known: Sequence[Known]
    has_quantiles: bool
    _met: set[str] = field(default_factory=set)
    """The known patterns that covered a failure."""

    def outcomes(self, named: Mapping[str, Case], causes: Mapping[Case, Case]) -> Iterator[Outcome]:
        """Those of the named cases and of their causes. The rows of the pairs come last."""
        judged, singles = self.bench.judged, {name: case for name, case in named.items() if not _is_row(name)}
        names = {case: name for name, case in reversed(singles.items())}
        ordered = dict.fromkeys(causes[case] for case in (*named.values(), *causes) if case in causes)
        roots = {
            cause: self._excused(replace(judged[cause], name=names.get(cause) or self.bench.space.name(cause)))
            for cause in sorted(ordered, key=len)
            if judged[cause].kind != "noisy" or cause in names
        }
        findings: dict[Hashable, Outcome] = {}
        identities: dict[Case, Hashable] = {}
        for cause, root in roots.items():
            akin = (identity for identity, finding in findings.items() if self._is_akin(root, finding))
            identity = identities[cause] = next(akin, self._identity(root))
            if identity not in findings:
                # A known failure gets a script where it was asked for by name.
                is_wanted = root.status == "broken" or (root.status == "known" and len(named) <= 5)
                has_room = sum(bool(each.script) for each in findings.values()) < MOST_SCRIPTS
                is_scripted = is_wanted and has_room and DATA not in cause
                findings[identity] = self.bench.with_script(root) if is_scripted else root
        for name, case in {**singles, **{root.name: cause for cause, root in roots.items()}, **named}.items():
            is_old = baseline.is_as_in_format_2(name, self.has_quantiles)
            outcome = replace(judged[case], name=name, as_format_2=is_old, is_a_cause_only=name not in named)
            if cause_of_it := roots.get(causes.get(case, case)):
                outcome = self._explained(outcome, cause_of_it, findings[identities[cause_of_it.case]])
            yield outcome

    def _explained(self, outcome: Outcome, root: Outcome, finding: Outcome) -> Outcome:
        """A case has the status of its cause, unless it is known in its own right."""
        own = self._excused(outcome) if root.status == "broken" else outcome
        ruling = finding if finding.name == outcome.name else own if own.status in ("known", root.status) else root
        shared: dict[str, Any] = dict(finding=finding.name, script=finding.script, crashed=root.crashed)
        return replace(outcome, status=ruling.status, detail=ruling.detail, **shared)

    def _identity(self, outcome: Outcome) -> Hashable:
        """Two failures have one cause if they crash in one place, or go wrong alike on the same kinds of input."""
        if outcome.status != "broken":
            return outcome.detail if outcome.status == "known" else outcome.name
        if outcome.place:
            return outcome.kind, outcome.place
        choices = self.bench.space.ordered(outcome.case)
        kinds = self._kinds(outcome)
        ways = frozenset(each.slots[:1] or each.name for each in choices if each.stage != "trait" or not kinds)
        return outcome.kind, kinds, ways

    def _is_akin(self, outcome: Outcome, finding: Outcome) -> bool:
        """One relation or option that goes wrong on one kind of input may do so in several ways."""
        lead, other = (self.bench.space.lead(each.case) for each in (outcome, finding))
        is_same = lead is other and lead is not None and lead.stage not in ("trait", "form")
        is_failure = finding.status == "broken" and outcome.status in ("broken", "refused")
        return is_same and is_failure and bool(self._kinds(outcome) & self._kinds(finding))

    def _kinds(self, outcome: Outcome) -> frozenset[str]:
        return frozenset(need for each in self.bench.space.ordered(outcome.case) for need in each.needs) - {"unusual"}

    def _excused(self, outcome: Outcome) -> Outcome:
        def covers(pattern: str) -> bool:
            by_words = not _is_row(outcome.name) and self.bench.space.is_covered(outcome.case, pattern)
            return by_words or matches(outcome.name, [pattern])

        for entry in self.known if outcome.status == "broken" else ():
            covering = set(filter(covers, entry.contracts))
            self._met |= covering
            if covering and entry.excuses(outcome):
                return replace(outcome, status="known", detail=entry.reason)
        return outcome

    def stale(self, entries: Sequence[Known], offered: Mapping[str, Case], is_whole: bool) -> dict[str, bool]:
        """The patterns that no failure met although all their cases ran, and whether any of those held."""
        families = {name.partition("/")[0] for name in (*offered, PAIRS, SEARCH, "sizes", "upgrade", DATA)}
        stale = {}
        for pattern in (each for entry in entries if not entry.sometimes for each in entry.contracts):
            own = [case for name, case in offered.items() if matches(name, [pattern])]
            own += filter(None, [self.bench.space.parsed(pattern)])
            statuses = {self.bench.judged[case].status if case in self.bench.judged else None for case in own}
            is_exact = pattern in offered or not any(matches(each, [pattern.partition("/")[0]]) for each in families)
            if pattern not in self._met and (is_whole or is_exact) and statuses.isdisjoint({None, "broken"}):
                stale[pattern] = "holds" in statuses
        return stale


def _is_row(name: str) -> bool:
    return name.startswith(PAIRS)
