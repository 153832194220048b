"""The two kinds of table that every experiment shows: its settings, and the paper's claims."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd

from tfmcert.measure.declarations import Sheet
from tfmcert.report.experiment import SETTING, Findings, by_setting
from tfmcert.report.text import figure
from tfmcert_suites.experiments.fairness import Compared, Match

Key = tuple[str, str, str, str, int]


def number(value: float) -> str:
    return "-" if pd.isna(value) else figure(value)


def span(values: pd.Series) -> str:
    low, high = number(values.min()), number(values.max())
    return low if low == high else f"{low} to {high}"


def spread(values: pd.Series) -> str:
    """The mean, and the sample standard deviation if there is one."""
    return number(values.mean()) + (f" ± {values.std():.2g}" if len(values) > 1 else "")


def listed(values: pd.Series) -> str:
    return ", ".join(map(number, values))


def tally(holds: pd.Series) -> str:
    return f"{holds.sum():.0f} of {len(holds)}" if len(holds) else "-"


def ranges(values: pd.Series) -> pd.Series:
    return by_setting(values).agg(span)


def across(values: pd.Series, *levels: str) -> pd.Series:
    """Means over everything but `levels`, by which series of different variants line up."""
    return values.groupby(level=list(levels), sort=False).mean()


@cache
def published() -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name("published.csv"), comment="#", dtype=str, index_col=["model", "table"])


def settings(title: str, findings: Findings, columns: Mapping[str, str | pd.Series]) -> Compared:
    """One row per setting. A column is a figure's name or a series, and the paper's figure follows in brackets."""
    series = {label: findings[column] if isinstance(column, str) else column for label, column in columns.items()}
    keys = [key for key in dict.fromkeys(f.key for f in findings.found) if any(key in s.index for s in series.values())]
    # A level that is the same in every row says nothing, though the weights are always named.
    shown = [i for i, level in enumerate(SETTING) if level not in ("variant", "rows") or len({k[i] for k in keys}) > 1]

    def ours(label: str, key: Key) -> str:
        value = series[label].get(key)
        return value if isinstance(value, str) else number(value)

    def papers(label: str, key: Key) -> str | None:
        if not isinstance(name := columns[label], str) or name not in published():
            return None
        # The paper calls both scalings of its synthetic task by one name.
        value = published()[name].get((key[0], key[1].removesuffix("_columns")))
        return value if isinstance(value, str) else None

    rows = [[*(str(key[index]) for index in shown), *(ours(label, key) for label in columns)] for key in keys]
    alone = Sheet(title, [*(SETTING[index] for index in shown), *columns], rows, len(shown))
    return in_brackets(alone, [[papers(label, key) for label in columns] for key in keys], Match.SOME_SETTINGS)


def in_brackets(alone: Sheet, papers: Sequence[Sequence[str | None]], needs: Match) -> Compared:
    """`papers` has an entry for each cell of figures, None where the paper has none."""
    rows = [
        [
            f"{ours} ({paper})" if paper else ours
            for ours, paper in zip(row, [None] * alone.names + list(cited), strict=True)
        ]
        for row, cited in zip(alone.rows, papers, strict=True)
    ]
    titled = replace(alone, title=f"{alone.title}; in brackets, the paper's figure", rows=rows)
    return Compared(alone, titled if rows != alone.rows else alone, needs)


def claims(*rows: tuple[str, str, str], title: str = "In all", needs: Match = Match.EVERYTHING) -> Compared:
    """Each row is what is claimed, our figure and the paper's."""
    return Compared(
        Sheet(title, ["", "here"], [row[:2] for row in rows]), Sheet(title, ["", "here", "paper"], rows), needs
    )
