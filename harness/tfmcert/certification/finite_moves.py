"""Whether a map's own predictions, over large moves along the sphere, bear out what its Hessian says.

Move two disjoint blocks of labels, each on its own sphere. For one label at a time the two effects add, so

    g(both) - g(first) - g(second) + g(y) = 0

Along a great circle y(t), a map with fixed weights is a constant plus a sinusoid, so

    g(y(2t)) - (1 + 2 cos t) (g(y(t)) - g(y)) - g(y(-t)) = 0
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.linalg import orth

from tfmcert.certification.figures import MARGIN
from tfmcert.derivatives.audit import Audit
from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import MIN_JOINT_LABELS, Array

Contrast = tuple[Array, float]
"""Each query's value in absolute terms, and the size to expect of that per unit of curvature."""

SEARCHES, DENIALS = 6, 24
"""A lone pair of labels falls on both sides of a split half of the time. Denying evidence takes more splits."""
SHORTFALL = 8
"""Contrasts of rounding size deny a certificate if they are this many times smaller than it implies."""
ANGLE = 1.0
"""At a right angle the contrast would be blind to odd maps."""


class FiniteMoves:
    """Refuses evidence that exists only in autograd. Real evidence is nearly always borne out by the first move."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._blocks = cache(lambda seed: _two_blocks(audit, _redrawn, np.random.default_rng(seed)))
        self._circles = cache(lambda seed: _great_circle(audit, np.random.default_rng(seed)))

    def require_interaction(self, query: int, x_sep: float) -> None:
        self._require(self._blocks, query, x_sep, "labels interact")

    def require_curvature(self, query: int, a_t: float) -> None:
        self._require(self._circles, query, a_t, "the weights change")

    def _require(self, contrast: Callable[[int], Contrast], query: int, certificate: float, claim: str) -> None:
        rounding, moves = MARGIN * self._audit.roundoff * self._audit.levels[query], []
        if certificate * self._audit.spread**2 <= rounding / 4:
            return  # the predictions are too coarse to show it
        # Cancellation can leave more than that, which still denies a certificate far above it.
        noise = max(rounding, min(SHORTFALL**2 * rounding, certificate * self._audit.spread**2 / SHORTFALL**2))
        for values, reach in map(contrast, range(DENIALS)):
            if not values[query] <= noise:
                return
            moves.append((values[query], certificate * reach))
        found, expected = (norm(column) for column in np.transpose(moves))
        if found < expected / SHORTFALL:
            raise AssumptionError(
                f"the Hessian says that {claim}, and the map's own predictions deny it; "
                "look for a detach or a hand-written backward pass"
            )


def require_no_hidden_interaction(audit: Audit, floors: Array) -> None:
    """Raise if labels interact over finite moves, given that no Hessian showed it above its floor."""
    if len(audit.labels) < MIN_JOINT_LABELS:
        return
    noise = MARGIN * (floors + audit.slope_gaps) * audit.spread**2 + audit.roundoff**0.5 * audit.levels
    generator = np.random.default_rng(0)
    for _ in range(SEARCHES):
        if any(_two_blocks(audit, _permuted, generator)[0] > noise):
            raise AssumptionError(
                "labels interact over finite moves although the Hessian here shows no interaction, "
                "as in a piecewise-linear map; use the black-box method"
            )


def weights_change(audit: Audit, floors: Array) -> bool:
    """Say whether the gradient at permuted labels differs along both spheres, which fixed weights do not allow."""
    permuted, weights = np.random.default_rng(0).permutation(audit.labels), 1 / audit.sizes
    change = audit.gradient(permuted, weights) - weights @ audit.gradients
    normals = orth(np.column_stack([np.ones_like(permuted), audit.labels, permuted]))
    noise = MARGIN * weights @ (floors + audit.slope_gaps) * audit.spread + len(weights) * audit.roundoff**0.5
    return bool(np.isfinite(change).all() and norm(change - normals @ (normals.T @ change)) > noise)


def _permuted(block: Array, generator: np.random.Generator) -> Array:
    """No label leaves the range of the others, so a pinned extreme stays one."""
    return np.roll(block, 1)


def _redrawn(block: Array, generator: np.random.Generator) -> Array:
    """Every label moves, even where most of them are tied."""
    fresh = generator.standard_normal(len(block))
    return block.mean() + (fresh - fresh.mean()) * block.std() / (fresh.std() or 1.0)


def _two_blocks(
    audit: Audit, move: Callable[[Array, np.random.Generator], Array], generator: np.random.Generator
) -> Contrast:
    y = audit.labels
    first, second, both = y.copy(), y.copy(), y.copy()
    for point, block in zip((first, second), np.array_split(generator.permutation(len(y)), 2), strict=True):
        point[block] = both[block] = move(y[block], generator)
    values = audit.predict(both) - audit.predict(first) - audit.predict(second) + audit.predictions
    return np.abs(values), norm(first - y) * norm(second - y) / len(y)


def _great_circle(audit: Audit, generator: np.random.Generator) -> Contrast:
    centre, across = audit.labels.mean(), audit.space.project(generator.standard_normal(len(audit.labels)))
    along, across = audit.labels - centre, across * audit.spread / across.std()
    behind, ahead, further = (
        audit.predict(centre + np.cos(turn) * along + np.sin(turn) * across) for turn in ANGLE * np.array([-1, 1, 2])
    )
    return np.abs(further - (1 + 2 * np.cos(ANGLE)) * (ahead - audit.predictions) - behind), audit.spread**2
