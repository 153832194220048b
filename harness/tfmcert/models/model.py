"""A model with its weights, and the forms in which it can be tested: as an estimator, or as a label map.

A label map is the package's own network call on one context, captured and checked to be faithful.
"""

import hashlib
import traceback
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from tfmcert.data.features import encode_features
from tfmcert.derivatives import onednn
from tfmcert.derivatives.evaluation import plain_torch
from tfmcert.derivatives.memory import is_exhausted
from tfmcert.errors import AssumptionError, InputError, TfmcertError, TfmcertWarning, UnavailableError, summary, unknown
from tfmcert.estimator import Task, merged
from tfmcert.geometry.manifold import Array, Scaling, as_array, standardize
from tfmcert.models import registry
from tfmcert.models.adapter import Adapter, Config, Replay, literal
from tfmcert.models.calls import KeptWeights, package_call, usable_device
from tfmcert.models.weights import resolve, size_of

# The package is fitted on OFFSET + SPREAD * z-scores. It loses no digits on those, whatever the raw units,
# and it still has to standardize them, so the check that it does is a real one.
OFFSET, SPREAD = 1.0, 4.0
LABEL_TOLERANCE = 1e-5
PREDICTION_TOLERANCE = 1e-4
"""In standard deviations of the labels."""


class Model:
    """One model with one set of weights, loaded once for any number of contexts.

    `options` are the estimator's own, as a grid holds them: a dtype goes by its name, and None as "None".
    """

    def __init__(
        self,
        name: str,
        weights: str | Path = "pretrained",
        device: str = "cpu",
        task: Task = "regression",
        options: Config | None = None,
    ) -> None:
        if task not in get_args(Task):
            raise unknown("task", task, get_args(Task))
        self.name, self.task, self.options = registry.canonical(name), task, dict(options or {})
        self.package_version = registry.package_version(name)
        self.adapter = registry.adapter_for(name).configured(task, self.options)
        self.device = usable_device(device)
        self.checkpoint = resolve(self.name, weights, task, self.device)
        self.kept = KeptWeights(self.adapter.loader_patches)

    @property
    def release(self) -> str:
        return f"{self.adapter.package} {self.package_version}"

    @property
    def weight_bytes(self) -> int:
        return size_of(self.checkpoint.path)

    def fast_arithmetic(self) -> AbstractContextManager[Any]:
        """For many predictions that are not timed. An added model may compile its layers, so it is left alone."""
        is_suited = self.name in registry.BUILT_IN and self.device == "cpu" and self.weight_bytes > onednn.SMALL_NETWORK
        return onednn.linear_layers() if is_suited else nullcontext()

    def label_map(self, X: Any, y: Any, X_query: Any) -> "LabelMap":
        """Fit the package on the context, capture its network call, and check the capture."""
        if self.task != "regression":
            raise InputError("class labels are discrete, so a classifier has no derivatives; use --method black-box")
        return _capture(self, self._member, X, y, X_query)

    @cached_property
    def _member(self) -> Any:
        with self._loading():
            return self.adapter.load(self.checkpoint.path, self.device)

    def estimator(self, *, default: bool) -> Any:
        """A new estimator for many fits on arrays: the default ensemble, or the member that is differentiated."""
        with self._loading():
            estimator = (self.adapter.load_default if default else self.adapter.load)(self.checkpoint.path, self.device)
        if self.adapter.class_prefix:
            self.kept.around_fit(self._holding_checkpoint(estimator))
        return estimator

    def public_estimator(self, **options: Any) -> Any:
        """The package's own estimator as a user would build it, unfitted. `options` update the model's."""
        if not self.adapter.class_prefix:
            configured = self.adapter.configured(self.task, options) if options else self.adapter
            with self._loading(options):
                return configured.load_default(self.checkpoint.path, self.device)
        arguments = self._constructor_options(options)
        with self._loading(options):
            return self._holding_checkpoint(self.adapter.construct(self.checkpoint.path, self.device, arguments))

    def _holding_checkpoint(self, estimator: Any) -> Any:
        """A random copy's file must outlive this model, or a package that misses it in `fit` starts a download."""
        weakref.finalize(estimator, id, self.checkpoint)
        return estimator

    def public_source(self, **options: Any) -> str:
        """Python that defines `make(**options)`, to build `public_estimator(**options)` in a script of its own.

        It needs tfmcert only for an added model, whose constructor only its adapter knows.
        """
        path, note = self.checkpoint.path, ""
        if self.checkpoint.is_temporary:
            note = f"# These weights ({self.checkpoint.description}) lasted for one run; give the path of yours.\n"
        if self.adapter.class_prefix:
            return note + self.adapter.source(path, self.device, self._constructor_options(options))
        values = self.name, str(path), self.device, self.task, merged(self.options, options)
        arguments = ", ".join(map(literal, values))
        return (
            f"{note}from tfmcert.models.model import Model\n\n\n"
            f"def make(**options):\n    return Model({arguments}).public_estimator(**options)\n"
        )

    def _constructor_options(self, options: Config) -> dict[str, Any]:
        adapter = self.adapter
        building, predicting = adapter.split_options(adapter.check_options(options))
        if predicting:
            raise InputError(f"{adapter.package} takes {', '.join(predicting)} in predict, not in its constructor")
        return merged(adapter.split_options(adapter.checked_options)[0], building)

    @property
    def predict_options(self) -> dict[str, Any]:
        """Those of the model's options that the caller of `public_estimator` has to pass to its `predict`."""
        return self.adapter.split_options(self.adapter.checked_options)[1]

    @property
    def pinned_options(self) -> dict[str, Any]:
        """The options that keep the package in float32 on this device, apart from those that the user chose."""
        pinned = {**self.adapter.pinned_options, **({} if self.device == "cpu" else self.adapter.gpu_options)}
        return {name: value for name, value in pinned.items() if name not in self.options}

    @property
    def ensemble_only_options(self) -> list[str]:
        """The options that the differentiated member ignores."""
        member = self.adapter.member_options.items()
        return [name for name, value in self.adapter.checked_options.items() if (name, value) not in member]

    def adjustments_of(self, *, default: bool) -> Mapping[str, str]:
        """What tfmcert changes, in the default ensemble or else in the member, from the package's own behaviour."""
        with self._loading():
            return self.adapter.departures(self.checkpoint.path, self.device, default=default)

    def network(self, estimator: Any) -> torch.nn.Module | None:
        """The module behind a fitted estimator. For an added model it is the only one that the estimator holds."""
        known = self.adapter.network_of(estimator)
        return only_network(estimator) if known is None else known

    @contextmanager
    def _loading(self, options: Config | None = None) -> Iterator[None]:
        try:
            with package_call(), self.kept:
                yield
        except (UnavailableError, TfmcertWarning):
            raise
        except ImportError as error:
            raise UnavailableError(f"{self.release} does not import ({summary(error)}); reinstall it") from error
        except Exception as error:
            cause = error if isinstance(error, TfmcertError) else summary(error)
            given = " with these options" if self.options or options else ""
            kind = InputError if self.checkpoint.kind == "file" or given else AssumptionError
            raise kind(f"{self.release} cannot load {self.checkpoint.path} as {self.name}{given}: {cause}") from error


