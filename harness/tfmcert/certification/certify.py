"""From a label map to a verdict, by the exact Hessian or by a sketch of it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import torch

from tfmcert.certification.figures import Figures, average, from_norms, noise_floor
from tfmcert.derivatives.audit import Audit, audit
from tfmcert.derivatives.engines import Engine, check_engine, compute_hessians
from tfmcert.derivatives.memory import explaining_exhaustion, require_room
from tfmcert.derivatives.products import Derivatives, LabelFunction, as_labels, finite
from tfmcert.errors import AssumptionError, InputError, unknown
from tfmcert.geometry.certificates import Corrections, norm
from tfmcert.geometry.manifold import Array
from tfmcert.geometry.sketch import MIN_PRODUCTS, Seen, sketch
from tfmcert.geometry.split import AttentionEffect, attention_effect, residual_weights
from tfmcert.progress import Progress, between, part, silent
from tfmcert.verdict import Source, Verdict, combine, judge

Method = Literal["exact", "sketch"]
AUDIT_EFFORT = 0.08
MAX_OFF_CENTRE = 0.05
"""In standard deviations. Beyond it the labels are not a package's standardized ones with some rounding."""


@dataclass(frozen=True, kw_only=True)
class Certification(Figures):
    """A verdict, with the figures behind it averaged over the queries."""

    verdict: Verdict
    reason: str
    method: str
    engine: str | None = None
    """What computed the exact Hessian: `one-pass` or `columns`."""
    products: int | None = None
    """How many Hessian products a sketch spent, over all queries."""
    queries: tuple[Figures, ...] = field(default=(), repr=False)
    attention: AttentionEffect | None = None
    sources: tuple[Source, ...] | None = field(default=None, repr=False)
    hessians: Any = field(default=None, repr=False, compare=False)
    """From the exact method, a float64 array (queries, n, n)."""


