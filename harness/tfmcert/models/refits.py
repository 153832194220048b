"""What the adapters can do for a bare estimator of their package, such as a user's own."""

import inspect
from typing import Any

from scipy import stats

from tfmcert.geometry.manifold import Array
from tfmcert.models.adapter import LEVELS, Forecast
from tfmcert.models.built_in import BuiltInAdapter
from tfmcert.models.registry import BUILT_IN


def prepare_for_refits(estimator: Any) -> Any:
    """Keep its weights loaded and seed its ensemble, if it comes from a supported package. It is changed in place.

    Any other estimator is returned as it is.
    """
    if adapter := _adapter_of(estimator):
        adapter.keep_weights_loaded(estimator)
        adapter.seed_predictions(estimator)
    return estimator


def forecast(estimator: Any, X: Array, y: Array) -> Forecast | None:
    """A fitted regressor's distribution for the rows `X` whose true labels are `y`, or None if it offers none.

    Beside the supported packages' own outputs, scikit-learn's `return_std` is read as a normal distribution.
    """
    if adapter := _adapter_of(estimator):
        return adapter.forecast(estimator, X, y)
    # A pipeline hands its keywords to its last step.
    last = estimator.steps[-1][1] if hasattr(estimator, "steps") else estimator
    if "return_std" not in inspect.signature(last.predict).parameters:
        return None
    mean, deviation = estimator.predict(X, return_std=True)
    quantiles = mean[:, None] + deviation[:, None] * stats.norm.ppf(LEVELS)
    return Forecast(quantiles, stats.norm.logpdf(y, mean, deviation), {"mean": mean, "median": mean})


def _adapter_of(estimator: Any) -> BuiltInAdapter | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    return next((a for a in BUILT_IN.values() if isinstance(a, BuiltInAdapter) and a.package in packages), None)
