"""Past each size at which the code path changes lies other code, so the main contracts apply to it afresh."""

from collections.abc import Iterator
from dataclasses import replace

from tfmcert.contracts import forms, tables
from tfmcert.contracts.contract import Contract, Variant, named
from tfmcert.contracts.families.queries import alone
from tfmcert.contracts.families.tables import repeatable, well_formed
from tfmcert.contracts.families.values import unchanged
from tfmcert.contracts.profile import variants
from tfmcert.contracts.subject import Subject

LARGE = {
    "wide": Variant(size=dict(rows=24, columns=130)),
    "long": Variant(size=dict(rows=1100)),
    "many-classes": Variant(size=dict(rows=80, classes=12)),
}
"""For an estimator that does not say where its code path changes."""


def sizes(subject: Subject) -> dict[str, Variant]:
    declared = variants(subject.profile.sizes) or LARGE
    return {name: v for name, v in declared.items() if "classes" not in v.size or subject.task == "classification"}


def contracts(subject: Subject) -> Iterator[Contract]:
    for name, variant in sizes(subject).items():
        sized = Contract("", well_formed, variant.table, variant=variant, needs=frozenset({"unusual"}))
        yield replace(sized, name=named("tables", name))
        yield replace(sized, name=named("memory/global-seed", name), relation=repeatable, rounding="none")
        yield replace(sized, name=named("sizes", name, "alone"), relation=alone, arguments={"rows": [0]})
        if not variant.table:
            yield replace(sized, name=named("sizes", name, "missing"), table=(tables.missing,))
        shuffled = {"change": forms.shuffled_index}
        yield replace(sized, name=named("sizes", name, "shuffled-index"), relation=unchanged, arguments=shuffled)
