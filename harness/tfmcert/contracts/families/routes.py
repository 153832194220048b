"""The same model by every route: cached or not, in each fit mode, in batches of any size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tfmcert.contracts import forms, tables
from tfmcert.contracts.contract import Contract, Pair, Variant, named
from tfmcert.contracts.families.memory import copied, excused, pickled
from tfmcert.contracts.families.queries import alone, at_edges
from tfmcert.contracts.families.refits import refit, refit_labels
from tfmcert.contracts.profile import variants
from tfmcert.contracts.subject import Subject
from tfmcert.contracts.use import Use

AWKWARD = (tables.discrete, tables.constant_column, tables.duplicates)


def same_model(use: Use, X: Any, y: Any, Q: Any) -> Pair:
    """This route gives the answers of the usual one."""
    expected = use.usual(X, y, Q)
    return use.answer(X, y, Q), expected


def contracts(subject: Subject) -> Iterator[Contract]:
    for name, route in variants(subject.profile.routes).items():
        usual = replace(route.like or Variant(), size=route.size)
        route_is = Contract("", same_model, route.table, {}, route, usual, reader=subject.full_reader)
        yield replace(route_is, name=named("routes", name, "plain"))
        if route.table or route.size or "cache" not in name:
            continue
        # A cache is a second implementation with a state of its own, so the other families apply to it afresh.
        yield replace(route_is, name=named("routes", name, "awkward"), table=AWKWARD)
        for table in (tables.missing, tables.nearly_empty, forms.frame):
            yield replace(route_is, name=named("routes", name, table), table=(table,))
        if subject.task == "regression":
            yield replace(route_is, name=named("routes", name, "constant-labels"), table=(tables.constant_labels,))
        on_route = Contract("", alone, variant=route)
        yield replace(on_route, name=named("routes", name, "alone"), table=(tables.missing_in_queries,))
        yield replace(on_route, name=named("routes", name, "refit"), relation=refit)
        yield replace(on_route, name=named("routes", name, "copied"), relation=copied)
        yield replace(on_route, name=named("routes", name, "refit-labels"), relation=refit_labels)
        yield replace(on_route, name=named("routes", name, "pickled"), relation=pickled, arguments=excused(subject))
        many = replace(on_route, relation=at_edges, arguments={"counts": [1025]}, needs=frozenset({"unusual"}))
        yield replace(many, name=named("routes", name, "many"))
