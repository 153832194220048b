"""From a label map or an estimator to a verdict."""

import warnings
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from scipy.linalg import null_space

from tfmcert.black_box.refitting import Refitter
from tfmcert.black_box.search import EstimatorCertification, certify_refitter
from tfmcert.certification.figures import ByQuery, Figures, average, from_norms
from tfmcert.certification.fingerprint import first_directions, from_products
from tfmcert.certification.finite_moves import require_no_hidden_interaction, weights_change
from tfmcert.certification.floor import Audited, Floors, Repeat
from tfmcert.certification.hessian import explained, half_precision
from tfmcert.certification.scaling import declared_scaling, freed, rests_on_extremes
from tfmcert.certification.sketched import by_sketch
from tfmcert.derivatives.audit import Audit
from tfmcert.derivatives.engines import Engine, check_engine, compute_hessians
from tfmcert.derivatives.evaluation import LabelFunction
from tfmcert.derivatives.memory import explaining_exhaustion, limited, require_room
from tfmcert.derivatives.products import as_labels, finite
from tfmcert.errors import AssumptionError, InputError, TfmcertWarning, unknown
from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Scaling
from tfmcert.geometry.residual import AttentionEffect, attention_effect, residual_weights
from tfmcert.geometry.sketch import MIN_PRODUCTS, Seen
from tfmcert.models.refits import prepare_for_refits
from tfmcert.progress import Progress, between, silent
from tfmcert.verdict import Fingerprint, Source, Verdict, combine, judge

Method = Literal["exact", "sketch"]
PRODUCTS = 32
AUDIT_EFFORT = 0.08
MAX_OFF_CENTRE = 0.05
"""Labels whose mean is more standard deviations from zero than this are not standardized, even roughly."""
COARSE = 2.0**-16
"""A map that rounds more coarsely than this may have a half-precision step."""
CHANGING_WEIGHTS = "; yet the weights change over finite moves, as in a piecewise-linear map: use the black-box method"
EXTREMES = "the interaction is all with the lowest and highest labels; behind min-max scaling, pass scaling='min-max'"


@dataclass(frozen=True, kw_only=True)
class Certification(Figures):
    """A verdict, with the figures behind it averaged over the queries."""

    verdict: Verdict
    reason: str
    method: str
    engine: str | None = None
    """What computed the exact Hessian: `one-pass` or `columns`."""
    products: int | None = None
    """The Hessian products that a sketch spent, over all queries."""
    queries: tuple[Figures, ...] = field(default=(), repr=False)
    attention: AttentionEffect | None = None
    sources: tuple[Source, ...] | None = field(default=None, repr=False)
    rows: Any = field(default=None, repr=False, compare=False)
    """The rows whose labels were free to move: all of them, unless a min-max scaling pinned some."""
    hessians: Any = field(default=None, repr=False, compare=False)
    """From the exact method, a float64 array (queries, rows, rows)."""
    fingerprint: Fingerprint | None = field(default=None, repr=False)
    """None if a sketch stopped before the last query."""


