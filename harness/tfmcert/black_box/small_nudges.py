"""Confirmation for estimators that jump under the coarse nudge, as trees do.

A small nudge misses coarse rounding, so each route first asks for evidence that rounding cannot give, and returns
None without it.
"""

from itertools import product

import numpy as np

from tfmcert.black_box import nudges, staircases
from tfmcert.black_box.candidate import CORNERS, MIN_COPIES, PROBED, Candidate, Evidence, Mask
from tfmcert.black_box.designs import Contrast
from tfmcert.black_box.paths import Path
from tfmcert.geometry.manifold import Array

FLOAT64_SLOPES = (0.002, 100)
"""A smaller response to a fine nudge may come from the labels' mean alone, and a larger one is a jump."""
FLOAT32_SLOPES = (0.05, 4)
"""The same for the float32 nudge, to which float32's own rounding and that of float16 answer too."""
STRAIGHT_CORNERS = 3
TIE = 1e-4
"""The least jump, in standard deviations of the labels, that is taken for a tie that fell the other way."""
SHARE_MARGIN = 3


def in_float64(candidate: Candidate, lowered: Contrast, draw: Array) -> Evidence | None:
    path = Path(candidate, nudges.fine(lowered, draw, "float64"))
    if np.abs(path.slope(PROBED, 1)).max() < FLOAT64_SLOPES[0]:
        return None
    if not _follows(candidate, path, FLOAT64_SLOPES):
        jumps = np.abs(path.slope(PROBED, 2)).max() * path.line.step > TIE * path.spread
        return _in_last_bits(candidate, draw) if jumps and not candidate.fit.ran_out else None
    first = candidate.values(path.copies(MIN_COPIES))
    if len(first) == MIN_COPIES and (path.moves(first, 1) < staircases.FLAT)[:, candidate.large].all():
        return None  # The contrast comes from a part that is computed more coarsely.
    if candidate.size > 1.5 * path.assumed_floor or path.affordable(CORNERS) < MIN_COPIES:
        return _with_a_slope(candidate, path, path.copies()).raised_to(path.assumed_floor)
    evidence = _with_a_slope(candidate, path, path.copies(path.affordable(CORNERS)))
    if evidence.excess().max() <= 1:
        return evidence
    return evidence.raised_to(path.assumed_floor * _rounded_share(candidate, path))


def in_float32(candidate: Candidate, lowered: Contrast, draw: Array) -> Evidence | None:
    path = Path(candidate, nudges.fine(lowered, draw, "float32"))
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
    is_flat = (path.moves(values, 1) < staircases.FLAT) | (
        np.abs(np.diff(values, axis=0)) < least_slope * path.line.step
    )
    on_step: Mask = np.any(is_flat, axis=0)
    on_grid = staircases.is_on_grid(candidate.all_values, candidate.value, least_slope * path.line.step, ~on_step)
    return candidate.about_mean(copies).without(on_step | on_grid)


def _rounded_share(candidate: Candidate, path: Path) -> Array:
    """At most this share of the response passes through coarse rounding, which the fine slope would not predict."""
    time = 2 * nudges.COARSE_STEP * path.spread / path.line.step
    first = np.array([path.at(corner, 1) for corner in range(CORNERS)])
    predicted = time * (np.array([path.at(corner, 2) for corner in range(CORNERS)]) - first)
    actual = np.array([candidate.fit.afresh(path.line.moved(corner, time)) for corner in range(CORNERS)]) - first
    missed, whole = (np.linalg.norm(part, axis=0) for part in (actual - predicted, actual))
    share: Array = np.divide(SHARE_MARGIN * missed, whole, out=np.ones_like(whole), where=SHARE_MARGIN * missed < whole)
    return share


def _in_last_bits(candidate: Candidate, draw: Array) -> Evidence | None:
    """For boosted trees, whose ties fall by float64's rounding. None if that is not what moves the estimator.

    Randomness is ruled out too, since it would hide that a staircase is flat under so small a nudge.
    """
    path, start = Path(candidate, nudges.last_bits(candidate.contrast, draw)), candidate.corners[PROBED]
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
