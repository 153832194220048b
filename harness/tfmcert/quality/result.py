"""The answer of a comparison of quality, as plain data."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

QualityVerdict = Literal["worse", "undecided", "better", "no-worse"]
PRECEDENCE: tuple[QualityVerdict, ...] = ("worse", "undecided", "better", "no-worse")
"""Of several scores, the first verdict that any has is that of them all. So a gain in one hides no loss in another."""
MARGIN, BUDGET = 0.02, 2000


@dataclass(frozen=True)
class Score:
    """One loss on one group of tables. Changes are relative, and above zero is worse."""

    task: str
    loss: str
    verdict: QualityVerdict
    change: float
    """It is infinite if the new side failed on a task, and NaN if no task could be compared."""
    interval: tuple[float, float]
    reason: str
    """The verdict and its evidence, in one sentence. Under `compare` it quotes no cell of a user's table."""
    tasks: int
    tables: dict[str, float] = field(default_factory=dict)
    """Each table's own change. The verdict is about their geometric mean, and about no other table."""

    @classmethod
    def undecided(cls, task: str, why: str) -> "Score":
        return cls(task, "failure", "undecided", math.nan, (-1.0, math.inf), f"undecided: {why}", 0)


@dataclass(frozen=True)
class Share:
    """The X_sep share of both sides, averaged over the same contexts."""

    table: str
    contexts: int
    old: float
    new: float
    interval: tuple[float, float]
    """Student's 95% interval of new less old."""

    def __str__(self) -> str:
        return (
            f"the X_sep share goes from {self.old:.3f} to {self.new:.3f} on {self.contexts} contexts of {self.table}: "
            f"{self.new - self.old:+.3f} ({self.interval[0]:+.3f} to {self.interval[1]:+.3f})"
        )


@dataclass(frozen=True)
class Quality:
    """The verdict, change, interval and reason are those of the score that decides."""

    scores: Sequence[Score]
    margin: float
    tasks: int
    """How many both sides were given in all."""
    notes: Sequence[str] = ()
    x_sep_share: Share | None = None

    @property
    def deciding(self) -> Score:
        return min(self.scores, key=lambda score: PRECEDENCE.index(score.verdict))

    @property
    def verdict(self) -> QualityVerdict:
        return self.deciding.verdict

    @property
    def passed(self) -> bool:
        return self.verdict in ("better", "no-worse")

    @property
    def change(self) -> float:
        return self.deciding.change

    @property
    def interval(self) -> tuple[float, float]:
        return self.deciding.interval

    @property
    def reason(self) -> str:
        return self.deciding.reason

    @property
    def tables(self) -> dict[str, float]:
        """Each table's own change, by the loss that decides wherever that was measured."""
        return {name: change for s in (*reversed(self.scores), self.deciding) for name, change in s.tables.items()}

    def as_json(self) -> dict[str, Any]:
        headline = {name: getattr(self, name) for name in ("verdict", "change", "interval", "reason", "tables")}
        return headline | asdict(self)

    def lines(self) -> list[str]:
        """The verdict first, then every other score, the tables' own changes, and what else there is to know."""
        others = [score.reason for score in self.scores if score is not self.deciding]
        ranked = sorted(self.tables.items(), key=lambda entry: -entry[1])
        listed = ", ".join(f"{name} {change:+.1%}" for name, change in ranked)
        tables = [f"by table: {listed}"] if any(self.tables.values()) else []
        return [self.reason, *others, *tables, *([str(self.x_sep_share)] if self.x_sep_share else []), *self.notes]

    def __str__(self) -> str:
        return "\n  ".join(self.lines())
