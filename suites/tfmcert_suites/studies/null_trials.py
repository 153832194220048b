"""`python -m tfmcert_suites.studies.null_trials`: the black-box tests on estimators whose class is known.

It prints the verdicts on null estimators, how small an interaction is found, and how often the interval covers.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Literal

import numpy as np
import typer

import tfmcert
from tfmcert.black_box import designs
from tfmcert.black_box.refitting import Refitter
from tfmcert.black_box.search import MIN_BUDGET, EstimatorCertification, Search, root_mean_square
from tfmcert.data.synthetic import Stream
from tfmcert.geometry.manifold import Array, standardize
from tfmcert.verdict import Verdict
from tfmcert_controls.estimators import NULL_FAMILIES, ROUNDINGS, LabelsOnly, Smoother, Votes, weakly_coupled
from tfmcert_suites.studies.markdown import print_header, print_row

FAMILIES = (*NULL_FAMILIES, "classifier")
OFFSETS = (0.0, 0.0, 3.0, 1e2, 1e4, 1e9)
"""The labels' means, in standard deviations."""
BUDGET, ROWS = 40, 40
PRECISIONS = ("float64", "float32", "float16", "bfloat16")
STRENGTHS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0)
INTERACTIONS = ("product", "cube", "largest")


def _certify(estimator: LabelsOnly, y: Array, queries: int, seed: int, budget: int) -> EstimatorCertification:
    X, X_query = np.zeros((len(y), 1)), np.zeros((queries, 1))
    return tfmcert.certify_estimator(lambda: estimator, X, y, X_query, budget=budget, seed=seed)


def null_trial(family: str, seed: int, budget: int = BUDGET) -> Verdict | Literal["false"]:
    generator = np.random.default_rng([seed, FAMILIES.index(family)])
    rows, queries = int(generator.choice([12, 40, 120])), int(generator.choice([1, 1, 4, 16]))
    if family == "classifier":
        X = generator.normal(size=(rows + queries, generator.choice([1, 3])))
        classes = generator.permutation(rows) % generator.choice([2, 3])
        found = tfmcert.certify_estimator(Votes(generator), X[:rows], classes, X[rows:], budget=budget, seed=seed)
        return "false" if found.verdict == "joint" else found.verdict
    smoother = NULL_FAMILIES[family](generator, queries, rows)
    estimator = LabelsOnly(smoother, standardizes=generator.random() < 0.5, squashes=generator.random() < 0.3)
    y = (generator.choice(OFFSETS) + generator.normal(size=rows)) * generator.choice([1.0, 50.0])
    verdict = _certify(estimator, y, queries, seed, budget).verdict
    return "false" if verdict == "joint" or (verdict == "nonlinear" and not estimator.squashes) else verdict


def finds(strength: float, precision: str, seed: int, budget: int = BUDGET) -> bool:
    """Whether a real interaction is found, when the standardized labels and the output are rounded."""
    generator, rounding = np.random.default_rng(seed), ROUNDINGS.get(precision, np.asarray)
    coupled = weakly_coupled(generator, 4, ROWS, strength)
    estimator = LabelsOnly(lambda labels: rounding(coupled(rounding(labels))))
    return _certify(estimator, generator.normal(size=ROWS), 4, seed, budget).verdict == "joint"


def _interaction(name: str, generator: np.random.Generator, queries: int) -> Smoother:
    """Their contrasts have heavy tails, heavier ones, and nearly Gaussian ones."""
    if name == "product":
        return weakly_coupled(generator, queries, ROWS, 1.0)
    weights = generator.normal(size=(8, queries, ROWS)) / ROWS**0.5
    return (lambda labels: (weights[0] @ labels) ** 3) if name == "cube" else lambda labels: (weights @ labels).max(0)


def coverage(name: str, queries: int, budget: int, trials: int, draws: int = 4000) -> float:
    """How often the interval holds the effect over `draws` contrasts."""
    generator, stream = np.random.default_rng(queries), Stream(trials, draws)
    smoother, y = _interaction(name, generator, queries), standardize(generator.normal(size=ROWS))
    contrasts = (designs.block_permutation(y, np.arange(ROWS), stream) for _ in range(draws))
    effect = root_mean_square(np.array([c.of(np.array([smoother(labels) for labels in c.labels])) for c in contrasts]))
    X, X_query = np.zeros((ROWS, 1)), np.zeros((queries, 1))
    searches = (Search(Refitter(LabelsOnly(smoother), X, X_query), y, budget, seed) for seed in range(trials))
    return float(np.mean([low <= effect <= high for _, (low, high) in map(Search.effect, searches)]))


def _null_rows(seeds: range, budget: int) -> Iterator[list[object]]:
    for family in FAMILIES:
        counts = Counter(null_trial(family, seed, budget) for seed in seeds)
        yield [family, len(seeds), counts["false"], counts["none-found"], counts["nonlinear"], counts["undecided"]]


def main(trials: int = 560, first_seed: int = 0, budget: int = BUDGET, only_nulls: bool = False) -> None:
    """`trials` is the number for each null family."""
    print_header("family", "trials", "false verdicts", "none-found", "nonlinear, rightly", "undecided")
    for row in _null_rows(range(first_seed, first_seed + trials), budget):
        print_row(row)
    if only_nulls:
        return
    print_header("precision", "least strength found in all of 20 trials")
    for precision in PRECISIONS:
        found = (s for s in STRENGTHS if all(finds(s, precision, seed, budget) for seed in range(20)))
        print_row([precision, next(found, "none")])
    cases = list(product((MIN_BUDGET, BUDGET), (1, 4)))
    print_header("coverage in 200 trials", *(f"budget {fits}, queries {queries}" for fits, queries in cases))
    for name in INTERACTIONS:
        print_row([name, *(coverage(name, queries, fits, 200) for fits, queries in cases)])


if __name__ == "__main__":
    typer.run(main)
