"""A setting's records against the baseline's."""

from collections.abc import Iterator
from math import nan

import numpy as np

from tfmcert.runs.checks import Check, bound
from tfmcert.runs.records import Inputs, Record, Result, mean_figures
from tfmcert.runs.settings import Drift

SAME_CONTEXT = ("rows", "queries", "seed")


def check_drift(drift: Drift, baseline: list[Record], current: list[Record]) -> Iterator[Check]:
    """The records are in order of context, and all are decided."""
    if len(baseline) != len(current):
        yield Check("baseline", False, f"the baseline has {len(baseline)} contexts and this run has {len(current)}")
        return
    for old, new in zip(baseline, current, strict=True):
        if cause := _incomparable(_inputs(old), _inputs(new)):
            yield Check("baseline", False, f"context {new.context} cannot be compared with the baseline's: {cause}")
            return
    before, after = [_result(record) for record in baseline], [_result(record) for record in current]
    moves = [(old.verdict, new.verdict) for old, new in zip(before, after, strict=True) if old.verdict != new.verdict]
    moved = f"moved from {moves[0][0]} to {moves[0][1]} in {len(moves)} of {len(after)} contexts" if moves else "held"
    yield Check("verdict drift", not moves, f"the verdict {moved}")
    yield from (_summary_drift(drift, before, after) if drift.summary_only else _operator_drift(drift, before, after))


def _inputs(record: Record) -> Inputs:
    assert record.inputs is not None
    return record.inputs


def _result(record: Record) -> Result:
    assert record.result is not None
    return record.result


def _incomparable(old: Inputs, new: Inputs) -> str | None:
    if (old.options.get("method") == "black-box") != (new.options.get("method") == "black-box"):
        return "only one of them is black-box"
    for name in SAME_CONTEXT:
        if old.options.get(name) != new.options.get(name):
            return f"{name} changed from {old.options.get(name)} to {new.options.get(name)}"
    return None if old.context_digest == new.context_digest else "the data changed"


def _operator_drift(drift: Drift, before: list[Result], after: list[Result]) -> Iterator[Check]:
    """The worst query of the worst context."""
    pairs = list(zip(before, after, strict=True))
    for name, unit in (
        ("predictions", " label deviations"),
        ("sensitivities", " (relative)"),
        ("curvature", " (relative)"),
    ):
        distance = float(np.max([_distance(name, old, new) for old, new in pairs]))
        yield bound(f"the drift in {name}", distance, "at most", getattr(drift, name), unit)


def _distance(name: str, old: Result, new: Result) -> float:
    if old.fingerprint is None or new.fingerprint is None:
        return nan
    try:
        first, second = (np.array(getattr(result.fingerprint, name), dtype=float) for result in (old, new))
    except ValueError:  # rows of unequal length
        return nan
    if first.shape != second.shape or not first.size:
        return nan
    change = np.linalg.norm(second - first, axis=1)
    if name == "predictions":
        return float(change.max())
    # A map with no curvature has only rounding in its place, which differs entirely from run to run.
    allowance = (old.figures.get("floor") or 0.0) if name == "curvature" and old.verdict == "none-found" else 0.0
    size = np.maximum(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    if old.engine == "black-box":  # a contrast can be near zero by chance, so the queries share one scale
        change, size = np.linalg.norm(change), np.linalg.norm(size)
        if name == "curvature" and old.verdict != "joint":
            allowance = (old.figures.get("floor") or 0.0) * np.sqrt(first.size)
    return float((np.maximum(change - allowance, 0.0) / np.where(size == 0, 1.0, size)).max())


def _summary_drift(drift: Drift, before: list[Result], after: list[Result]) -> Iterator[Check]:
    old, new = mean_figures(before), mean_figures(after)
    for name, figure in (
        ("A_T share", "a_t_share"),
        ("X_sep share", "x_sep_share"),
        ("joint effect", "effect"),
    ):
        if figure in old or figure in new:
            first, second = old.get(figure), new.get(figure)
            change = None if first is None or second is None else abs(second - first)
            yield bound(f"the change in {name}", change, "at most", drift.share, _from_to(first, second))
    if "nmse" in old or "nmse" in new:
        first, second = old.get("nmse"), new.get("nmse")
        rise = second / first - 1 if first and second is not None else None
        yield bound("the relative rise in NMSE", rise, "at most", drift.nmse, _from_to(first, second))


def _from_to(first: float | None, second: float | None) -> str:
    return "" if first is None or second is None else f" (from {first:.3g} to {second:.3g})"


def differences(baseline: list[Record], current: list[Record]) -> list[str]:
    """What differs between the two runs, whether or not any result moved."""
    found = []
    for old, new in zip(baseline, current, strict=False):
        if old.inputs is None or new.inputs is None:
            continue
        first, second = _describe(old.inputs), _describe(new.inputs)
        changed = (name for name in first | second if first.get(name) != second.get(name))
        found += [f"{name}: {first.get(name, 'none')} -> {second.get(name, 'none')}" for name in changed]
    return list(dict.fromkeys(found))


def _describe(inputs: Inputs) -> dict[str, str]:
    weights = inputs.weights
    marks = [
        f"{label} {value[:10]}"
        for label, value in (("sha256", weights.sha256), ("revision", weights.revision))
        if value
    ]
    return {
        "weights": ", ".join([weights.description, *marks]),
        **{f"package {name}": version for name, version in inputs.packages.items()},
        "data": inputs.context_digest[:10],
        "platform": inputs.platform,
        **{name: str(inputs.options[name]) for name in ("method", "engine", "device") if name in inputs.options},
    }
