"""The counts as a record stores them, and what grew from one record's to another's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

Quantity = Literal["flops", "peak"]
PHASES = ("fitting", "predicting")
WEIGHTS = "holding the weights"
MINOR = 0.1
"""A phase below this part of its workload's larger one counts as that much, so that trifles give no large ratio."""


class Counts(BaseModel):
    """Each count is a list of integers, one for each of the `modules`. A workload has one for each of the `PHASES`."""

    modules: list[str] = []
    weights: list[int] = []
    flops: dict[str, list[list[int]]] = {}
    peak: dict[str, list[list[int]]] = {}
    raised: dict[str, str] = {}
    """The error of each workload that the estimator did not finish."""

    def by_module(self, count: list[int]) -> Counter[str]:
        return Counter(dict(zip(self.modules, count, strict=True)))


@dataclass(frozen=True)
class Change:
    activity: str
    old: Counter[str]
    new: Counter[str]
    floor: float = 1

    @property
    def ratio(self) -> float:
        return max(self.new.total(), self.floor) / max(self.old.total(), self.floor)

    @property
    def module(self) -> tuple[str, float]:
        """The outermost module that grew most, or a part of it that holds nearly all of that. Then its rise."""
        rises = Counter[str]()
        for path in sorted({*self.old, *self.new}):
            parts = path.split(".")
            for depth in range(len(parts)):
                rises[".".join(parts[: depth + 1])] += self.new[path] - self.old[path]
        outermost = max((path for path in rises if "." not in path), key=rises.__getitem__)
        holding = [path for path in rises if path.split(".")[0] == outermost and rises[path] >= 0.9 * rises[outermost]]
        innermost = max(holding, key=lambda path: (path.count("."), rises[path]), default=outermost)
        return innermost.removesuffix(".*"), rises[innermost]


def changes(old: Counts, new: Counts, quantity: Quantity) -> Iterator[Change]:
    """For each phase of each workload that both have, unless it is minor on both sides."""
    before: Mapping[str, list[list[int]]] = getattr(old, quantity)
    after: Mapping[str, list[list[int]]] = getattr(new, quantity)
    floors = {name: max(1, MINOR * max(map(sum, before[name]))) for name in before if name in after}
    for name, floor in floors.items():
        for phase, then, now in zip(PHASES, before[name], after[name], strict=True):
            if max(sum(then), sum(now)) >= floor:
                yield Change(f"{phase} with {name}", old.by_module(then), new.by_module(now), floor)
    if quantity == "peak" and floors and max(sum(old.weights), sum(new.weights)) >= (floor := min(floors.values())):
        yield Change(WEIGHTS, old.by_module(old.weights), new.by_module(new.weights), floor)
