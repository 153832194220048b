"""What the adapters can do for a bare estimator of their package, such as a user's own."""

import inspect
import sys
from contextlib import suppress
from typing import Any

import torch
from scipy import stats

from tfmcert.geometry.manifold import Array
from tfmcert.models.adapter import LEVELS, Adapter, Forecast
from tfmcert.models.calls import KeptWeights
from tfmcert.models.registry import BUILT_IN


def kept_weights(estimator: Any) -> KeptWeights:
    """For the supported packages behind this estimator and those that it holds. For any other it does nothing."""
    adapters = filter(None, map(adapter_of, _parts(estimator)))
    return KeptWeights(*{adapter.loader_patches for adapter in adapters})


def prepare_for_refits(estimator: Any) -> Any:
    """Keep its weights loaded and seed its ensemble, if it comes from a supported package. It is changed in place."""
    if adapter := adapter_of(estimator):
        kept_weights(estimator).around_fit(estimator)
        adapter.seed_predictions(estimator)
    return estimator


def device_of(estimator: Any) -> str:
    """Where an unfitted estimator will compute, by its package's own choice or else by what it shows."""
    return next((device for device in map(_own_device, _parts(estimator)) if device != "cpu"), "cpu")


def _own_device(estimator: Any) -> str:
    if adapter := adapter_of(estimator):
        with suppress(Exception):  # A device that the package refuses is for `fit` to report.
            return adapter.device_of(estimator)
    if isinstance(estimator, torch.nn.Module):
        return next((str(parameter.device) for parameter in estimator.parameters()), "cpu")
    device = getattr(estimator, "device", "cpu")
    if device not in (None, "auto"):
        return str(device) if isinstance(device, str | torch.device) else "cpu"
    # Its own choice cannot be seen before a fit, but what it chooses from can.
    if hasattr(sys.modules.get(type(estimator).__module__), "torch") and torch.accelerator.is_available():
        return f"its own choice, with {torch.accelerator.current_accelerator()} available"
    return "cpu"


def forecast(estimator: Any, X: Array, y: Array) -> Forecast | None:
    """A fitted regressor's distribution for the rows `X` whose true labels are `y`, or None if it offers none.

    Beside the supported packages' own outputs, scikit-learn's `return_std` is read as a normal distribution.
    """
    if adapter := adapter_of(estimator):
        return adapter.forecast(estimator, X, y)
    # A pipeline hands its keywords to its last step.
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    if "return_std" not in inspect.signature(last.predict).parameters:
        return None
    mean, deviation = estimator.predict(X, return_std=True)
    quantiles = mean[:, None] + deviation[:, None] * stats.norm.ppf(LEVELS)
    return Forecast(quantiles, stats.norm.logpdf(y, mean, deviation), {"mean": mean, "median": mean})


def adapter_of(estimator: Any) -> Adapter | None:
    """That of the supported package whose regressor or classifier it is, or inherits from."""
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(estimator).__mro__}
    for adapter in BUILT_IN.values():
        if any((adapter.package, adapter.class_prefix + role) in classes for role in ("Regressor", "Classifier")):
            return adapter
    return None


def _parts(value: Any, depth: int = 6) -> list[Any]:
    """An estimator, and the estimators and networks that it holds, as a pipeline or a wrapper does."""
    if isinstance(value, list | tuple):
        return [part for item in value for part in _parts(item, depth - 1)] if depth > 0 else []
    if isinstance(value, type) or not (hasattr(value, "fit") or isinstance(value, torch.nn.Module)):
        return []
    return [value, *_parts(list(getattr(value, "__dict__", {}).values()), depth)]
