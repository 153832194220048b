"""`python -m tfmcert_suites.studies.quality`: how often the test of quality errs, on simulated paired losses."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import typer

from tfmcert.geometry.manifold import Array
from tfmcert.quality.result import MARGIN, PRECEDENCE, Quality
from tfmcert.quality.trial import Answer, Group, Terms, judge_quality
from tfmcert_suites.studies.markdown import print_header, print_row

TABLES = 15
Noise = Callable[[np.random.Generator, int], Array]
"""Draws a round's log ratios, whose expectation over the round is zero."""


def _jumps(rate: float, ratio: float) -> Noise:
    """A loss that is `ratio` times as large on that share of the tasks, and otherwise nearly the same."""
    return lambda draw, n: math.log(ratio) * ((draw.random(n) < rate) - rate) + 0.02 * draw.normal(size=n)


NOISES: dict[str, Noise] = {
    "normal, 3%": lambda draw, n: 0.03 * draw.normal(size=n),
    "normal, 12%": lambda draw, n: 0.12 * draw.normal(size=n),
    "Student's t with 3 degrees, 12%": lambda draw, n: 0.12 / 3**0.5 * draw.standard_t(3, n),
    "Student's t with 2 degrees, scale 5%": lambda draw, n: 0.05 * draw.standard_t(2, n),
    "lognormal, 12%": lambda draw, n: 0.12 / 2.161 * (draw.lognormal(size=n) - math.exp(0.5)),
    "Pareto with index 2.5, 12%": lambda draw, n: 0.12 / 1.491 * (draw.pareto(2.5, n) - 1 / 1.5),
    "tables from -20% to +20%, 10% within": lambda draw, n: np.linspace(-0.2, 0.2, n) + 0.1 * draw.normal(size=n),
    "1 task in 35 doubled": _jumps(1 / 35, 2),
    "1 task in 50 tripled": _jumps(1 / 50, 3),
    "normal, 30%": lambda draw, n: 0.3 * draw.normal(size=n),
    "1 task in 200 fifty times": _jumps(1 / 200, 50),
}
"""The last two mark the limits: more noise than the budget averages out, and a fault too rare to be met in time."""


def simulated(noise: Noise, change: float, seed: int) -> Quality:
    draw = np.random.default_rng(seed)

    def ask(numbers: list[int]) -> list[list[Answer]]:
        ratios = (1 + change) * np.exp(noise(draw, len(numbers)))
        return [[Answer({"loss": 1.0})] * len(numbers), [Answer({"loss": ratio}) for ratio in ratios]]

    return judge_quality([Group("regression", [f"table {index}" for index in range(TABLES)], ask)], Terms())


@dataclass(frozen=True)
class Rates:
    verdicts: dict[str, float]
    missed: float
    """How often the interval, where the test stopped, did not hold the true change."""
    tasks: list[int]


def rates(noise: Noise, change: float, runs: int) -> Rates:
    found = [simulated(noise, change, seed) for seed in range(runs)]
    counts = Counter(quality.verdict for quality in found)
    missed = sum(not quality.interval[0] <= change <= quality.interval[1] for quality in found)
    return Rates({name: counts[name] / runs for name in PRECEDENCE}, missed / runs, [one.tasks for one in found])


def main(runs: int = 400) -> None:
    print_header("Log ratios", "True change", *PRECEDENCE, "Interval missed", "Median tasks", "90th percentile")
    for name, noise in NOISES.items():
        for change in (-2 * MARGIN, 0, MARGIN, 2 * MARGIN):
            found = rates(noise, change, runs)
            shares = (f"{share:.1%}" for share in (*found.verdicts.values(), found.missed))
            print_row([name, f"{change:+.0%}", *shares, *np.percentile(found.tasks, [50, 90]).astype(int)])


if __name__ == "__main__":
    typer.run(main)
