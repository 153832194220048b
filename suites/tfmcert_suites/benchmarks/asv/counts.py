"""The counted cost of each release's default ensemble. It has no noise, so every step in it is a change."""

from functools import partial
from math import nan

from .pinned import pinned_model

TASKS, WORKLOADS = ("regression", "classification"), ("rows", "queries", "columns", "cached queries")

Figures = dict[tuple[str, str], tuple[float, float]]


class _Counts:
    """Fitting and predicting on a table that is large along one axis. A release with no cache has a gap."""

    timeout = 600
    version = "1"
    """Raise it when the workloads change: asv hashes only a benchmark's own source."""
    params = (TASKS, WORKLOADS)
    param_names = ("task", "many")

    def setup_cache(self) -> Figures:
        from tfmcert.cost.workloads import SIZES, count_workloads

        figures: Figures = {}
        for task in TASKS:
            model = pinned_model(task=task, options=pinned_model().pinned_options)
            counts = count_workloads(partial(model.estimator, default=True))
            if failed := [f"{name}: {error}" for name, error in counts.raised.items()]:
                raise AssertionError(failed[0])
            _, rows, queries, columns = map(str, SIZES)
            cached = [name for name in counts.flops if name.startswith(f"{queries},")]
            for many, name in zip(WORKLOADS, [rows, queries, columns, *cached], strict=False):
                figures[task, many] = sum(map(sum, counts.flops[name])), max(map(sum, counts.peak[name]))
        return figures


class Operations(_Counts):
    unit = "FLOP"

    def track_count(self, figures: Figures, task: str, many: str) -> float:
        return figures.get((task, many), (nan, nan))[0]


class TensorPeak(_Counts):
    unit = "bytes"

    def track_count(self, figures: Figures, task: str, many: str) -> float:
        return figures.get((task, many), (nan, nan))[1]
