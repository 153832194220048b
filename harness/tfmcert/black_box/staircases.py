"""Signs that a contrast is a step of coarse rounding, which a nudge too small to cross it leaves standing.

`values` holds one contrast along a line of labels, with shape (points, queries, columns).
"""

import numpy as np

from tfmcert.black_box.candidate import Mask
from tfmcert.black_box.floor import ERRORS
from tfmcert.geometry.manifold import Array

FLAT, STILL = 0.01, 1e-4
"""A real interaction changes by about as much, relatively, as the labels do. These are fractions of that."""
COINCIDENCE = 0.003
"""The chance that a real interaction's contrasts all lie near multiples of one step."""
MAX_STEPS = 4


def relative_moves(values: Array, spreads: Array, nudge: float) -> Array:
    """Each interval's relative change over the relative `nudge`, in raw units or standardized ones if that is less.

    `spreads` holds the labels' deviation at each point.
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
