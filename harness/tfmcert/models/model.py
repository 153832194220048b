"""A loaded model, and its checked label maps."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tfmcert.data.features import encode_features
from tfmcert.derivatives.memory import is_exhausted
from tfmcert.derivatives.precision import strict_arithmetic
from tfmcert.errors import (
    AssumptionError,
    InputError,
    TfmcertError,
    TfmcertWarning,
    UnavailableError,
    summary,
)
from tfmcert.geometry.manifold import Array, as_array, standardize
from tfmcert.models import registry
from tfmcert.models.adapter import Replay
from tfmcert.models.weights import resolve

# The package is fitted on OFFSET + SPREAD * z-scores. It loses no digits on those, whatever the raw units,
# and it still has to standardize them, so the check that it does is a real one.
OFFSET, SPREAD = 1.0, 4.0
LABEL_TOLERANCE = 1e-5
PREDICTION_TOLERANCE = 1e-4
"""In standard deviations of the labels."""


@dataclass(frozen=True, repr=False)
class LabelMap:
    """A model with its features and queries fixed: standardized labels in, standardized predictions out."""

    model: "Model"
    _replay: Replay
    _mean: float
    _scale: float

    @property
    def labels(self) -> torch.Tensor:
        """The context's standardized labels, as the network receives them."""
        return self._replay.labels.clone()

    def __repr__(self) -> str:
        return f"<label map of {self.model.name}, {self.model.checkpoint.description}, {len(self.labels)} rows>"

    def __call__(self, labels: torch.Tensor) -> torch.Tensor:
        if labels.shape != self._replay.labels.shape:
            raise InputError(f"this map takes {len(self._replay.labels)} labels, not shape {tuple(labels.shape)}")
        return self._replay.predict(labels.to(self._replay.labels))

    def to_raw(self, predictions: Any) -> Array:
        """Predictions in the units of the original labels."""
        return self._mean + self._scale * as_array(predictions, "predictions")


def replay_of(g: LabelMap) -> Replay:
    """For measurements inside the harness; it is no part of a map's public interface."""
    return g._replay


class Model:
    """One model with one set of weights, loaded once for any number of contexts."""

    def __init__(self, name: str, weights: str | Path = "pretrained", device: str = "cpu") -> None:
        self.name = registry.canonical(name)
        self.adapter = registry.adapter_for(name)
        self.package_version = registry.package_version(name)
        self.device = _usable(device)
        self.checkpoint = resolve(self.name, weights)

    @cached_property
    def _estimator(self) -> Any:
        return self.estimator(default=False)

    def estimator(self, *, default: bool) -> Any:
        """A new estimator of the package: its default ensemble, or the single member that is differentiated."""
        load = self.adapter.load_default if default else self.adapter.load
        try:
            with package_call():
                return load(self.checkpoint.path, self.device)
        except UnavailableError:
            raise
        except ImportError as error:
            raise UnavailableError(f"{self._release} does not import ({summary(error)}); reinstall it") from error
        except Exception as error:
            cause = error if isinstance(error, TfmcertError) else summary(error)
            kind = InputError if self.checkpoint.kind == "file" else AssumptionError
            raise kind(f"{self._release} cannot load {self.checkpoint.path} as {self.name}: {cause}") from error

    @property
    def _release(self) -> str:
        return f"{self.adapter.package} {self.package_version}"

    def label_map(self, X: Any, y: Any, X_query: Any) -> LabelMap:
        """Fit the package on the context, capture its network call, and check the capture."""
        z = standardize(y)
        features, queries = encode_features(X, X_query)
        if len(features) != len(z):
            raise InputError(f"the context has {len(features)} rows of features and {len(z)} labels")
        raw = as_array(y, "labels")
        self._warn_if_package_loses_precision(raw, z)
        ddof_factor = np.sqrt(len(z) / (len(z) - self.adapter.ddof))
        estimator = self._estimator
        try:
            with package_call():
                replay = self.adapter.replay(estimator, features, OFFSET + SPREAD * z, queries)
                with torch.no_grad():
                    replayed = replay.predict(replay.labels).cpu().double().numpy()
        except Exception as error:
            if is_exhausted(error):
                raise UnavailableError(f"{self.name} ran out of memory on {len(z)} rows; use fewer") from error
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}, line {place.lineno}"
            cause = error if isinstance(error, TfmcertError) else f"{summary(error)}, in {where}"
            raise self._broken(f"its network call could not be captured and replayed ({cause})") from error

        captured = replay.labels.cpu().double().numpy() * ddof_factor
        if captured.shape != z.shape or not np.allclose(captured, z, rtol=LABEL_TOLERANCE, atol=LABEL_TOLERANCE):
            raise self._broken(
                f"its network does not receive the standardized labels in row order, with ddof = {self.adapter.ddof}"
            )
        expected = (np.asarray(replay.package_prediction, dtype=np.float64) - OFFSET) / SPREAD / ddof_factor
        if not np.isfinite(expected).all():
            raise AssumptionError(
                f"{self.name} predicts NaN or infinity with these weights ({self.checkpoint.description})"
            )
        if replayed.shape != expected.shape:
            raise self._broken(f"the replay has shape {replayed.shape}, and the prediction {expected.shape}")
        if not (gap := np.abs(replayed - expected).max()) <= PREDICTION_TOLERANCE:
            raise self._broken(f"the replay misses the package's own prediction by {gap:.2g} standard deviations")
        return LabelMap(self, replay, float(raw.mean()), float(np.ptp(raw) / np.ptp(z) * ddof_factor))

    def _broken(self, cause: str) -> AssumptionError:
        return AssumptionError(f"{self.name} on {self._release}: {cause}; this release needs a change to the adapter")

    def _warn_if_package_loses_precision(self, raw: Array, z: Array) -> None:
        with np.errstate(all="ignore"):
            stored = raw.astype(self.adapter.label_dtype).astype(np.float64)
            loss = np.abs((stored - stored.mean()) / (stored.std() + self.adapter.scale_epsilon) - z).max()
        if not loss <= 0.05:
            warnings.warn(
                f"{self.adapter.package} itself would lose precision on labels of mean {raw.mean():.3g} and spread "
                f"{raw.std():.3g}; this result is for rescaled labels, so rescale yours when you deploy it",
                TfmcertWarning,
                stacklevel=3,
            )


def label_map(
    model: str, X: Any, y: Any, X_query: Any, weights: str | Path = "pretrained", device: str = "cpu"
) -> LabelMap:
    """The function from standardized labels to `model`'s predictions for `X_query`, given the context `X`.

    `X` and `X_query` are arrays or data frames, and `y` is in its raw units. Evaluate the map at `.labels`.
    """
    return Model(model, weights, device).label_map(X, y, X_query)


@contextmanager
def package_call() -> Iterator[None]:
    """Seeded (TabDPT's PCA is not), in strict float32, and with nothing printed among our own output."""
    with torch.random.fork_rng(), strict_arithmetic(), redirect_stdout(StringIO()):
        torch.manual_seed(0)
        yield


def _usable(device: str) -> str:
    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from None
    try:
        torch.zeros(1, device=parsed).item()
    except Exception as error:  # each backend has its own way of being absent
        raise UnavailableError(f"device {device} is not available ({summary(error)}); use --device cpu") from error
    return str(parsed)
