"""Ready a user's own estimator for the many fits of a black-box test."""

from typing import Any

from tfmcert.models.built_in import BuiltInAdapter
from tfmcert.models.registry import BUILT_IN


def prepare_for_refits(estimator: Any) -> Any:
    """Keep its weights loaded and seed its ensemble, if it comes from a supported package. It is changed in place.

    Any other estimator is returned as it is.
    """
    packages = {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}
    for adapter in BUILT_IN.values():
        if isinstance(adapter, BuiltInAdapter) and adapter.package in packages:
            adapter.keep_weights_loaded(estimator)
            adapter.seed_predictions(estimator)
            break
    return estimator
