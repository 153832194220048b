"""`compare_quality`, for two estimators in this process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
from rich.console import Console
from rich.progress import Progress as Bar

from tfmcert.data.features import from_any_make
from tfmcert.data.sources import load_raw_table
from tfmcert.data.table import RawTable, split_raw
from tfmcert.errors import InputError
from tfmcert.estimator import Task
from tfmcert.quality.result import BUDGET, MARGIN, Quality
from tfmcert.quality.scoring import Scorer
from tfmcert.quality.tasks import Problems
from tfmcert.quality.trial import Answer, Group, Terms, judge_quality

Source: TypeAlias = str | Path | pd.DataFrame


def compare_quality(
    old: Any,
    new: Any,
    *,
    task: Task | None = None,
    margin: float = MARGIN,
    seed: int = 0,
    data: Source | Sequence[Source] = (),
    target: str | None = None,
    budget: int = BUDGET,
) -> Quality:
    """Give both estimators the same small tasks until it is clear whether `new` is better, no worse or worse.

    Each is an estimator, its class or a function that makes one; the objects themselves are not changed. `margin` is
    the relative rise in loss that still passes. `data` adds tables, as frames, files, names or OpenML ids, whose
    labels are in the column `target`, or else in their own. They are judged apart from the built-in tables, and both
    must pass. Each of the two gets at most `budget` tasks.
    """
    terms, scorers = Terms(margin, budget, seed), [Scorer(given, task) for given in (old, new)]
    task, other = (scorer.template.task for scorer in scorers)
    if task != other:
        raise InputError(
            f"the old estimator is for {task} and the new one for {other}; give two of one task, "
            "or task='classification' for a classifier that does not show that it is one"
        )
    sources = list(data) if isinstance(data, list | tuple) else [data]
    if target is not None and not sources:
        raise InputError(f"target={target!r} names a column, but no table is given; pass it as data=")
    own = [_table(source, number, target, task) for number, source in enumerate(sources, 1)]

    def ask(problems: Problems, numbers: list[int]) -> list[list[Answer]]:
        drawn = [problems[number] for number in numbers]
        return [list(map(scorer, drawn)) for scorer in scorers]

    series = [Problems(task, seed, tables) for tables in ([[], own] if own else [[]])]
    groups = [Group(task, problems.names, partial(ask, problems), bool(problems.own)) for problems in series]
    console = Console(stderr=True)
    with Bar(console=console, transient=True, redirect_stdout=False, disable=not console.is_interactive) as bar:
        line = bar.add_task("paired tasks", total=1.0)
        found = judge_quality(groups, terms, lambda fraction: bar.update(line, completed=fraction))
    return replace(found, notes=[*found.notes, *(note for table in own for note in table.notes)])


def _table(source: Source, number: int, target: str | None, task: Task) -> RawTable:
    if isinstance(frame := from_any_make(source, "data"), pd.DataFrame):
        return split_raw(f"frame {number}", frame, target, task, at_least=20)
    if not isinstance(source, str | Path | int):
        raise InputError(f"data takes a data frame, a path, a name or an OpenML id, not {type(source).__name__}")
    return load_raw_table(str(source), target, task)
