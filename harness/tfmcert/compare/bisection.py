"""The first commit at which something fails that the good one passes."""

import glob
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.programs import ProgramError
from tfmcert.compare.repository import Commit, Repository, git
from tfmcert.compare.sides import Revision
from tfmcert.compare.steps import CONTRACT, PLAIN_KEY, Step, crash, step
from tfmcert.contracts.families.tables import PLAIN
from tfmcert.errors import InputError, UnavailableError, unknown
from tfmcert.gate.judging import gate
from tfmcert.gate.outcome import Finding
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.checks import Check
from tfmcert.measure.measurements.contracts import CONTRACTS, ONLY
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Record
from tfmcert.measure.setting import Setting, SettingRun

# MERGED
# Git's own bisection, in a clone that has no files checked out.

Mark = Literal["good", "bad", "skip"]


def first_bad(repository: Repository, good: Commit, bad: Commit, mark: Callable[[Commit, int], Mark]) -> list[Commit]:
    """The commits that may be the first bad one, newest first: one, unless skipped ones lie just before it.

    `mark` is given a commit and the number of suspects that are left.
    """
    with tempfile.TemporaryDirectory(prefix="tfmcert-bisect-") as scratch:
        clone = Path(scratch)
        repository.clone(bad, clone)
        git(clone, "bisect", "start", "--no-checkout", bad.hash, good.hash, "--")
        skipped: set[str] = set()
        while not skipped.issuperset((suspects := _suspects(clone))[1:]):
            commit = repository.commit(git(clone, "rev-parse", "BISECT_HEAD"))
            verdict = mark(commit, len(suspects))
            if verdict == "skip":
                skipped.add(commit.hash)
            try:
                git(clone, "bisect", verdict, commit.hash)
            except ProgramError:
                if not skipped.issuperset(_suspects(clone)[1:]):  # Git also fails when only skipped ones are left.
                    raise
        return [repository.commit(name) for name in suspects]


