"""What changed over commits, releases or training steps, and every figure along them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.setting import SettingRun
from tfmcert.quality.result import Quality
from tfmcert.report.brief import Brief
from tfmcert.report.html import fill
from tfmcert.report.summary import Summary
from tfmcert.report.text import clipped, count, figure, one_line, some

Runs = Mapping[str, Sequence[SettingRun]]
"""By label, from the earliest to the latest."""

COLOURS = ("#0072b2", "#6b4c9a", "#e69f00", "#56b4e9", "#8c6d31", "#cc79a7", "#1d2433")
GREY = "#b4bac6"
TONES = {"good": "#1b8a4b", "bad": "#c8281e", "unsure": "#9a6700", "": "#5b6475"}
QUALITY = "quality"
QUALITY_TONES = {"better": "good", "worse": "bad", "undecided": "unsure", "no-worse": ""}
OWN = {
    QUALITY: ("change in loss at each step, with its interval", "%"),
    "record.seconds": ("time per context", "s"),
    "record.peak_memory": ("peak memory of the process", "MiB"),
}
TIMED = ("fit_seconds", "predict_seconds", "peak_memory", "record.seconds", "record.peak_memory")
HIGHER_IS_BETTER = ("contracts_holds", "accuracy")
LOWER_IS_BETTER = ("contracts_broken", "contracts_known", "nmse", "log_loss", "crps", "flops", "peak_bytes", *TIMED)
HEADLINES = (QUALITY, *HIGHER_IS_BETTER, *LOWER_IS_BETTER[:-2], "x_sep_share", "effect")
"""These lead the page when they change. The others are folded away."""
OF_THE_INSTRUMENT = ("floor", "products", "fits")
"""These say how tfmcert worked, and nothing of the model."""
STANDS_OUT, LEAST_STEP, LEAST_TIMED_STEP, MAX_TICKS = 4, 0.01, 0.3, 12
ROUNDING = 1e-6
"""A figure that is zero but for rounding changes by much of itself, and by less than this."""
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def _least_change(name: str) -> float:
    """The part of itself by which a figure must change. A count of contracts is exact."""
    return LEAST_TIMED_STEP if name in TIMED else 0.0 if name.startswith("contracts_") else LEAST_STEP


def steps(values: Sequence[float], least: float = LEAST_STEP) -> list[int]:
    """The positions at which a figure changes by over `least` of itself, and far more than it usually does."""
    known = [(index, value) for index, value in enumerate(values) if np.isfinite(value)]
    changes = [(index, abs(b - a), max(abs(a), abs(b))) for (_, a), (index, b) in pairwise(known)]
    found = []
    for index, change, size in changes:
        others = [other for position, other, _ in changes if position != index]
        if change > max(least * size, ROUNDING) and (
            not least or change > STANDS_OUT * float(np.median(others or [0.0]))
        ):
            found.append(index)
    return found


def tone(name: str, before: float, after: float) -> str:
    """Whether a change is good or bad. Of most figures it is neither."""
    if name not in HIGHER_IS_BETTER + LOWER_IS_BETTER:
        return ""
    return "good" if (after > before) == (name in HIGHER_IS_BETTER) else "bad"


@dataclass
class History:
    points: list[str]
    curves: dict[str, dict[str, dict[str, float]]]
    """By figure, then series, then point."""
    weights: list[str]
    qualities: Mapping[str, Quality] = field(default_factory=dict)
    """By point, against the point before."""

    @classmethod
    def of(cls, runs: Runs, qualities: Mapping[str, Quality] | None = None) -> "History":
        """A series is a setting, whatever its checkpoint; a point is a run, a checkpoint, or both."""
        history = cls([], defaultdict(lambda: defaultdict(dict)), [], qualities or {})
        for label, run in runs.items():
            for part in (part for part in run if part.setting.step or len(runs) > 1):
                point = " ".join(filter(None, [label if len(runs) > 1 else "", part.setting.step]))
                history.points += [point] * (point not in history.points)
                series = part.setting.model_copy(update={"step": ""}).name
                summary = Summary([*filter(None, part.records)])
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
        names = [
            name for name in dict.fromkeys([*HEADLINES, *catalogue().figures, *self.curves]) if name in self.curves
        ]
        return [QUALITY, *names] if self.qualities.keys() & set(self.points) else names

    @property
    def leading(self) -> list[str]:
        """The figures whose charts are worth a look at once."""
        return [name for name in self.names if name in HEADLINES and not self.is_flat(name)]

    def is_flat(self, name: str) -> bool:
        series = [list(by_point.values()) for by_point in self.curves.get(name, {}).values()]
        return name != QUALITY and all(
            np.ptp(x) <= max(_least_change(name) * np.abs(x).max(), ROUNDING) for x in series
        )

    def _values(self, name: str) -> Iterator[tuple[str, Any]]:
        for series, by_point in self.curves.get(name, {}).items():
            yield series, np.array([by_point.get(point, np.nan) for point in self.points])

    def _jumps(self, name: str, values: Any) -> Iterator[tuple[int, int]]:
        for index in steps(list(values), _least_change(name)):
            yield int(np.flatnonzero(np.isfinite(values[:index]))[-1]), index

    def changes(self, point: str) -> list[tuple[str, str]]:
        """The leading figures that jump at a point, each with its tone. The largest jump stands for all series."""
        found = []
        for name in self.leading:
            jumps = [
                (values[start], values[end])
                for _, values in self._values(name)
                for start, end in self._jumps(name, values)
                if self.points[end] == point
            ]
            if jumps:
                before, after = max(jumps, key=lambda jump: abs(jump[1] - jump[0]))
                found.append((f"{_title(name)}: {figure(before)} → {figure(after)}", tone(name, before, after)))
        return found

    def charts(self, names: Sequence[str]) -> dict[str, Figure]:
        with rc_context(STYLE):
            charts = {name: Figure((4.2, 2.8), layout="constrained") for name in names}
            for name, chart in charts.items():
                self.draw(name, chart.subplots())
        return {_title(name): chart for name, chart in charts.items()}

    @property
    def flat(self) -> list[str]:
        return [_title(name) for name in self.names if self.is_flat(name)]

    @property
    def lesser(self) -> list[str]:
        return [name for name in self.names if name not in HEADLINES and not self.is_flat(name)]

    def draw(self, name: str, axes: Axes) -> None:
        self._draw_quality(axes) if name == QUALITY else self._draw_figure(name, axes)
        labels, ticks = (
            without_shared_ending(self.points),
            range(0, len(self.points), -(-len(self.points) // MAX_TICKS)),
        )
        axes.set_xticks(ticks, [one_line(clipped(labels[tick], 24)) for tick in ticks], rotation=35, ha="right")
        axes.set_xlim(-0.3, len(self.points) - 0.7)
        axes.grid(axis="y", color="#eceef2")

    def _draw_figure(self, name: str, axes: Axes) -> None:
        legend = self.legend
        for series, values in self._values(name):
            axes.plot(values, "o-", color=legend.get(series, GREY), markersize=3.5)
            for start, end in self._jumps(name, values):
                colour = TONES[tone(name, values[start], values[end])]
                axes.plot([start, end], values[[start, end]], color=colour, linewidth=3.5, zorder=2.1)
                if not legend and len(axes.texts) < 3:
                    axes.annotate(
                        one_line(clipped(series, 40)), (end, values[end]), fontsize=7, ha="right", va="bottom"
                    )
        if name.startswith("contracts_"):
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        else:  # From zero, so that rounding does not look like change.
            low, high = axes.get_ylim()
            axes.set_ylim(min(0.0, low), max(0.0, high) * 1.05 or 1.0)

    def _draw_quality(self, axes: Axes) -> None:
        axes.axhline(0, color=GREY, linewidth=1)
        axes.axhline(100 * max(quality.margin for quality in self.qualities.values()), color=GREY, linestyle="--")
        for index, point in enumerate(self.points):
            if quality := self.qualities.get(point):
                colour = TONES[QUALITY_TONES[quality.verdict]]
                low, high = 100 * np.clip(quality.interval, -1, 1 + abs(quality.change))
                axes.vlines(index, low, high, colors=colour)
                axes.plot(index, 100 * quality.change, "o", color=colour)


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
    return OWN.get(name) or (catalogue().figure(name).label, catalogue().figure(name).unit)


def _title(name: str) -> str:
    label, unit = _described(name)
    return f"{label} ({unit})" if unit else label


def without_shared_ending(names: Sequence[str]) -> list[str]:
    """That of a series of files, from its first word on. A version keeps its last number."""
    endings = (names[0][word.start() :] for word in re.finditer(r"[-_.][A-Za-z]", names[0]))
    shared = next((ending for ending in endings if all(name.endswith(ending) for name in names)), "")
    return [name.removesuffix(shared) for name in names]


def render_history(history: History, title: str, briefs: Mapping[str, Brief], problems: Sequence[str] = ()) -> str:
    """`briefs` are those of the runs that were judged, by label. `problems` say why others were not."""
    codes = {label: brief.exit_code for label, brief in briefs.items()}
    failed, unsure = ([label for label in codes if codes[label] == code] for code in (1, 3))
    verdicts = [f"FAILED at {some(failed)}."] if failed else []
    verdicts += [f"COULD NOT TELL at {some(unsure)}."] if unsure else []
    verdicts += [f"{count(len(problems), 'side')} could not be run."] if problems else []
    return fill(
        "history.html",
        title=title,
        verdict=" ".join(verdicts) or f"Passed at each of {count(len(briefs), 'step')}.",
        exit_code=1 if failed else 3 if verdicts else 0,
        problems=problems,
        briefs=briefs,
        history=history,
        quality_tones=QUALITY_TONES,
    )
