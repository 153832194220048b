"""What both methods start from, and what both hand back."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import inf, nan
from statistics import fmean
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.derivatives.audit import Audit
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.products import to_numpy
from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import ROUNDING, Corrections, norm, ratio, share
from tfmcert.geometry.manifold import MIN_LABELS, Array, Scaling, free_rows
from tfmcert.geometry.sketch import Seen
from tfmcert.verdict import pooled, share_interval

# MERGED
# The numbers of a certification, for one query or averaged over several.

MARGIN = 16
"""A certificate must exceed its estimated error this many times. docs/concepts.md says why."""


def noise_floor(roundoff: float, noise: float, hessian_norm: float, gradient_norm: float, spread: float) -> float:
    """Every correction is an orthogonal projection, so a certificate is off by at most the Hessian's error.

    That error is the measured `noise`, plus one rounding of the raw Hessian and of the curvature that the
    gradient implies at the labels' `spread`.
    """
    return MARGIN * (noise + roundoff * (hessian_norm + gradient_norm / spread)) + ROUNDING * hessian_norm


@dataclass(frozen=True, kw_only=True)
class Figures:
    """NaN marks what was not measured: everything if undecided, the estimates if a sketch stopped early."""

    tangent_norm: float = nan
    a_t: float = nan
    x_sep: float = nan
    a_t_share: float = nan
    x_sep_share: float = nan
    a_t_over_gradient: float = nan
    x_sep_over_gradient: float = nan
    a_t_lower: float = nan
    """This is a sketch's proven bound, or the exact method's value itself."""
    x_sep_lower: float = nan
    floor: float = nan
    a_t_share_error: float = 0.0
    """This is a sketch's standard error."""
    x_sep_share_error: float = 0.0
    a_t_share_freedom: float = 0.0
    """That error has this many degrees of freedom."""
    x_sep_share_freedom: float = 0.0

    @property
    def a_t_share_interval(self) -> tuple[float, float]:
        """The interval is a nominal 95% one."""
        return share_interval(self.a_t_share, self.a_t_share_error, self.a_t_share_freedom)

    @property
    def x_sep_share_interval(self) -> tuple[float, float]:
        return share_interval(self.x_sep_share, self.x_sep_share_error, self.x_sep_share_freedom)


def from_norms(tangent_norm: float, a_t: float, x_sep: float, slope: float, floor: float) -> Figures:
    """Derive the shares and ratios, where `slope` is the norm of the tangent gradient."""
    return Figures(
        tangent_norm=tangent_norm,
        a_t=a_t,
        x_sep=x_sep,
        a_t_share=share(a_t, tangent_norm, floor),
        x_sep_share=share(x_sep, a_t, floor),
        a_t_over_gradient=ratio(a_t, slope),
        x_sep_over_gradient=ratio(x_sep, slope),
        a_t_lower=a_t,
        x_sep_lower=x_sep,
        floor=floor,
    )


def average(parts: Sequence[Figures]) -> dict[str, float]:
    """Return each field's mean. The parts' probes are independent, so their errors are pooled."""
    columns = {field.name: [getattr(part, field.name) for part in parts] for field in fields(Figures)}
    means = {name: fmean(values) for name, values in columns.items()}
    for error, freedom in (("a_t_share_error", "a_t_share_freedom"), ("x_sep_share_error", "x_sep_share_freedom")):
        means[error], means[freedom] = pooled(columns[error], columns[freedom])
    return means


# MERGED
# A label map cut down to the labels that can move without changing its scaling.

NEARLY_STANDARD = 1e-3
"""A deviation this close to one was meant to be one."""


@dataclass(frozen=True)
class Freed:
    """The map as a function of the labels of `rows` alone."""

    g: LabelFunction
    y: torch.Tensor
    rows: NDArray[np.intp]
    scaling: Scaling | None
    """It is None if nobody declared one, and standardization is then assumed."""
    miss: float
    """The labels' mean and deviation miss the sphere that they were meant for by this many deviations."""
    bounds: tuple[float, float] = (-inf, inf)
    """A label that crosses one of these changes the scaling."""


def declared_scaling(g: LabelFunction) -> Scaling | None:
    """A model's map says how its package scales labels, and a bare function need not."""
    declared: Any = getattr(g, "scaling", None)  # a module may well keep a number under this name
    return next((name for name in get_args(Scaling) if isinstance(declared, str) and declared == name), None)


def freed(g: LabelFunction, y: torch.Tensor, scaling: Scaling | None = None) -> Freed:
    """Pin the rows that the scaling depends on. Standardization pins none."""
    labels, scaling = to_numpy(y), scaling or declared_scaling(g)
    rows = free_rows(labels, scaling or "standard")
    if len(rows) == len(y):
        stretch = min(abs(labels.std(ddof=ddof) - 1) for ddof in (0, 1))
        return Freed(g, y, rows, scaling, max(abs(labels.mean()) / labels.std(), stretch * (stretch < NEARLY_STANDARD)))
    if len(rows) < MIN_LABELS or np.ptp(labels[rows]) == 0:
        raise AssumptionError(
            f"min-max scaling pins the lowest and highest labels, and the {len(rows)} others have no room to move; "
            "use a target with more values"
        )
    index = torch.as_tensor(rows, device=y.device)
    return Freed(
        lambda free: g(y.index_copy(0, index, free)), y[index], rows, scaling, 0.0, (labels.min(), labels.max())
    )


@dataclass(frozen=True)
class Audited:
    """A map that is finite and repeatable, with the geometry at its labels."""

    audit: Audit
    corrections: Corrections
    free: Freed

    def slope(self, query: int) -> float:
        """Return the norm of the tangent gradient."""
        return norm(self.corrections.space.project(self.audit.gradients[query]))


@dataclass(frozen=True)
class Findings:
    queries: list[Figures]
    products: Array
    """Shape (queries, n, k): each Hessian times the audit's directions."""
    joint: Seen | None
    """This is what was seen of the first query that is joint, if any is."""
    raised: bool
    """It says whether a floor was raised above evidence that failed its test."""
