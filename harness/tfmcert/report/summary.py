"""One setting's records, summed up over its contexts."""

from dataclasses import dataclass
from functools import cached_property

from tfmcert.measure.catalogue import averaged, catalogue
from tfmcert.measure.record import Record, Result
from tfmcert.report.text import figure
from tfmcert.verdict import FORMAT_1_FREEDOM, Source, Verdict, combine, share_interval


@dataclass
class Summary:
    records: list[Record]

    @cached_property
    def results(self) -> list[Result]:
        return [record.result for record in self.records if record.result]

    @property
    def verdict(self) -> Verdict | None:
        """None if none was asked for."""
        verdicts = [record.result.verdict if record.result else "undecided" for record in self.records]
        return None if None in verdicts else combine(filter(None, verdicts))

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
        return averaged(self.results)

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

    def restates(self, name: str) -> bool:
        bounded = catalogue().figure(name).bound_on
        return bounded is not None and self.figures.get(name) == self.figures.get(bounded)

    def shown(self, name: str) -> str:
        """A figure, with its 95% interval if it is an estimate."""
        declared, value = catalogue().figure(name), self.figures.get(name)
        low, high = map(self.figures.get, declared.interval or ("", ""))
        if declared.error and value is not None and (error := self.figures.get(declared.error[0])):
            low, high = share_interval(value, error, self.figures.get(declared.error[1]) or FORMAT_1_FREEDOM)
        return figure(value) + ("" if low is None else f" ({figure(low)} to {figure(high)})")


def comparison(summaries: list[Summary]) -> list[list[str]]:
    """Rows of a label and one value per summary."""
    present = dict.fromkeys(name for summary in summaries for name in summary.figures)
    names = [name for name in catalogue().figures | present if name in present and catalogue().figure(name).shown]
    # A bound that equals its figure, as the exact method's do, says nothing more.
    names = [name for name in names if not all(summary.restates(name) for summary in summaries)]
    rows = [[catalogue().figure(name).label, *(summary.shown(name) for summary in summaries)] for name in names]
    verdicts = [summary.verdict for summary in summaries]
    return [["verdict", *(verdict or "-" for verdict in verdicts)], *rows] if any(verdicts) else rows
