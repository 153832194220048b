"""An experiment: a grid, and its figures as pandas series to set beside published ones. Suites register theirs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd

from tfmcert.errors import unknown
from tfmcert.measure.declarations import Plot, Sheet
from tfmcert.measure.record import Result
from tfmcert.measure.setting import Setting, SettingRun
from tfmcert.models.weights import RANDOM_RECIPES

ENTRY_POINT = "tfmcert.experiments"
SETTING = ["model", "table", "variant", "weights", "rows"]
"""The levels of every series. The random copies of one grid entry share them, and so do contexts."""


@dataclass(frozen=True)
class Finding:
    setting: Setting
    weights: str
    """Their description, without a random copy's seed."""
    result: Result

    @property
    def key(self) -> tuple[str, str, str, str, int]:
        return self.setting.model, self.setting.label, self.setting.variant, self.weights, self.setting.rows


@dataclass(frozen=True)
class Findings:
    """Only the decided contexts. A figure that none of them has gives an empty series."""

    found: list[Finding]

    @classmethod
    def of(cls, run: list[SettingRun]) -> "Findings":
        return cls(
            [
                Finding(part.setting, _weights(part.setting, record.inputs.weights.description), record.result)
                for part in run
                for record in part.records
                if record and record.inputs and record.result and record.result.verdict != "undecided"
            ]
        )

    def where(self, keep: Callable[[Setting], bool]) -> "Findings":
        return Findings([finding for finding in self.found if keep(finding.setting)])

    def variant(self, name: str) -> "Findings":
        return self.where(lambda setting: setting.variant == name)

    def each(self, figure: str) -> pd.Series:
        """One value per context and copy. `joint` is 1 where that is the verdict."""
        return self.series(lambda r: [r.verdict == "joint" if figure == "joint" else r.figures.get(figure)])

    def by_query(self, figure: str) -> pd.Series:
        return self.series(lambda result: [query.get(figure) for query in result.details.get("queries", [])])

    def __getitem__(self, figure: str) -> pd.Series:
        """One mean per setting."""
        return by_setting(self.each(figure)).mean()

    def series(self, values: Callable[[Result], list[Any]]) -> pd.Series:
        pairs = [(f.key, value) for f in self.found for value in values(f.result) if value is not None]
        index = pd.MultiIndex.from_tuples([key for key, _ in pairs], names=SETTING)
        return pd.Series([value for _, value in pairs], index, dtype=float)


def _weights(setting: Setting, description: str) -> str:
    recipe = RANDOM_RECIPES.get(setting.weights.partition(":")[0])
    return recipe.description if recipe else description


def by_setting(values: pd.Series) -> Any:
    return values.groupby(level=SETTING, sort=False)


@dataclass(frozen=True)
class Experiment:
    name: str
    source: str
    """Where the paper has it."""
    subject: str
    grid: Path
    present: Callable[["Findings"], Iterable[Sheet | Plot]]


def experiments() -> dict[str, Experiment]:
    return {found.name: found for entry in metadata.entry_points(group=ENTRY_POINT) for found in entry.load()}


def find_experiment(name: str) -> Experiment:
    known = experiments()
    if (spelled := name.lower().replace("_", "-")) not in known:
        raise unknown("experiment", name, known)
    return known[spelled]
