"""The evidence that a contrast is an interaction and not noise: it must come back when it is fitted again.

The copies are nudged, so that repeatable rounding is drawn afresh too, and their scatter is the noise at the very
labels and outputs in question. The coarse nudge meets rounding of every precision, and is used unless the estimator
shows that a smaller one is enough. docs/black-box.md states the rules.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from tfmcert.black_box import floor, nudges, small_nudges, staircases
from tfmcert.black_box.candidate import CORNERS, MIN_COPIES, PROBED, Candidate, Evidence
from tfmcert.black_box.designs import Contrast
from tfmcert.black_box.paths import Path
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import Array

SMOOTH = 100
"""A contrast this many times one corner's scatter under the coarse nudge needs no smaller one."""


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
    lowered = nudges.lowered(contrast) if candidate.size < 2 * floors.raw_bfloat16 else contrast
    if candidate.size > floors.bfloat16 / 4 and candidate.can_spare(2):
        with suppress(AssumptionError):
            if evidence := small_nudges.in_float64(candidate, lowered, draw):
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
    roughness = np.sqrt(np.mean(floor.scatter(np.array(outputs), coarse.line.times[first : first + 3])[0] ** 2))
    return bool(roughness > max(bfloat16 / 4, candidate.size / SMOOTH))


def _along_coarse(candidate: Candidate, lowered: Contrast, draw: Array) -> Evidence:
    """The noise is what a straight line leaves over, of each corner or else of the contrast itself.

    The first has more degrees of freedom. In the second, the curvature of a one-label-at-a-time map cancels.
    """
    # The contrast's own fits are the line's first point, unless it is lowered and a copy can be spared for that.
    is_far = lowered is not candidate.contrast
    first = int(is_far and candidate.affordable() > MIN_COPIES + 1)
    path = Path(candidate, nudges.coarse(lowered if first else candidate.contrast, draw))
    if _is_rough(candidate, path, first) and (evidence := small_nudges.in_float32(candidate, lowered, draw)):
        return evidence
    copies = path.copies()
    if len(copies) < MIN_COPIES:
        return candidate.nothing()
    outputs, times = np.concatenate([[candidate.corners], copies])[first:], path.line.times[first : len(copies) + 1]
    values = candidate.values(outputs)
    per_corner, freedom = floor.scatter(outputs, times)
    deviation = per_corner * np.linalg.norm(candidate.contrast.coefficients)
    wobble, own_freedom = floor.scatter(values[:, None], times)
    # Rounded labels, which only the fixed-weight test sees, make a random walk that strays little from a line.
    evidence = candidate.evidence(copies, deviation * (1 if candidate.contrast.rows else 2), freedom)
    own_floor = candidate.evidence(copies, wobble, own_freedom).floor
    evidence = replace(evidence, floor=np.minimum(evidence.floor, own_floor))

    moves, bfloat16 = path.moves(values, first), candidate.floors.bfloat16
    stairs = staircases.stair_floor(values, moves, bfloat16)
    sloped = wobble < 0.1 * np.ptp(values, axis=0)
    on_grid = staircases.is_on_grid(candidate.all_values, candidate.value, deviation, sloped)
    evidence = evidence.raised_to(np.nan_to_num(stairs, posinf=0.0)).raised_to(bfloat16 * (is_far and not first))
    return evidence.without((moves < staircases.FLAT).all(axis=0) | on_grid | np.isinf(stairs))


def _of_classes(candidate: Candidate) -> Evidence:
    """The noise is what a straight line leaves over, as the features are scaled."""
    fit, labels = candidate.fit, candidate.contrast.labels

    def nudged(corner: int, copy: int) -> Array:
        return fit.afresh(labels[corner], partial(nudges.features, copy=copy))

    if not fit.ran_out:
        with suppress(AssumptionError):
            copies = candidate.copies(nudged, candidate.affordable())
            deviation, freedom = floor.scatter(
                np.concatenate([[candidate.corners], copies]), np.arange(len(copies) + 1.0)
            )
            return candidate.evidence(copies, deviation * np.linalg.norm(candidate.contrast.coefficients), freedom)
    return _replayed(candidate)
