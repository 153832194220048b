"""An opt-in search for failures that need several awkward things at once. Hypothesis draws tables and shrinks them."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from tfmcert.contracts import forms, tables
from tfmcert.contracts.contract import Contract, Outcome, Step, Variant, named
from tfmcert.contracts.families import memory, queries, routes, values
from tfmcert.contracts.families.tables import repeatable, well_formed
from tfmcert.contracts.profile import variants
from tfmcert.contracts.suite import Report, Suite
from tfmcert.errors import InputError

STEPS = (
    tables.discrete,
    tables.duplicates,
    tables.constant_column,
    tables.constant_in_context,
    tables.far_queries,
    tables.outliers,
    tables.negative,
    tables.outlying_labels,
    tables.rare_class,
    tables.missing,
    tables.missing_in_queries,
    tables.empty_column,
    tables.nearly_empty,
)
"""In the order in which they are applied."""
FORMS = (values.OBJECTS, forms.fortran_order, forms.read_only, forms.lists, forms.frame, forms.shuffled_index)


def searched(suite: Suite, report: Report, examples: int) -> Report:
    """The report with one more outcome: the failure on the smallest of `examples` drawn tables, if there is any."""
    if examples < 0:
        raise InputError(f"the number of tables to search cannot be {examples}")
    if examples == 0:
        return report
    from hypothesis import HealthCheck, Phase, find, settings
    from hypothesis.errors import NoSuchExample

    outcome = Outcome("search", "holds", detail=f"no failure among at most {examples} drawn tables")
    limits = settings(
        max_examples=examples,
        database=None,
        derandomize=True,
        phases=(Phase.generate, Phase.shrink),
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )

    def first_broken(cases: list[Contract]) -> Contract | None:
        return next((case for case in cases if suite.judge(case).status == "broken"), None)

    with suppress(NoSuchExample):
        smallest = find(_cases(suite), lambda cases: first_broken(cases) is not None, settings=limits)
        outcome = suite.outcome(first_broken(smallest) or smallest[0])
    return replace(report, contracts=(*report.contracts, outcome))


def _cases(suite: Suite) -> Any:
    """A strategy that draws one table, and gives the contract of each relation on it."""
    from hypothesis import strategies

    def holds(name: str) -> bool:
        """What already fails, or is refused, would only be found again."""
        return name not in suite.contracts or suite.outcome(suite.contracts[name]).status == "holds"

    subject = suite.judge.subject
    usable = [
        step
        for step in STEPS
        if step.task in (None, subject.task) and holds(named("tables", step)) and holds(named("queries/alone", step))
    ]
    relations = [
        Contract("well-formed", well_formed, reader=subject.full_reader),
        Contract("alone", queries.alone),
        Contract("reordered", queries.reordered),
        Contract("global-seed", repeatable, rounding="none"),
        Contract("untouched", memory.untouched),
        Contract("copied", memory.copied),
        *(values.same((), form) for form in FORMS if holds(named("values", form))),
        *(
            Contract(name, routes.same_model, variant=route, usual=route.like or Variant())
            for name, route in variants(subject.profile.routes).items()
            if holds(named("routes", name, "plain"))
        ),
    ]

    def case(relation: Contract, chosen: list[Step], rows: int, columns: int, seed: int) -> Contract:
        table = tuple(step for step in usable if step in chosen)
        name = named("search", relation.name.removeprefix("values/"), *table, f"{rows}x{columns}-{seed}")
        variant = replace(relation.variant, size=dict(rows=rows, columns=columns, seed=seed))
        return replace(relation, name=name, table=table, variant=variant, needs=relation.needs | {"unusual"})

    steps = strategies.lists(strategies.sampled_from(usable), max_size=4) if usable else strategies.just([])
    sizes = (
        strategies.sampled_from((12, 13, 20, 33, 64, 65, 101, 129, 257)),
        strategies.sampled_from((2, 3, 5, 8, 17, 33)),
        strategies.integers(0, 9),
    )
    return strategies.tuples(steps, *sizes).map(lambda table: [case(relation, *table) for relation in relations])
