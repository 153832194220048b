"""Proven lower bounds on A_T and X_sep from a few Hessian products.

With orthonormal tangent directions V, and Q = P - V V' the projector onto the rest of the tangent space, a
symmetric operator E splits into the block Q E Q that V cannot see and the part that it can:

    |P E P|^2 = |V' E V|^2 + 2 |Q E V|^2 + |Q E Q|^2

The first two terms need only E V, and cannot exceed the whole. Minimizing them over E = H - D, with D diagonal,
therefore bounds X_sep from below, and over E = H - c I bounds A_T.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfmcert.geometry.certificates import norm
from tfmcert.geometry.diagonal_fit import DiagonalFit
from tfmcert.geometry.manifold import Array, TangentSpace


@dataclass(frozen=True)
class Seen:
    """The orthonormal tangent `directions` V (n, k) see this much of H, given the `products` H V (n, k)."""

    space: TangentSpace
    directions: Array
    products: Array

    def _weigh(self, columns: Array) -> Array:
        """Turn E V into an array with the norm of E's seen part, whose off-diagonal block counts twice."""
        V = self.directions
        weighed: Array = np.sqrt(2) * self.space.project(columns) - (np.sqrt(2) - 1) * V @ (V.T @ columns)
        return weighed

    def part(self, diagonal: Array) -> Array:
        """Return the seen part of H - diag(`diagonal`)."""
        return self._weigh(self.products - diagonal[:, None] * self.directions)

    def diagonal_of(self, part: Array) -> Array:
        """Return the diagonal (n,) of the operator whose seen part is `part`."""
        diagonal: Array = (self._weigh(part) * self.directions).sum(1)
        return diagonal

    @cached_property
    def _fit(self) -> DiagonalFit:
        K = self.directions @ self.directions.T
        return DiagonalFit(
            image=lambda diagonal: self._weigh(diagonal[:, None] * self.directions),
            adjoint=self.diagonal_of,
            gram=(2 * self.space.projector() - K) * K,
        )

    @cached_property
    def best_diagonal(self) -> Array:
        return self._fit.solve(self.diagonal_of(self._weigh(self.products)))

    @cached_property
    def joint_residual(self) -> Array:
        """The seen part that no diagonal explains, of shape (n, k)."""
        return self._fit.residual(self._weigh(self.products))

    @property
    def nonlinear_residual(self) -> Array:
        """The seen part that no multiple of the identity explains, of shape (n, k)."""
        level = np.vdot(self.directions, self.products) / self.directions.shape[1]
        return self.part(np.full(self.space.size, level))

    @property
    def x_sep_lower(self) -> float:
        return norm(self.joint_residual)

    @property
    def a_t_lower(self) -> float:
        return norm(self.nonlinear_residual)

    def unseen(self, columns: Array) -> Array:
        """Multiply the columns by Q."""
        for _ in range(2):  # once more, for columns that lie mostly in the seen space
            columns = self.space.project(columns - self.directions @ (self.directions.T @ columns))
        return columns

    def extended(self, directions: Array, products: Array) -> "Seen":
        return Seen(self.space, np.hstack([self.directions, directions]), np.hstack([self.products, products]))
