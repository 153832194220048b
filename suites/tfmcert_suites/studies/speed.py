"""`python -m tfmcert_suites.studies.speed`: the speeds in docs/evidence.md, with ratios taken within one run.

Times are CPU seconds on one thread. Each row has a process of its own, so that the peak is its own too.
"""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from math import nan
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer

import tfmcert
from tfmcert.data.contexts import draw_context
from tfmcert.data.sources import load_table
from tfmcert.derivatives.attention import EagerAttention
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.errors import UnavailableError
from tfmcert.models.model import Model
from tfmcert_suites.studies.markdown import print_header, print_row

GIB = 2**30
TIMED_COLUMNS, CHUNK = 16, 4
BUDGET = 5 * GIB
MODELS, TABLES = (
    ("tabicl-v2", "tabpfn-v3", "tabpfn-v2.6", "tabdpt-v1.2"),
    ("superconduct", "pol", "synthetic_mi", "kin8nm"),
)


class Part(StrEnum):
    METHODS = "methods"
    PEAKS = "peaks"
    TABFM = "tabfm"


@dataclass(frozen=True)
class Trial:
    model: str
    table: str
    weights: str
    rows: int
    queries: int = 4
    memory: int | None = None


Method = Callable[[LabelFunction, torch.Tensor, Trial], tuple[float, str]]
"""It returns its seconds and a note."""


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="By default all.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="In the place of each part's own.")] = None,
    data: Annotated[list[str] | None, typer.Option(help="In the place of each part's own.")] = None,
    weights: str = "random",
    rows: int = 256,
    method: Annotated[list[str] | None, typer.Option(help="Only these, beside the paper's.")] = None,
    against: Annotated[Path | None, typer.Option(help="A checkout whose exact engine is timed too.")] = None,
) -> None:
    def trials(models: tuple[str, ...], tables: tuple[str, ...]) -> list[Trial]:
        return [Trial(name, table, weights, rows) for table in data or tables for name in model or models]

    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    print_header("model", "table", "budget, GiB", "method", "CPU seconds", "speed-up", "peak GiB", "note")
    for part in parts or Part:
        if part is Part.METHODS:
            for trial in trials(MODELS[:1], TABLES[-1:]):
                reference = _row(paper, trial)
                for each, memory in METHODS:
                    if not method or each.__name__ in method:
                        _row(each, replace(trial, memory=memory), reference)
                if against:
                    _row(exact, trial, reference, against)
        elif part is Part.PEAKS:
            for trial in trials(MODELS, TABLES):
                _row(verdict, replace(trial, memory=BUDGET))
        else:
            for trial in trials(("tabfm",), TABLES):
                _row(verdict if trial.table == "kin8nm" else planned, replace(trial, memory=BUDGET, queries=1))


def _row(method: Method, trial: Trial, reference: float | None = None, checkout: Path | None = None) -> float:
    # A spawned process starts with its parent's search path.
    elsewhere = mock.patch.object(sys, "path", [str(checkout / "harness"), *sys.path]) if checkout else nullcontext()
    with elsewhere, ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        seconds, note, peak = pool.submit(_measure, method, trial).result()
    budget, ratio = f"{trial.memory / GIB:g}" if trial.memory else "", reference / seconds if reference else ""
    print_row([trial.model, trial.table, budget, method.__name__, f"{seconds:.0f}", ratio, peak, note])
    return seconds


def _measure(method: Method, trial: Trial) -> tuple[float, str, float]:
    context = draw_context(load_table(trial.table), trial.rows, trial.queries)
    g = Model(trial.model, trial.weights).label_map(context.X, context.y, context.X_query)
    seconds, note = method(g, g.labels, trial)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
    return seconds, note, peak / GIB


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def paper(g: LabelFunction, y: torch.Tensor, trial: Trial) -> tuple[float, str]:
    y.requires_grad_()
    with EagerAttention():
        forward, predictions = _timed(lambda: g(y))
    backward, (gradient,) = _timed(lambda: torch.autograd.grad(predictions[0], y, create_graph=True))

    def column(index: int) -> Any:
        return torch.autograd.grad(gradient[index], y, retain_graph=True)

    column(0)  # The first is slower, and would flatter us.
    columns, _ = _timed(lambda: [column(index) for index in range(TIMED_COLUMNS)])
    return forward + trial.queries * (backward + len(y) * columns / TIMED_COLUMNS), f"from {TIMED_COLUMNS} columns"


def exact(g: LabelFunction, y: torch.Tensor, trial: Trial) -> tuple[float, str]:
    seconds, _ = _timed(lambda: tfmcert.hessian(g, y, "one-pass", memory=trial.memory))
    return seconds, f"from {Path(tfmcert.__file__).parents[2]}"


def shares(g: LabelFunction, y: torch.Tensor, trial: Trial, stop_above: float | None = None) -> tuple[float, str]:
    seconds, result = _timed(partial(tfmcert.certify, g, y, "sketch", memory=trial.memory, stop_above=stop_above))
    return seconds, f"{result.verdict} after {result.products} products"


def verdict(g: LabelFunction, y: torch.Tensor, trial: Trial) -> tuple[float, str]:
    return shares(g, y, trial, stop_above=0)


def recomputing(g: LabelFunction, y: torch.Tensor, trial: Trial) -> tuple[float, str]:
    """A verdict within a budget that the whole graph does not fit."""
    try:
        return verdict(g, y, trial)
    except UnavailableError as error:
        return nan, str(error)


def planned(g: LabelFunction, y: torch.Tensor, trial: Trial) -> tuple[float, str]:
    from tfmcert.derivatives import memory

    with memory.limited(trial.memory):
        seconds, (_, plan) = _timed(partial(memory.plan_within_budget, g, y, 2, block_scores=False))
        whole = memory.estimate(g, y).footprint.needed(2)
    return (
        seconds,
        f"estimated at {plan.needed / GIB:.1f} GiB in {len(plan.blocks)} blocks, {whole / GIB:.0f} GiB whole",
    )


def torch_func(g: LabelFunction, y: torch.Tensor, trial: Trial) -> tuple[float, str]:
    def first_query(labels: torch.Tensor) -> torch.Tensor:
        with EagerAttention():
            return g(labels)[0]

    def columns(direction: torch.Tensor) -> Any:
        return torch.func.jvp(torch.func.grad(first_query), (y,), (direction,))[1]

    seconds, _ = _timed(lambda: torch.func.vmap(columns, randomness="same")(torch.eye(len(y))[:CHUNK]))
    return seconds * trial.queries * len(y) / CHUNK, f"vmap(jvp(grad)), from {CHUNK} columns"


METHODS: list[tuple[Method, int | None]] = [
    (verdict, None),
    (recomputing, GIB // 2),
    (shares, None),
    (exact, None),
    (torch_func, None),
]
"""Each with its memory budget."""

if __name__ == "__main__":
    typer.run(main)
