"""The evidence that a contrast is an interaction and not noise: it must come back when it is fitted again.

The copies are nudged, so that repeatable rounding is drawn afresh too, and their scatter is the noise at the very
labels and outputs in question. The coarse nudge meets rounding of every precision, and is used unless the estimator
shows that a smaller one is enough, as a tree does. A small nudge misses coarse rounding, so each such route first
asks for evidence that rounding cannot give, and returns None without it. Under every nudge the contrast stays exactly
zero for the class that it tests.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from tfmcert.black_box.candidate import (
    BFLOAT16,
    CORNERS,
    ERRORS,
    MAX_COPIES,
    MIN_COPIES,
    PROBED,
    Candidate,
    Evidence,
    Mask,
    scatter,
)
from tfmcert.black_box.designs import Contrast
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import Array

FLAT, STILL = 0.01, 1e-4
"""A real interaction changes by about as much, relatively, as the labels do. These are fractions of that."""
COINCIDENCE = 0.003
"""The chance that a real interaction's contrasts all lie near multiples of one step."""
MAX_STEPS = 4

FINE_STEPS = {"float64": (2.0**-32, 2.0**-40), "float32": (2.0**-19, 2.0**-24)}
"""A step that the precision just resolves, and the grid that the labels lie on, relative to the largest label."""
LAST_BITS_STEP = 2.0**-48
"""This relative step is so small that it hardly ever changes a rounding to float32."""
COARSE_STEP = 2.0**-5
"""The coarse nudge, in standard deviations of the labels."""
COARSE_SHIFT = 2.0**-7
"""All labels shift by this part of the largest, which is at least one step of bfloat16 in their own units."""
EVEN = np.arange(MAX_COPIES + 1.0)
UNEVEN = EVEN + 0.3 * np.sin(2 * EVEN)
"""At unequal intervals, no staircase lies on a straight line."""
FAR = 4
"""Labels that are all this many standard deviations from zero have an offset that matters to their rounding."""
MIN_VALUES = 6
"""With fewer different labels, equal ones must part, or hardly a direction is left to move in."""
FEATURE_STEP = 2.0**-5
"""This step is relative. Fitted coefficients follow it only in part, and must still cross a step of bfloat16."""

FLOAT64_SLOPES = (0.002, 100)
"""A smaller response to a fine nudge may come from the labels' mean alone, and a larger one is a jump."""
FLOAT32_SLOPES = (0.05, 4)
"""The same for the float32 nudge, to which float32's own rounding and that of float16 answer too."""
STRAIGHT_CORNERS = 3
TIE = 1e-4
"""The least jump, in standard deviations of the labels, that is taken for a tie that fell the other way."""
SHARE_MARGIN = 3

SMOOTH = 100
"""A contrast this many times one corner's scatter under the coarse nudge needs no smaller one."""


@dataclass(frozen=True)
class Line:
    """Four label vectors that move together: copy k of corner c is `starts[c] + times[k] * velocities[c]`."""

    starts: Array
    velocities: Array
    times: Array
    step: float
    """How far a label typically moves in unit time, in the labels' units."""

    def at(self, corner: int, copy: int) -> Array:
        return self.moved(corner, self.times[copy])

    def moved(self, corner: int, time: float) -> Array:
        labels: Array = self.starts[corner] + time * self.velocities[corner]
        return labels


class Path:
    """A candidate's outputs along a line. No point is fitted twice, even if it served to choose the line."""

    def __init__(self, candidate: Candidate, line: Line) -> None:
        self._candidate, self.line = candidate, line
        self.spread = float(line.starts[0].std())
        self._made: dict[tuple[int, int], Array] = {}

    def at(self, corner: int, copy: int) -> Array:
        if (corner, copy) not in self._made:
            self._made[corner, copy] = self._candidate.fit.afresh(self.line.at(corner, copy))
        return self._made[corner, copy]

    def slope(self, corner: int, copy: int) -> Array:
        """Over the step that ends at this copy. The first starts from the contrast's own fit."""
        start = self.at(corner, copy - 1) if copy > 1 else self._candidate.corners[corner]
        return (self.at(corner, copy) - start) / self.line.step

    def affordable(self, reserve: int = 0) -> int:
        """How many copies can be had, with `reserve` fits left over."""
        count = self._candidate.affordable(len(self._made) - reserve)
        return self._candidate.affordable(sum(copy <= count for _, copy in self._made) - reserve)

    def copies(self, count: int | None = None) -> Array:
        return self._candidate.copies(self.at, count or self.affordable())

    def moves(self, values: Array, first: int) -> Array:
        """How much the contrast changes from point to point. `values` start at the copy numbered `first`."""
        spreads = np.array([self.line.at(0, first + index).std() for index in range(len(values))])
        return relative_moves(values, spreads, self.line.step / spreads[0])

    @property
    def assumed_floor(self) -> float:
        """A short line meets no rounding as coarse as bfloat16, so that is assumed, in raw or standardized units."""
        raw = ERRORS * BFLOAT16 * (abs(float(self.line.starts[0].mean())) + self.spread)
        return max(self._candidate.floors.bfloat16, raw)


