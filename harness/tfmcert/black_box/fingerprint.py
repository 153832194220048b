"""An estimator's predictions, sensitivities and curvature in a few numbers, as baselines store them."""

from dataclasses import dataclass

import numpy as np

from tfmcert.black_box import designs
from tfmcert.black_box.refitting import Refitter
from tfmcert.data.stream import Stream

# Stored baselines depend on these, on `Stream` and on `block_permutation`. Changing any is a new record format.
SEED, DIGITS = 20260212, 7


@dataclass(frozen=True)
class Fingerprint:
    """Each table has one row per query, in label deviations or for a classifier in probability."""

    predictions: list[list[float]]
    sensitivities: list[list[float]]
    curvature: list[list[float]]


def fingerprint_contrast(y: designs.Labels) -> designs.Contrast:
    """The first contrast of every verdict, whatever its seed."""
    return designs.block_permutation(y, np.unique(y, return_inverse=True)[1], Stream(SEED))


def black_box_fingerprint(fit: Refitter, y: designs.Labels) -> Fingerprint:
    """The responses to permuting each of two blocks, and their contrast. After a verdict this costs no fit."""
    y = np.asarray(y, dtype=None if fit.is_classifier else np.float64)
    centre, scale = (0.0, 1.0) if fit.is_classifier else (y.mean(), y.std())
    both, first, second, neither = ((fit(labels) - centre) / scale for labels in fingerprint_contrast(y).labels)
    tables = neither, np.hstack([first - neither, second - neither]), both - first - second + neither
    return Fingerprint(*([[float(f"{value:.{DIGITS}g}") for value in row] for row in table] for table in tables))