def certify(
    g: LabelFunction,
    y: Any,
    method: Method = "exact",
    *,
    engine: Engine = "auto",
    attention: bool = False,
    sources: bool = False,
    memory: int | None = None,
    products: int = 32,
    stop_above: float | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Certification:
    """Decide whether `g` processes the standardized labels `y` jointly.

    The exact method takes `engine` and `memory` as `hessian` does. With `attention` it also measures what
    blocking the attention scores removes, and with `sources` it splits the joint residual by layer.

    A sketch spends `products` Hessian products per query, drawn from `seed`. With `stop_above` a query stops
    once its proven X_sep clears both that value and the floor; at zero, the first such query settles it.
    """
    if method not in get_args(Method):
        raise unknown("method", method, get_args(Method))
    check_engine(engine)
    if method == "sketch" and (attention or sources):
        raise InputError("the attention drop and the split by layer need the exact method")
    if method == "exact" and stop_above is not None:
        raise InputError("only a sketch can stop early")
    if products < MIN_PRODUCTS:
        raise InputError(f"a sketch needs at least {MIN_PRODUCTS} products")
    labels = as_labels(y, g)
    if (offset := float(labels.double().mean().abs() / labels.double().std())) > MAX_OFF_CENTRE:
        raise InputError(f"the labels are not standardized: their mean is {offset:.2g} standard deviations from zero")
    try:
        with explaining_exhaustion():
            require_room(g, labels, memory, dense=method == "exact")
            subject = _Subject(g, labels, audit(g, labels), Corrections(labels))
            progress = between(progress, AUDIT_EFFORT, 1)
            if method == "sketch":
                return _sketch(subject, products, stop_above, np.random.default_rng(seed), progress)
            return _exact(subject, engine, attention, sources, memory, progress)
    except AssumptionError as error:
        return Certification(verdict="undecided", reason=str(error), method=method)


@dataclass(frozen=True)
class _Subject:
    g: LabelFunction
    labels: torch.Tensor
    audit: Audit
    corrections: Corrections

    def floor(self, query: int, noise: float, hessian_norm: float) -> float:
        gradient_norm, spread = norm(self.audit.gradients[query]), float(self.labels.double().std())
        return noise_floor(self.audit.roundoff, float(noise), hessian_norm, gradient_norm, spread)

    def slope(self, query: int) -> float:
        return norm(self.corrections.space.project(self.audit.gradients[query]))


def _exact(
    subject: _Subject, engine: Engine, attention: bool, sources: bool, memory: int | None, progress: Progress
) -> Certification:
    g, labels, corrections = subject.g, subject.labels, subject.corrections
    split = 0.7 if attention else 1.0
    result = compute_hessians(g, labels, engine, memory=memory, by_site=sources, progress=between(progress, 0, split))
    hessians = finite(result.values, "curvature")
    noise = subject.audit.noise(np.einsum("pq,qij,pj->pi", subject.audit.weights, hessians, subject.audit.probes))
    floors = np.array([subject.floor(query, noise[query], norm(H)) for query, H in enumerate(hessians)])
    queries = [
        from_norms(*corrections.norms(hessian), subject.slope(query), float(floors[query]))
        for query, hessian in enumerate(hessians)
    ]
    certification = replace(_conclude(queries, "exact"), engine=result.engine, hessians=hessians)
    if attention:
        blocked = compute_hessians(
            g, labels, engine, block_scores=True, memory=memory, progress=between(progress, split, 1)
        )
        effect = attention_effect(corrections, hessians, finite(blocked.values, "curvature"), floors)
        certification = replace(certification, attention=effect)
    if result.by_site is not None and certification.verdict == "joint":
        weights = residual_weights(corrections, hessians, floors)
        shares = {site: np.vdot(weights, finite(terms, "curvature")) for site, terms in result.by_site.items()}
        found = tuple(Source(site.layer, site.kind, float(share)) for site, share in shares.items())
        certification = replace(certification, sources=found)
    return certification


def _sketch(
    subject: _Subject,
    budget: int,
    stop_above: float | None,
    generator: np.random.Generator,
    progress: Progress,
) -> Certification:
    derivatives = Derivatives(subject.g, subject.labels, fused=True)
    mixes = zip(subject.audit.weights, subject.audit.probes, strict=True)
    repeated = [derivatives.hessian_operator(torch.tensor(weights)) @ probe for weights, probe in mixes]
    noise = subject.audit.noise(finite(torch.stack(repeated), "curvature"))
    queries, spent = [], 0
    for query in range(derivatives.queries):
        stage = part(progress, query, derivatives.queries)
        figures, count = _sketch_query(subject, derivatives, query, noise[query], budget, stop_above, generator, stage)
        queries.append(figures)
        spent += count
        if stop_above == 0 and figures.x_sep_lower > figures.floor:
            break
    return replace(_conclude(queries, "sketch"), products=spent)


def _sketch_query(
    subject: _Subject,
    derivatives: Derivatives,
    query: int,
    noise: float,
    budget: int,
    stop_above: float | None,
    generator: np.random.Generator,
    progress: Progress,
) -> tuple[Figures, int]:
    operator, spent = derivatives.hessian_operator(derivatives.only(query)), 0

    def multiply(columns: Array) -> Array:
        nonlocal spent
        spent += columns.shape[1]
        products = finite(operator.in_parallel(columns), "curvature")
        progress(spent / budget)
        return products

    def floor(seen: Seen) -> float:
        # Scaled up from the directions seen, which lean towards large curvature: an overestimate of |H|.
        return subject.floor(query, noise, norm(seen.products) * np.sqrt(len(seen.products) / spent).item())

    def enough(seen: Seen) -> bool:
        return seen.x_sep_lower > max(floor(seen), stop_above or 0.0)

    result = sketch(subject.corrections, multiply, budget, generator, None if stop_above is None else enough)
    limit, a_t_lower, x_sep_lower = floor(result.seen), result.seen.a_t_lower, result.seen.x_sep_lower
    figures = Figures(floor=limit)
    if estimate := result.estimate:
        # An estimate counts only where the bound has proved that there is something to estimate.
        x_sep = max(estimate.x_sep, x_sep_lower) if x_sep_lower > limit else x_sep_lower
        a_t = max(estimate.a_t, a_t_lower, x_sep) if a_t_lower > limit else a_t_lower
        figures = replace(
            from_norms(max(estimate.tangent_norm, a_t), a_t, x_sep, subject.slope(query), limit),
            a_t_share_error=estimate.a_t_share_error * (a_t > limit),
            x_sep_share_error=estimate.x_sep_share_error * (x_sep > limit),
        )
    return replace(figures, a_t_lower=a_t_lower, x_sep_lower=x_sep_lower), spent


def _conclude(queries: list[Figures], method: Method) -> Certification:
    verdicts = [judge(query.x_sep_lower, query.a_t_lower, query.floor) for query in queries]
    verdict = combine(verdicts)
    where = f"on {verdicts.count(verdict)} of {len(verdicts)} queries" if len(verdicts) > 1 else "on the query"
    reason = {
        "joint": f"X_sep clears its noise floor {where}",
        "nonlinear": f"A_T clears its noise floor {where}, and X_sep never does",
        "none-found": "neither A_T nor X_sep clears its noise floor",
        "undecided": "the certificates are not finite",
    }[verdict]
    means: dict[str, Any] = average(queries)
    return Certification(verdict=verdict, reason=reason, method=method, queries=tuple(queries), **means)
