"""The noise floor: what a certificate must exceed, and the tests that its evidence must survive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from operator import attrgetter

import numpy as np

from tfmcert.certification.figures import MARGIN, noise_floor
from tfmcert.certification.finite_moves import FiniteMoves
from tfmcert.certification.scaling import Freed
from tfmcert.derivatives.audit import Audit, Mix
from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.sketch import Seen, rademacher

Residual = Callable[[Seen], Array]
"""What is left of some products after a null class has explained all that it can."""

FAR, NEAR = 2.0**-6, 2.0**-14
"""A replay's moves, in standard deviations of the labels. The first outgrows rounding; the second crosses few kinks."""
REPLAYS = 8
"""Noise from a single rounded number repeats itself by chance about one time in five."""
DRAWS = 100
"""A move that crosses a pinned extreme is drawn again, up to this many times."""
RELATED = 0.5
"""Evidence that changes by less has not been drawn anew."""
LONG = FAR / 4
"""Differences over a step this long cross the roundings that a replay would."""
ACROSS = 8
"""An error at right angles to the evidence cannot have made it, so it counts this many times less."""
DENIAL = (
    "the Hessian shows curvature, and the map's own gradients deny it; "
    "look for labels rounded away by an offset, or use float64"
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

    def __init__(self, audited: Audited, mix: Mix, repeat: Repeat, products: Array, *, fused: bool = False) -> None:
        audit = audited.audit
        self._audited, self._audit, self._mix, self._products = audited, audit, mix, products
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
            (attrgetter("joint_residual"), x_sep, self._finite_moves.require_interaction),
            (attrgetter("nonlinear_residual"), a_t, self._finite_moves.require_curvature),
        ):
            if certificate <= floor:
                continue
            shown, miss = self._shown_by_gradients(query, residual), min(NEAR, certificate / hessian_norm)
            confirmed = shown > MARGIN and certificate > self._audit.slope_gaps[query]
            confirmed = confirmed or self._reproduced_over_a_long_step(query, residual)
            if confirmed or (change := self._replay(query, seen, residual, certificate, shown, miss)) < 1 / MARGIN:
                require_support(query, certificate)
                break
            floor, self.raised = MARGIN * min(change, 1.0) * certificate, True
        return floor

    def _evidence(self, query: int, residual: Residual) -> list[Array]:
        """Return the residuals of the audit's products, for one query and for the mix.

        The mix's alone shows that some query has the curvature. The mix's error holds every query's, so one query's
        evidence is scaled up to be held to its part of the margin, and at least to twice that error.
        """
        own = min(self._mix.count, MARGIN / 2) * self._mix.weights[query] * self._products[query]
        return [residual(Seen(self._audit.space, self._audit.directions, products)) for products in (own, self._mixed)]

    def _shown_by_gradients(self, query: int, residual: Residual) -> float:
        """Return the evidence over the products' least distance from differences of the gradient.

        Differences divide rounding by a small step, and lack what an offset swallowed, so noise cannot match them.
        """
        shown = min(map(norm, self._evidence(query, residual)))
        return shown / self._gap if self._gap else inf if shown else 0.0

    def _reproduced_over_a_long_step(self, query: int, residual: Residual) -> bool:
        """Say whether the first differences hold the evidence, to 1 / MARGIN of it in each direction's part.

        A network's rounding spreads over all n labels, so only about 1 / sqrt(n) of it lies along the evidence, and a
        faint interaction stands out. Noise from one rounded number all lies there, and would have to match by chance
        in every direction. No step is chosen for agreeing best, which would give it several chances.
        """
        audit, errors = self._audit, self._mixed - self._mix.first_differences()
        if audit.first_step < LONG or not all(map(np.any, evidence := self._evidence(query, residual))):
            return False
        parts = [residual(Seen(audit.space, audit.directions, errors * one)) for one in np.eye(errors.shape[1])]
        for each in evidence:
            along = sum(abs(np.vdot(part, each / norm(each))) for part in parts)
            if not norm(each) > MARGIN * np.maximum(along, norm(errors) / ACROSS):
                return False
        return True

    def _replay(
        self, query: int, seen: Seen, residual: Residual, certificate: float, shown: float, miss: float
    ) -> float:
        """Return the relative change of the evidence at fresh labels, at the step that suits it best."""
        pair, slope_gap = _strongest(seen, residual), self._audit.slope_gaps[query]
        change_at = partial(_change, self._audited, query, pair, residual, miss, fused=self._fused)
        change = change_at(FAR, RELATED)
        if 1 / MARGIN <= change < 2 / MARGIN:
            # This is a near miss. Real evidence changes in proportion to the step, so half the step settles it.
            change = min(change, change_at(FAR / 2, 1 / MARGIN))
        # An offset can swallow the near step. It then parts both derivatives from their differences by more than
        # the evidence that it makes, so the near step counts only where one of them rules that out.
        is_related = change < RELATED
        not_swallowed = certificate > MARGIN * slope_gap or (is_related and (certificate > slope_gap or shown > 1))
        if change >= 1 / MARGIN and not_swallowed:
            change = min(change, change_at(NEAR, 1 / MARGIN))
        if is_related and change < 1 / MARGIN:
            _require_change_of_gradient(self._audit, query, pair, residual)
        return change


