"""Random numbers that are the same on every platform and in every NumPy release.

NumPy promises that only for a bit generator's raw output, not for `Generator` methods.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from tfmcert.geometry.manifold import Array


class Stream:
    def __init__(self, *seed: int) -> None:
        self._bits = np.random.PCG64(seed)

    def uniform(self, *shape: int) -> Array:
        """In the open interval (0, 1)."""
        uniform: Array = ((self._bits.random_raw(shape) >> np.uint64(12)) + 0.5) / 2.0**52
        return uniform

    def normal(self, *shape: int) -> Array:
        normal: Array = ndtri(self.uniform(*shape))
        return normal

    def permutation(self, size: int) -> NDArray[np.intp]:
        return np.argsort(self.uniform(size), kind="stable")
