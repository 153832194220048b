"""Least squares over diagonal matrices: what no one-label-at-a-time map can explain."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import cho_solve, lapack

from tfmcert.geometry.manifold import Array

WELL_CONDITIONED = 1e-6
"""The normal equations are trusted with no smaller pivot of the Gram matrix."""
NEGLIGIBLE = 64 * np.finfo(np.float64).eps
"""Below this norm, the image of a unit diagonal is rounding error."""


class DiagonalFit:
    """It projects onto the images of diagonal matrices under a linear map of norm at most one.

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
