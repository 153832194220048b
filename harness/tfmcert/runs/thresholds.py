"""A setting's results against the thresholds that its grid states."""

from collections.abc import Iterator

from tfmcert.runs.checks import Check, bound
from tfmcert.runs.records import Result, mean_figures
from tfmcert.runs.settings import Thresholds

ACCEPTED = {"joint": ("joint",), "nonlinear": ("joint", "nonlinear")}


def check_thresholds(thresholds: Thresholds, results: list[Result]) -> Iterator[Check]:
    if thresholds.verdict:
        short = [r for r in results if r.verdict not in ACCEPTED[thresholds.verdict]]
        found = f"{' or '.join(dict.fromkeys(r.verdict for r in results))} in every context"
        if short:
            found = f"{short[0].verdict} in {len(short)} of {len(results)} contexts ({short[0].reason})"
        yield Check("verdict", not short, f"the verdict is {found}; it must be {thresholds.verdict}")

    means = mean_figures(results)
    for name, figure, minimum in (
        ("A_T share", "a_t_share", thresholds.min_a_t_share),
        ("X_sep share", "x_sep_share", thresholds.min_x_sep_share),
        ("proven X_sep", "x_sep_lower", thresholds.min_x_sep_lower),
        ("attention drop", "attention_x_sep_drop", thresholds.min_attention_drop),
        ("joint effect", "effect", thresholds.min_effect),
    ):
        if minimum is not None:
            yield bound(name, means.get(figure), "at least", minimum)

    nmse, ridge = means.get("nmse"), means.get("ridge_nmse")
    if thresholds.max_nmse is not None:
        yield bound("NMSE", nmse, "at most", thresholds.max_nmse)
    if thresholds.max_nmse_over_ridge is not None:
        relative = nmse / ridge if nmse is not None and ridge else None
        yield bound("NMSE over ridge's", relative, "at most", thresholds.max_nmse_over_ridge)
    yield from (bound(name, means.get(name), "at least", limit) for name, limit in thresholds.at_least.items())
    yield from (bound(name, means.get(name), "at most", limit) for name, limit in thresholds.at_most.items())
    if thresholds.validation:
        yield bound("the fraction of contexts that validate", means.get("validation_passed"), "at least", 1.0)
