"""The numbers of a certification, for one query or averaged over several."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from math import nan
from statistics import fmean

from tfmcert.geometry.certificates import ROUNDING, ratio, share
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.sketch import Seen
from tfmcert.verdict import pooled, share_interval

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
    """A sketch's proven bound, or the exact method's value itself."""
    x_sep_lower: float = nan
    floor: float = nan
    a_t_share_error: float = 0.0
    """A sketch's standard error."""
    x_sep_share_error: float = 0.0
    a_t_share_freedom: float = 0.0
    """The degrees of freedom of that error."""
    x_sep_share_freedom: float = 0.0

    @property
    def a_t_share_interval(self) -> tuple[float, float]:
        """A nominal 95% interval."""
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


@dataclass(frozen=True)
class ByQuery:
    """What the exact method and the sketch both hand back."""

    figures: list[Figures]
    products: Array
    """Shape (queries, n, k): each Hessian times the audit's directions."""
    joint: Seen | None
    """What was seen of the first query that is joint, if any is."""
    raised: bool
    """Whether a floor was raised above evidence that failed its test."""
