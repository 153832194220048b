"""One side of a comparison against the one before it. The gate decides; this only names its answer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isfinite

from tfmcert.compare.measuring import Measured
from tfmcert.gate import contracts
from tfmcert.gate.diff import Rules
from tfmcert.gate.judging import gate
from tfmcert.gate.outcome import Finding, GateOutcome, SettingOutcome
from tfmcert.gate.requirements import check_records, results_of
from tfmcert.measure.checks import Check
from tfmcert.quality.result import Quality

PLAIN_KEY = contracts.KEY + contracts.PLAIN


@dataclass(frozen=True)
class Step:
    old: str
    new: str
    outcome: GateOutcome
    retrained: bool = False
    quality: Quality | None = None

    @property
    def exit_code(self) -> int:
        return self.outcome.exit_code

    @property
    def failures(self) -> list[Finding]:
        """The regressions, and what is undecided."""
        return self.outcome.failures

    @property
    def regressions(self) -> list[Finding]:
        return [finding for finding in self.failures if not finding.check.undecided]

    @property
    def undecided(self) -> list[Finding]:
        return [finding for finding in self.failures if finding.check.undecided]

    @property
    def shared(self) -> list[Finding]:
        return self.outcome.changed("shared")

    @property
    def fixed(self) -> list[Finding]:
        return self.outcome.changed("fixed")

    @property
    def moved(self) -> bool:
        """Whether it fails for outputs that moved."""
        return any(finding.check.change == "moved" for finding in self.regressions)


def step(
    old: Measured,
    new: Measured,
    *,
    retrained: bool = False,
    quality: Quality | None = None,
    ratios: Mapping[str, Mapping[str, float]] | None = None,
) -> Step:
    """If `retrained`, outputs may move and the quality decides. `ratios` limit timed figures, by setting and name."""
    outcome = gate(new.run, old.baselines, Rules(inherits=True, retrained=retrained, ratios=ratios or {}))
    if retrained and new.run:
        paired = SettingOutcome(new.run[0].setting.model, "paired tasks", [_quality_check(quality)])
        outcome = replace(outcome, settings=[*outcome.settings, paired])
    return Step(old.label, new.label, outcome, retrained, quality)


def _quality_check(quality: Quality | None) -> Check:
    if quality is None:
        return Check("quality", "quality", False, "the quality was not compared", undecided=True)
    return Check(
        "quality",
        "quality",
        quality.passed,
        quality.reason,
        quality.change if isfinite(quality.change) else None,
        quality.margin,
        tuple(quality.lines()[1:]),
        undecided=quality.verdict == "undecided",
        change="worse" if quality.verdict == "worse" else None,
    )


def crash(alone: SettingOutcome) -> Check | None:
    """The failure that leaves nothing to compare in a setting, if it has one."""
    if not alone.records or check_records(alone.records):
        return alone.failures[0]
    return contracts.crash(results_of(alone.records)[0])