def only_network(estimator: Any) -> torch.nn.Module | None:
    """None if it holds several, since a change in one would then be laid to the code around another."""
    if isinstance(estimator, torch.nn.Module):
        return estimator
    held = {value for value in getattr(estimator, "__dict__", {}).values() if isinstance(value, torch.nn.Module)}
    outermost = [one for one in held if not any(one in other.modules() for other in held - {one})]
    # A loss or an activation beside the network has no weights.
    networks = [one for one in outermost if one.state_dict()] or outermost
    return networks[0] if len(networks) == 1 else None


@dataclass(frozen=True, repr=False)
class LabelMap:
    """A model with its features and queries fixed: standardized labels in, standardized predictions out."""

    model: Model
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


def label_map(
    model: str, X: Any, y: Any, X_query: Any, weights: str | Path = "pretrained", device: str = "cpu"
) -> LabelMap:
    """The function from standardized labels to `model`'s predictions for `X_query`, given the context `X`.

    `X` and `X_query` are arrays or data frames, and `y` is in its raw units. Evaluate the map at `.labels`.
    """
    return Model(model, weights, device).label_map(X, y, X_query)


def _capture(model: Model, estimator: Any, X: Any, y: Any, X_query: Any) -> LabelMap:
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
        with package_call(), model.kept:
            replay = adapter.replay(estimator, *table)
            if adapter.scaling == "min-max":
                replay = _behind_min_max(replay, z)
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


def _behind_min_max(replay: Replay, z: Array) -> Replay:
    """Put the package's scaling inside a replay that works from 0 to 1, given the standardized labels `z`."""
    captured, expected = replay.labels.cpu().double().numpy(), (z - z.min()) / np.ptp(z)
    if captured.shape != z.shape or not np.allclose(captured, expected, rtol=0, atol=LABEL_TOLERANCE):
        raise AssumptionError("its network does not receive the labels in row order, scaled from 0 to 1")

    def predict(labels: torch.Tensor) -> torch.Tensor:
        lowest, span = labels.min(), labels.max() - labels.min()
        return lowest + span * replay.predict((labels - lowest) / span)

    return replace(replay, predict=predict, labels=torch.as_tensor(z).to(replay.labels), logits=None, head=None)


def _digest(features: Array, queries: Array) -> str:
    digest = hashlib.sha256(f"{features.shape} {queries.shape}".encode())
    for values in (features, queries):  # NaN and zero each have several bit patterns
        digest.update((np.where(np.isnan(values), np.inf, values) + 0.0).astype("<f8").tobytes())
    return digest.hexdigest()


def _explain(error: Exception, model: Model, X: Array, y: Array, X_query: Array) -> TfmcertError:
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


def _broken(model: Model, cause: str) -> AssumptionError:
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