def certify(
    g: LabelFunction,
    y: Any,
    method: Method = "exact",
    *,
    scaling: Scaling | None = None,
    engine: Engine = "auto",
    attention: bool = False,
    sources: bool = False,
    memory: int | None = None,
    products: int = PRODUCTS,
    stop_above: float | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Certification:
    """Decide whether `g` processes the standardized labels `y` jointly.

    `scaling` says how `g` or its package scales labels; a model's map knows its own. With `min-max`, the lowest
    and highest labels stay still, and `y` may be on any scale.

    The exact method takes `engine` and `memory` as `hessian` does. With `attention` it also measures what
    blocking the attention scores removes, and with `sources` it splits the joint residual by layer.

    A sketch spends up to `products` Hessian products per query, drawn from `seed`, and less once the X_sep share
    is known to within 1 / `products`. With `stop_above` a query instead stops once its proven X_sep clears both
    that value and the floor; at zero, the first such query settles it.
    """
    _check_options(method, engine, attention, sources, products, stop_above)
    if scaling not in (None, *get_args(Scaling)):
        raise unknown("scaling", str(scaling), get_args(Scaling))
    labels, scaling = as_labels(y, g), scaling or declared_scaling(g)
    offset = float(labels.double().mean().abs() / labels.double().std())
    if scaling != "min-max" and offset > MAX_OFF_CENTRE:
        raise InputError(
            f"the labels are not standardized: their mean is {offset:.2g} standard deviations from zero; "
            "standardize them, or pass scaling='min-max' if that is what the map does"
        )
    try:
        with explaining_exhaustion(), limited(memory):
            free = freed(g, labels, scaling)
            require_room(free.g, free.y, memory, dense=method == "exact")
            corrections = Corrections(free.y)
            audit = Audit(free.g, free.y, first_directions(corrections.space))
            audited, progress = Audited(audit, corrections, free), between(progress, AUDIT_EFFORT, 1)
            if method == "sketch":
                found, extras = by_sketch(audited, products, stop_above, seed, progress)
            else:
                found, extras = _by_hessians(audited, engine, attention, sources, memory, progress)
            verdict, reason = _conclude(audit, found, scaling)
    except AssumptionError as error:
        return Certification(verdict="undecided", reason=explained(error, g, labels), method=method)
    if len(found.figures) == len(audit.predictions):
        extras["fingerprint"] = from_products(audit.space, audit.predictions, audit.gradients, found.products)
    extras |= average(found.figures)
    return Certification(
        verdict=verdict, reason=reason, method=method, queries=tuple(found.figures), rows=free.rows, **extras
    )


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


def _check_options(
    method: Method, engine: Engine, attention: bool, sources: bool, products: int, stop_above: float | None
) -> None:
    if method not in get_args(Method):
        raise unknown("method", method, get_args(Method))
    check_engine(engine)
    if method == "sketch" and (attention or sources):
        raise InputError("the attention drop and the split by layer need the exact method")
    if method == "exact" and stop_above is not None:
        raise InputError("only a sketch can stop early")
    if products < MIN_PRODUCTS:
        raise InputError(f"a sketch needs at least {MIN_PRODUCTS} products")
    ignored = {
        "the exact method ignores `products`; it is a sketch's budget": method == "exact" and products != PRODUCTS,
        "a sketch ignores `engine`; it is for the exact method": method == "sketch" and engine != "auto",
        "the columns engine ignores `sources`; only one-pass can split by layer": sources and engine == "columns",
    }
    for message in filter(ignored.get, ignored):
        warnings.warn(message, TfmcertWarning, stacklevel=3)


def _conclude(audit: Audit, found: ByQuery, scaling: Scaling | None) -> tuple[Verdict, str]:
    queries = found.figures
    verdicts = [judge(query.x_sep_lower, query.a_t_lower, query.floor) for query in queries]
    verdict, floors = combine(verdicts), np.array([query.floor for query in queries])
    if verdict == "undecided":
        raise AssumptionError("the certificates are not finite")
    where = f"on {verdicts.count(verdict)} of {len(verdicts)} queries" if len(verdicts) > 1 else "on the query"
    reason = {
        "joint": f"X_sep clears its noise floor {where}",
        "nonlinear": f"A_T clears its noise floor {where}, and X_sep never does",
        "none-found": "neither A_T nor X_sep clears its noise floor",
    }[verdict]
    if found.joint is None:
        require_no_hidden_interaction(audit, floors)
        if found.raised:
            reason += "; some curvature beyond rounding could not be confirmed, so it counts as noise"
        if verdict == "none-found" and weights_change(audit, floors):
            reason += CHANGING_WEIGHTS
    elif scaling is None and rests_on_extremes(found.joint, audit.labels, floors[verdicts.index("joint")]):
        warnings.warn(EXTREMES, TfmcertWarning, stacklevel=3)
        reason += f"; {EXTREMES}"
    if audit.roundoff > COARSE:
        reason += half_precision(audit.g, audit.y)
    return verdict, reason


def _by_hessians(
    audited: Audited, engine: Engine, attention: bool, sources: bool, memory: int | None, progress: Progress
) -> tuple[ByQuery, dict[str, Any]]:
    """Return each query's figures, and the fields of a certification that only this method fills."""
    audit, corrections = audited.audit, audited.corrections
    mix = audit.check_gradients(len(audit.predictions))
    repeat = Repeat.take(audit, mix, audited.free.miss)
    split = 0.7 if attention else 1.0
    result = compute_hessians(
        audit.g, audit.y, engine, memory=memory, by_site=sources, progress=between(progress, 0, split)
    )
    hessians = finite(result.values, "curvature")
    products = hessians @ audit.directions
    floors, basis = Floors(audited, mix, repeat, products), null_space(corrections.space.normals.T)
    queries, joint = [], None
    for query, hessian in enumerate(hessians):
        tangent, a_t, x_sep = corrections.norms(hessian)
        seen = Seen(corrections.space, basis, hessian @ basis)
        floor = floors.of(query, seen, x_sep, a_t, norm(hessian))
        queries.append(from_norms(tangent, a_t, x_sep, audited.slope(query), floor))
        joint = joint or (seen if x_sep > floor else None)

    extras: dict[str, Any] = {"engine": result.engine, "hessians": hessians}
    limits = np.array([query.floor for query in queries])
    if attention:
        blocked = compute_hessians(
            audit.g, audit.y, engine, block_scores=True, memory=memory, progress=between(progress, split, 1)
        )
        extras["attention"] = attention_effect(corrections, hessians, finite(blocked.values, "curvature"), limits)
    if result.by_site is not None and joint:
        weights = residual_weights(corrections, hessians, limits)
        shares = {site: np.vdot(weights, finite(terms, "curvature")) for site, terms in result.by_site.items()}
        extras["sources"] = tuple(Source(site.layer, site.kind, float(share)) for site, share in shares.items())
    return ByQuery(queries, products, joint, floors.raised), extras
