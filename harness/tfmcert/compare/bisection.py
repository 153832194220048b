"""The first commit at which something fails that the good one passes.

The two ends are compared in full. The search then measures only what failed, the good end included, so that every
commit runs the same cases in the same order. Its answer stands only if measuring again gives it again.
"""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from tfmcert.compare.comparison import require_one_task
from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.programs import ProgramError
from tfmcert.compare.repository import Commit, Repository, git
from tfmcert.compare.sides import Revision
from tfmcert.compare.steps import PLAIN_KEY, Step, crash, step
from tfmcert.errors import InputError, UnavailableError, unknown
from tfmcert.gate.judging import gate
from tfmcert.gate.outcome import Finding
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.checks import Check
from tfmcert.measure.measurements.contracts import CONTRACTS, only_these
from tfmcert.measure.options import Thresholds
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.quality.result import Quality

Mark = Literal["good", "bad", "skip"]
QUALITY = "quality"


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
    """The oldest commit found bad, and then any skipped ones that may be bad before it. Empty without a search."""
    oldest_bad: Trial
    doubt: str | None = None
    """Why no commit can be blamed, if a result did not repeat."""

    @property
    def commit(self) -> Commit | None:
        return None if self.doubt or self.suspects[1:] else self.suspects[0]

    @property
    def later(self) -> list[Finding]:
        """The failures of the bad end that the commit does not have."""
        explained = {finding.place for finding in self.oldest_bad.broken}
        return [finding for finding in self.sought if finding.place not in explained]


def bisect(
    repository: Repository,
    refs: tuple[str, str],
    job: Job,
    measure: Measurer,
    only: Sequence[str] = (),
    referee: Callable[[Measured, Measured], Quality] | None = None,
) -> Bisection:
    """`refs` are the good one and the bad one. `only` holds patterns for the keys of the checks to follow.

    With a `referee`, outputs may move, and a loss of quality is a failure.
    """
    good, bad = map(repository.commit, refs)
    if good == bad:
        raise InputError(f"{refs[0]!r} and {refs[1]!r} are the same commit")
    if not repository.is_ancestor(good, bad):
        fix = "swap them" if repository.is_ancestor(bad, good) else "give one that is, such as their merge base"
        raise InputError(f"the good commit {refs[0]!r} is not an ancestor of the bad one, {refs[1]!r}; {fix}")
    ends = Revision(refs[0], repository, good), Revision(refs[1], repository, bad)
    measure = measure.among(ends)
    first = _end(measure(ends[0], job))
    last = _end(measure(ends[1], job.after(first.run)))
    require_one_task([first, last])
    follows_quality = not only or any(_matches(QUALITY, pattern) for pattern in only)
    quality = referee(first, last) if referee and follows_quality else None
    overall = step(first, last, retrained=bool(referee), quality=quality)
    sought = _sought(overall, only)
    measure.say(f"following {len(sought)} of the checks that fail on {refs[1]}")
    at_bad = Trial(bad, "bad", broken=sought, first_layer=overall.outcome.first_layer)

    search = _Search(*ends, last, sought, Job.of(_narrowed(last.run, sought)), measure, referee)
    doubt = search.unsteadiness()
    if not doubt and len(search.trial(bad).broken) < len(sought):
        measure.say("some of the failures need the other checks to run before them, so every commit runs them all")
        search = replace(search, job=job.after(last.run))
        doubt = search.unsteadiness() or search.contradiction(bad, "bad", repeat=0)
    if doubt:
        return Bisection(good, bad, sought, [], [], at_bad, doubt)

    def mark(commit: Commit, suspects: int) -> Mark:
        measure.say(f"{suspects} suspects are left; trying {commit}")
        return search.trial(commit).mark

    suspects = first_bad(repository, good, bad, mark)
    if not suspects[1:]:
        measure.say(f"confirming {suspects[0]}")
        parents = [parent for parent in repository.parents(suspects[0]) if parent != good]
        objections = (search.contradiction(commit, "good") for commit in parents)
        doubt = search.contradiction(suspects[0], "bad") or next(filter(None, objections), None)
    tried = [trial for commit, trial in search.trials.items() if commit != bad]
    return Bisection(good, bad, sought, tried, suspects, search.trials[suspects[0]], doubt)


def _end(measured: Measured) -> Measured:
    if measured.problem:
        kind = InputError if measured.exit_code == InputError.exit_code else UnavailableError
        raise kind(f"{measured.label} {measured.problem}")
    return measured


def _sought(overall: Step, only: Sequence[str]) -> list[Finding]:
    if not overall.failures:
        raise InputError(f"nothing fails on {overall.new} against {overall.old}, so there is nothing to look for")
    if not overall.regressions:
        cause = overall.undecided[0]
        raise UnavailableError(f"the two ends cannot be compared in {cause.setting}: {cause.check.message}")
    keys = dict.fromkeys(finding.check.key for finding in overall.regressions)
    for pattern in only:
        if not any(_matches(key, pattern) for key in keys):
            raise unknown("failing check", pattern, keys)
    return [f for f in overall.regressions if not only or any(_matches(f.check.key, pattern) for pattern in only)]


