"""A_T and X_sep from a Hessian (Eq. 3, 5 and 6 of the paper)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import cho_solve, lapack

from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array, TangentSpace, as_array

WELL_CONDITIONED = 1e-6
"""The normal equations are trusted with no smaller pivot of the Gram matrix."""
NEGLIGIBLE = 64 * np.finfo(np.float64).eps
"""Below this norm, the image of a unit diagonal is rounding error."""

ROUNDING = 512 * float(np.finfo(np.float64).eps)
"""A bound on this module's own error, relative to the Frobenius norm of the Hessian."""


class DiagonalFit:
    """Projects onto the images of diagonal matrices under a linear map of norm at most one.

    A pseudoinverse of the Gram matrix squares the condition number. With a lone outlier or a nearly tied
    pair it drops directions of size 1e-8, and a separable map then reads as joint. So the normal equations
    take only the labels that pivoted Cholesky finds independent, and the few others are orthogonalized
    explicitly, which is accurate to rounding.
    """

    def __init__(self, image: Callable[[Array], Array], adjoint: Callable[[Array], Array], gram: Array) -> None:
        """`image` maps a diagonal (n,) to an array, `adjoint` is its transpose, and `gram` is their product."""
        self._image, self._adjoint, self._size = image, adjoint, len(gram)
        factor, pivots, rank, _ = lapack.dpstrf(gram, tol=WELL_CONDITIONED)
        self._factor = factor[:rank, :rank]
        self._independent = pivots[:rank] - 1
        self._delicate: list[Array] = []
        for label in pivots[rank:] - 1:
            remainder = self.residual(image(np.eye(1, self._size, label)[0]))
            if (norm := np.linalg.norm(remainder)) > NEGLIGIBLE:
                self._delicate.append(remainder / norm)

    def solve(self, moments: Array) -> Array:
        """Return the diagonal that solves the normal equations, zero on the labels that they leave out."""
        diagonal = np.zeros(moments.shape)
        diagonal[self._independent] = cho_solve((self._factor, False), moments[self._independent])
        return diagonal

    def residual(self, target: Array) -> Array:
        """Return `target` less its projection."""
        for _ in range(3):  # each pass recovers the digits that the one before lost
            target = target - self._image(self.solve(self._adjoint(target)))
            for direction in self._delicate:
                target = target - np.vdot(direction, target) * direction
        return target


@dataclass(frozen=True)
class Certificates:
    """The fields are floats for one Hessian, and arrays with one entry per query for a stack of them."""

    tangent_norm: Any
    """|P H P|, the curvature along the manifold before any correction."""
    a_t: Any
    """|T|, which is zero for every fixed-weight map."""
    x_sep: Any
    """|T - P_S T|, which is zero for every map that transforms one label at a time."""
    a_t_share: Any
    x_sep_share: Any
    a_t_over_gradient: Any = None
    """A_T / |P a|, when the gradient a is given."""
    x_sep_over_gradient: Any = None


@dataclass(frozen=True)
class Curvature:
    """One Hessian after each correction."""

    tangent: Array
    corrected: Array
    residual: Array


class Corrections:
    """Applies the three corrections at one label vector. Build it once for all of a context's queries."""

    def __init__(self, labels: Any) -> None:
        self.space = TangentSpace(labels)

    @cached_property
    def separable(self) -> DiagonalFit:
        """The projection P_S onto the span of P D P. That contains P, so it removes the trace too."""
        return DiagonalFit(
            image=lambda diagonal: self.space.restrict(np.diag(diagonal)),
            adjoint=np.diag,
            gram=self.space.projector() ** 2,
        )

    def apply(self, hessian: Array) -> Curvature:
        tangent = self.space.restrict((hessian + hessian.T) / 2)
        corrected = self.space.remove_trace(tangent)
        return Curvature(tangent, corrected, self.separable.residual(corrected))

    def norms(self, hessian: Array) -> tuple[float, float, float]:
        """Return |P H P|, A_T and X_sep."""
        scale = float(np.abs(hessian).max()) or 1.0  # squares of very large or small entries would overflow
        curvature = self.apply(hessian / scale)
        return norm(curvature.tangent) * scale, norm(curvature.corrected) * scale, norm(curvature.residual) * scale


def norm(values: Array) -> float:
    """Return the Euclidean or Frobenius norm, safe from overflow."""
    scale = float(np.abs(values).max(initial=0.0)) or 1.0
    return float(np.linalg.norm(values / scale)) * scale


def share(part: float, whole: float, floor: float) -> float:
    """Return part^2 / whole^2, or zero when the part is under `floor`, where it would be noise over noise."""
    return min(1.0, (part / whole) ** 2) if part > floor and whole > 0 else 0.0


def ratio(value: float, scale: float) -> float:
    """Return value / scale, or zero when the denominator vanishes, as the shares do."""
    return value / scale if scale > 0 else 0.0


def certificates(H: Any, y: Any, gradient: Any = None) -> Certificates:
    """Return the certificates of the Hessian `H` at the labels `y`, computed in float64.

    `H` is (n, n) or (queries, n, n), NumPy or torch, and `gradient` is (n,) or (queries, n) to match.

    >>> y = np.array([1.0, 1.0, -1.0, -1.0, 0.0])
    >>> certificates(np.diag([1.0, 2.0, 3.0, 4.0, 5.0]), y).x_sep_share
    0.0
    """
    corrections = Corrections(y)
    n = corrections.space.size
    hessians = as_array(H, "Hessian")
    if hessians.ndim not in (2, 3) or hessians.shape[-2:] != (n, n) or not hessians.size:
        raise InputError(f"{n} labels need a Hessian of shape ({n}, {n}) or (queries, {n}, {n}), not {hessians.shape}")
    gradients = None if gradient is None else as_array(gradient, "gradient")
    if gradients is not None and gradients.shape != hessians.shape[:-1]:
        raise InputError(f"the gradient must have shape {hessians.shape[:-1]}, not {gradients.shape}")

    rows = []
    for query, hessian in enumerate(hessians.reshape(-1, n, n)):
        tangent, a_t, x_sep = corrections.norms(hessian)
        floor = (ROUNDING + _storage_precision(H)) * norm(hessian)
        row = [tangent, a_t, x_sep, share(a_t, tangent, floor), share(x_sep, a_t, floor)]
        if gradients is not None:
            slope = norm(corrections.space.project(gradients.reshape(-1, n)[query]))
            row += [ratio(a_t, slope), ratio(x_sep, slope)]
        rows.append(row)
    return Certificates(*(rows[0] if hessians.ndim == 2 else np.array(rows).T))


def _storage_precision(values: Any) -> float:
    """Return a few roundings in the format that the Hessian arrived in."""
    name = str(getattr(values, "dtype", "")).removeprefix("torch.")
    return 4 * {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}.get(name, 0.0)
