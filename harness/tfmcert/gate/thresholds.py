"""A setting's results against the thresholds that its grid states."""

from collections.abc import Iterator
from dataclasses import replace

from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.checks import Check, bound
from tfmcert.measure.options import Thresholds
from tfmcert.measure.record import Result

ACCEPTED = {"joint": ("joint",), "nonlinear": ("joint", "nonlinear")}


def check_thresholds(thresholds: Thresholds, results: list[Result]) -> Iterator[Check]:
    if thresholds.verdict:
        short = [r for r in results if r.verdict not in ACCEPTED[thresholds.verdict]]
        found = f"{' or '.join(dict.fromkeys(str(r.verdict) for r in results))} in every context"
        if short:
            found = f"{short[0].verdict} in {len(short)} of {len(results)} contexts ({short[0].reason})"
        message = f"the verdict is {found}; it must be {thresholds.verdict}"
        yield Check("thresholds.verdict", "verdict", not short, message)
    means = averaged(results)
    for key, bounds, limit in thresholds.limits():
        label, source = catalogue().figure(bounds.figure).label, catalogue().source(bounds.figure)
        check = bound(f"thresholds.{key}", label, means.get(bounds.figure), bounds.side, limit)
        yield replace(check, name=RELEASED_NAMES.get(key, bounds.figure), measurement=source.name if source else None)


RELEASED_NAMES = {
    "min_a_t_share": "A_T share",
    "min_x_sep_share": "X_sep share",
    "min_x_sep_lower": "proven X_sep",
    "min_attention_drop": "attention drop",
    "min_effect": "joint effect",
    "max_nmse": "NMSE",
    "max_nmse_over_ridge": "NMSE over ridge's",
    "validation": "the fraction of contexts that validate",
}
"""A check's `name` in the gate's JSON, on which programs matched before checks had keys."""
