"""One setting's records, summed up over its contexts."""

from dataclasses import dataclass
from functools import cached_property

from tfmcert.report.text import figure
from tfmcert.runs.records import Record, Result, mean_figures
from tfmcert.verdict import Source, Verdict, combine, share_interval

LABELS = {
    "x_sep_share": "X_sep share",
    "a_t_share": "A_T share",
    "effect": "joint effect",
    "nonlinear_effect": "nonlinear effect",
    "x_sep": "X_sep",
    "x_sep_lower": "X_sep, proven at least",
    "a_t": "A_T",
    "a_t_lower": "A_T, proven at least",
    "floor": "noise floor",
    "x_sep_over_gradient": "X_sep / |tangent gradient|",
    "a_t_over_gradient": "A_T / |tangent gradient|",
    "attention_x_sep_drop": "attention drop, X_sep",
    "attention_a_t_drop": "attention drop, A_T",
    "attention_through_scores": "curvature through the scores",
    "attention_past_scores": "curvature past the scores",
    "attention_cosine": "cosine of those two",
    "delta_perm": "Δperm, naive",
    "delta_perm_perp": "Δperm⊥",
    "ls": "LS",
    "bumps_response": "bump response",
    "bumps_floor": "bump floor",
    "bumps_coupled_response": "bump response, coupled control",
    "bumps_complete_over_single": "bump response, ensemble / member",
    "validation_max_error": "validation error, worst",
    "products": "Hessian products per context",
    "fits": "fits per context",
    "nmse": "held-out NMSE",
    "ridge_nmse": "held-out NMSE of ridge",
}


@dataclass
class Summary:
    records: list[Record]

    @cached_property
    def results(self) -> list[Result]:
        return [record.result for record in self.records if record.result]

    @property
    def verdict(self) -> Verdict:
        return combine(record.result.verdict if record.result else "undecided" for record in self.records)

    @property
    def reason(self) -> str:
        errors = (record.error for record in self.records if record.error)
        return next((r.reason for r in self.results if r.verdict == self.verdict), None) or next(errors, "not run")

    @property
    def engine(self) -> str | None:
        return " and ".join(dict.fromkeys(result.engine for result in self.results if result.engine)) or None

    @property
    def weights(self) -> str:
        return next((record.inputs.weights.description for record in self.records if record.inputs), "not loaded")

    @cached_property
    def figures(self) -> dict[str, float | None]:
        return mean_figures(self.results)

    @cached_property
    def sources(self) -> list[Source]:
        """In the order of the network, averaged over the contexts that have a joint residual."""
        splits = [split for result in self.results if (split := result.details.get("sources"))]
        totals: dict[tuple[str, str], float] = {}
        for source in (source for split in splits for source in split):
            site = source["layer"], source["kind"]
            totals[site] = totals.get(site, 0.0) + source["share"] / len(splits)
        return [Source(*site, share) for site, share in totals.items()]

    @property
    def sources_by_kind(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for source in self.sources:
            totals[source.kind] = totals.get(source.kind, 0.0) + source.share
        return dict(sorted(totals.items(), key=lambda item: -abs(item[1])))

    def shown(self, name: str) -> str:
        """A figure, with its 95% interval if it is an estimate."""
        value, error = self.figures.get(name), self.figures.get(f"{name}_error")
        interval = share_interval(value, error) if value is not None and error else None
        low, high = interval or (self.figures.get(f"{name}_low"), self.figures.get(f"{name}_high"))
        return figure(value) + ("" if low is None else f" ({figure(low)} to {figure(high)})")


def comparison(summaries: list[Summary]) -> list[list[str]]:
    """Rows of a label and one value per summary."""
    is_sketch = any(summary.engine == "sketch" for summary in summaries)
    names = [
        name
        for name in LABELS
        if any(name in summary.figures for summary in summaries) and (is_sketch or not name.endswith("_lower"))
    ]
    rows = [[LABELS[name], *(summary.shown(name) for summary in summaries)] for name in names]
    return [["verdict", *(summary.verdict for summary in summaries)], *rows]
