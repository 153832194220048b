"""Every figure over commits, releases or training steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tfmcert.gate.outcome import GateOutcome
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.setting import SettingRun
from tfmcert.report.html import fill
from tfmcert.report.summary import Summary
from tfmcert.report.text import one_line

Runs = Mapping[str, Sequence[SettingRun]]
"""By label, from the earliest to the latest."""

COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#6b4c9a", "#8c6d31", "#1d2433")
GREY, RED = "#b4bac6", "#c8281e"
OF_THE_RUN = {"record.seconds": ("time per context", "s"), "record.peak_memory": ("peak memory of the process", "MiB")}
OF_THE_INSTRUMENT = ("floor", "products", "fits")
"""These say how tfmcert worked, and nothing of the model."""
STANDS_OUT, LEAST_STEP, LEAST_NOISY_STEP, MAX_TICKS = 4, 0.01, 0.3, 12
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def steps(values: Sequence[float], *, is_noisy: bool = False) -> list[int]:
    """The positions at which a figure changes by a real part of itself, and far more than it usually does."""
    known = [(index, value) for index, value in enumerate(values) if np.isfinite(value)]
    changes = [(index, abs(b - a), max(abs(a), abs(b))) for (_, a), (index, b) in pairwise(known)]
    least, found = LEAST_NOISY_STEP if is_noisy else LEAST_STEP, []
    for index, change, size in changes:
        others = [other for position, other, _ in changes if position != index]
        if change > least * size and change > STANDS_OUT * float(np.median(others or [0.0])):
            found.append(index)
    return found


@dataclass
class History:
    points: list[str]
    curves: dict[str, dict[str, dict[str, float]]]
    """By figure, then series, then point."""
    weights: list[str]

    @classmethod
    def of(cls, runs: Runs) -> "History":
        """A series is a setting, whatever its checkpoint; a point is a run, a checkpoint, or both."""
        history = cls([], defaultdict(lambda: defaultdict(dict)), [])
        for label, run in runs.items():
            for part in (part for part in run if part.setting.step or len(runs) > 1):
                point = " ".join(filter(None, [label if len(runs) > 1 else "", part.setting.step]))
                history.points += [point] * (point not in history.points)
                series, summary = (
                    part.setting.model_copy(update={"step": ""}).name,
                    Summary([*filter(None, part.records)]),
                )
                for name, value in _figures(summary).items() if summary.results and all(part.records) else ():
                    history.curves[name][series][point] = value
                weights = "checkpoint files" if part.setting.step else summary.weights
                history.weights += [weights] * (weights not in history.weights)
        return history

    @property
    def legend(self) -> dict[str, str]:
        """Past a few series, colours would tell nothing, and only those with steps are named in their charts."""
        series = list(dict.fromkeys(name for curves in self.curves.values() for name in curves))
        return dict(zip(series, COLOURS, strict=False)) if len(series) <= len(COLOURS) else {}

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys([*catalogue().figures, *self.curves]) if name in self.curves]

    @property
    def charts(self) -> dict[str, Figure]:
        with rc_context(STYLE):
            charts = {name: Figure((4.2, 2.6), layout="constrained") for name in self.names}
            for name, chart in charts.items():
                self.draw(name, chart.subplots())
        return {_title(name): chart for name, chart in charts.items()}

    def draw(self, name: str, axes: Axes) -> None:
        legend, is_noisy = self.legend, _described(name)[1] in ("s", "MiB")
        for series, by_point in self.curves[name].items():
            values = np.array([by_point.get(point, np.nan) for point in self.points])
            axes.plot(
                values, "o-", color=legend.get(series, GREY), markersize=3.5, linewidth=1.4, label=one_line(series)
            )
            for index in steps(list(values), is_noisy=is_noisy):
                start = int(np.flatnonzero(np.isfinite(values[:index]))[-1])
                axes.plot([start, index], values[[start, index]], color=RED, linewidth=2.2, zorder=2.1)
                if not legend and len(axes.texts) < 3:
                    axes.annotate(_short(series, 40), (index, values[index]), fontsize=7, ha="right", va="bottom")
        ticks = range(0, len(self.points), -(-len(self.points) // MAX_TICKS))
        axes.set_xticks(ticks, [_short(self.points[tick], 22) for tick in ticks], rotation=35, ha="right")
        axes.set_xlim(-0.3, len(self.points) - 0.7)
        # From zero, so that rounding does not look like change.
        low, high = axes.get_ylim()
        axes.set_ylim(min(0.0, low), max(0.0, high) * 1.05 or 1.0)
        axes.grid(axis="y", color="#eceef2")


def _figures(summary: Summary) -> dict[str, float]:
    shown = {name: x for name, x in summary.figures.items() if x is not None and catalogue().figure(name).shown}
    own = {name: value for name, value in shown.items() if not summary.restates(name) and name not in OF_THE_INSTRUMENT}
    peak = max(record.peak_memory or 0 for record in summary.records)
    return (
        own
        | {"record.seconds": fmean(r.seconds for r in summary.records)}
        | ({"record.peak_memory": peak} if peak else {})
    )


def _described(name: str) -> tuple[str, str]:
    return OF_THE_RUN.get(name) or (catalogue().figure(name).label, catalogue().figure(name).unit)


def _title(name: str) -> str:
    label, unit = _described(name)
    return f"{label} ({unit})" if unit else label


def _short(text: str, length: int) -> str:
    return one_line(text if len(text) <= length else "…" + text[1 - length :])


def chart(runs: Runs, figures: Sequence[str] = ()) -> Figure:
    """Some figures, or all, side by side in one picture."""
    history = History.of(runs)
    names = [name for name in figures or history.names if name in history.curves]
    columns = min(3, len(names)) or 1
    rows = -(-len(names) // columns) or 1
    with rc_context(STYLE):
        picture = Figure((3.8 * columns, 2.7 * rows + 0.5), layout="constrained")
        for index, name in enumerate(names, start=1):
            history.draw(name, picture.add_subplot(rows, columns, index, title=_title(name)))
        lines = {str(line.get_label()): line for axes in picture.axes for line in axes.get_legend_handles_labels()[0]}
        if 1 < len(lines) <= len(COLOURS):
            picture.legend(lines.values(), lines, loc="outside lower center", ncols=2, frameon=False)
    return picture


def render_history(runs: Runs, title: str, outcomes: Mapping[str, GateOutcome] | None = None) -> str:
    """`outcomes` are the gate's for those runs that were gated."""
    return fill("history.html", title=title, labels=list(runs), outcomes=outcomes or {}, history=History.of(runs))
