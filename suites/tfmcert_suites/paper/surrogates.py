"""How much of a map a fixed-weight surrogate explains, under several distributions of labels (appendix C.6)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score

from tfmcert.data.features import standardize_features
from tfmcert.data.synthetic import Stream
from tfmcert.geometry.manifold import Array
from tfmcert.measure.measurements.accuracy import nmse
from tfmcert.progress import Progress, part, silent
from tfmcert_suites.paper.smoothers import nadaraya_watson, typical_distance

Predict = Callable[[Array], Array]
"""Raw labels to raw predictions."""

GOLDEN = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class LabelSource:
    """Where fresh labels for a context's rows come from."""

    signal: Array
    noise: float | None = None
    """The standard deviation of Gaussian noise, where the generator is known. Otherwise residuals are resampled."""


def fitted_task(X: Array, y: Array, X_more: Array, y_more: Array) -> LabelSource:
    """Boosted trees stand in for the unknown function. They see further rows too, or they would fit the noise."""
    trees = HistGradientBoostingRegressor(random_state=0).fit(np.vstack([X, X_more]), np.concatenate([y, y_more]))
    return LabelSource(trees.predict(X))


def label_draws(y: Array, task: LabelSource, count: int, stream: Stream) -> dict[str, Array]:
    """Each has shape (count, n). Both wild multipliers have mean zero and variance one; Mammen's also has skew one."""
    n, residuals = len(y), y - task.signal
    resampled = residuals[(n * stream.uniform(count, n)).astype(int)]
    return {
        "permutation": permutations(y, count, stream),
        "task": task.signal + (resampled if task.noise is None else task.noise * stream.normal(count, n)),
        "rademacher": task.signal + residuals * np.where(stream.uniform(count, n) < 0.5, -1, 1),
        "mammen": task.signal + residuals * np.where(stream.uniform(count, n) < GOLDEN / 5**0.5, 1 - GOLDEN, GOLDEN),
    }


def permutations(y: Array, count: int, stream: Stream) -> Array:
    return np.array([y[stream.permutation(len(y))] for _ in range(count)])


@dataclass(frozen=True)
class Fidelity:
    """Held-out R squared, averaged over the queries."""

    permutation: float
    task: float
    rademacher: float
    mammen: float
    nadaraya_watson: float
    """The protocol of `task` on a map that has fixed weights, where the truth is one."""


def fidelity(
    predict: Predict,
    X: Array,
    y: Array,
    X_query: Array,
    task: LabelSource,
    draws: int,
    seed: int,
    progress: Progress = silent,
) -> Fidelity:
    """Seven tenths of the draws fit the surrogate, with its penalty chosen by leave-one-out."""
    drawn, fitting = label_draws(y, task, draws, Stream(seed)), draws * 7 // 10

    def r_squared(labels: Array, predictions: Array) -> float:
        inputs = _in_deviations(labels, labels[:fitting])
        surrogate = RidgeCV(np.logspace(-3, 3, 13), alpha_per_target=True).fit(inputs[:fitting], predictions[:fitting])
        return float(r2_score(predictions[fitting:], surrogate.predict(inputs[fitting:])))

    scores = {
        name: r_squared(labels, responses(predict, labels, part(progress, index, len(drawn))))
        for index, (name, labels) in enumerate(drawn.items())
    }
    X, X_query = standardize_features(X, X_query)
    control = drawn["task"] @ nadaraya_watson(X, X_query, typical_distance(X) / 2).T
    return Fidelity(**scores, nadaraya_watson=r_squared(drawn["task"], control))


@dataclass(frozen=True)
class Replacement:
    r2: float
    """On fresh permutations."""
    nmse: float
    """Of the surrogate at the observed labels."""
    model_nmse: float
    """On the same test rows."""


def replacement(
    predict: Predict, y: Array, y_test: Array, draws: int, seed: int, progress: Progress = silent
) -> Replacement:
    """Four fifths of the permutations fit the surrogate, with its penalty chosen on the last 15% of those."""
    labels, fitting = permutations(y, draws, Stream(seed)), draws * 4 // 5
    inputs, predictions = _in_deviations(labels, labels[:fitting]), responses(predict, labels, progress)

    def score(penalty: float, fitted: int, end: int) -> float:
        return (
            Ridge(penalty).fit(inputs[:fitted], predictions[:fitted]).score(inputs[fitted:end], predictions[fitted:end])
        )

    penalty = max(np.logspace(-3, 2, 11), key=lambda penalty: score(penalty, fitting * 85 // 100, fitting))
    surrogate = Ridge(penalty).fit(inputs[:fitting], predictions[:fitting])
    replaced = surrogate.predict(_in_deviations(y[None], labels[:fitting])).ravel()
    return Replacement(float(score(penalty, fitting, draws)), nmse(replaced, y_test), nmse(predict(y), y_test))


def responses(predict: Predict, labels: Array, progress: Progress) -> Array:
    rows = []
    for draw in labels:
        rows.append(predict(draw))
        progress(len(rows) / len(labels))
    return np.array(rows)


def _in_deviations(labels: Array, fitted: Array) -> Array:
    """One scale for all rows, so that the grid of penalties does not depend on the labels' units."""
    centre = fitted.mean(0)
    return (labels - centre) / ((fitted - centre).std() or 1.0)
