"""The ways to reach a verdict: from the exact Hessian, from a sketch of it, or from predictions alone."""

from contextlib import nullcontext
from dataclasses import asdict, fields
from math import isfinite
from typing import Any

import numpy as np

from tfmcert.black_box.search import black_box_fingerprint, certify_refitter
from tfmcert.certification.figures import Figures
from tfmcert.certification.fingerprint import fingerprint
from tfmcert.certification.pictures import pictures
from tfmcert.derivatives.products import to_numpy
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import TASKS, Figure, Method
from tfmcert.measure.record import Operators, Result
from tfmcert.provenance.machine import watching_precision

CURVATURE = "per standard deviation"
FLOOR = Figure("floor", "noise floor")
FIGURES = (
    Figure("x_sep_share", "X_sep share", error=("x_sep_share_error", "x_sep_share_freedom")),
    Figure("a_t_share", "A_T share", error=("a_t_share_error", "a_t_share_freedom")),
    Figure("x_sep", "X_sep", CURVATURE),
    Figure("x_sep_lower", "X_sep, proven at least", CURVATURE, bound_on="x_sep"),
    Figure("a_t", "A_T", CURVATURE),
    Figure("a_t_lower", "A_T, proven at least", CURVATURE, bound_on="a_t"),
    FLOOR,
    Figure("x_sep_over_gradient", "X_sep / |tangent gradient|"),
    Figure("a_t_over_gradient", "A_T / |tangent gradient|"),
    Figure("tangent_norm", "norm of the tangent Hessian", CURVATURE, shown=False),
    Figure("x_sep_share_error", "standard error of the X_sep share", averaged="error", shown=False),
    Figure("a_t_share_error", "standard error of the A_T share", averaged="error", shown=False),
    Figure("x_sep_share_freedom", "degrees of freedom of the X_sep share's error", averaged="freedom", shown=False),
    Figure("a_t_share_freedom", "degrees of freedom of the A_T share's error", averaged="freedom", shown=False),
)


def _by_derivatives(case: Case) -> Result:
    found, precision = case.certification, str(case.y.dtype).removeprefix("torch.")
    result = Result(verdict=found.verdict, reason=found.reason, precision=precision)
    if found.verdict == "undecided":
        return result
    values: dict[str, Any] = _measured(found) | {"products": found.products}
    values |= {"queries": [_measured(query) for query in found.queries]}
    values |= {"floors": [float(f"{query.floor:.3g}") for query in found.queries]}
    if found.hessians is not None:
        values["pictures"] = [asdict(picture) for picture in pictures(found.hessians[0], to_numpy(case.y)[found.rows])]
    # A sketch that stopped at its first joint query has not met the others.
    taken = (found.fingerprint or fingerprint(case.g, case.y)) if case.for_gate else None
    update = {
        "engine": found.engine or found.method,
        "fingerprint": Operators(**asdict(taken)) if taken else None,
        "hessians": found.hessians if case.setting.save_hessians else None,
    }
    return result.model_copy(update=update).adding(values, SKETCH, kept=("floors",))


def _measured(figures: Figures) -> dict[str, float]:
    """Leave out the estimates that a sketch which stopped early did not make."""
    values = {field.name: getattr(figures, field.name) for field in fields(Figures)}
    return {name: value for name, value in values.items() if isfinite(value)}


EXACT = Method(name="exact", meaning="The certificates, from the whole Hessian.", figures=FIGURES, run=_by_derivatives)
SKETCH = Method(
    name="sketch",
    meaning="Proven bounds on the certificates, and estimates of the shares, from a few Hessian products.",
    figures=(*FIGURES, Figure("products", "Hessian products per context")),
    run=_by_derivatives,
)


SIZE = "standard deviations, or probability"


def _by_refitting(case: Case) -> Result:
    fit, labels = case.refitter, case.rows.labels
    model = case.subject.model
    with watching_precision() as precision, model.fast_arithmetic() if model else nullcontext():
        found = certify_refitter(fit, labels, case.setting.budget, case.setting.seed, case.progress)
    result = Result(verdict=found.verdict, reason=found.reason, precision=precision.name)
    if found.verdict == "undecided":
        return result
    operators = Operators(**asdict(black_box_fingerprint(fit, np.asarray(labels)))) if case.for_gate else None
    values = {
        "effect": found.effect,
        "effect_low": found.effect_interval[0],
        "effect_high": found.effect_interval[1],
        "floor": found.floor,
        "nonlinear_effect": found.nonlinear_effect,
        "fits": fit.fits,
        "witness": found.witness and asdict(found.witness) | {"labels": found.witness.labels.tolist()},
    }
    return result.model_copy(update={"engine": "black-box", "fingerprint": operators}).adding(values, BLACK_BOX)


BLACK_BOX = Method(
    name="black-box",
    meaning="A verdict from refitting the estimator as users deploy it.",
    tasks=TASKS,
    figures=(
        Figure("effect", "joint effect", SIZE, interval=("effect_low", "effect_high")),
        Figure("effect_low", "lower end of the joint effect's interval", SIZE, shown=False),
        Figure("effect_high", "upper end of the joint effect's interval", SIZE, shown=False),
        Figure("nonlinear_effect", "nonlinear effect", SIZE),
        FLOOR,
        Figure("fits", "fits per context"),
    ),
    run=_by_refitting,
)


NONE = Method(name="none", meaning="No verdict: only the measurements.", tasks=TASKS, run=lambda case: Result())
