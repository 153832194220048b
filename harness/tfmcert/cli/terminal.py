"""Results go to standard output; progress, warnings and errors go to standard error."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from tfmcert.progress import Progress, logged
from tfmcert.report.text import one_line

COLOURS = {"joint": "green", "passed": "green", "nonlinear": "yellow", "undecided": "red", "FAILED": "red"}


def say(*lines: str) -> None:
    """Each argument is one line, whatever it holds."""
    print(*map(one_line, lines), sep="\n")


def note(*lines: str) -> None:
    print(*map(one_line, lines), sep="\n", file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    """In ASCII, which every encoding can write, and without the `##` that starts a command in a CI log."""
    print(json.dumps(json.loads(to_json(value, inf_nan_mode="null")), indent=2).replace("##", "#\\u0023"))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """The first `names` columns are aligned left, and the others right. No cell is read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(one_line(title)), justify="left" if index < names else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(one_line(cell), COLOURS.get(cell, "")) for cell in row))
    # In a log nothing is folded, which would let the rest of a cell start a line.
    Console(width=None if sys.stdout.isatty() else 2**20).print(table)


@contextmanager
def progress_bar(description: str) -> Iterator[Progress]:
    """A bar with the time left in a terminal; in a log, a line now and then."""
    if not sys.stderr.isatty():
        yield logged(lambda line: note(f"{description}: {line}"))
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with Bar(
        *columns, "left", console=console, transient=True, redirect_stdout=False, speed_estimate_period=600
    ) as bar:
        task = bar.add_task(one_line(description), total=1.0)
        yield lambda fraction: bar.update(task, completed=fraction)
