"""A_T and the attention drop from shared tangent probes, without the Hessian (appendix B.3)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.errors import InputError
from tfmcert.geometry.certificates import norm, ratio, share
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.sketch import tangent_probes
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Option, prefixed
from tfmcert.progress import Progress, part, silent

Columns = slice | NDArray[np.intp]

RESAMPLES, NULL_TRIALS = 400, 400
NORM_PROBES, NORM_QUERIES = 16, 4
"""The paper takes the fall of the tangent norm from fewer probes and queries than that of A_T."""


@dataclass(frozen=True)
class ProbeEstimate:
    tangent_norm: float
    a_t: float
    """It is clamped to [0, tangent_norm], which biases it upward when the true value is zero."""
    a_t_squared: float
    """It is unbiased, and so sometimes negative."""


def probe_estimate(space: TangentSpace, probes: Array, products: Array) -> ProbeEstimate:
    """`probes` (n, count) come from `tangent_probes`, and `products` is H times them."""
    if probes.shape[1] < 2:
        raise InputError("the split-product trace needs at least 2 probes")
    squared_norm = float((space.project(products) ** 2).sum(0).mean())
    # Two independent halves: the square of one estimate would carry its variance as a bias.
    first, second = np.array_split((probes * products).sum(0), 2)
    squared = squared_norm - float(first.mean() * second.mean()) / space.dimension
    return ProbeEstimate(squared_norm**0.5, float(np.clip(squared, 0.0, squared_norm)) ** 0.5, squared)


@dataclass(frozen=True)
class Probing:
    """Averaged over the queries."""

    a_t_over_gradient: float
    a_t_share: float
    r_t: float
    """|P H P| / |P a|, which keeps the isotropic part."""
    a_t_drop: float
    a_t_drop_low: float
    """With `a_t_drop_high`, a 95% interval from resampling the probes, each with both of its products."""
    a_t_drop_high: float
    tangent_drop: float
    projected_drop: float
    """That fall over the first `NORM_QUERIES` queries alone: the projected Hessian of the paper's Table 5."""
    clamped: float
    """The fraction of queries whose estimate of A_T squared left its admissible range."""
    null_bias: float
    """The mean of the clamped A_T on a fixed-weight map, where the truth is zero, over its tangent norm."""
    null_bias_95: float


def probe(g: LabelFunction, y: torch.Tensor, count: int = 64, seed: int = 0, progress: Progress = silent) -> Probing:
    space, generator = TangentSpace(y), np.random.default_rng(seed)
    probes = tangent_probes(space, count, generator)
    full, gradients = _products(g, y, probes, part(progress, 0, 2), block_scores=False)
    blocked, _ = _products(g, y, probes, part(progress, 1, 2), block_scores=True)

    def estimates(products: Array, chosen: Columns) -> list[ProbeEstimate]:
        return [probe_estimate(space, probes[:, chosen], one[:, chosen]) for one in products]

    def drop(name: str, chosen: Columns, queries: int | None = None) -> float:
        pairs = zip(estimates(full[:queries], chosen), estimates(blocked[:queries], chosen), strict=True)
        return float(np.mean([ratio(getattr(a, name) - getattr(b, name), getattr(a, name)) for a, b in pairs]))

    # Each half is resampled from itself, so that the two estimates of the trace stay independent.
    halves = np.array_split(np.arange(count), 2)
    resampled = (np.concatenate([generator.choice(half, len(half)) for half in halves]) for _ in range(RESAMPLES))
    low, high = np.quantile([drop("a_t", chosen) for chosen in resampled], [0.025, 0.975])
    whole, slopes = estimates(full, slice(None)), [norm(space.project(gradient)) for gradient in gradients]
    null = null_bias(space, count, generator)
    return Probing(
        a_t_over_gradient=float(np.mean([ratio(e.a_t, slope) for e, slope in zip(whole, slopes, strict=True)])),
        a_t_share=float(np.mean([share(e.a_t, e.tangent_norm, 0.0) for e in whole])),
        r_t=float(np.mean([ratio(e.tangent_norm, slope) for e, slope in zip(whole, slopes, strict=True)])),
        a_t_drop=drop("a_t", slice(None)),
        a_t_drop_low=float(low),
        a_t_drop_high=float(high),
        tangent_drop=drop("tangent_norm", slice(NORM_PROBES)),
        projected_drop=drop("tangent_norm", slice(NORM_PROBES), NORM_QUERIES),
        clamped=float(np.mean([not 0 <= e.a_t_squared <= e.tangent_norm**2 for e in whole])),
        null_bias=float(null.mean()),
        null_bias_95=float(np.quantile(null, 0.95)),
    )


def null_bias(space: TangentSpace, count: int, generator: np.random.Generator) -> Array:
    """Clamped estimates of A_T over the tangent norm, where the Hessian is a multiple of the identity."""
    trials = (tangent_probes(space, count, generator) for _ in range(NULL_TRIALS))
    return np.array([probe_estimate(space, probes, probes).a_t for probes in trials]) / np.sqrt(space.dimension)


def _products(
    g: LabelFunction, y: torch.Tensor, probes: Array, progress: Progress, *, block_scores: bool
) -> tuple[Array, Array]:
    """Shapes (queries, n, probes) and (queries, n)."""
    derivatives, products = Derivatives(g, y, block_scores=block_scores, fused=True), []
    for query in range(derivatives.queries):
        products.append(derivatives.hessian_operator(derivatives.only(query)).in_parallel(probes))
        progress((query + 1) / derivatives.queries)
    return finite(torch.stack(products), "curvature"), finite(derivatives.gradients, "gradient")


PROBES: Option[int] = Option("probes", Annotated[int, Field(ge=4, le=4096)], 64, "Tangent probes per query.")
MEASUREMENT = Measurement(
    name="probes",
    meaning="A_T, its share and its attention drop from paired probes, with bootstrap intervals and the clamp's bias.",
    methods=DERIVATIVES,
    options=(PROBES,),
    figures=(
        Figure("probe_a_t_over_gradient", "A_T / |tangent gradient|, by probes"),
        Figure("probe_a_t_share", "A_T share, by probes"),
        Figure("probe_r_t", "R_T, the tangent norm over the tangent gradient"),
        Figure(
            "probe_a_t_drop", "attention drop of A_T, by probes", interval=("probe_a_t_drop_low", "probe_a_t_drop_high")
        ),
        Figure("probe_a_t_drop_low", "lower end of that drop's interval", shown=False),
        Figure("probe_a_t_drop_high", "upper end of that drop's interval", shown=False),
        Figure("probe_tangent_drop", "attention drop of the tangent norm"),
        Figure("probe_projected_drop", "that drop over the first four queries", shown=False),
        Figure("probe_clamped", "the fraction of queries whose estimate was clamped", shown=False),
        Figure("probe_null_bias", "mean clamped A_T of a fixed-weight map", "tangent norms", shown=False),
        Figure("probe_null_bias_95", "its 95th percentile", "tangent norms", shown=False),
    ),
    run=lambda case: prefixed("probe", probe(case.g, case.y, case.setting[PROBES], case.setting.seed, case.progress)),
)
