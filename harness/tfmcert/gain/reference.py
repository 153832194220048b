"""The best one-label-at-a-time map of a family, by least squares, and a bracket on its risk. No model enters."""

import hashlib
import inspect
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import numpy as np
from platformdirs import user_cache_path
from scipy.linalg import lstsq, solve
from scipy.stats import norm

from tfmcert.data import synthetic
from tfmcert.data.synthetic import Stream
from tfmcert.geometry.manifold import Array
from tfmcert_controls import families, optimal
from tfmcert_controls.families import Family, StandardizedTasks
from tfmcert_controls.optimal import bayes, best_fixed_weights

FITTED_TASKS, BAYES_TASKS, BATCH = 100_000, 500, 2_000
KNOTS = 8
TAIL = 5e-4
"""The chance that any one end of an interval or of the bracket is wrong."""
BASIS_ALLOWANCE = 0.005
"""The fraction of the risk conceded to maps outside the basis. `studies.gain basis` measures what they can gain."""
SEED = 2**40
"""Part of the key of the reference's random streams. The tasks that a model is tried on come from others."""


@dataclass(frozen=True)
class SeparableMap:
    """sum_i sum_k c_ik sign(z_i) max(|z_i| - knot_k, 0) for each query. The knot at zero gives the fixed weights.

    Odd functions are enough: a task and its negative are equally likely, so the odd part of a map has no more risk.
    """

    knots: Array
    coefficients: Array
    """Shape (knots * rows, queries)."""

    def __call__(self, labels: Array) -> Array:
        """Standardized labels (tasks, rows) to predictions (tasks, queries)."""
        return _basis(labels, self.knots) @ self.coefficients


@dataclass(frozen=True)
class Reference:
    separable: SeparableMap
    low: float
    """No one-label-at-a-time map has a lower risk."""
    high: float
    """The risk of `separable` is no higher."""
    in_sample_risk: float
    fresh_risk: float
    """With `in_sample_risk`, the ends of the bracket before their allowances."""
    fixed_risk: float
    """The exact risk of the best fixed weights."""
    bayes_risk: float

    @property
    def risk(self) -> float:
        """The best estimate of the least risk, since the two fits err about equally in opposite directions."""
        return (self.in_sample_risk + self.fresh_risk) / 2


def fit_reference(family: Family, tasks: int = FITTED_TASKS, knots: int = KNOTS) -> Reference:
    """Fit on `tasks` tasks, where the risk is too low, and score on half as many fresh ones, where it is too high."""
    fitted, fresh = _batches(family, tasks, Stream(0, SEED)), _batches(family, tasks // 2, Stream(1, SEED))
    # Even steps in arcsinh are fine among ordinary labels and coarse among outliers.
    places = np.sinh(np.linspace(0, np.arcsinh(np.quantile(np.abs(fitted[0].labels), 0.995)), knots))
    gram, moments = _normal_equations(fitted, places)
    # The bound needs the true minimum. The map for fresh tasks has a slight ridge, for knots that a row seldom passes.
    minimizer = SeparableMap(places, lstsq(gram, moments, lapack_driver="gelsy")[0])
    separable = SeparableMap(places, solve(gram + np.eye(len(gram)), moments, assume_a="pos"))

    weights, fixed_risk = best_fixed_weights(family)

    def risk_and_reach(predict: SeparableMap, batches: list[StandardizedTasks]) -> tuple[float, float]:
        """Losses are paired with those of the fixed weights, whose mean is known, which removes most of the noise."""
        gaps = np.concatenate([b.losses(predict(b.labels)) - b.losses(b.labels @ weights) for b in batches])
        return fixed_risk + float(gaps.mean()), float(norm.isf(TAIL) * gaps.std() / np.sqrt(len(gaps)))

    (inside, reach_inside), (outside, reach_outside) = (
        risk_and_reach(minimizer, fitted),
        risk_and_reach(separable, fresh),
    )
    tried = family.draw(BAYES_TASKS, stream := Stream(2, SEED))
    bayes_ratio = tried.losses(bayes(family, tried.labels, stream)).sum() / tried.losses(separable(tried.labels)).sum()
    return Reference(
        separable,
        low=(inside - reach_inside) * (1 - BASIS_ALLOWANCE),
        high=outside + reach_outside,
        in_sample_risk=inside,
        fresh_risk=outside,
        fixed_risk=fixed_risk,
        bayes_risk=min(float(bayes_ratio * outside), fixed_risk),
    )


def _batches(family: Family, tasks: int, stream: Stream) -> list[StandardizedTasks]:
    drawn = family.draw(tasks, stream)
    parts = (slice(start, start + BATCH) for start in range(0, tasks, BATCH))
    return [StandardizedTasks(drawn.labels[part], drawn.targets[part], drawn.scales[part]) for part in parts]


def _normal_equations(batches: list[StandardizedTasks], knots: Array) -> tuple[Array, Array]:
    """Each task is weighted by its scale, as its loss is."""
    gram = moments = np.zeros(())
    for batch in batches:
        design = _basis(batch.labels, knots) * batch.scales[:, None]
        gram, moments = gram + design.T @ design, moments + design.T @ (batch.targets * batch.scales[:, None])
    return gram, moments


def _basis(labels: Array, knots: Array) -> Array:
    return np.hstack([labels - np.clip(labels, -knot, knot) for knot in knots])


def cached_reference(family: Family) -> Reference:
    """A file that is missing or damaged is fitted again, and a folder that cannot be written only costs time."""
    folder = os.path.expanduser(os.environ.get("TFMCERT_CACHE") or user_cache_path("tfmcert"))  # noqa: PTH111
    path = Path(folder, "gain", f"{_digest(family)}.npz")
    with suppress(OSError, EOFError, KeyError, TypeError, ValueError, BadZipFile):
        return _read(path)
    fitted = fit_reference(family)
    with suppress(OSError):
        _write(path, fitted)
    return fitted


def _digest(family: Family) -> str:
    """Hash the family and the code that fits it, so that no change to either can find an old bound."""
    digest = hashlib.sha256(np.append(family.covariances, family.outlier_rate).tobytes())
    for module in (sys.modules[__name__], families, optimal, synthetic):
        digest.update(inspect.getsource(module).encode())
    return digest.hexdigest()


def _read(path: Path) -> Reference:
    with path.open("rb") as file:
        stored = dict(np.load(file))
    separable = SeparableMap(stored.pop("knots"), stored.pop("coefficients"))
    return Reference(separable, **{name: float(risk) for name, risk in stored.items()})


def _write(path: Path, fitted: Reference) -> None:
    risks = asdict(fitted)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as scratch:
        np.savez(Path(scratch, path.name), **risks.pop("separable"), **risks)
        Path(scratch, path.name).replace(path)