def confirm(candidate: Candidate, draw: Array) -> Evidence:
    """`draw` is a Gaussian vector, from which the labels' nudge is made."""
    if candidate.affordable() < MIN_COPIES:
        return candidate.nothing()
    evidence = _of_classes(candidate) if candidate.fit.is_classifier else _of_quantities(candidate, draw)
    return evidence.raised_to(candidate.floors.least)


def _of_quantities(candidate: Candidate, draw: Array) -> Evidence:
    contrast, floors = candidate.contrast, candidate.floors
    if _is_the_solvers(candidate):
        return replace(candidate.nothing(), cause="solver")
    if contrast.observed_values_only:
        return _replayed(candidate)
    lowered = lower(contrast) if candidate.size < 2 * floors.raw_bfloat16 else contrast
    if candidate.size > floors.bfloat16 / 4 and candidate.can_spare(2):
        with suppress(AssumptionError):
            if evidence := in_float64(candidate, lowered, draw):
                return evidence
    if not (candidate.fit.ran_out and candidate.size > max(floors.bfloat16, floors.raw_bfloat16)):
        with suppress(AssumptionError):
            return _along_coarse(candidate, lowered, draw)
    return _replayed(candidate)


def _is_the_solvers(candidate: Candidate) -> bool:
    """Whether a tighter `tol` removes nine tenths of the contrast. Mostly one fit shows that it changes little."""
    fit, labels = candidate.fit, candidate.contrast.labels
    if fit.ran_out or not (fit.tolerance and candidate.can_spare(3)):
        return False
    with suppress(AssumptionError), fit.tightened():
        first = fit.afresh(labels[0])
        if np.abs(first - candidate.corners[0]).max() > candidate.size / 20 and candidate.can_spare(CORNERS - 1):
            tight = candidate.contrast.of(np.array([first, *map(fit.afresh, labels[1:])]))
            return bool(np.abs(tight).max() < candidate.size / 10)
    return False


def _replayed(candidate: Candidate) -> Evidence:
    """Exact copies, for an estimator that refuses new labels, or is chaotic because its solver ran out of steps."""
    fit, labels = candidate.fit, candidate.contrast.labels
    copies = candidate.copies(lambda corner, _: fit.afresh(labels[corner]), candidate.affordable())
    return candidate.about_mean(copies).raised_to(max(candidate.floors.bfloat16, candidate.floors.raw_bfloat16))


def _is_rough(candidate: Candidate, coarse: Path, first: int) -> bool:
    """Whether one corner scatters more than bfloat16 would, and too much for the contrast to be sure to clear it."""
    bfloat16 = candidate.floors.bfloat16
    if candidate.size < bfloat16 or not candidate.can_spare(first + 4):
        return False
    outputs = [[coarse.at(PROBED, copy) if copy else candidate.corners[PROBED]] for copy in range(first, first + 3)]
    roughness = np.sqrt(np.mean(scatter(np.array(outputs), coarse.line.times[first : first + 3])[0] ** 2))
    return bool(roughness > max(bfloat16 / 4, candidate.size / SMOOTH))


