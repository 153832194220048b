"""Tasks are put to both sides, in rounds, until the verdict is settled. The sides may be anywhere."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np

from tfmcert.errors import InputError, UnavailableError
from tfmcert.progress import Progress, part, silent
from tfmcert.quality.result import BUDGET, MARGIN, Quality, Score
from tfmcert.quality.sequential import LEVEL, Evidence
from tfmcert.quality.tasks import GAPS

BATCH = 12
"""The fewest tasks between two looks at the evidence."""
IDENTICAL_TASKS = 28
"""So many with equal losses end the test. It takes two rounds of the built-in tables to reach them."""
AFTER_WORSE = 60
"""Once a group is worse the verdict cannot change, so the later ones get only enough tasks to show a large change."""
ROUNDING = 1e-12
SKILL = 0.8
"""A loss below this share of a constant forecast's shows that something was learned."""
CRPS, SQUARED_ERROR, BRIER, ERROR_RATE = "CRPS", "squared error", "Brier score", "error rate"


@dataclass(frozen=True)
class Answer:
    """What one side made of one task: its losses over a constant forecast's, the proper score first, or a failure."""

    losses: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    is_refusal: bool = False


@dataclass(frozen=True)
class Group:
    """Tables that get one verdict. A user's are kept apart from the built-in ones, which would dilute their change."""

    task: str
    tables: Sequence[str]
    ask: Callable[[list[int]], Sequence[Sequence[Answer]]]
    """From the numbers of tasks to the old side's answers and the new side's. Task i is of table i mod len(tables)."""
    is_own: bool = False
    variant: str = ""
    """It tells apart several estimators for one task."""

    def __post_init__(self) -> None:
        if len(set(self.tables)) < len(self.tables):
            raise InputError(f"two of the tables {', '.join(self.tables)} have the same name; rename one")


@dataclass(frozen=True)
class Terms:
    margin: float = MARGIN
    budget: int = BUDGET
    """The most tasks for each group, in whole rounds, of which there is at least one."""
    seed: int = 0
    seconds: float = math.inf
    """No round of a group starts later than this."""

    def __post_init__(self) -> None:
        if isinstance(self.margin, bool) or not (isinstance(self.margin, Real) and 0 < self.margin < math.inf):
            raise InputError(
                f"margin must be a number above zero, such as 0.02 for 2% of the loss, not {self.margin!r}"
            )
        for name, value, least in ("budget", self.budget, 1), ("seed", self.seed, 0):
            if not isinstance(value, Integral) or value < least:
                raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")


def judge_quality(groups: Sequence[Group], terms: Terms, progress: Progress = silent) -> Quality:
    """The groups share the chance of an error."""
    trials = [_Trial(group, terms, LEVEL / len(groups)) for group in groups]
    budget = terms.budget
    for index, trial in enumerate(trials):
        trial.run(budget, part(progress, index, len(trials)))
        if any(score.verdict == "worse" for score in trial.scores()):
            budget = min(budget, AFTER_WORSE)
    # An estimator that is made for its user's columns takes no other table.
    bespoke = {trial.subject for trial in trials if trial.group.is_own and trial.compared}
    judged = [t for t in trials if t.group.is_own or t.compared or t.failure or t.subject not in bespoke]
    scores = [score for trial in judged for score in trial.scores()]
    notes = dict.fromkeys(note for trial in trials for note in trial.notes())
    return Quality(scores, float(terms.margin), sum(trial.drawn for trial in trials), list(notes))


