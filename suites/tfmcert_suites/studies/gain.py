"""Can the gain be trusted? `python -m tfmcert_suites.studies.gain [--trials N] [--table NAME]`.

For each family: whether twice as many knots move the bound, how often predictors that take one label at a time are
called `needed`, how often the Bayes predictor is, and how often an interval misses the ratio on many more tasks.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import typer
from scipy.linalg import lstsq

from tfmcert.data.sources import load_table
from tfmcert.data.synthetic import Stream
from tfmcert.gain.reference import KNOTS, Reference, SeparableMap, cached_reference, fit_reference
from tfmcert.gain.trial import JointGain, draw_trial, family_named, judge
from tfmcert.geometry.manifold import Array
from tfmcert_controls.families import FAMILIES, ROWS, Family
from tfmcert_controls.optimal import bayes, best_fixed_weights
from tfmcert_suites.studies.markdown import print_header, print_row

BAYES_TRIALS, MANY_TASKS = 10, 20_000
Batched = Callable[[Array], Array]


def separable_predictors(family: Family, reference: Reference, richer: SeparableMap) -> dict[str, Batched]:
    fixed, covariance = best_fixed_weights(family)[0], family.covariance
    raw = np.linalg.solve(covariance[:ROWS, :ROWS], covariance[:ROWS, ROWS:])
    return {
        "best fixed weights": lambda z: z @ fixed,
        "best weights for raw labels": lambda z: z @ raw,
        "those, on clipped labels": lambda z: z.clip(-2, 2) @ raw,
        "the reference": reference.separable,
        "the richer basis": richer,
        "the mean of both": lambda z: (reference.separable(z) + richer(z)) / 2,
        "best on easy tasks": _best_on_easy_tasks(family, reference.separable),
    }


def _best_on_easy_tasks(family: Family, separable: SeparableMap) -> Batched:
    """It gives up the hardest 2% of tasks, which a short trial may not meet, to do better on the rest."""
    tasks = family.draw(MANY_TASKS, Stream(3))
    predictions = separable(tasks.labels)
    easy = tasks.losses(predictions) < np.quantile(tasks.losses(predictions), 0.98)
    inputs, misses = (part[easy] * tasks.scales[easy, None] for part in (tasks.labels, tasks.targets - predictions))
    correction = lstsq(inputs, misses, cond=1e-8)[0]
    return lambda z: separable(z) + z @ correction


def _try(predict: Batched, family: Family, reference: Reference, seed: int, count: int = 200) -> JointGain:
    tasks = draw_trial(family, seed, count)
    return judge(tasks, predict(tasks.labels), reference)


def main(trials: int = 500, table: str | None = None) -> None:
    X = load_table(table).features if table else None
    print_header(
        *("family", "bracket / risk", "richer basis / risk", "false `needed`", "lowest upper end", "missed"),
        *("fixed weights", "Bayes", "Bayes `needed`"),
    )
    for name in FAMILIES:
        family = family_named(name, X)
        reference, richer = cached_reference(family), fit_reference(family, knots=2 * KNOTS)
        predictors = separable_predictors(family, reference, richer.separable).values()
        truths = [_try(predict, family, reference, trials, MANY_TASKS).ratio for predict in predictors]
        drawn = (draw_trial(family, seed) for seed in range(trials))
        found = [[judge(tasks, predict(tasks.labels), reference) for predict in predictors] for tasks in drawn]
        low, high = np.array([[gain.ratio_interval for gain in trial] for trial in found]).T
        missed = (truths < low.T) | (truths > high.T)
        optimal = partial(bayes, family, randomness=Stream(4))
        best = [_try(optimal, family, reference, seed) for seed in range(BAYES_TRIALS)]
        print_row(
            [
                name,
                f"{reference.low / reference.risk:.3f} to {reference.high / reference.risk:.3f}",
                f"{richer.risk / reference.risk:.4f}",
                f"{sum(gain.needed for trial in found for gain in trial)} of {high.size}",
                f"{high.min():.3f}",
                f"{missed.sum()} of {missed.size}",
                f"{best[0].fixed_ratio:.2f}",
                f"{best[0].bayes_ratio:.2f}",
                f"{sum(gain.needed for gain in best)} of {BAYES_TRIALS}",
            ]
        )


if __name__ == "__main__":
    typer.run(main)
