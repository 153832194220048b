"""Whether a map's derivatives can be trusted, and how much rounding they carry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch

from tfmcert.derivatives.evaluation import LabelFunction, evaluate, strict_arithmetic
from tfmcert.derivatives.memory import estimate
from tfmcert.derivatives.products import Derivatives, finite, to_numpy
from tfmcert.errors import AssumptionError
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.manifold import Array, TangentSpace
from tfmcert.geometry.sketch import tangent_probes

STEP_FACTORS = (1, 4, 1 / 4, 16, 1 / 16, 64, 1 / 64)
"""Multiples of the cube root of the roundoff, which balances truncation and rounding. The likeliest come first."""
MAX_STEP = 0.5
BEHIND = 0.7549
"""The step back over the step ahead. Equal steps would round in mirror image, and could echo the centre's error."""

SLOPE_PROBES, REPEATS = 4, 7
TOO_NOISY = 0.05
"""Rounding that blurs this much of a gradient can also bias the labels, which no replay would notice."""
KINK = "for a map with kinks or steps, use the black-box method"


@dataclass(frozen=True)
class Mismatch:
    """How far each row of a claim lies from the finite differences."""

    gaps: Array
    """The smallest distance at any step that was tried."""
    disagreement: float
    """The largest relative gap that neither the differences' own error nor the tolerance excuses, or zero."""


@dataclass
class FiniteDifferences:
    """The derivatives of `function` at `labels` along each row of `directions`. No step is computed twice."""

    function: Callable[[Array], Array]
    labels: Array
    centre: Array
    """The function's value at the labels."""
    directions: Array
    roundoff: float
    _estimates: dict[float, Array] = field(default_factory=dict)

    def steps(self) -> Iterator[float]:
        return (step for factor in STEP_FACTORS if (step := factor * self.roundoff ** (1 / 3)) < MAX_STEP)

    @property
    def steps_taken(self) -> int:
        return len(self._estimates)

    def at(self, step: float) -> Array:
        """Return the slopes of the parabolas through three points, with the directions on the last axis.

        With b = `BEHIND`, a slope is (b^2 (f(h) - f(0)) - (f(-b h) - f(0))) / (b (1 + b) h).
        """
        if step not in self._estimates:
            ahead, behind = (
                np.stack([self.function(self.labels + move * v) - self.centre for v in self.directions], axis=-1)
                for move in (step, -BEHIND * step)
            )
            self._estimates[step] = (BEHIND**2 * ahead - behind) / (BEHIND * (1 + BEHIND) * step)
        return self._estimates[step]

    def compare(self, claimed: Array, levels: Array) -> Mismatch:
        """Judge each row of `claimed` on its own, where `levels` holds the size of the values behind the row.

        A claim is wrong when differences at two steps agree with each other far better than any does with it.
        The search ends at the first step that is within the tolerance.
        """
        gaps, allowed = np.full(len(claimed), np.inf), self.roundoff ** (1 / 3) * _row_norms(claimed)
        for step in self.steps():
            gaps = np.fmin(gaps, _row_norms(self.at(step) - claimed))
            if all(gaps <= allowed):
                return Mismatch(gaps, 0.0)
        errors = [
            _row_norms(self.at(fine) - self.at(coarse)) + self.roundoff * levels / coarse
            for fine, coarse in pairwise(sorted(self.steps()))
        ]
        wrong = ~(gaps <= allowed + 4 * np.fmin.reduce(errors))
        scale = np.maximum(_row_norms(claimed), gaps)
        with np.errstate(invalid="ignore"):  # an infinite gap counts as a whole one
            return Mismatch(gaps, float(np.nan_to_num(gaps[wrong] / scale[wrong], nan=1.0).max(initial=0.0)))


def _row_norms(rows: Array) -> Array:
    return np.array([norm(row) for row in rows])