def _along_coarse(candidate: Candidate, lowered: Contrast, draw: Array) -> Evidence:
    """The noise is what a straight line leaves over, of each corner or else of the contrast itself.

    The first has more degrees of freedom. In the second, the curvature of a one-label-at-a-time map cancels.
    """
    # The contrast's own fits are the line's first point, unless it is lowered and a copy can be spared for that.
    is_far = lowered is not candidate.contrast
    first = int(is_far and candidate.affordable() > MIN_COPIES + 1)
    path = Path(candidate, coarse(lowered if first else candidate.contrast, draw))
    if _is_rough(candidate, path, first) and (evidence := in_float32(candidate, lowered, draw)):
        return evidence
    copies = path.copies()
    if len(copies) < MIN_COPIES:
        return candidate.nothing()
    outputs, times = np.concatenate([[candidate.corners], copies])[first:], path.line.times[first : len(copies) + 1]
    values = candidate.values(outputs)
    per_corner, freedom = scatter(outputs, times)
    noise = per_corner * np.linalg.norm(candidate.contrast.coefficients)
    wobble, own_freedom = scatter(values[:, None], times)
    # Rounded labels, which only the fixed-weight test sees, make a random walk that strays little from a line.
    evidence = candidate.evidence(copies, noise * (1 if candidate.contrast.rows else 2), freedom)
    own_floor = candidate.evidence(copies, wobble, own_freedom).floor
    evidence = replace(evidence, floor=np.minimum(evidence.floor, own_floor))

    moves, bfloat16 = path.moves(values, first), candidate.floors.bfloat16
    stairs = stair_floor(values, moves, bfloat16)
    sloped = wobble < 0.1 * np.ptp(values, axis=0)
    on_grid = is_on_grid(candidate.all_values, candidate.value, noise, sloped)
    evidence = evidence.raised_to(np.nan_to_num(stairs, posinf=0.0)).raised_to(bfloat16 * (is_far and not first))
    return evidence.without((moves < FLAT).all(axis=0) | on_grid | np.isinf(stairs))


def _of_classes(candidate: Candidate) -> Evidence:
    """The noise is what a straight line leaves over, as the features are scaled."""
    fit, labels = candidate.fit, candidate.contrast.labels

    def nudged(corner: int, copy: int) -> Array:
        return fit.afresh(labels[corner], partial(features, copy=copy))

    if not fit.ran_out:
        with suppress(AssumptionError):
            copies = candidate.copies(nudged, candidate.affordable())
            noise, freedom = scatter(np.concatenate([[candidate.corners], copies]), np.arange(len(copies) + 1.0))
            return candidate.evidence(copies, noise * np.linalg.norm(candidate.contrast.coefficients), freedom)
    return _replayed(candidate)


def in_float64(candidate: Candidate, lowered: Contrast, draw: Array) -> Evidence | None:
    path = Path(candidate, fine(lowered, draw, "float64"))
    if np.abs(path.slope(PROBED, 1)).max() < FLOAT64_SLOPES[0]:
        return None
    if not _follows(candidate, path, FLOAT64_SLOPES):
        jumps = np.abs(path.slope(PROBED, 2)).max() * path.line.step > TIE * path.spread
        return _in_last_bits(candidate, draw) if jumps and not candidate.fit.ran_out else None
    first = candidate.values(path.copies(MIN_COPIES))
    if len(first) == MIN_COPIES and (path.moves(first, 1) < FLAT)[:, candidate.large].all():
        return None  # The contrast comes from a part that is computed more coarsely.
    if candidate.size > 1.5 * path.assumed_floor or path.affordable(CORNERS) < MIN_COPIES:
        return _with_a_slope(candidate, path, path.copies()).raised_to(path.assumed_floor)
    evidence = _with_a_slope(candidate, path, path.copies(path.affordable(CORNERS)))
    if evidence.excess().max() <= 1:
        return evidence
    return evidence.raised_to(path.assumed_floor * _rounded_share(candidate, path))


def in_float32(candidate: Candidate, lowered: Contrast, draw: Array) -> Evidence | None:
    path = Path(candidate, fine(lowered, draw, "float32"))
    if not (candidate.can_spare(2) and _follows(candidate, path, FLOAT32_SLOPES)):
        return None
    copies = path.copies()
    evidence = _with_a_slope(candidate, path, copies, FLOAT32_SLOPES[0]).raised_to(path.assumed_floor)
    # A sum of many rounded terms has a few fine ones, and may move straight by chance, but not at most corners.
    straight = np.zeros((CORNERS, *candidate.value.shape), dtype=bool)
    for corner, copy in product(range(CORNERS), range(2, len(copies) + 1)):
        straight[corner] |= _is_straight(path, corner, copy, FLOAT32_SLOPES)
    return evidence.without(straight.sum(axis=0) < STRAIGHT_CORNERS)


def _follows(candidate: Candidate, path: Path, slopes: tuple[float, float]) -> bool:
    if _is_straight(path, PROBED, 2, slopes).any():
        return True
    broke_a_tie = (np.abs(path.slope(PROBED, 1)) > slopes[1]) & _is_between(path.slope(PROBED, 2), slopes)
    return bool(broke_a_tie.any() and candidate.can_spare(1) and _is_straight(path, PROBED, 3, slopes).any())


