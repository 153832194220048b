"""The black-box tests on a user's own estimator."""

from typing import Any

import numpy as np

from tfmcert.black_box.certification import certify_refitter
from tfmcert.black_box.refitting import Refitter
from tfmcert.black_box.result import EstimatorCertification
from tfmcert.errors import InputError
from tfmcert.models.refits import prepare_for_refits
from tfmcert.progress import Progress, silent


def certify_estimator(
    estimator: Any,
    X: Any,
    y: Any,
    X_query: Any,
    *,
    budget: int = 40,
    seed: int = 0,
    progress: Progress = silent,
) -> EstimatorCertification:
    """Decide, from at most `budget` fits, whether an estimator processes the labels `y` jointly.

    `estimator` has `fit` and `predict`, or `predict_proba` for a classifier, or is a function that makes such an
    object. One private copy is fitted again and again. `X` and `X_query` are passed to it as they are.
    """
    if np.shape(X)[:1] != np.shape(y)[:1] or np.shape(X)[1:] != np.shape(X_query)[1:] or not np.shape(X_query)[0]:
        raise InputError(f"X {np.shape(X)}, y {np.shape(y)} and X_query {np.shape(X_query)} do not fit together")
    fit = Refitter(estimator, X, X_query)
    prepare_for_refits(fit.estimator)
    return certify_refitter(fit, y, budget, seed, progress)
