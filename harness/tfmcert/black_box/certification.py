"""From an estimator that can be refitted to a verdict."""

from typing import Any

import numpy as np
import pandas as pd

from tfmcert.black_box import designs
from tfmcert.black_box.designs import Labels
from tfmcert.black_box.refitting import Refitter
from tfmcert.black_box.result import EstimatorCertification
from tfmcert.black_box.search import Search
from tfmcert.errors import AssumptionError, InputError
from tfmcert.geometry.manifold import as_array, standardize
from tfmcert.progress import Progress

MIN_BUDGET = 18


def certify_refitter(fit: Refitter, y: Any, budget: int, seed: int, progress: Progress) -> EstimatorCertification:
    """Unless the verdict is `undecided`, `fit` is left fitted on `y` and has seen the fingerprint's labels."""
    if budget < MIN_BUDGET:
        raise InputError(f"the budget must allow at least {MIN_BUDGET} fits")
    labels = _checked(y, fit.is_classifier)
    codes = np.unique(labels, return_inverse=True)[1]
    try:
        if not designs.can_split(codes):
            raise AssumptionError("permuting changes nothing in one of any two blocks: too few rows differ in label")
        with fit.reporting(lambda fits: progress(fits / budget)):
            return Search(fit, labels, budget, seed).run()
    except AssumptionError as error:
        return EstimatorCertification(verdict="undecided", reason=str(error), fits=fit.fits)


def _checked(y: Any, is_classifier: bool) -> Labels:
    if not is_classifier:
        standardize(y)
        return as_array(y, "labels")
    labels = np.asarray(y)
    if labels.ndim != 1 or pd.isna(labels).any() or len(set(labels.tolist())) < 2:
        raise InputError("a classifier's labels must be a vector of at least two classes, with none missing")
    return labels
