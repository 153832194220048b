"""The package's own options and presets. Most of what can go wrong here moves outputs that only a baseline holds."""

from collections.abc import Iterator
from dataclasses import replace

from tfmcert.contracts import forms, frames, tables
from tfmcert.contracts.contract import Contract, named
from tfmcert.contracts.families.equivariance import LABELS, label_units
from tfmcert.contracts.families.memory import excused, pickled
from tfmcert.contracts.families.queries import alone, reordered
from tfmcert.contracts.families.refits import refit
from tfmcert.contracts.families.state import pandas_output
from tfmcert.contracts.families.tables import repeatable, well_formed
from tfmcert.contracts.families.values import HALF, SINGLE, same, unchanged
from tfmcert.contracts.profile import variants
from tfmcert.contracts.subject import Subject

AWKWARD = (
    tables.all_constant,
    tables.nearly_empty,
    tables.outliers,
    frames.mixed,
    tables.outlying_labels,
    tables.mostly_zero_labels,
)


def contracts(subject: Subject) -> Iterator[Contract]:
    profile, full = subject.profile, subject.full_reader
    rough = (tables.discrete, tables.far_queries, *([tables.missing] if "missing" in profile.accepts else []))
    for name, variant in variants(profile.options).items():
        table = variant.table or rough
        yield Contract(named("options", name), well_formed, table, variant=variant, reader=full)
    for name, variant in variants(profile.presets).items():
        crossed = [
            Contract("plain", well_formed, reader=full),
            *(Contract(table.name, well_formed, (table,), reader=full) for table in AWKWARD),
            Contract("global-seed", repeatable, reader=full, rounding="none"),
            Contract("alone", alone, (*rough, tables.duplicates)),
            Contract("reordered", reordered),
            Contract("refit", refit),
            Contract("pickled", pickled, (), excused(subject)),
            Contract("read-only", unchanged, (), {"change": forms.read_only}),
            replace(same((tables.whole,), forms.features_as("float32"), floor=SINGLE), name="float32"),
            replace(
                same((tables.whole,), forms.features_as("float16"), floor=HALF, promise="half-precision"),
                name="float16",
            ),
            Contract("pandas-output", pandas_output, needs=frozenset({"settings"})),
            Contract("empty-column", unchanged, (), {"change": tables.empty_column}, promise="idle-columns"),
        ]
        if subject.task == "regression":
            shift = LABELS["label-shift/large"]
            crossed += [Contract("label-shift", label_units, (), shift, promise="label-shift", reader=full)]
        for contract in crossed:
            yield replace(contract, name=named("presets", name, contract.name), variant=variant)