def _suspects(clone: Path) -> list[str]:
    """The oldest commit known to be bad, and then its ancestors that are not known to be good."""
    return git(clone, "rev-list", "--topo-order", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()


# MERGED
# Settings cut down to what it takes to make certain checks again.


def narrowed(settings: Sequence[Setting], sought: Sequence[Finding]) -> list[Setting]:
    checks = {setting.name: [f.check for f in sought if f.setting == setting.name] for setting in settings}
    return [_for_checks(setting, checks[setting.name]) for setting in settings if checks[setting.name]]


def _for_checks(setting: Setting, checks: list[Check]) -> Setting:
    if any(check.key == "complete" or check.key.startswith("thresholds.") for check in checks):
        return setting  # These can rest on any of its measurements.
    changes = {
        "thresholds": Thresholds(),
        "measurements": tuple(sorted({c.measurement for c in checks if c.measurement})),
    }
    if all(check.measurement for check in checks) and _need_no_verdict(checks):
        changes |= {"method": "none", "save_hessians": False, "stop_above": None}
    if names := [check.key.removeprefix(CONTRACT) for check in checks if check.measurement == CONTRACTS.name]:
        # The plain contract tells a commit that does not run from one that is bad.
        changes[ONLY.name] = sorted({PLAIN, *map(glob.escape, names)})
    return setting.model_copy(update=changes)


def _need_no_verdict(checks: list[Check]) -> bool:
    return all("none" in catalogue().measurements[str(check.measurement)].methods for check in checks)


def as_baseline_for(settings: Sequence[Setting], whole: Measured) -> Measured:
    """The part of a whole run that narrowed settings are compared with. The gate holds a baseline to its method."""
    parts = {part.setting.name: part for part in whole.run}
    run = [SettingRun(s, [r and _restated(r, s) for r in parts[s.name].records]) for s in settings if s.name in parts]
    return replace(whole, run=run)


def _restated(record: Record, setting: Setting) -> Record:
    if not (record.inputs and record.result):
        return record
    kept = {name for measurement in setting.planned for name in measurement.readings}
    readings = {
        name: value for name, value in record.result.readings.items() if name in kept or name not in _declared()
    }
    return record.model_copy(
        update={
            "inputs": record.inputs.model_copy(update={"options": record.inputs.options | {"method": setting.method}}),
            "result": record.result.model_copy(update={"readings": readings}),
        }
    )


def _declared() -> set[str]:
    return {name for measurement in catalogue().measurements.values() for name in measurement.readings}


@dataclass(frozen=True)
class Trial:
    commit: Commit
    mark: Mark
    reason: str = ""
    """Why it was skipped."""
    broken: Sequence[Finding] = ()
    """Those of the failures sought that it has."""
    first_layer: str | None = None


@dataclass(frozen=True)
class Bisection:
    good: Commit
    bad: Commit
    sought: list[Finding]
    trials: list[Trial]
    suspects: list[Commit]
    """The oldest commit found bad, and then any skipped ones that may be bad before it."""
    oldest_bad: Trial

    @property
    def commit(self) -> Commit | None:
        return None if self.suspects[1:] else self.suspects[0]

    @property
    def later(self) -> list[Finding]:
        """The failures of the bad end that the commit does not have."""
        explained = {finding.place for finding in self.oldest_bad.broken}
        return [finding for finding in self.sought if finding.place not in explained]


def bisect(
    repository: Repository, refs: tuple[str, str], job: Job, measure: Measurer, only: Sequence[str] = ()
) -> Bisection:
    """`refs` are the good one and the bad one. `only` holds patterns for the keys of the checks to follow."""
    good, bad = map(repository.commit, refs)
    if good == bad:
        raise InputError(f"{refs[0]!r} and {refs[1]!r} are the same commit")
    if not repository.is_ancestor(good, bad):
        fix = "swap them" if repository.is_ancestor(bad, good) else "give one that is, such as their merge base"
        raise InputError(f"the good commit {refs[0]!r} is not an ancestor of the bad one, {refs[1]!r}; {fix}")
    first, last = (_end(measure(Revision(*end), job)) for end in zip(refs, [repository] * 2, (good, bad), strict=True))
    overall = step(first, last)
    sought = _sought(overall, only)
    measure.say(f"following {len(sought)} of the checks that fail on {refs[1]}")

    settings = narrowed([part.setting for part in last.run], sought)
    if not settings:
        raise UnavailableError(
            f"{sought[0].setting} is not measured on {refs[1]}; give a --grid that both ends can run"
        )
    reference, trials = as_baseline_for(settings, first), dict[Commit, Trial]()

    def mark(commit: Commit, suspects: int) -> Mark:
        measure.say(f"{suspects} suspects are left; trying {commit}")
        measured = measure(Revision(commit.short, repository, commit), Job.of(settings))
        trial = trials[commit] = _judged(commit, measured, reference, last, sought)
        measure.say(f"{commit.short}: {trial.mark} {trial.reason}".strip())
        return trial.mark

    suspects = first_bad(repository, good, bad, mark)
    oldest_bad = trials.get(suspects[0], Trial(bad, "bad", broken=sought, first_layer=overall.outcome.first_layer))
    return Bisection(good, bad, sought, list(trials.values()), suspects, oldest_bad)


def _end(measured: Measured) -> Measured:
    if measured.problem:
        kind = InputError if measured.exit_code == InputError.exit_code else UnavailableError
        raise kind(f"{measured.label} {measured.problem}")
    return measured


def _sought(overall: Step, only: Sequence[str]) -> list[Finding]:
    if not overall.failures:
        raise InputError(f"nothing fails on {overall.new} against {overall.old}, so there is nothing to look for")
    if not overall.regressions:
        cause = overall.undecided[-1]
        raise UnavailableError(f"the two ends cannot be compared in {cause.setting}: {cause.check.message}")
    keys = dict.fromkeys(finding.check.key for finding in overall.regressions)
    for pattern in only:
        if not any(fnmatchcase(key, pattern) for key in keys):
            raise unknown("failing check", pattern, keys)
    return [f for f in overall.regressions if not only or any(fnmatchcase(f.check.key, pattern) for pattern in only)]


def _judged(commit: Commit, measured: Measured, reference: Measured, last: Measured, sought: list[Finding]) -> Trial:
    """A commit that crashes is bad only if that very crash is what is sought."""
    if measured.problem:
        return Trial(commit, "skip", f"it {measured.problem}")
    expected = _crashes(last)
    astray = {name: text for name, text in _crashes(measured).items() if _kind(text) != _kind(expected.get(name, ""))}
    found, places = step(reference, measured), {finding.place for finding in sought}
    if broken := [f for f in found.regressions if f.place in places and f.setting not in astray]:
        return Trial(commit, "bad", broken=broken, first_layer=found.outcome.first_layer)
    # Where the plain contract's outputs move, the gate does not say which others do.
    doubts = [*astray.values(), *(f.check.message for f in found.failures if f.check.key in ("baseline", PLAIN_KEY))]
    return Trial(commit, "skip", doubts[0]) if doubts else Trial(commit, "good")


def _crashes(measured: Measured) -> dict[str, str]:
    return {setting.name: check.message for setting in gate(measured.run).settings if (check := crash(setting))}


def _kind(message: str) -> str:
    """Without the numbers and paths that differ from one commit to the next."""
    return re.sub(r"\S*[/\\]\S*|\d+", "", message)
