"""Estimators whose class is known by construction, computed in ways that make noise look like an interaction.

A null estimator is `weights @ transform(labels)` in exact arithmetic, for every draw of its randomness.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

Array = NDArray[Any]
Generator = np.random.Generator
Smoother = Callable[[Array], Array]
"""From n labels to one prediction per query."""


def _significant(values: Array, bits: int) -> Array:
    """Rounded to so many significant bits. Nothing overflows, since that would be a real nonlinearity."""
    fraction, exponent = np.frexp(np.asarray(values, dtype=np.float64))
    return np.ldexp(np.round(fraction * 2**bits), exponent - bits)


ROUNDINGS: dict[str, Smoother] = {
    "float32": partial(_significant, bits=24),
    "float16": partial(_significant, bits=11),
    "bfloat16": partial(_significant, bits=8),
    "two decimals": lambda values: np.round(values, 2),
}


def _pick(generator: Generator, *options: Any) -> Any:
    return options[generator.integers(len(options))]


def _weights(generator: Generator, members: int, queries: int, rows: int) -> Array:
    """Dense, or nearly a mean, or on three neighbours. Shape (members, queries, rows)."""
    dense = generator.normal(size=(members, queries, rows)) / rows**0.5
    near = dense >= np.sort(dense)[..., -3:-2]
    return _pick(generator, dense, dense, 1 / rows + dense / 10, near * dense / (near * dense).sum(-1, keepdims=True))


def rounded(generator: Generator, queries: int, rows: int, offset: float = 0.0) -> Smoother:
    """An ensemble in which the labels, some members or the output are rounded, `offset` away from zero."""
    members = _pick(generator, 1, 2, 4)
    weights, shares = _weights(generator, members, queries, rows), generator.dirichlet(np.full(members, 8.0))
    rounding, place = _pick(generator, *ROUNDINGS.values()), _pick(generator, "labels", "one", "each", "output")

    def at(here: str, values: Array) -> Array:
        return rounding(values + offset) - offset if here == place else values

    def smoother(labels: Array) -> Array:
        each = at("each", weights @ at("labels", labels))
        return at("output", shares[0] * at("one", each[0]) + shares[1:] @ each[1:])

    return smoother


def inner_offset(generator: Generator, queries: int, rows: int) -> Smoother:
    return rounded(generator, queries, rows, offset=10 ** generator.uniform(1, 4))


def cancelling(generator: Generator, queries: int, rows: int) -> Smoother:
    """The difference of two large sums, each in low precision."""
    weights = _weights(generator, 1, queries, rows)[0]
    name, digits = _pick(generator, ("float32", 7), ("float32", 7), ("float16", 3), ("bfloat16", 2.5))
    large = generator.normal(size=weights.shape) / rows**0.5 * 10 ** generator.uniform(digits - 3, digits)
    rounding = ROUNDINGS[name]
    return lambda labels: rounding((weights + large) @ rounding(labels)) - rounding(large @ rounding(labels))


def wide_layer(generator: Generator, queries: int, rows: int) -> Smoother:
    """A linear network whose hidden layer is rounded, and whose output layer amplifies that by cancellation."""
    width, rounding = 2 * rows, ROUNDINGS[_pick(generator, "float32", "float16", "bfloat16")]
    basis = np.linalg.qr(generator.normal(size=(width, width)))[0]
    unseen = generator.normal(size=(queries, rows)) @ basis[:, rows:].T / rows**0.5
    precision = np.abs(rounding(basis) - basis).max() / np.abs(basis).max()
    output = _weights(generator, 1, queries, rows)[0] @ basis[:, :rows].T
    output = output + 10 ** generator.uniform(-2, 0) / precision * unseen
    return lambda labels: output @ rounding(basis[:, :rows] @ labels)


def ill_conditioned(generator: Generator, queries: int, rows: int) -> Smoother:
    """A Gaussian process with a fixed kernel and hardly any noise term, solved anew for each label vector."""
    dtype, digits = _pick(generator, (np.float64, 16), (np.float32, 7))
    X = generator.normal(size=(rows + queries, _pick(generator, 1, 3)))
    kernel = _pick(generator, 1 + X @ X.T, np.exp(-((X[:, None] - X) ** 2).sum(-1) / 18))
    kernel = kernel.astype(dtype)
    ridge = 10 ** -generator.uniform(digits - 4, digits - 1) * np.eye(rows, dtype=dtype)
    factors = scipy.linalg.lu_factor(kernel[:rows, :rows] + ridge.astype(dtype))
    return lambda labels: kernel[rows:, :rows] @ scipy.linalg.lu_solve(factors, labels.astype(dtype))


def quantized(generator: Generator, queries: int, rows: int) -> Smoother:
    """Two linear layers with eight-bit activations, whose scale follows the largest."""
    first, second = generator.normal(size=(16, rows)) / rows**0.5, generator.normal(size=(queries, 16)) / 4

    def smoother(labels: Array) -> Array:
        hidden = first @ labels
        step = np.abs(hidden).max() / 127
        return second @ (step * np.round(hidden / step))

    return smoother


def coin_toss(generator: Generator, queries: int, rows: int) -> Smoother:
    """One of two sets of weights: by a fair or a rare toss, in turns, or by a hash of the labels."""
    usual, other = _weights(generator, 2, queries, rows)
    other = usual + _pick(generator, 1.0, 0.01) * (other - usual)
    chance, period, calls = _pick(generator, 0.5, 0.25, 0.1, 0.03), _pick(generator, 2, 3, 4, 7), count()
    toss = _pick(
        generator,
        lambda labels: generator.random() < chance,
        lambda labels: generator.random() < chance,
        lambda labels: next(calls) % period == 0,
        lambda labels: zlib.crc32(labels.tobytes()) < chance * 2**32,
    )
    return lambda labels: (other if toss(labels) else usual) @ labels


def jittered(generator: Generator, queries: int, rows: int) -> Smoother:
    """Gaussian or heavy-tailed noise, or a slow drift, on top of a rounded ensemble."""
    smoother, size, calls = rounded(generator, queries, rows), 10 ** generator.uniform(-10, -1), count()
    noise = _pick(
        generator,
        lambda: generator.normal(size=queries),
        lambda: generator.normal(),
        lambda: generator.standard_cauchy(),
        lambda: next(calls) ** 2 / 100,
    )
    return lambda labels: smoother(labels) + size * noise()


NULL_FAMILIES: dict[str, Callable[[Generator, int, int], Smoother]] = {
    "rounded": rounded,
    "inner offset": inner_offset,
    "cancelling": cancelling,
    "wide layer": wide_layer,
    "ill-conditioned": ill_conditioned,
    "eight-bit": quantized,
    "coin toss": coin_toss,
    "jittered": jittered,
}


@dataclass
class LabelsOnly:
    """A smoother as an estimator. It ignores the features, and may standardize and squash the labels first."""

    smoother: Smoother
    standardizes: bool = True
    squashes: bool = False

    def fit(self, X: Any, y: Array) -> None:
        mean, spread = y.mean(), y.std()
        z = np.tanh((y - mean) / spread) if self.squashes else (y - mean) / spread
        self.predictions = mean + spread * self.smoother(z) if self.standardizes else self.smoother(mean + spread * z)

    def predict(self, X: Any) -> Array:
        return self.predictions


class Votes:
    """A classifier with fixed weights on the class indicators: a kernel regression, perhaps ill-conditioned.

    Its coefficients may be rounded, it may toss a coin for its kernel, and it may complete the last class's share.
    """

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._dtype, digits = _pick(generator, (np.float64, 15), (np.float32, 6))
        self._ridge = 10 ** -generator.uniform(0, digits)
        self._rounding = _pick(generator, np.asarray, np.asarray, ROUNDINGS["float16"], ROUNDINGS["bfloat16"])
        self._chance, self._completes = _pick(generator, 0, 0, 0, 0.1, 0.5), _pick(generator, False, True)

    def _kernel(self, X: Array) -> Array:
        return np.exp(-((X[:, None] - self._X) ** 2).sum(-1) / self._width).astype(self._dtype)

    def fit(self, X: Array, y: Array) -> None:
        self._X, self._width = X, 2.0 if self._generator.random() < self._chance else 18.0
        kernel = self._kernel(X) + (self._ridge * np.eye(len(X))).astype(self._dtype)
        indicators = (y[:, None] == np.unique(y)).astype(self._dtype)
        self._coefficients = self._rounding(scipy.linalg.lu_solve(scipy.linalg.lu_factor(kernel), indicators))

    def predict_proba(self, X: Array) -> Array:
        votes = self._kernel(X) @ self._coefficients
        return np.column_stack([votes[:, :-1], 1 - votes[:, :-1].sum(1)]) if self._completes else votes


def weakly_coupled(generator: Generator, queries: int, rows: int, strength: float) -> Smoother:
    """Fixed weights plus `strength` times a product of two weighted sums, each of about unit variance."""
    weights, left, right = generator.normal(size=(3, queries, rows)) / rows**0.5
    return lambda labels: weights @ labels + strength * (left @ labels) * (right @ labels)
