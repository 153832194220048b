"""The noise floor: what a certificate must exceed, and the tests that its evidence must survive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from tfmcert.certification.findings import MARGIN, Audited, noise_floor
from tfmcert.certification.finite_moves import FiniteMoves
from tfmcert.derivatives.audit import Audit, Mix
from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.sketch import Seen, rademacher

Residual = Callable[[Seen], Array]
"""What is left of some products after a null class has explained all that it can."""

FAR, NEAR = 2.0**-6, 2.0**-14
"""A replay moves each label by this many deviations. The first outgrows rounding; the second crosses few kinks."""
REPLAYS = 8
"""Noise from a single rounded number repeats itself by chance about one time in five."""
DRAWS = 100
"""A move that crosses a pinned extreme is drawn again, up to this many times."""
RELATED = 0.5
"""Evidence that changes by less has not been drawn anew."""


def joint_residual(seen: Seen) -> Array:
    return seen.joint_residual


def nonlinear_residual(seen: Seen) -> Array:
    return seen.nonlinear_residual


@dataclass(frozen=True)
class Repeat:
    """Hessian products of the mix by plain autograd, at labels moved by a few roundings."""

    combinations: Array
    """Shape (k, repeats). Each column combines the audit's directions into one that was repeated."""
    products: Array

    @classmethod
    def take(cls, audit: Audit, mix: Mix, miss: float) -> "Repeat":
        """Rounded labels `miss` the sphere, so the move changes their mean and norm as well as each value."""
        labels, count, least = audit.labels, audit.directions.shape[1], 2 * audit.roundoff
        signs = rademacher(len(labels), 1, np.random.default_rng(0))[:, 0]
        moved = labels * (1 + max(least, miss) + least * signs) + max(least, miss) * audit.spread
        # Only this repeat sees the error of a miss, so a larger miss than rounding gets every direction.
        combinations = np.eye(count) if miss > least else np.full((count, 1), count**-0.5)
        products = audit.products(moved, mix.weights, audit.directions @ combinations)
        if not np.isfinite(products).all():
            raise AssumptionError("the map is not finite: there is NaN or infinity in its curvature")
        return cls(combinations, products)

    def error(self, products: Array) -> float:
        """Estimate the Frobenius norm of the error behind the mix's `products` (n, k), by E|Ev|^2 = |E|^2 / n."""
        rows, repeats = self.products.shape
        return norm(products @ self.combinations - self.products) * float(np.sqrt(rows / repeats))


class Floors:
    """Each query's floor, given the `products` (queries, n, k) of its Hessian with the audit's directions.

    With `fused`, the `repeat` has vouched for the fused products, so that replays can use them too.
    """

    def __init__(self, subject: Audited, mix: Mix, repeat: Repeat, products: Array, *, fused: bool = False) -> None:
        audit = subject.audit
        self._subject, self._audit, self._mix, self._products = subject, audit, mix, products
        self._mixed, self._fused = mix.of(products), fused
        self._gap = audit.check_curvature(mix, self._mixed)
        self._finite_moves = FiniteMoves(audit)
        self._noise = repeat.error(self._mixed)
        self.raised = False
        """Whether some evidence cleared rounding and then failed its test."""

    def of(self, query: int, seen: Seen, x_sep: float, a_t: float, hessian_norm: float) -> float:
        """Return the floor of rounding, raised above each certificate whose evidence is not confirmed."""
        floor = rounding_floor(self._audit, query, hessian_norm, self._noise / abs(self._mix.weights[query]))
        for residual, certificate, require_support in (
            (joint_residual, x_sep, self._finite_moves.require_interaction),
            (nonlinear_residual, a_t, self._finite_moves.require_curvature),
        ):
            if certificate <= floor:
                continue
            shown = self._shown_by_gradients(query, residual)
            confirmed = shown > MARGIN and certificate > self._audit.slope_gaps[query]
            miss = min(NEAR, certificate / hessian_norm)
            if confirmed or (change := self._replay(query, seen, residual, certificate, shown, miss)) < 1 / MARGIN:
                require_support(query, certificate)
                break
            floor, self.raised = MARGIN * min(change, 1.0) * certificate, True
        return floor

    def _shown_by_gradients(self, query: int, residual: Residual) -> float:
        """Return the evidence in the audit's products, over their distance from differences of the gradient.

        Differences divide rounding by a small step, and lack what an offset swallowed, so noise cannot match them.
        The mix's evidence alone shows that some query has the curvature. The distance holds every query's error,
        so one query's evidence is held to its part of the margin, and at least to twice the distance.
        """
        audit = self._audit
        own = min(self._mix.count, MARGIN / 2) * self._mix.weights[query] * self._products[query]
        shown = min(norm(residual(Seen(audit.space, audit.directions, products))) for products in (own, self._mixed))
        if self._gap / 4 < shown <= MARGIN * self._gap:  # a near miss, which is worth four more gradients
            self._gap = min(self._gap, audit.distance_at_longer_step(self._mix, self._mixed))
        return shown / self._gap if self._gap else inf if shown else 0.0

    def _replay(
        self, query: int, seen: Seen, residual: Residual, certificate: float, shown: float, miss: float
    ) -> float:
        """Return the relative change of the evidence at fresh labels, at the step that suits it best."""
        witness, slope_gap = _witness(seen, residual), self._audit.slope_gaps[query]
        change_at = partial(_change, self._subject, query, witness, residual, miss, fused=self._fused)
        change = change_at(FAR, RELATED)
        if 1 / MARGIN <= change < 2 / MARGIN:
            # This is a near miss. Real evidence changes in proportion to the step, so half the step settles it.
            change = min(change, change_at(FAR / 2, 1 / MARGIN))
        # An offset can swallow the near step. It then parts both derivatives from their differences by more than
        # the evidence that it makes, so the near step counts only where one of them rules that out.
        not_swallowed = certificate > MARGIN * slope_gap or (
            change < RELATED and (certificate > slope_gap or shown > 1)
        )
        if change >= 1 / MARGIN and not_swallowed:
            return min(change, change_at(NEAR, 1 / MARGIN))
        return change


