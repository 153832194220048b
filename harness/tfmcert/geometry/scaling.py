"""The label scalings that a package may apply, and the rows that can move without changing one."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tfmcert.geometry.manifold import Array

Scaling = Literal["standard", "min-max"]

TIED = 1e-4
"""A label this close to an extreme, as a part of the range, holds it too: any step would carry it across."""


def free_rows(labels: Array, scaling: Scaling) -> NDArray[np.intp]:
    """Return the rows whose moves along their own sphere leave the scaling as it is.

    Those moves keep the mean and the norm of all labels. Min-max scaling also needs the extremes held still.
    """
    if scaling == "standard":
        return np.arange(len(labels))
    position = (labels - labels.min()) / np.ptp(labels)
    return np.flatnonzero((position > TIED) & (position < 1 - TIED))
