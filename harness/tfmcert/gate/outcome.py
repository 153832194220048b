"""What the gate found: by setting, and by cause."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from tfmcert.errors import TfmcertError
from tfmcert.gate.contracts import PLAIN, PLANNED
from tfmcert.gate.differences import Differences, differences
from tfmcert.gate.drift import incomparable
from tfmcert.gate.first_layer import UNALIGNED, Location, locate
from tfmcert.measure.checks import Change, Check
from tfmcert.measure.options import Accepted
from tfmcert.measure.record import Record


@dataclass(frozen=True)
class Finding:
    setting: str
    check: Check
    others: tuple["Finding", ...] = ()
    """Further checks with the same cause."""

    @property
    def place(self) -> tuple[str, str]:
        return self.setting, self.check.key


def by_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Each cause's smallest case, with its other checks."""
    groups: dict[tuple[bool, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.check.undecided, _cause(finding.check)].append(finding)
    # Two settings can name one cause by different cases. It is one if an earlier cause has this smallest case too.
    homes: dict[tuple[bool, str, str], tuple[bool, str]] = {}
    for key, group in list(groups.items()):
        if (home := homes.get((*key, group[0].check.kind), key)) != key:
            groups[home] += groups.pop(key)
        homes = {(key[0], finding.check.name, finding.check.kind): home for finding in group} | homes
    ordered = (sorted(group, key=lambda finding: _prominence(finding.check)) for group in groups.values())
    return [replace(first, others=tuple(others)) for first, *others in ordered]


def _cause(check: Check) -> str:
    if check.change == "moved":
        return "moved"
    if check.key in ("complete", "baseline"):
        return check.message
    return "cost" if check.key.startswith("cost.") else check.cause or check.key


def _prominence(check: Check) -> tuple[bool, ...]:
    """Among equals, the contracts' own order has the simple cases first."""
    leads = check.name == check.cause, check.key == "drift.predictions", check.name == PLAIN
    return *(not is_first for is_first in leads), check.name.startswith(PLANNED)


@dataclass(frozen=True)
class SettingOutcome:
    model: str
    dataset: str
    checks: list[Check]
    records: list[Record] = field(default_factory=list)
    baseline: list[Record] = field(default_factory=list)
    is_private: bool = False
    """Whether its table is a user's file, whose cells an error may quote."""

    @property
    def name(self) -> str:
        return f"{self.model} on {self.dataset}"

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @cached_property
    def differences(self) -> Differences:
        return differences(self.baseline, self.records)

    @cached_property
    def location(self) -> Location | None:
        """Where the change enters, if a result has drifted or can no longer be had."""
        if not any(c.key == "complete" or (c.change == "moved" and not c.undecided) for c in self.failures):
            return None
        for old, new in zip(self.baseline[:1], self.records, strict=False):
            if old.inputs and new.inputs and old.result and new.result and not incomparable(old.inputs, new.inputs):
                return locate(old.result, new.result)
        return None

    @property
    def weights(self) -> str:
        return next((record.inputs.weights.description for record in self.records if record.inputs), "not loaded")

    @property
    def suspects(self) -> list[str]:
        """What could be behind a failure: all that differs from the baseline, and all that cannot be compared."""
        found = self.differences
        lines = [f"differs from the baseline in {change}" for change in found.changes]
        if found.same and not found.changes:
            lines.append(f"the {_listed(found.same, 'and')} are the same as the baseline's")
        if found.unknown:
            lines.append(f"the records do not show whether these differ: {_listed(found.unknown, 'or')}")
        return lines

    def explain(self) -> list[str]:
        """For a test's failure: every check that did not pass, where the change enters, and what differs."""
        lines = [f"{self.name} ({self.weights}):"]
        for check in self.failures:
            lines += [f"  {check.message}", *(f"    {note}" for note in check.notes)]
        return lines + [f"  {line}" for line in (*(self.location.explain() if self.location else ()), *self.suspects)]


@dataclass(frozen=True)
class GateOutcome:
    settings: list[SettingOutcome]
    unused: list[Accepted] = field(default_factory=list)
    """The grid's accepted changes that did not happen here."""

    @property
    def checks(self) -> list[Finding]:
        return [Finding(setting.name, check) for setting in self.settings for check in setting.checks]

    @property
    def failures(self) -> list[Finding]:
        """Every check that did not pass, whether it failed or could not be judged."""
        return [finding for finding in self.checks if not finding.check.passed]

    def changed(self, *changes: Change) -> list[Finding]:
        return [finding for finding in self.checks if finding.check.change in changes]

    @cached_property
    def findings(self) -> list[Finding]:
        """The failures, one for each cause. Those that were judged come first."""
        return sorted(by_cause(self.failures), key=lambda finding: finding.check.undecided)

    @property
    def passed(self) -> bool:
        return bool(self.settings) and not self.failures

    @property
    def exit_code(self) -> int:
        if any(not finding.check.undecided for finding in self.failures):
            return 1
        return 0 if self.passed else TfmcertError.exit_code

    @property
    def first_layer(self) -> str | None:
        """That of the first setting that can place its change."""
        places = [setting.location.place for setting in self.settings if setting.location and setting.location.place]
        return min(places, key=UNALIGNED.__eq__, default=None)

    @property
    def records(self) -> list[Record]:
        return [record for setting in self.settings for record in setting.records]


def _listed(words: list[str], joint: str) -> str:
    return f" {joint} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
