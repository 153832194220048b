"""The joint residual, split by the layer and the kind of operation in which it arises."""

from dataclasses import asdict

from tfmcert.measure.case import Case
from tfmcert.measure.declarations import Measurement, Values


def _split(case: Case) -> Values:
    sources = case.certification.sources
    return {"sources": None if sources is None else [asdict(source) for source in sources]}


SOURCES = Measurement(
    name="sources",
    meaning="The joint residual by layer and kind of operation, in the record's details and the report.",
    methods=("exact",),
    conflict=lambda setting: "sources needs the one-pass engine" if setting.engine == "columns" else None,
    run=_split,
)
