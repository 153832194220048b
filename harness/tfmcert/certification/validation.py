"""Eager Hessian products against central differences of the native-kernel gradient (appendix B.3)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch

from tfmcert.certification.scaling import freed
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.memory import limited
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.sketch import rademacher
from tfmcert.progress import Progress, silent

MIN_COSINE, MAX_ERROR, MIN_MATCHED = 0.99, 0.05, 0.90
STEPS = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
PROBES, COLUMNS = 4, 10


@dataclass(frozen=True)
class Validation:
    passed: bool
    """Every probe meets both thresholds, and so do nine tenths of the columns."""
    step: float
    median_cosine: float
    min_cosine: float
    median_error: float
    max_error: float
    matched_columns: float
    hessian_over_gradient: float
    """The probes estimate |H| / |a|. It gives the scale, and is no criterion."""


@limited(None)
def validate(g: LabelFunction, y: torch.Tensor, seed: int = 0, progress: Progress = silent) -> Validation:
    """Compare along random probes and single labels. Labels that the map's scaling pins stay still."""
    free = freed(g, y)
    g, y = free.g, free.y
    n, generator = len(y), np.random.default_rng(seed)
    probes = rademacher(n, PROBES, generator).T / np.sqrt(n)
    directions = np.vstack([probes, np.eye(n)[generator.permutation(n)[:COLUMNS]]])

    @cache
    def difference(index: int, step: float) -> Array:
        """Return the central difference of the gradients, of shape (queries, n)."""
        move = torch.as_tensor(step * directions[index]).to(y)
        ahead, behind = (
            finite(Derivatives(g, point, native=True).gradients, "gradient") for point in (y + move, y - move)
        )
        progress(0.8 * min(1.0, difference.cache_info().misses / (len(directions) + 6)))
        return (ahead - behind) / (2 * step)

    def disagreement(coarse: float, fine: float) -> float:
        """Compare two steps on one probe and one column. The Hessian has no say in the step."""
        return max(float(np.median(_errors(difference(i, coarse), difference(i, fine)))) for i in (0, PROBES))

    step = _plateau(disagreement)
    differences = np.stack([difference(index, step) for index in range(len(directions))], axis=1)

    eager = Derivatives(g, y)
    products = finite(eager.products(directions.T).mT, "curvature")
    progress(1.0)

    errors, cosines = _errors(products, differences), _cosines(products, differences)
    agrees = (errors <= MAX_ERROR) & (cosines >= MIN_COSINE)
    matched = float(agrees[:, PROBES:].mean())
    hessian_norms = np.sqrt(n * (products[:, :PROBES] ** 2).sum(-1).mean(-1))
    gradient_norms = np.linalg.norm(finite(eager.gradients, "gradient"), axis=1)
    return Validation(
        passed=bool(agrees[:, :PROBES].all()) and matched >= MIN_MATCHED,
        step=step,
        median_cosine=float(np.median(cosines[:, :PROBES])),
        min_cosine=float(cosines[:, :PROBES].min()),
        median_error=float(np.median(errors[:, :PROBES])),
        max_error=float(errors[:, :PROBES].max()),
        matched_columns=matched,
        hessian_over_gradient=float(_quotient(hessian_norms, gradient_norms, 0.0).mean()),
    )


def _plateau(disagreement: Callable[[float, float], float]) -> float:
    """Return the more accurate of the two adjacent steps that agree best."""
    step, smallest_change, truncation = STEPS[0], np.inf, np.inf
    for coarse, fine in pairwise(STEPS):
        change = disagreement(coarse, fine)
        if change >= smallest_change and smallest_change < MAX_ERROR:
            break
        if change < smallest_change:
            # Truncation is mostly the coarser step's error, and rounding the finer one's. They add in squares.
            rounding_dominates = change**2 - truncation**2 > truncation**2
            step, smallest_change = coarse if rounding_dominates else fine, change
        truncation = change * (fine / coarse) ** 2  # of the next pair: it falls with the square of the step
    return step


def _errors(values: Array, reference: Array) -> Array:
    gaps, sizes = np.linalg.norm(values - reference, axis=-1), np.linalg.norm(reference, axis=-1)
    return _quotient(gaps, np.where(sizes > 0, sizes, gaps), 0.0)


def _cosines(first: Array, second: Array) -> Array:
    sizes = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return _quotient((first * second).sum(-1), sizes, 1.0)


def _quotient(top: Array, bottom: Array, when_zero: float) -> Array:
    quotient: Array = np.divide(top, bottom, out=np.full_like(top, when_zero), where=bottom > 0)
    return quotient
