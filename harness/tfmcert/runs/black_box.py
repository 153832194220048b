"""The black-box tests on one context, in stored form."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np

from tfmcert.black_box.bumps import bump_test, ridge_weights
from tfmcert.black_box.certification import EstimatorCertification, certify_refitter
from tfmcert.black_box.refitting import Refitter, predict
from tfmcert.certification.fingerprint import black_box_fingerprint
from tfmcert.data.contexts import Context
from tfmcert.data.features import encode_features
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array
from tfmcert.measurements.accuracy import score
from tfmcert.models.model import Model, package_call
from tfmcert.runs.analyses import prefixed
from tfmcert.runs.records import Operators, Result
from tfmcert.runs.results import Request, with_figures
from tfmcert.runs.settings import Options, Setting
from tfmcert.runs.subjects import Imported

EXTRA_FITS = 4
"""Of the budget: one for the accuracy, and three for the fingerprint."""


def measure_black_box(subject: Model | Imported, setting: Setting, context: Context, request: Request) -> Result:
    X, X_held_out = encode_features(context.X, context.X_held_out)
    X_query = X_held_out[: setting.queries]
    with package_call() if isinstance(subject, Model) else nullcontext():
        fit = _refitter(subject, X, X_query, default=True)
        labels = context.y.astype(int) if fit.is_classifier else context.y
        result = measure_refitter(fit, labels, setting, request)
        if result.verdict == "undecided" or fit.is_classifier:
            if "bumps" in setting.wanted and fit.is_classifier:
                raise InputError("the bump test needs continuous labels")
            return result
        fit.afresh(labels)
        figures = asdict(score(predict(fit.estimator, X_held_out)[:, 0], context)) | {"fits": fit.fits}
        if "bumps" in setting.wanted:
            member = _refitter(subject, X, X_query, default=False) if isinstance(subject, Model) else None
            single = member and (lambda y: member(y)[:, 0])
            test = bump_test(lambda y: fit(y)[:, 0], labels, ridge_weights(X, X_query), single, setting.seed)
            figures |= prefixed("bumps", test)
    return with_figures(result, figures)


def _refitter(subject: Model | Imported, X: Array, X_query: Array, *, default: bool) -> Refitter:
    if isinstance(subject, Imported):
        return Refitter(subject.estimator, X, X_query)
    return Refitter(lambda: subject.estimator(default=default), X, X_query)


def measure_refitter(fit: Refitter, y: Any, options: Options, request: Request) -> Result:
    found = certify_refitter(fit, y, options.budget - EXTRA_FITS, options.seed, request.progress)
    if found.verdict == "undecided":
        return Result(verdict=found.verdict, reason=found.reason)
    result = Result(
        verdict=found.verdict,
        reason=found.reason,
        engine="black-box",
        fingerprint=Operators(**asdict(black_box_fingerprint(fit, np.asarray(y))))
        if request.with_fingerprint
        else None,
        details=_witness(found),
    )
    low, high = found.effect_interval
    figures = {"effect": found.effect, "effect_low": low, "effect_high": high, "floor": found.floor}
    return with_figures(result, figures | {"nonlinear_effect": found.nonlinear_effect, "fits": fit.fits})


def _witness(found: EstimatorCertification) -> dict[str, Any]:
    return {"witness": asdict(found.witness) | {"labels": found.witness.labels.tolist()}} if found.witness else {}
