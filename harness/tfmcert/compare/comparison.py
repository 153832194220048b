"""Several sides measured on one machine, each compared with the one before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise

from tfmcert.compare.costs import with_costs
from tfmcert.compare.jobs import Job
from tfmcert.compare.measuring import Measured, Measurer
from tfmcert.compare.quality import Referee
from tfmcert.compare.sides import Checkpoint, Side
from tfmcert.compare.steps import Step, crash, step
from tfmcert.errors import InputError, TfmcertError
from tfmcert.gate.first_layer import UNALIGNED
from tfmcert.gate.judging import gate


@dataclass(frozen=True)
class Comparison:
    sides: list[Measured]
    steps: list[Step]
    notes: Sequence[str] = ()
    """What of the recipe was left out, and why."""

    @property
    def passed(self) -> bool:
        return not any(side.problem for side in self.sides) and all(one.outcome.passed for one in self.steps)

    @property
    def failed(self) -> list[Step]:
        return [one for one in self.steps if one.regressions]

    @property
    def exit_code(self) -> int:
        """A comparison that neither passed nor failed is undecided, or bad input if every side refused the job."""
        if self.passed or self.failed:
            return int(not self.passed)
        is_input = all(side.exit_code == InputError.exit_code for side in self.sides)
        return InputError.exit_code if is_input else TfmcertError.exit_code

    @property
    def first_layer(self) -> str | None:
        """That of the first step that can place its change."""
        return min(filter(None, (one.outcome.first_layer for one in self.steps)), key=UNALIGNED.__eq__, default=None)


def compare(
    sides: Sequence[Side],
    job: Job,
    measure: Measurer,
    ratios: Mapping[str, float] | None = None,
    referee: Referee | None = None,
    *,
    retrained: bool = False,
) -> Comparison:
    """With `ratios`, costs are measured too, and each figure named there may grow by that factor in one step.

    If `retrained`, outputs may move and the referee decides. Otherwise it only says whether a move is for the better.
    """
    # A side that is given twice is measured twice, which shows whether its results repeat.
    repeats = [sides[:index].count(side) for index, side in enumerate(sides)]
    sides = [replace(s, label=f"{s.label} ({n + 1})") if n else s for s, n in zip(sides, repeats, strict=True)]
    measure, measured = measure.among(sides), list[Measured]()
    for side, repeat in zip(sides, repeats, strict=True):
        earlier = next((one.run for one in reversed(measured) if one.run), [])
        measured.append(measure(side, job.after(earlier, len(sides) - len(measured) - 1), repeat=repeat))
    require_one_task(measured)
    left_out = _unsuited(measured, job) if job.is_recipe else {}
    notes = [f"Not checked, since {why}: {', '.join(names)}." for why, names in left_out.items() if names]
    dropped = set(chain(*left_out.values()))
    measured = [replace(side, run=[p for p in side.run if p.setting.name not in dropped]) for side in measured]
    gated = {part.setting.name for side in measured for part in side.run}
    if ratios is not None:
        measured = with_costs(sides, measured, measure)
    timed = {part.setting.name for side in measured for part in side.run} - gated

    steps, old = [], None
    for new in (side for side in measured if not side.problem):
        if old:
            quality = referee(old, new) if referee and retrained else None
            found = step(old, new, retrained=retrained, quality=quality, ratios=dict.fromkeys(timed, ratios or {}))
            if referee and found.moved and not retrained:
                measure.say(f"outputs moved, so {old.label} and {new.label} are given some paired tasks")
                found = replace(found, quality=referee.glance(old, new))
            steps.append(found)
        if old is None or not all(map(crash, gate(new.run).settings)):
            old = new
    return Comparison(measured, steps, notes)


def require_one_task(sides: Sequence[Measured]) -> None:
    for old, new in pairwise(side for side in sides if side.task):
        if old.task != new.task:
            raise InputError(f"{old.label} is for {old.task} and {new.label} for {new.task}; give sides of one task")


def _unsuited(measured: list[Measured], job: Job) -> dict[str, list[str]]:
    """By reason, the settings of the recipe that are not for these sides. Nobody asked for them by name."""
    runs, found = [side.run for side in measured if side.run], {}
    settings = {part.setting.name: part.setting for run in runs for part in run}
    if any(isinstance(side.side, Checkpoint) for side in measured):
        shared = set(settings).intersection(*({part.setting.name for part in run} for run in runs))
        found["not every side has weights for it"] = [name for name in settings if name not in shared]
    if job.data:  # A pipeline that selects its columns by name runs on no other table.
        running = {outcome.name for run in runs for outcome in gate(run).settings if not crash(outcome)}
        if any(settings[name].data == job.data for name in running):
            found["no side runs on any table but yours"] = [name for name in settings if name not in running]
    return found
