"""Certificates from a few Hessian products per query, spent where they narrow the share most."""

import warnings
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from tfmcert.certification.figures import MARGIN, ByQuery, Figures, average, from_norms
from tfmcert.certification.floor import Audited, Floors, Repeat, rounding_floor
from tfmcert.derivatives.audit import Mix
from tfmcert.derivatives.products import Derivatives, finite
from tfmcert.errors import TfmcertWarning
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.sketch import FIRST_BLOCK, MIN_PRODUCTS, Seen, Sketch, next_block, sketch
from tfmcert.progress import Progress

LEAST_FIRST_ROUND = 16
"""With fewer products, a standard error is itself too uncertain to stop on."""


def by_sketch(
    audited: Audited, budget: int, stop_above: float | None, seed: int, progress: Progress
) -> tuple[ByQuery, dict[str, Any]]:
    """Return each query's figures, and the fields of a certification that only this method fills."""
    audit, sketcher = audited.audit, _Sketcher(audited, budget, seed, progress)
    mix = audit.check_gradients(1 if stop_above == 0 else len(audit.predictions))
    fused = True
    while True:
        sketches = sketcher.draw(stop_above, fused=fused)
        if len(sketches) != mix.count:
            mix = audit.check_gradients(len(sketches))
        products = np.stack([one.seen.products[:, : audit.directions.shape[1]] for one in sketches])
        repeat = Repeat.take(audit, mix, audited.free.miss)
        if fused and _fast_product_is_wrong(audited, mix, repeat, mix.of(products)):
            message = "the fast Hessian product disagrees with plain autograd's; falling back to the plain one"
            warnings.warn(message, TfmcertWarning, stacklevel=3)
            fused = False
            continue
        floors, queries = Floors(audited, mix, repeat, products, fused=fused), []
        for query, one in enumerate(sketches):
            floor = floors.of(query, one.seen, one.seen.x_sep_lower, one.seen.a_t_lower, _hessian_norm(one.seen))
            queries.append(_figures(one, audited.slope(query), floor))
        is_joint = [query.x_sep_lower > query.floor for query in queries]
        if all(joint or one.estimate for joint, one in zip(is_joint, sketches, strict=True)):
            seen = sketches[is_joint.index(True)].seen if any(is_joint) else None
            return ByQuery(queries, products, seen, floors.raised), {"products": sketcher.spent}
        stop_above = inf  # it had stopped on evidence that did not hold


class _Sketcher:
    """Draws the queries' sketches from one graph, which lives only as long as `draw` runs."""

    def __init__(self, audited: Audited, budget: int, seed: int, progress: Progress) -> None:
        self._audited, self._budget, self._seed, self._progress = audited, budget, seed, progress
        self.spent = 0

    def draw(self, stop_above: float | None, *, fused: bool) -> list[Sketch]:
        audit, budget = self._audited.audit, self._budget
        derivatives, self._generator = Derivatives(audit.g, audit.y, fused=fused), np.random.default_rng(self._seed)
        adaptive = stop_above is None and LEAST_FIRST_ROUND + MIN_PRODUCTS <= budget < audit.space.dimension
        first_round = max(LEAST_FIRST_ROUND, budget // 2) if adaptive else budget
        self._expected = first_round * derivatives.queries
        sketches = []
        for query in range(derivatives.queries):
            sketches.append(self._sketch(derivatives, query, first_round, stop_above))
            if stop_above == 0 and sketches[-1].estimate is None:
                break
        while adaptive and (loosest := self._loosest(sketches)) is not None:
            sketches[loosest] = self._sketch(derivatives, loosest, budget, None, sketches[loosest])
        self._progress(1.0)
        return sketches

    def _loosest(self, sketches: list[Sketch]) -> int | None:
        """Pick the query to refine, unless the mean share's interval reaches no further than 1 / budget."""
        audit = self._audited.audit
        floors = [rounding_floor(audit, query, _hessian_norm(one.seen)) for query, one in enumerate(sketches)]
        figures = [_figures(one, 1.0, floor) for one, floor in zip(sketches, floors, strict=True)]
        low, high = Figures(**average(figures)).x_sep_share_interval
        unfinished = [query for query, one in enumerate(sketches) if one.products < self._budget]
        if high - low <= 2 / self._budget or not unfinished:
            return None
        return max(unfinished, key=lambda query: figures[query].x_sep_share_error)

    def _sketch(
        self, derivatives: Derivatives, query: int, budget: int, stop_above: float | None, start: Sketch | None = None
    ) -> Sketch:
        audit, operator = self._audited.audit, derivatives.hessian_operator(derivatives.only(query))

        def multiply(columns: Array) -> Array:
            products = finite(operator.in_parallel(columns), "curvature")
            self.spent += columns.shape[1]
            self._progress(min(1.0, self.spent / self._expected))
            return products

        def enough(seen: Seen) -> bool:
            return seen.x_sep_lower > max(rounding_floor(audit, query, _hessian_norm(seen)), stop_above or 0.0)

        if start is None:
            block = self._first_block(stop_above)
            start = Sketch(Seen(audit.space, block, multiply(block)), block.shape[1], None)
        stop = None if stop_above is None else enough
        return sketch(self._audited.corrections, multiply, budget, self._generator, stop, start)

    def _first_block(self, stop_above: float | None) -> Array:
        """Begin with the audit's directions, so that one product serves the audit, the fingerprint and the bound."""
        audit = self._audited.audit
        if stop_above == 0 and self._audited.free.scaling:  # it takes two more to notice an undeclared scaling
            return audit.directions
        more = min(FIRST_BLOCK, audit.space.dimension) - audit.directions.shape[1]
        unknown = Seen(audit.space, audit.directions, np.zeros_like(audit.directions))
        return np.hstack([audit.directions, next_block(unknown, more, self._generator)])


def _fast_product_is_wrong(audited: Audited, mix: Mix, repeat: Repeat, products: Array) -> bool:
    """Tell a wrong product from a noisy map: only for the first does plain autograd agree far better with itself."""
    audit, error = audited.audit, repeat.error(products)
    size = norm(products) * np.sqrt(len(products) / products.shape[1]) + norm(mix.weights * audit.sizes) / audit.spread
    if error <= MARGIN**2 * audit.roundoff * size:
        return False
    return error > MARGIN * repeat.error(audit.products(audit.labels, mix.weights, audit.directions))


def _hessian_norm(seen: Seen) -> float:
    """Scale up from the directions seen. They lean towards large curvature, so this overestimates |H|."""
    return norm(seen.products) * float(np.sqrt(seen.space.size / seen.products.shape[1]))


def _figures(result: Sketch, slope: float, floor: float) -> Figures:
    a_t_lower, x_sep_lower = result.seen.a_t_lower, result.seen.x_sep_lower
    figures = Figures(floor=floor)
    if estimate := result.estimate:
        # An estimate counts only where the bound has proved that there is something to estimate.
        x_sep = max(estimate.x_sep, x_sep_lower) if x_sep_lower > floor else x_sep_lower
        a_t = max(estimate.a_t, a_t_lower, x_sep) if a_t_lower > floor else a_t_lower
        figures = replace(
            from_norms(max(estimate.tangent_norm, a_t), a_t, x_sep, slope, floor),
            a_t_share_error=estimate.a_t_share_error * (a_t > floor),
            x_sep_share_error=estimate.x_sep_share_error * (x_sep > floor),
            a_t_share_freedom=estimate.freedom,
            x_sep_share_freedom=estimate.freedom,
        )
    return replace(figures, a_t_lower=a_t_lower, x_sep_lower=x_sep_lower)