def _is_straight(path: Path, corner: int, copy: int, slopes: tuple[float, float]) -> Mask:
    """Where the two steps before this copy move the output by one small amount. Jitter and rounding do not."""
    before, after = path.slope(corner, copy - 1), path.slope(corner, copy)
    return _is_between(after, slopes) & np.isclose(before, after, rtol=0.05, atol=0)


def _is_between(slope: Array, slopes: tuple[float, float]) -> Mask:
    return (slopes[0] < np.abs(slope)) & (np.abs(slope) < slopes[1])


def _with_a_slope(candidate: Candidate, path: Path, copies: Array, least_slope: float = 0.0) -> Evidence:
    """A real interaction has a slope between any two jumps, and a staircase has none."""
    if len(copies) < MIN_COPIES:
        return candidate.nothing()
    values = candidate.values(copies)
    is_flat = (path.moves(values, 1) < FLAT) | (np.abs(np.diff(values, axis=0)) < least_slope * path.line.step)
    on_step: Mask = np.any(is_flat, axis=0)
    on_grid = is_on_grid(candidate.all_values, candidate.value, least_slope * path.line.step, ~on_step)
    return candidate.about_mean(copies).without(on_step | on_grid)


def _rounded_share(candidate: Candidate, path: Path) -> Array:
    """At most this share of the response passes through coarse rounding, which the fine slope would not predict."""
    time = 2 * COARSE_STEP * path.spread / path.line.step
    first = np.array([path.at(corner, 1) for corner in range(CORNERS)])
    predicted = time * (np.array([path.at(corner, 2) for corner in range(CORNERS)]) - first)
    actual = np.array([candidate.fit.afresh(path.line.moved(corner, time)) for corner in range(CORNERS)]) - first
    missed, whole = (np.linalg.norm(part, axis=0) for part in (actual - predicted, actual))
    share: Array = np.divide(SHARE_MARGIN * missed, whole, out=np.ones_like(whole), where=SHARE_MARGIN * missed < whole)
    return share


def _in_last_bits(candidate: Candidate, draw: Array) -> Evidence | None:
    """Nudge the last bits, which decide a boosted tree's ties. Return None if they do not move the estimator.

    Randomness is ruled out too, since it would hide that a staircase is flat under so small a nudge.
    """
    path, start = Path(candidate, last_bits(candidate.contrast, draw)), candidate.corners[PROBED]
    if candidate.size < path.assumed_floor or not candidate.can_spare(3):
        return None
    tie = TIE * path.spread
    if not any(np.abs(path.at(PROBED, copy) - start).max() > tie for copy in (1, 2)):
        return None
    if not np.array_equal(candidate.fit.afresh(candidate.contrast.labels[PROBED]), start):
        return None
    copies = path.copies()
    # Ties fall afresh in every copy, where a rounding that happened to flip then stays.
    jumps = np.abs(np.diff(copies, axis=0, prepend=[candidate.corners])).max(axis=(1, 2, 3)) > tie
    evidence = candidate.about_mean(copies, with_original=True).raised_to(path.assumed_floor)
    return evidence.without(np.full(candidate.value.shape, not jumps.all()))


def lower(contrast: Contrast) -> Contrast:
    """Labels that are far from zero, shifted to one standard deviation from it. The offset's rounding goes with it."""
    corners = np.array(contrast.labels)
    clearance, spread = max(corners.min(), -corners.max()), corners[0].std()
    if clearance < FAR * spread:
        return contrast
    return replace(contrast, labels=tuple(corners - np.copysign(clearance - spread, corners.mean())))


def fine(contrast: Contrast, draw: Array, precision: str) -> Line:
    """The labels lie on a binary grid, where a tree's sums are exact and so its ties always fall the same way."""
    corners, directions = np.array(contrast.labels), _directions(contrast, draw, keep_zeros=True)
    step, grid = np.array(FINE_STEPS[precision]) * 2.0 ** np.ceil(np.log2(np.abs(corners).max()))
    return Line(np.round(corners / grid) * grid, np.round(directions * step / grid) * grid, EVEN, float(step))


def last_bits(contrast: Contrast, draw: Array) -> Line:
    corners = np.array(contrast.labels)
    step = LAST_BITS_STEP * float(np.abs(corners).max())
    return Line(corners, step * _directions(contrast, draw, keep_zeros=True), UNEVEN, step)


