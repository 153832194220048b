"""Take every measurement that a setting asks for on one context, and put it in stored form."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from math import isfinite
from typing import Any

import numpy as np
import torch

from tfmcert.black_box.bumps import bump_test, ridge_weights
from tfmcert.black_box.certification import EstimatorCertification, certify_refitter
from tfmcert.black_box.refitting import Refitter, predict
from tfmcert.data.contexts import Context
from tfmcert.data.features import encode_features
from tfmcert.derivatives.products import LabelFunction, to_numpy
from tfmcert.errors import InputError
from tfmcert.geometry.manifold import Array
from tfmcert.measurements.accuracy import accuracy, score
from tfmcert.measurements.certification import Certification, certify
from tfmcert.measurements.figures import Figures
from tfmcert.measurements.fingerprint import black_box_fingerprint, fingerprint
from tfmcert.measurements.permutations import permutation_statistics
from tfmcert.measurements.pictures import pictures
from tfmcert.measurements.validation import validate
from tfmcert.models.model import Model, package_call
from tfmcert.progress import Progress, silent
from tfmcert.runs.records import Operators, Result
from tfmcert.runs.settings import Options, Setting
from tfmcert.runs.subjects import Imported, Subject

EXTRA_FITS = 4
"""Of a black-box budget: one for the accuracy, and three for the fingerprint."""


@dataclass(frozen=True)
class Request:
    """How to do the work. None of it changes a result."""

    memory: int | None = None
    progress: Progress = silent
    with_fingerprint: bool = True


def measure(subject: Subject, setting: Setting, context: Context, request: Request) -> tuple[Result, Array | None]:
    """The result, and the exact Hessians if there are any."""
    if isinstance(subject, Imported) or setting.method == "black-box":
        return _black_box(subject, setting, context, request), None
    g = subject.label_map(context.X, context.y, context.X_query)
    result, hessians = measure_map(g, g.labels, setting, setting.wanted, request)
    return _with_figures(result, asdict(accuracy(subject, context))), hessians


def measure_map(
    g: LabelFunction, y: torch.Tensor, options: Options, wanted: Collection[str], request: Request
) -> tuple[Result, Array | None]:
    found = certify(
        g,
        y,
        "sketch" if options.method == "sketch" else "exact",
        engine=options.engine,
        attention="attention" in wanted,
        sources="sources" in wanted,
        memory=request.memory,
        products=options.products,
        stop_above=options.stop_above,
        seed=options.seed,
        progress=request.progress,
    )
    precision = str(y.dtype).removeprefix("torch.")
    if found.verdict == "undecided":
        return Result(verdict=found.verdict, reason=found.reason, precision=precision), None
    result = Result(
        verdict=found.verdict,
        reason=found.reason,
        engine=found.engine or found.method,
        precision=precision,
        figures=_measured(found),
        fingerprint=Operators(**asdict(fingerprint(g, y, found.hessians))) if request.with_fingerprint else None,
        details=_details(found, y),
    )
    extra: dict[str, Any] = {"products": found.products}
    if found.attention:
        extra |= _prefixed("attention", found.attention)
    if "validation" in wanted:
        extra |= _prefixed("validation", validate(g, y, options.seed))
    if "first-order" in wanted:
        extra |= asdict(permutation_statistics(g, y, seed=options.seed))
    return _with_figures(result, extra), found.hessians


def _measured(figures: Figures) -> dict[str, float | None]:
    """Without the estimates that a sketch which stopped early did not make."""
    values = {field.name: getattr(figures, field.name) for field in fields(Figures)}
    return {name: value for name, value in values.items() if isfinite(value)}


def _details(found: Certification, y: torch.Tensor) -> dict[str, Any]:
    details: dict[str, Any] = {"queries": [_measured(query) for query in found.queries]}
    if found.sources is not None:
        details["sources"] = [asdict(source) for source in found.sources]
    if found.hessians is not None:
        details["pictures"] = [asdict(picture) for picture in pictures(found.hessians[0], to_numpy(y))]
    return details


def _prefixed(prefix: str, measured: Any) -> dict[str, Any]:
    return {f"{prefix}_{name}": value for name, value in asdict(measured).items()}


def _with_figures(result: Result, figures: dict[str, Any]) -> Result:
    added = {name: float(v) if isfinite(v) else None for name, v in figures.items() if v is not None}
    return result.model_copy(update={"figures": result.figures | added})


def _black_box(subject: Subject, setting: Setting, context: Context, request: Request) -> Result:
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
            figures |= _prefixed("bumps", test)
    return _with_figures(result, figures)


def _refitter(subject: Subject, X: Array, X_query: Array, *, default: bool) -> Refitter:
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
    return _with_figures(result, figures | {"nonlinear_effect": found.nonlinear_effect, "fits": fit.fits})


def _witness(found: EstimatorCertification) -> dict[str, Any]:
    return {"witness": asdict(found.witness) | {"labels": found.witness.labels.tolist()}} if found.witness else {}
