"""Certificates from whole Hessians, and the splits that need them."""

from typing import Any

import numpy as np
from scipy.linalg import null_space

from tfmcert.certification.figures import from_norms
from tfmcert.certification.findings import Audited, Findings
from tfmcert.certification.floor import Floors, Repeat
from tfmcert.derivatives.engines import Engine, compute_hessians
from tfmcert.derivatives.products import finite
from tfmcert.geometry.certificates import norm
from tfmcert.geometry.seen import Seen
from tfmcert.geometry.split import attention_effect, residual_weights
from tfmcert.progress import Progress, between
from tfmcert.verdict import Source


def by_hessians(
    subject: Audited, engine: Engine, attention: bool, sources: bool, memory: int | None, progress: Progress
) -> tuple[Findings, dict[str, Any]]:
    """Return the findings, and the fields of a certification that only this method fills."""
    audit, corrections = subject.audit, subject.corrections
    mix = audit.check_gradients(len(audit.predictions))
    repeat = Repeat.take(audit, mix, subject.free.miss)
    split = 0.7 if attention else 1.0
    result = compute_hessians(
        audit.g, audit.y, engine, memory=memory, by_site=sources, progress=between(progress, 0, split)
    )
    hessians = finite(result.values, "curvature")
    products = hessians @ audit.directions
    floors, basis = Floors(subject, mix, repeat, products), null_space(corrections.space.normals.T)
    queries, joint = [], None
    for query, hessian in enumerate(hessians):
        tangent, a_t, x_sep = corrections.norms(hessian)
        seen = Seen(corrections.space, basis, hessian @ basis)
        floor = floors.of(query, seen, x_sep, a_t, norm(hessian))
        queries.append(from_norms(tangent, a_t, x_sep, subject.slope(query), floor))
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
    return Findings(queries, products, joint, floors.raised), extras
