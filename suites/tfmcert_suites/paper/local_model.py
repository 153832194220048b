"""A local-linear model whose weights follow the labels, fitted to a map's predictions (appendix C.6)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import torch
from sklearn.metrics import r2_score

from tfmcert.certification.permutations import permutation_statistics
from tfmcert.data.features import standardize_features
from tfmcert.data.stream import Stream
from tfmcert.derivatives.products import LabelFunction, predictions_at, to_numpy
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Values, prefixed
from tfmcert_suites.paper.fixed_weights import DRAWS
from tfmcert_suites.paper.smoothers import BANDWIDTHS, typical_distance
from tfmcert_suites.paper.surrogates import permutations

GAINS = (0.0, -0.25, 0.25, -0.5, 0.5, -1.0, 1.0, -2.0, 2.0)
"""Per standard deviation of the labels. Nearest to zero first, so that a tie goes to the simpler model."""
MAX_ROUNDS, PENALTY = 8, 1e-2


@dataclass(frozen=True)
class LocalModel:
    """Weights exp(-|x* - x|^2 / 2h^2) exp(gain (y - mean y)), and a local-linear readout."""

    X: torch.Tensor
    X_query: torch.Tensor
    bandwidth: float
    gain: float
    rounds: int = 1

    def __call__(self, labels: torch.Tensor) -> torch.Tensor:
        """Labels (..., n) to predictions (..., queries)."""
        return next(islice(self.by_round(labels), self.rounds - 1, None))

    def by_round(self, labels: torch.Tensor) -> Iterator[torch.Tensor]:
        """A later round takes each row's deviation from the previous local fit at that row.

        A deviation from the prediction at the query would scale all weights alike, and change nothing.
        """
        offsets = self.X - self.X_query[:, None]
        design = torch.cat([torch.ones_like(offsets[..., :1]), offsets], dim=-1)
        penalty = torch.diag(torch.tensor([0.0] + [PENALTY] * offsets.shape[-1])).to(design)
        closeness = -offsets.square().sum(-1) / (2 * self.bandwidth**2)
        y = labels[..., None, :]
        fitted = y.mean(-1, keepdim=True)
        while True:
            weighted = (design * (closeness + self.gain * (y - fitted)).softmax(-1)[..., None]).mT
            coefficients = torch.linalg.solve(weighted @ design + penalty, weighted @ y[..., None])
            yield coefficients[..., 0, 0]
            fitted = (design @ coefficients)[..., 0]


@dataclass(frozen=True)
class LocalFit:
    r2: float
    """On held-out permutations, averaged over the queries."""
    bandwidth: float
    """In median distances between context rows."""
    gain: float
    iterated_r2: float
    rounds: int
    class_r2: float
    """The same protocol on a member of the class that lies between the grid's points."""
    delta_perm: float
    """Of the fitted model, to set beside the map's own."""


def fit_local_model(g: LabelFunction, y: torch.Tensor, X: Array, X_query: Array, draws: int, seed: int = 0) -> LocalFit:
    """Two thirds of the permutations choose the bandwidth, the gain and the number of rounds."""
    features, queries = map(torch.from_numpy, standardize_features(X, X_query))
    labels, fitting = torch.from_numpy(permutations(to_numpy(y), draws, Stream(seed))), draws * 2 // 3
    distance = typical_distance(features.numpy())
    models = [LocalModel(features, queries, distance * width, gain) for gain, width in product(GAINS, BANDWIDTHS)]
    candidates = np.array([torch.stack(list(islice(m.by_round(labels), MAX_ROUNDS))).numpy() for m in models])

    def best(predictions: Array, rounds: int) -> tuple[LocalModel, int, float]:
        misfit = np.square(candidates[:, :rounds, :fitting] - predictions[:fitting]).sum((2, 3))
        earlier_rounds, index = np.unravel_index(np.nanargmin(misfit.T), misfit.T.shape)
        score = r2_score(predictions[fitting:], candidates[index, earlier_rounds, fitting:])
        return models[index], int(earlier_rounds) + 1, float(score)

    observed = np.array([predictions_at(g, draw.to(y)) for draw in labels])
    (chosen, _, r2), (_, rounds, iterated_r2) = best(observed, 1), best(observed, MAX_ROUNDS)
    return LocalFit(
        r2=r2,
        bandwidth=chosen.bandwidth / distance,
        gain=chosen.gain,
        iterated_r2=iterated_r2,
        rounds=rounds,
        class_r2=best(LocalModel(features, queries, 0.55 * distance, 0.45)(labels).numpy(), 1)[2],
        delta_perm=permutation_statistics(chosen, y.cpu().double(), seed=seed).delta_perm,
    )


def _fit(case: Case) -> Values:
    (X, X_held_out), setting = case.features, case.setting
    found = fit_local_model(case.adapted, case.y, X, X_held_out[: setting.queries], setting[DRAWS], setting.seed)
    return prefixed("local", found)


MEASUREMENT = Measurement(
    name="local-model",
    meaning="How well a label-adaptive local-linear model fits the predictions under permuted labels.",
    methods=DERIVATIVES,
    options=(DRAWS,),
    figures=(
        Figure("local_r2", "R² of the local model"),
        Figure("local_iterated_r2", "R² of the iterated local model"),
        Figure("local_class_r2", "R² on a member of the local model's class"),
        Figure("local_bandwidth", "the local model's bandwidth", "median distances", shown=False),
        Figure("local_gain", "the local model's gain", "per label deviation", shown=False),
        Figure("local_rounds", "the local model's rounds", shown=False),
        Figure("local_delta_perm", "Δperm of the local model"),
    ),
    run=_fit,
)