class _Trial:
    def __init__(self, group: Group, terms: Terms, level: float) -> None:
        self.group, self.terms, self.level = group, terms, level
        self.subject = f"{group.task} ({group.variant})" if group.variant else group.task
        self.evidence: dict[str, Evidence] = {}
        self.drawn = self.compared = 0
        self.has_differed = False
        self.failure: str | None = None
        """Where the new side first failed at a task that the old one answered."""
        self.refused_gaps: str | None = None
        """The same for missing cells. Only a model that is better elsewhere may give those up."""
        self.doubt: str | None = None
        """Why the new side cannot pass, whatever its losses."""
        self.left_out: Counter[str] = Counter()
        self.first_left_out = self.lone_distribution = ""

    def run(self, budget: int, progress: Progress) -> None:
        tables, deadline = self.group.tables, time.monotonic() + self.terms.seconds
        size, done = len(tables) * math.ceil(BATCH / len(tables)), 0.0
        while not self.drawn or (self.drawn + size <= budget and time.monotonic() < deadline):
            numbers = list(range(self.drawn, self.drawn + size))
            try:
                answers = self.group.ask(numbers)
            except UnavailableError as error:
                self.doubt = str(error)
                break
            for number, old, new in zip(numbers, *answers, strict=True):
                self._take(tables[number % len(tables)], old, new)
            self.drawn += size
            estimates = [evidence.estimate() for evidence in self.evidence.values()]
            settled = [estimate.verdict for estimate in estimates if estimate.is_settled(budget)]
            is_settled = "worse" in settled or len(settled) == len(estimates)
            if self.failure or self._is_identical or (is_settled and (estimates or self.drawn >= IDENTICAL_TASKS)):
                break
            needed = max([self.drawn + 2 * size, *(estimate.tasks_needed for estimate in estimates)])
            progress(done := max(done, self.drawn / max(size, min(budget, needed))))
        progress(1.0)

    def _take(self, table: str, old: Answer, new: Answer) -> None:
        if old.failure or new.failure:
            self._take_failure(table, old, new)
            return
        if not self.evidence:
            self._choose_losses(old, new)
        if (self.evidence.keys() & old.losses.keys()) - new.losses.keys():
            self._take_failure(table, old, Answer(failure="it gives no distribution"))
            return
        self.compared += 1
        for loss in self.evidence.keys() & old.losses.keys():
            log_ratio = math.log(new.losses[loss]) - math.log(old.losses[loss])
            self.evidence[loss].add(table, log_ratio)
            self.has_differed |= abs(log_ratio) > ROUNDING

    def _take_failure(self, table: str, old: Answer, new: Answer) -> None:
        """A task is left out only if that hides no loss: the old side fails at it, or it has missing cells."""
        where = f"{table} ({new.failure})"
        if not old.failure:
            # Many sound estimators refuse missing cells, and to answer them without skill is no better.
            if table != GAPS or not (new.is_refusal or min(old.losses.values()) > SKILL):
                self.failure = self.failure or where
                return
            self.refused_gaps = self.refused_gaps or where
        elif new.failure and not new.is_refusal and table != GAPS:
            self.doubt = self.doubt or f"both sides fail on {where}"
        self.left_out[table] += 1
        side = "both sides fail" if old.failure and new.failure else f"the {'old' if old.failure else 'new'} side fails"
        cause = "missing cells" if table == GAPS and self.compared else f"{table} ({new.failure or old.failure})"
        self.first_left_out = self.first_left_out or f"{side} on {cause}"

    def _choose_losses(self, old: Answer, new: Answer) -> None:
        """The error rate is too coarse to judge beside the Brier score, which charges for the predicted class too."""
        shared = [loss for loss in old.losses if loss in new.losses]
        losses = [BRIER] if BRIER in shared else shared
        self.evidence = {loss: Evidence(self.terms.margin, self.level / len(losses)) for loss in losses}
        if old.losses.keys() != new.losses.keys():
            self.lone_distribution = "old" if len(old.losses) > len(new.losses) else "new"

    @property
    def _is_identical(self) -> bool:
        return self.compared >= IDENTICAL_TASKS and not self.has_differed

    def notes(self) -> list[str]:
        notes = []
        if self.lone_distribution:
            notes.append(f"only the {self.lone_distribution} side gives a distribution, so point predictions decide")
        if self.left_out:
            tables = ", ".join(self.left_out) if len(self.left_out) <= 3 else f"{len(self.left_out)} tables"
            count = f"{self.left_out.total():,} of {self.drawn:,} {self.subject} tasks"
            notes.append(f"{count} are left out, from {tables}: {self.first_left_out}")
        return notes

    def scores(self) -> list[Score]:
        task = self.group.task
        scores = [self._score(loss, evidence) for loss, evidence in self.evidence.items()]
        verdicts = {score.verdict for score in scores}
        if failure := self.failure or (self.refused_gaps if verdicts == {"no-worse"} else None):
            reason = f"worse: the new side fails at a {self.subject} task that the old one answers, on {failure}"
            return [Score(task, "failure", "worse", math.inf, (math.inf, math.inf), reason, self.drawn)]
        if not scores:
            return [Score.undecided(task, f"no {self.subject} task is compared: {self.doubt or self.first_left_out}")]
        # One loss that is worse ends the test before the other can be decided.
        return [score for score in scores if not ("worse" in verdicts and score.verdict == "undecided")]

    def _score(self, loss: str, evidence: Evidence) -> Score:
        by_table = {table: _as_change(mean) for table, mean in evidence.by_table.items()}
        tables = ", ".join(by_table) if self.group.is_own else f"{len(by_table)} built-in tables"
        over, estimate = f"{evidence.tasks:,} {self.subject} tasks from {tables}", evidence.estimate()
        change, low, high = map(_as_change, (estimate.mean, estimate.low, estimate.high))
        verdict, margin = estimate.verdict, f"against a margin of {100 * self.terms.margin:g}%"
        found = f"the {loss} changes by {change:+.1%} ({low:+.1%} to {high:+.1%}, {margin}) over {over}"
        if self._is_identical:
            verdict, change, low, high, found = "no-worse", 0.0, 0.0, 0.0, f"the {loss} is identical on each of {over}"
        if self.doubt and verdict != "worse":
            verdict, found = "undecided", f"{self.doubt}; elsewhere {found}"
        elif verdict == "undecided":
            found += ", and the budget is spent"
        return Score(
            self.group.task, loss, verdict, change, (low, high), f"{verdict}: {found}", evidence.tasks, by_table
        )


def _as_change(log_ratio: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.expm1(log_ratio))