@contextmanager
def without_graph(g: LabelFunction, y: torch.Tensor) -> Iterator[None]:
    """Switch autograd off, unless the map takes derivatives of its own."""
    with strict_arithmetic(), torch.set_grad_enabled(estimate(g, y).differentiates):
        yield


@dataclass(frozen=True)
class Mix:
    """A weighted sum of the first queries. One pass through it checks them all."""

    weights: Array
    """Shape (queries,), zero after the first `count`."""
    count: int
    differences: FiniteDifferences
    """The differences of its gradient, along orthonormal directions times `stride`."""
    stride: float

    def first_differences(self, step: float | None = None) -> Array:
        """Estimate the Hessian's products (n, k) with those directions, by default at the likeliest step."""
        products: Array = self.differences.at(step or next(self.differences.steps()))[0] / self.stride
        return products

    def of(self, by_query: Array) -> Array:
        """Sum an array whose first axis runs over the first `count` queries."""
        return np.tensordot(self.weights[: self.count], by_query, axes=1)


class Audit:
    """Checks that raise `AssumptionError`, and what they learn about the map. Arrays are float64.

    Making one checks that the map is finite and repeatable. It holds no graph between its passes.
    """

    def __init__(self, g: LabelFunction, y: torch.Tensor, directions: Array) -> None:
        """The orthonormal tangent `directions` (n, k) are those along which the curvature will be checked."""
        self.g, self.y, self.directions = g, y, directions
        self.labels, self.space = to_numpy(y), TangentSpace(y)
        self.spread = float(self.labels.std())
        self._generator = np.random.default_rng(0)
        self._predicted: dict[bytes, Array] = {}
        self._differentiate()
        self.levels = np.abs(self.predictions) + self.sizes * self.spread
        self._check_values()
        self._stride, self.first_step = self.spread * np.sqrt(len(y)), self.roundoff ** (1 / 3)

    def _differentiate(self) -> None:
        base = Derivatives(self.g, self.y, native=True)
        self.predictions, self.gradients = finite(base.predictions, "predictions"), finite(base.gradients, "gradient")
        sizes = np.array([norm(gradient) for gradient in self.gradients])
        self.sizes = np.where(sizes > 0, sizes, sizes.max() or 1.0)  # a flat query borrows the largest
        signs = self._generator.choice([-1, 1], len(sizes))
        self._weights = signs * self._generator.uniform(1, 2, len(sizes)) / self.sizes
        # A backward pass is linear in its seed, so its departure from that is rounding, whatever the dtypes claim.
        mixed = to_numpy(base.gradient(torch.tensor(self._weights)))
        defect = norm(mixed - self._weights @ self.gradients) / norm(self._weights * self.sizes)
        self.roundoff = min(0.01, max(defect, torch.finfo(self.y.dtype).eps, torch.finfo(base.predictions.dtype).eps))

    def _check_values(self) -> None:
        if self.roundoff * np.abs(self.predictions).min() > 0.01 * self.sizes.max() * self.spread:
            raise AssumptionError(
                "the predictions are too large beside their gradient to check it at this precision; "
                "subtract their offset inside the map, or use float64"
            )
        # A pass with no graph may take other kernels, so a gap of rounding size only asks for more repeats.
        change = np.abs(self.predict(self.labels) - self.predictions)
        self._require_small(change, max(16 * self.roundoff, self.roundoff**0.5))
        if any(change > 16 * self.roundoff * self.levels):
            self._check_repeats()

    def _check_repeats(self) -> None:
        repeats = [self.predict(self.labels) for _ in range(REPEATS)]
        self._require_small(np.ptp(repeats, axis=0), 16 * self.roundoff)

    def _require_small(self, change: Array, tolerance: float) -> None:
        if not all(change <= tolerance * self.levels):
            raise AssumptionError(
                f"the map is not deterministic: the same labels gave predictions {change.max():.2g} apart; "
                "fix its seed, or put it in eval mode"
            )

    def as_labels(self, labels: Array) -> torch.Tensor:
        return torch.as_tensor(labels).to(self.y)

    def predict(self, labels: Array) -> Array:
        """Return the predictions, from the pass that took a gradient at these labels if there was one."""
        if (known := self._predicted.pop(labels.tobytes(), None)) is not None:
            return known
        with without_graph(self.g, self.y):
            return to_numpy(evaluate(self.g, self.as_labels(labels)))

    def gradient(self, labels: Array, weights: Array) -> Array:
        """Return the gradient of the weighted sum of the predictions, through the map's own kernels."""
        derivatives = Derivatives(self.g, self.as_labels(labels), native=True)
        self._predicted[labels.tobytes()] = to_numpy(derivatives.predictions)
        return to_numpy(derivatives.gradient(torch.tensor(weights)))

    def products(self, labels: Array, weights: Array, columns: Array, *, fused: bool = False) -> Array:
        """Multiply the Hessian of the weighted sum by `columns` (n, k), with plain autograd unless `fused`."""
        derivatives = Derivatives(self.g, self.as_labels(labels), fused=fused)
        return to_numpy(derivatives.hessian_operator(torch.tensor(weights)) @ columns)

    def mix(self, weights: Array, directions: Array, stride: float) -> Mix:
        """Prepare differences of the weighted sum's gradient along the orthonormal `directions` (n, k)."""
        centre, moves = weights @ self.gradients, stride * directions.T
        differences = FiniteDifferences(
            lambda labels: self.gradient(labels, weights)[None], self.labels, centre, moves, self.roundoff
        )
        return Mix(weights, int(np.flatnonzero(weights)[-1]) + 1, differences, stride)

    def check_gradients(self, count: int) -> Mix:
        """Hold every query's gradient to its predictions, and prepare to check the first `count` Hessians."""
        mix = self.mix(np.where(np.arange(len(self.sizes)) < count, self._weights, 0.0), self.directions, self._stride)
        mix.first_differences()  # Its passes give predictions that the slopes need.
        if gap := self._slopes.disagreement:
            raise AssumptionError(
                f"the gradient disagrees with the map's own predictions by {gap:.1%}; "
                f"look for a detach, a no_grad block or labels rounded away by an offset; {KINK}"
            )
        rounding = 4 * self.roundoff ** (2 / 3) * self.levels / self.spread
        if any(self.slope_gaps * self.spread > TOO_NOISY * self.sizes + rounding):
            raise AssumptionError(
                "the predictions are too noisy to check their gradient at any step; "
                f"look for labels rounded away by an offset, or for cancellation, or use float64; {KINK}"
            )
        return mix

    @cached_property
    def _slopes(self) -> Mismatch:
        further = tangent_probes(self.space, SLOPE_PROBES - self.directions.shape[1], self._generator)
        moves = np.vstack([self._stride * self.directions.T, self.spread * further.T])
        differences = FiniteDifferences(self.predict, self.labels, self.predictions, moves, self.roundoff)
        found = differences.compare(self.gradients @ moves.T, self.levels)
        if differences.steps_taken > 1:  # a coin toss can pass one repeat, but hardly the first step's eight passes
            self._check_repeats()
        return found

    @property
    def slope_gaps(self) -> Array:
        """Each query's gradient misses its predictions by enough to hide this much curvature."""
        return self._slopes.gaps / (np.sqrt(SLOPE_PROBES) * self.spread**2)

    def check_curvature(self, mix: Mix, products: Array) -> float:
        """Hold the mix's Hessian `products` (n, k) to the changes of its gradient, and return their distance."""
        level = np.array([norm(mix.weights * self.sizes)])
        found = mix.differences.compare(self._stride * products[None], level)
        if found.disagreement:
            raise AssumptionError(
                f"the Hessian disagrees with the map's own gradients by {found.disagreement:.1%}; "
                f"look for a detach or a hand-written backward pass; {KINK}"
            )
        return float(found.gaps[0] / self._stride)
