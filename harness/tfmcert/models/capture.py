"""Capture a package's network call on one context, and check that the capture is faithful."""

import hashlib
import traceback
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tfmcert.data.features import encode_features
from tfmcert.derivatives.evaluation import plain_torch
from tfmcert.derivatives.memory import is_exhausted
from tfmcert.errors import AssumptionError, InputError, TfmcertError, TfmcertWarning, UnavailableError, summary
from tfmcert.geometry.manifold import Array, Scaling, as_array, standardize
from tfmcert.models.adapter import Adapter, Replay
from tfmcert.models.calls import package_call

if TYPE_CHECKING:
    from tfmcert.models.model import Model


# MERGED
# A network behind min-max scaling, seen as a map of standardized labels like any other.

LABEL_TOLERANCE = 1e-5


def behind_min_max(replay: Replay, z: Array) -> Replay:
    """Put the package's scaling inside a replay that works from 0 to 1, given the standardized labels `z`."""
    captured, expected = replay.labels.cpu().double().numpy(), (z - z.min()) / np.ptp(z)
    if captured.shape != z.shape or not np.allclose(captured, expected, rtol=0, atol=LABEL_TOLERANCE):
        raise AssumptionError("its network does not receive the labels in row order, scaled from 0 to 1")

    def predict(labels: torch.Tensor) -> torch.Tensor:
        lowest, span = labels.min(), labels.max() - labels.min()
        return lowest + span * replay.predict((labels - lowest) / span)

    return replace(replay, predict=predict, labels=torch.as_tensor(z).to(replay.labels), logits=None, head=None)


# The package is fitted on OFFSET + SPREAD * z-scores. It loses no digits on those, whatever the raw units,
# and it still has to standardize them, so the check that it does is a real one.
OFFSET, SPREAD = 1.0, 4.0
PREDICTION_TOLERANCE = 1e-4
"""In standard deviations of the labels."""


@dataclass(frozen=True, repr=False)
class LabelMap:
    """A model with its features and queries fixed: standardized labels in, standardized predictions out."""

    model: "Model"
    _replay: Replay
    _mean: float
    _scale: float
    features_digest: str = ""
    """Of the encoded features of the context and the queries."""
    network: torch.nn.Module | None = None
    """The module that the map calls, where it can be found."""

    @property
    def labels(self) -> torch.Tensor:
        """The context's standardized labels, as the network receives them."""
        return self._replay.labels.clone()

    @property
    def scaling(self) -> Scaling:
        """How the package scales the labels, which decides what counts as one label at a time."""
        return self.model.adapter.scaling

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


def capture(model: "Model", estimator: Any, X: Any, y: Any, X_query: Any) -> LabelMap:
    """Fit `estimator`, the model's single member, and return the label map of its network call."""
    z, adapter = standardize(y), model.adapter
    features, queries = encode_features(X, X_query)
    if len(features) != len(z):
        raise InputError(f"the context has {len(features)} rows of features and {len(z)} labels")
    raw = as_array(y, "labels")
    _warn_if_package_loses_precision(adapter, raw, z)
    ddof_factor = np.sqrt(len(z) / (len(z) - adapter.ddof))
    table = features, OFFSET + SPREAD * z, queries
    try:
        with package_call():
            replay = adapter.replay(estimator, *table)
            if adapter.scaling == "min-max":
                replay = behind_min_max(replay, z)
            with torch.no_grad(), plain_torch():
                replayed = replay.predict(replay.labels).cpu().double().numpy()
    except Exception as error:
        raise _explain(error, model, *table) from error

    captured = replay.labels.cpu().double().numpy() * ddof_factor
    if captured.shape != z.shape or not np.allclose(captured, z, rtol=LABEL_TOLERANCE, atol=LABEL_TOLERANCE):
        raise _broken(
            model, f"its network does not receive the standardized labels in row order, with ddof = {adapter.ddof}"
        )
    expected = (np.asarray(replay.package_prediction, dtype=np.float64) - OFFSET) / SPREAD / ddof_factor
    if not np.isfinite(expected).all():
        raise AssumptionError(
            f"{model.name} predicts NaN or infinity with these weights ({model.checkpoint.description})"
        )
    if replayed.shape != expected.shape:
        raise _broken(model, f"the replay has shape {replayed.shape}, and the prediction {expected.shape}")
    if not (gap := np.abs(replayed - expected).max()) <= PREDICTION_TOLERANCE:
        raise _broken(model, f"the replay misses the package's own prediction by {gap:.2g} standard deviations")
    scale = float(np.ptp(raw) / np.ptp(z) * ddof_factor)
    return LabelMap(model, replay, float(raw.mean()), scale, _digest(features, queries), model.network(estimator))


def _digest(features: Array, queries: Array) -> str:
    digest = hashlib.sha256(f"{features.shape} {queries.shape}".encode())
    for values in (features, queries):  # NaN and zero each have several bit patterns
        digest.update((np.where(np.isnan(values), np.inf, values) + 0.0).astype("<f8").tobytes())
    return digest.hexdigest()


def _explain(error: Exception, model: "Model", X: Array, y: Array, X_query: Array) -> TfmcertError:
    """The failure is the package's own if a plain `fit` and `predict` end in the same one."""
    if is_exhausted(error):
        return UnavailableError(f"{model.name} ran out of memory on {len(y)} rows; use fewer")
    try:
        with package_call():
            estimator = model.estimator(default=False)
            estimator.fit(X, y)
            estimator.predict(X_query)
    except Exception as plain:
        if _describe(plain) == _describe(error):
            given = "this table and these options" if model.options else "this table"
            return AssumptionError(f"{model.release} itself fails on {given} ({_describe(error)})")
    return _broken(model, f"its network call could not be captured and replayed ({_describe(error)})")


def _describe(error: Exception) -> str:
    if isinstance(error, TfmcertError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{summary(error)}, in {Path(place.filename).name}, line {place.lineno}"


def _broken(model: "Model", cause: str) -> AssumptionError:
    fix = "this release needs a change to the adapter"
    if model.options:
        fix = f"try it without the estimator options ({', '.join(model.options)}), or use the black-box method"
    return AssumptionError(f"{model.name} on {model.release}: {cause}; {fix}")


def _warn_if_package_loses_precision(adapter: Adapter, raw: Array, z: Array) -> None:
    with np.errstate(all="ignore"):
        stored = raw.astype(adapter.label_dtype).astype(np.float64)
        loss = np.abs((stored - stored.mean()) / (stored.std() + adapter.scale_epsilon) - z).max()
    if not loss <= 0.05:
        warnings.warn(
            f"{adapter.package} itself would lose precision on labels of mean {raw.mean():.3g} and spread "
            f"{raw.std():.3g}; this result is for rescaled labels, so rescale yours when you deploy it",
            TfmcertWarning,
            stacklevel=4,
        )
