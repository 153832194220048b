"""A setting's verdicts and operators against the baseline's."""

from collections.abc import Iterator
from math import nan

import numpy as np

from tfmcert.geometry.manifold import Array
from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.checks import Check, bound, with_evidence
from tfmcert.measure.options import Drift
from tfmcert.measure.record import Inputs, Result

SAME_CONTEXT = ("rows", "queries", "held_out", "seed", "task")
OPERATORS = ("predictions", "sensitivities", "curvature")
SIZES, ERRORS = ("a_t_share", "x_sep_share", "effect"), {"nmse": "NMSE", "log_loss": "log loss"}


def incomparable(old: Inputs, new: Inputs) -> str | None:
    """Why drift between two records would mean nothing, if it would."""
    methods = old.options.get("method"), new.options.get("method")
    for method, kind in (("black-box", "is black-box"), ("none", "has a verdict")):
        if methods.count(method) == 1:
            return f"only one of them {kind}"
    for name in SAME_CONTEXT:
        if old.options.get(name, new.options.get(name)) != new.options.get(name):
            return f"{name} changed from {old.options.get(name)} to {new.options.get(name)}"
    return None if old.context_digest == new.context_digest else "the data changed"


def check_drift(drift: Drift, before: list[Result], after: list[Result], *, classes: bool = False) -> Iterator[Check]:
    """The results are in order of context, comparable, and decided."""
    if after[0].verdict:
        moves = [(a.verdict, b.verdict) for a, b in zip(before, after, strict=True) if a.verdict != b.verdict]
        moved = (
            f"moved from {moves[0][0]} to {moves[0][1]} in {len(moves)} of {len(after)} contexts" if moves else "held"
        )
        yield Check("drift.verdict", "verdict drift", not moves, f"the verdict {moved}")
    if drift.summary_only or not after[0].verdict:
        yield from _summary_drift(drift, before, after)
    else:
        for name in OPERATORS:
            unit = " (relative)" if name != "predictions" else " in probability" if classes else " standard deviations"
            worst = float(np.max([_distance(name, old, new) for old, new in zip(before, after, strict=True)]))
            check = bound(f"drift.{name}", f"the drift in {name}", worst, "at most", getattr(drift, name), unit)
            numbers = _predictions([*before, *after]) if name == "predictions" else [worst]
            yield with_evidence(check, numbers)


def _predictions(results: list[Result]) -> list[float]:
    return [x or 0.0 for result in results if result.fingerprint for row in result.fingerprint.predictions for x in row]


def _distance(name: str, old: Result, new: Result) -> float:
    """That of the worst query."""
    if old.fingerprint is None or new.fingerprint is None:
        return nan
    try:
        first, second = (np.array(getattr(result.fingerprint, name), dtype=float) for result in (old, new))
    except ValueError:  # The rows are of unequal length.
        return nan
    if first.shape != second.shape or not first.size:
        return nan
    change = np.linalg.norm(second - first, axis=1)
    if name == "predictions":
        return float(change.max())
    size = np.maximum(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    # Where a query has no curvature, or no sensitivity, rounding stands in its place and differs entirely between runs.
    if old.engine == "black-box":  # A contrast can be near zero by chance, so the queries share one scale.
        change, size = np.linalg.norm(change), np.linalg.norm(size)
        floor = (old.figures.get("floor") or 0.0) * np.sqrt(first.size)
        is_rounding = name == "curvature" and old.verdict != "joint" and change <= floor
    else:
        floors = _floors(old, new, len(change))
        is_rounding = (change if name == "curvature" else size) <= floors
    return float(np.where(is_rounding, 0.0, change / np.where(size == 0, 1.0, size)).max())


def _floors(old: Result, new: Result, queries: int) -> Array:
    """The baseline's, so that a noisy candidate cannot excuse itself."""
    mean = old.figures.get("floor") or 0.0
    if len(own := old.readings.get("floors", ())) == queries:
        return np.array(own, dtype=float)
    # Format 1 kept only their mean, and none can exceed their sum.
    borrowed = new.readings.get("floors", ())
    return np.minimum(borrowed, queries * mean) if len(borrowed) == queries else np.full(queries, mean)


def _summary_drift(drift: Drift, before: list[Result], after: list[Result]) -> Iterator[Check]:
    old, new = averaged(before), averaged(after)
    for figure in (figure for figure in (*SIZES, *ERRORS) if figure in old or (figure in new and figure != "log_loss")):
        first, second = old.get(figure), new.get(figure)
        moved = "" if first is None or second is None else f" (from {first:.3g} to {second:.3g})"
        if figure in SIZES:
            change = None if first is None or second is None else abs(second - first)
            name = f"the change in {catalogue().figure(figure).label}"
            check = bound(f"drift.{figure}", name, change, "at most", drift.share, moved)
        else:
            rise = second / first - 1 if first and second is not None else 0.0 if first == second == 0 else None
            name = f"the relative rise in {ERRORS[figure]}"
            check = bound(f"drift.{figure}", name, rise, "at most", drift.nmse, moved)
        yield with_evidence(check, [first or 0.0, second or 0.0], 1e-3)