def rounding_floor(audit: Audit, query: int, hessian_norm: float, noise: float = 0.0) -> float:
    """Count the predictions' own rounding too, up to a point, so that they can deny whatever clears the floor."""
    slope = min(audit.levels[query] / audit.spread, 4 * norm(audit.gradients[query]))
    return noise_floor(audit.roundoff, float(noise), hessian_norm, float(slope), audit.spread)


def _strongest(seen: Seen, residual: Residual) -> Seen:
    """Keep the direction that carries most of the residual, and a random one, without which a diagonal fits all."""
    left = residual(seen)
    leading = np.linalg.svd(left / norm(left), full_matrices=False)[2][0]
    kept = np.linalg.qr(np.column_stack([leading, np.random.default_rng(0).standard_normal(len(leading))]))[0]
    return Seen(seen.space, seen.directions @ kept, seen.products @ kept)


def _change(
    audited: Audited, query: int, pair: Seen, residual: Residual, miss: float, step: float, limit: float, fused: bool
) -> float:
    """Return the largest relative change of the residual of `pair` among moves of `step` along the sphere.

    Each point has its own corrections, so the null part of the Hessian cancels however much it varies. Real
    evidence then changes in proportion to the step, and noise is drawn anew. A change of `limit` ends the search.

    On the sphere a mean or a variance keeps its value, and so its rounding. Each point therefore also misses the
    sphere by up to `miss`, the error in those two that could have made the evidence.
    """
    audit, generator, reference, worst = audited.audit, np.random.default_rng(0), residual(pair), 0.0
    selected = np.eye(len(audit.sizes))[query]
    for _ in range(REPLAYS):
        labels, (shift, stretch) = _moved(audited, step, generator), generator.uniform(-miss, miss, 2)
        labels = labels + shift * audit.spread + stretch * (labels - labels.mean())
        space = TangentSpace(audit.as_labels(labels))
        left, _, right = np.linalg.svd(space.project(pair.directions), full_matrices=False)
        directions = left @ right  # the nearest orthonormal ones that are tangent there
        factor = generator.uniform(1, 2)  # it redraws every rounding of the backward passes
        products = audit.products(labels, factor * selected, directions, fused=fused) / factor
        if not np.isfinite(products).all() or not reference.any():
            return 1.0
        worst = max(worst, norm(residual(Seen(space, directions, products)) - reference) / norm(reference))
        if worst >= limit:
            break
    return worst


def _require_change_of_gradient(audit: Audit, query: int, pair: Seen, residual: Residual) -> None:
    """Curvature that lasted over the far step must change the gradient as it says, to within half, over a shorter one.

    Evidence also lasts if an offset swallows the whole move. The gradient then stands still, or jumps. The part of its
    differences across the evidence says how well they resolve it: it is about sqrt(n) times the error of that along it.
    """
    step, selected = min(audit.first_step, FAR / 2), np.eye(len(audit.sizes))[query]
    # A direction may rest on a few labels, and none of them may move further than a replay moved it.
    mix = audit.mix(selected, pair.directions, 2 * audit.spread / np.abs(pair.directions).max())
    found, claimed = residual(Seen(audit.space, pair.directions, mix.first_differences(step))), residual(pair)
    along = np.vdot(found / norm(claimed), claimed / norm(claimed))
    if abs(along - 1) > 1 / 2 and norm(found - along * claimed) < np.sqrt(len(found)) / 4 * norm(claimed):
        raise AssumptionError(DENIAL)


def _moved(audited: Audited, step: float, generator: np.random.Generator) -> Array:
    """Move every label by about `step` along the sphere. One near a pinned extreme moves away from it."""
    audit, (lowest, highest) = audited.audit, audited.free.bounds
    y, reach = audit.labels, step * audit.spread
    inward = 1.0 * (y < lowest + 4 * reach) - (y > highest - 4 * reach)
    for _ in range(DRAWS):
        noise = generator.normal(size=len(y))
        moved = y - y.mean() + reach * audit.space.project(np.where(inward, inward * (1 + abs(noise)), noise))
        labels: Array = y.mean() + moved * audit.spread / moved.std()
        if lowest < labels.min() and labels.max() < highest:
            break
    return labels
