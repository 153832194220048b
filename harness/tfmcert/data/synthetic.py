"""Synthetic tables: the paper's synthetic_mi (appendix B.2) and Gaussian process (C.5), and one with classes."""

from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy.special import ndtri

from tfmcert.geometry.manifold import Array
from tfmcert_controls import gaussian_process as task

ROWS, FEATURES, BUMPS = 8192, 16, 6
BUMP_WIDTH, NOISE = 0.2, 0.05
GP_ROWS, GP_WAVES = 2048, 512
CLASS_ROWS, CLASS_FEATURES, CLASS_SPREAD = 2048, 6, 0.8
TREES = ("ash", "birch", "cedar", "elm", "fir", "hazel", "larch", "maple", "oak", "pine", "rowan", "yew")


class Stream:
    """Random numbers that are the same on every platform and in every NumPy release.

    NumPy promises that only for a bit generator's raw output, not for `Generator` methods.
    """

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


class MultiIndex:
    """Gaussian bumps along a few random directions of the unit cube.

    `rows` gives each direction unit length, as in the certificate experiments. `columns` divides all of them
    by their largest absolute column sum, as in the others.
    """

    def __init__(self, scaling: Literal["rows", "columns"], indices: int = 4) -> None:
        self._scaling, self._indices = scaling, indices

    def table(self) -> pd.DataFrame:
        stream = Stream(0)
        function = self._draw(stream)
        X = stream.uniform(ROWS, FEATURES)
        return _frame(X, _bumps(X, *function) + NOISE * stream.normal(ROWS))

    def signal(self, X: Array) -> Array:
        """The labels without their noise."""
        return _bumps(X, *self._draw(Stream(0)))

    def _draw(self, stream: Stream) -> tuple[Array, Array, Array]:
        A = stream.normal(self._indices, FEATURES)
        A /= np.linalg.norm(A, axis=1, keepdims=True) if self._scaling == "rows" else np.abs(A).sum(0).max()
        heights = stream.normal(self._indices, BUMPS)
        return A, heights, 0.5 * A.sum(1, keepdims=True) + 1.2 * stream.uniform(self._indices, BUMPS) - 0.6


MULTI_INDEX = {
    "synthetic_mi": MultiIndex("rows"),
    "synthetic_mi_columns": MultiIndex("columns"),
    **{f"synthetic_mi_{indices}": MultiIndex("columns", indices) for indices in (3, 8, 16)},
}


def _bumps(X: Array, A: Array, heights: Array, centres: Array) -> Array:
    return (heights * np.exp(-(((X @ A.T)[..., None] - centres) ** 2) / (2 * BUMP_WIDTH**2))).sum((1, 2))


def gaussian_process(name: str) -> pd.DataFrame:
    """One function of the controlled models' task, as a sum of random waves. The three tables share it."""
    stream = Stream(0)
    X = stream.uniform(GP_ROWS, task.FEATURES)
    phases = X @ stream.normal(task.FEATURES, GP_WAVES) / task.LENGTH_SCALE + 2 * np.pi * stream.uniform(GP_WAVES)
    signal = np.cos(phases) @ stream.normal(GP_WAVES) * np.sqrt(2 / GP_WAVES)
    outliers = task.contamination(torch.from_numpy(stream.normal(GP_ROWS)), task.NOISES[name]).numpy()
    contaminated = stream.uniform(GP_ROWS) < task.CONTAMINATION
    return _frame(X, signal + task.NOISE * stream.normal(GP_ROWS) + outliers * contaminated)


def clusters(classes: int) -> pd.DataFrame:
    """Each class is two Gaussian clusters, so no linear boundary is best. The classes are named after trees."""
    stream = Stream(0, classes)
    centres = stream.normal(2 * classes, CLASS_FEATURES)
    cluster = stream.permutation(CLASS_ROWS) % len(centres)
    X = centres[cluster] + CLASS_SPREAD * stream.normal(CLASS_ROWS, CLASS_FEATURES)
    return _frame(X.round(6), cluster).assign(y=np.array(TREES)[cluster % classes])


def _frame(X: Array, y: NDArray[Any]) -> pd.DataFrame:
    # The last bits of exp and of a matrix product depend on the platform; six decimals do not.
    return pd.DataFrame(X, columns=[f"x{column}" for column in range(X.shape[1])]).assign(y=y.round(6))
