"""A local-linear model whose weights follow the labels, fitted to a map's predictions or sensitivities (C.6)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
import torch
from sklearn.metrics import r2_score

from tfmcert.certification.first_order import permutation_statistics
from tfmcert.data.features import standardize_features
from tfmcert.data.synthetic import Stream
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import Derivatives, finite, predictions_at, to_numpy
from tfmcert.geometry.manifold import Array, TangentSpace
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
        return next(islice(self.by_round(labels[..., None, :]), self.rounds - 1, None))

    def sensitivities(self, labels: torch.Tensor) -> torch.Tensor:
        """Labels (draws, n) to (draws, queries, n). With a copy of them for each query, one pass back gives all."""
        copies = labels[:, None].repeat(1, len(self.X_query), 1).requires_grad_()
        return torch.autograd.grad(next(islice(self.by_round(copies), self.rounds - 1, None)).sum(), copies)[0]

    def by_round(self, y: torch.Tensor) -> Iterator[torch.Tensor]:
        """Predictions from labels (..., 1 or queries, n).

        A later round takes each row's deviation from the previous local fit at that row. A deviation from the
        prediction at the query would scale all weights alike, and change nothing.
        """
        offsets = self.X - self.X_query[:, None]
        design = torch.cat([torch.ones_like(offsets[..., :1]), offsets], dim=-1)
        penalty = torch.diag(torch.tensor([0.0] + [PENALTY] * offsets.shape[-1])).to(design)
        closeness = -offsets.square().sum(-1) / (2 * self.bandwidth**2)
        fitted = y.mean(-1, keepdim=True)
        while True:
            weighted = (design * (closeness + self.gain * (y - fitted)).softmax(-1)[..., None]).mT
            coefficients = torch.linalg.solve(weighted @ design + penalty, weighted @ y[..., None])
            yield coefficients[..., 0, 0]
            fitted = (design @ coefficients)[..., 0]


@dataclass(frozen=True)
class LocalFit:
    r2: float
    """Of the predictions on held-out permutations, averaged over the queries."""
    sensitivity_r2: float
    """Of the tangent sensitivities there, for the single round whose bandwidth and gain fit those best."""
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
    candidates = np.array([torch.stack(list(islice(m.by_round(labels[:, None]), MAX_ROUNDS))).numpy() for m in models])

    def best(predictions: Array, rounds: int) -> tuple[LocalModel, int, float]:
        misfit = np.square(candidates[:, :rounds, :fitting] - predictions[:fitting]).sum((2, 3))
        earlier_rounds, index = np.unravel_index(np.nanargmin(misfit.T), misfit.T.shape)
        score = r2_score(predictions[fitting:], candidates[index, earlier_rounds, fitting:])
        return models[index], int(earlier_rounds) + 1, float(score)

    observed = np.array([predictions_at(g, draw.to(y)) for draw in labels])
    (chosen, _, r2), (_, rounds, iterated_r2) = best(observed, 1), best(observed, MAX_ROUNDS)
    return LocalFit(
        r2=r2,
        sensitivity_r2=_sensitivity_r2(g, labels.to(y), models, fitting),
        bandwidth=chosen.bandwidth / distance,
        gain=chosen.gain,
        iterated_r2=iterated_r2,
        rounds=rounds,
        class_r2=best(LocalModel(features, queries, 0.55 * distance, 0.45)(labels).numpy(), 1)[2],
        delta_perm=permutation_statistics(chosen, y.cpu().double(), seed=seed).delta_perm,
    )


def _sensitivity_r2(g: LabelFunction, draws: torch.Tensor, models: list[LocalModel], fitting: int) -> float:
    """Only the tangent part is compared, since the rest depends on how a map extends off the manifold."""
    projectors = np.array([TangentSpace(draw).projector() for draw in draws])
    observed = np.array([finite(Derivatives(g, draw).gradients, "gradient") for draw in draws]) @ projectors
    candidates = (model.sensitivities(draws.cpu().double()).numpy() @ projectors for model in models)
    best = min(candidates, key=lambda fitted: np.nan_to_num(np.square(fitted - observed)[:fitting].sum(), nan=np.inf))
    by_query = (values[fitting:].swapaxes(1, 2).reshape(-1, observed.shape[1]) for values in (observed, best))
    return float(r2_score(*by_query))


def _fit(case: Case) -> Values:
    (X, X_held_out), setting = case.features, case.setting
    found = fit_local_model(case.adapted, case.y, X, X_held_out[: setting.queries], setting[DRAWS], setting.seed)
    return prefixed("local", found)


MEASUREMENT = Measurement(
    name="local-model",
    meaning="How well a label-adaptive local-linear model fits predictions and sensitivities at permuted labels.",
    methods=DERIVATIVES,
    options=(DRAWS,),
    figures=(
        Figure("local_r2", "R² of the local model"),
        Figure("local_sensitivity_r2", "R² of the local model on the sensitivities"),
        Figure("local_iterated_r2", "R² of the iterated local model"),
        Figure("local_class_r2", "R² on a member of the local model's class"),
        Figure("local_bandwidth", "the local model's bandwidth", "median distances", shown=False),
        Figure("local_gain", "the local model's gain", "per standard deviation", shown=False),
        Figure("local_rounds", "the local model's rounds", shown=False),
        Figure("local_delta_perm", "Δperm of the local model"),
    ),
    run=_fit,
)