def _matches(key: str, pattern: str) -> bool:
    """A contract goes by its bare name too, and `cost` stands for every key under it."""
    names = key, key.removeprefix(f"{CONTRACTS.name}."), key.partition(".")[0]
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _narrowed(run: Sequence[SettingRun], sought: Sequence[Finding]) -> list[Setting]:
    """The bad end's settings, cut down to what it takes to make the failing checks again."""
    checks = [[finding.check for finding in sought if finding.setting == part.setting.name] for part in run]
    if any(checks):
        return [_for_checks(part, own) for part, own in zip(run, checks, strict=True) if own]
    if not any(finding.check.key == QUALITY for finding in sought):
        raise UnavailableError(f"{sought[0].setting} is not measured on the bad end; give a --grid that both can run")
    # The quality is of no setting, but one must still show that a commit runs, and with its own code.
    plain = Check(PLAIN_KEY, "", False, "", measurement=CONTRACTS.name)
    return [_for_checks(part, [plain]) for part in run if CONTRACTS.name in part.setting.wanted][:1] or [run[0].setting]


def _for_checks(part: SettingRun, checks: list[Check]) -> Setting:
    setting, record = part.setting, part.records[0]
    if not (record and record.result) or any(check.key.startswith(("complete", "thresholds.")) for check in checks):
        return setting  # These can rest on any of its measurements.
    names = sorted({check.measurement for check in checks if check.measurement})
    changes = {"thresholds": Thresholds(), "measurements": tuple(names)}
    if all(check.measurement and "none" in catalogue().measurements[check.measurement].methods for check in checks):
        changes |= {"method": "none", "save_hessians": False, "stop_above": None}
    setting = setting.model_copy(update=changes)
    contracts = [check.key.partition(".")[2] for check in checks if check.measurement == CONTRACTS.name]
    return only_these(setting, contracts, record.result) if contracts else setting


@dataclass
class _Search:
    """Commits, each measured by one job and compared with the good end under that same job."""

    good: Revision
    bad: Revision
    last: Measured
    """The bad end, measured in full."""
    sought: list[Finding]
    job: Job
    measure: Measurer
    referee: Callable[[Measured, Measured], Quality] | None
    reference: Measured = field(init=False)
    trials: dict[Commit, Trial] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.reference = _end(self.measure(self.good, self.job))

    def unsteadiness(self) -> str | None:
        """How the good end differs from itself, if it does."""
        again = _end(self.measure(self.good, self.job, repeat=1))
        found = step(self.reference, again, retrained=bool(self.referee))
        for finding in (*found.regressions, *found.fixed):
            return (
                f"the good end does not repeat itself from one process to the next ({finding.check.message}); "
                "seed what it draws, and set PYTHONHASHSEED if it uses hash() or the order of a set"
            )
        return None

    def contradiction(self, commit: Commit, expected: Mark, repeat: int = 1) -> str | None:
        """Why the commit is not as the search took it to be, if it is not."""
        earlier, trial = self.trials.get(commit), self.trial(commit, repeat)
        if trial.mark == expected:
            return None
        if trial.mark == "skip":
            return f"{commit.short} could not be confirmed as {expected}: {trial.reason}"
        if earlier is None:
            return f"the parent {commit.short} fails too; give that as --bad, with an older commit as --good"
        return f"{commit.short} is {trial.mark} when it is measured again, so the failure comes and goes"

    def trial(self, commit: Commit, repeat: int = 0) -> Trial:
        side = self.bad if commit == self.bad.commit else Revision(commit.short, self.good.repository, commit)
        trial = self._judged(commit, self.measure(side, self.job, repeat=repeat))
        self.measure.say(f"{commit.short}: {trial.mark} {trial.reason}".strip())
        self.trials.setdefault(commit, trial)
        return trial

    def _judged(self, commit: Commit, measured: Measured) -> Trial:
        """A commit that crashes is bad only if that very crash is what is sought."""
        if measured.problem:
            return Trial(commit, "skip", f"it {measured.problem}")
        expected = _crashes(self.last)
        astray = {name: text for name, text in _crashes(measured).items() if _kind(text) != _kind(expected.get(name))}
        changes = {finding.place: _change(finding) for finding in self.sought}
        quality = None
        if self.referee and not astray and any(key == QUALITY for _, key in changes):
            quality = self.referee(*(replace(side, run=self.last.run) for side in (self.reference, measured)))
        found = step(self.reference, measured, retrained=bool(self.referee), quality=quality)
        if broken := [f for f in found.regressions if changes.get(f.place) == _change(f) and f.setting not in astray]:
            return Trial(commit, "bad", broken=broken, first_layer=found.outcome.first_layer)

        def hides(finding: Finding) -> bool:
            if _change(finding) == "moved":  # If the plain table's outputs move, the gate does not say which others do.
                return finding.check.key == PLAIN_KEY and "moved" in changes.values()
            return finding.place in changes or finding.check.key in ("baseline", "complete")

        doubts = [*astray.values(), *(finding.check.message for finding in found.failures if hides(finding))]
        return Trial(commit, "skip", doubts[0]) if doubts else Trial(commit, "good")


def _change(finding: Finding) -> str:
    """A contract whose outputs move at one commit, and that breaks at another, has two failures."""
    return finding.check.change if finding.check.change in ("moved", "missing") else "fails"


def _crashes(measured: Measured) -> dict[str, str]:
    return {setting.name: check.message for setting in gate(measured.run).settings if (check := crash(setting))}


def _kind(message: str | None) -> str:
    """Without the numbers and paths that differ from one commit to the next."""
    return re.sub(r"\S*[/\\]\S*|\d+", "", message or "")


def first_bad(repository: Repository, good: Commit, bad: Commit, mark: Callable[[Commit, int], Mark]) -> list[Commit]:
    """The commits that may be the first bad one, newest first: one, unless skipped ones lie just before it.

    Git's own bisection finds them, in a clone with no files. `mark` is given a commit and the number of suspects left.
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