def coarse(contrast: Contrast, draw: Array) -> Line:
    """All labels also shift away from zero, so that positive ones stay so and rounding in raw units is met."""
    corners = np.array(contrast.labels)
    step = COARSE_STEP * float(corners[0].std())
    velocities = step * _directions(contrast, draw, keep_zeros=False)
    shift = max(COARSE_SHIFT * np.abs(corners).max(), np.abs(velocities).max())
    return Line(corners, velocities + np.copysign(shift, corners.mean()), UNEVEN, step)


def _directions(contrast: Contrast, draw: Array, *, keep_zeros: bool) -> Array:
    """Shape (4, n), of unit mean square, and tangent to the manifold at each corner.

    Under a permutation each label carries its move along, and equal labels stay equal. Otherwise
    all corners share one move.
    """
    fixed = np.array(contrast.labels if contrast.rows is None else contrast.labels[-1:])
    free = (fixed != 0).all(axis=0) | (not keep_zeros)
    normals = np.vstack([np.ones(len(draw)), (fixed - fixed.mean()) / fixed.std()]).T[free]
    _, first, codes = np.unique(fixed[0], return_index=True, return_inverse=True)
    if contrast.rows and len(first) >= MIN_VALUES:
        draw = draw[first][codes]
    move = np.zeros_like(draw)
    move[free] = np.sign(draw[free]) + np.tanh(draw[free]) / 2  # Bounded, and never near zero.
    move[free] -= normals @ np.linalg.lstsq(normals, move[free], rcond=1e-9)[0]
    move /= max(float(np.sqrt(np.mean(move**2))), 1e-3)
    return np.tile(move, (4, 1)) if contrast.rows is None else move[np.array(contrast.rows)]


def features(X: Any, X_query: Any, copy: int) -> tuple[Any, Any]:
    """Classes cannot be nudged, so the features are scaled. Columns of whole numbers may be codes, and stay."""
    factor = 1 + copy * FEATURE_STEP
    if isinstance(X, pd.DataFrame) and isinstance(X_query, pd.DataFrame):
        names = [name for name, column in X.select_dtypes("floating").items() if (column % 1).any()]
        X, X_query = X.copy(), X_query.copy()
        X[names], X_query[names] = X[names] * factor, X_query[names] * factor
    elif isinstance(X, np.ndarray) and isinstance(X_query, np.ndarray) and X.dtype.kind == "f":
        factors = np.where((np.nan_to_num(X) % 1).any(axis=0), factor, 1).astype(X.dtype)
        X, X_query = X * factors, X_query * factors
    return X, X_query


def relative_moves(values: Array, spreads: Array, nudge: float) -> Array:
    """Each interval's relative change over the relative `nudge`, in raw units or standardized ones if that is less.

    `values` holds one contrast along a line of labels, with shape (points, queries, columns), and
    `spreads` holds the labels' standard deviation at each point.
    """
    standardized = values * (spreads[0] / spreads)[:, None, None]
    moves = np.minimum(np.abs(np.diff(values, axis=0)), np.abs(np.diff(standardized, axis=0)))
    relative: Array = moves / (nudge * np.abs(values[0]) + np.finfo(float).tiny ** 0.5)
    return relative


def stair_floor(values: Array, moves: Array, assumed: float) -> Array:
    """Where the contrast stands still between jumps, each of its four terms may be off by the largest jump.

    A few jumps say too little of the others, and give infinity, unless they are as small as those of bfloat16.
    """
    still, jump = moves < STILL, np.abs(np.diff(values, axis=0)).max(axis=0)
    unknown = ((~still).sum(axis=0) <= len(moves) / 2) & (ERRORS * jump > 4 * assumed)
    return np.where(still.any(axis=0), np.where(unknown, np.inf, np.maximum(ERRORS * jump, assumed)), 0.0)


def is_on_grid(all_values: Array, value: Array, noise: Array | float, sloped: Mask) -> Mask:
    """Where the contrasts at other labels are all whole steps of `value`, as those of a rounded sum are.

    An estimator that switches between a few fits repeats one value too, but with one sign and with a slope.
    """
    others, size = len(all_values) - 1, np.where(value == 0, np.inf, np.abs(value))
    found = np.zeros(size.shape, dtype=bool)
    for count in range(1, MAX_STEPS + 1) if others else ():
        steps = count * all_values / size
        reach = np.minimum(COINCIDENCE ** (1 / others) / (2 * count), 1e-6 + 4 * count * noise / size)
        both_signs = (steps.max(axis=0) > 0.5) & (steps.min(axis=0) < -0.5)
        found |= (np.abs(steps - steps.round()) <= reach).all(axis=0) & (both_signs | ~sloped)
    return found