def rounding_floor(audit: Audit, query: int, hessian_norm: float, noise: float = 0.0) -> float:
    """Count the predictions' own rounding too, up to a point, so that they can deny whatever clears the floor."""
    slope = min(audit.levels[query] / audit.spread, 4 * norm(audit.gradients[query]))
    return noise_floor(audit.roundoff, float(noise), hessian_norm, float(slope), audit.spread)


def _witness(seen: Seen, residual: Residual) -> Seen:
    """Keep the direction that carries most of the residual, and a random one, without which a diagonal fits all."""
    left = residual(seen)
    leading = np.linalg.svd(left / norm(left), full_matrices=False)[2][0]
    pair = np.linalg.qr(np.column_stack([leading, np.random.default_rng(0).standard_normal(len(leading))]))[0]
    return Seen(seen.space, seen.directions @ pair, seen.products @ pair)


def _change(
    subject: Audited, query: int, witness: Seen, residual: Residual, miss: float, step: float, limit: float, fused: bool
) -> float:
    """Return the largest relative change of the witness's residual among moves of `step` along the sphere.

    Each point has its own corrections, so the null part of the Hessian cancels however much it varies. Real
    evidence then changes in proportion to the step, and noise is drawn anew. A change of `limit` ends the search.

    On the sphere a mean or a variance keeps its value, and so its rounding. Each point therefore also misses the
    sphere by up to `miss`, the error in those two that could have made the evidence.
    """
    audit, generator, reference, worst = subject.audit, np.random.default_rng(0), residual(witness), 0.0
    selected = np.eye(len(audit.sizes))[query]
    for _ in range(REPLAYS):
        labels, (shift, stretch) = _moved(subject, step, generator), generator.uniform(-miss, miss, 2)
        labels = labels + shift * audit.spread + stretch * (labels - labels.mean())
        space = TangentSpace(audit.as_labels(labels))
        left, _, right = np.linalg.svd(space.project(witness.directions), full_matrices=False)
        directions = left @ right  # the nearest orthonormal ones that are tangent there
        factor = generator.uniform(1, 2)  # it redraws every rounding of the backward passes
        products = audit.products(labels, factor * selected, directions, fused=fused) / factor
        if not np.isfinite(products).all() or not reference.any():
            return 1.0
        worst = max(worst, norm(residual(Seen(space, directions, products)) - reference) / norm(reference))
        if worst >= limit:
            break
    return worst


def _moved(subject: Audited, step: float, generator: np.random.Generator) -> Array:
    """Move every label by about `step` deviations along the sphere. One near a pinned extreme moves away from it."""
    audit, (lowest, highest) = subject.audit, subject.free.bounds
    y, reach = audit.labels, step * audit.spread
    inward = 1.0 * (y < lowest + 4 * reach) - (y > highest - 4 * reach)
    for _ in range(DRAWS):
        noise = generator.normal(size=len(y))
        moved = y - y.mean() + reach * audit.space.project(np.where(inward, inward * (1 + abs(noise)), noise))
        labels: Array = y.mean() + moved * audit.spread / moved.std()
        if lowest < labels.min() and labels.max() < highest:
            break
    return labels
