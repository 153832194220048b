"""Every declaration: those in this package's files, and those of the `tfmcert.measurements` entry point."""

import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from math import hypot
from statistics import fmean
from types import ModuleType
from typing import Any, TypeVar

from tfmcert.errors import UnavailableError, summary
from tfmcert.measure.declarations import METHODS, Declared, Figure, Measurement, Method, Option, SubjectKind
from tfmcert.measure.record import Result
from tfmcert.verdict import pooled

ENTRY_POINT = "tfmcert.measurements"
BUILT_IN = ("tfmcert.measure.methods", "tfmcert.measure.measurements", "tfmcert.measure.subjects")
AVERAGES: dict[str, Any] = {
    "mean": fmean,
    "error": lambda errors: hypot(*errors) / len(errors),
    "freedom": sum,  # Unless its errors are known too.
    "sum": sum,
    "lowest": min,
    "highest": max,
}

Named = TypeVar("Named", bound=Declared | Figure | Option[Any])


@dataclass(frozen=True)
class Catalogue:
    methods: dict[str, Method]
    measurements: dict[str, Measurement]
    kinds: dict[str, SubjectKind]
    figures: dict[str, Figure]
    options: dict[str, Option[Any]]

    def figure(self, name: str) -> Figure:
        """A stored figure stays readable when its measurement is not installed."""
        return self.figures.get(name) or Figure(name, name)

    def source(self, figure: str) -> Measurement | None:
        return next((m for m in self.measurements.values() if self.figure(figure) in m.figures), None)


@cache
def catalogue() -> Catalogue:
    found = [declared for package in BUILT_IN for declared in _declared_in(import_module(package))]
    found.sort(key=lambda one: METHODS.index(one.name) if one.name in METHODS else len(METHODS))
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT), key=lambda entry: entry.name):
        try:
            found += _declared_in(entry.load())
        except Exception as error:
            raise UnavailableError(f"could not import the measurements {entry.value} ({summary(error)})") from error
    return Catalogue(
        _by_name(one for one in found if isinstance(one, Method)),
        _by_name(one for one in found if isinstance(one, Measurement)),
        _by_name(one for one in found if isinstance(one, SubjectKind)),
        _by_name(figure for one in found for figure in one.figures),
        _by_name(option for one in found for option in one.options),
    )


def _declared_in(source: Declared | ModuleType) -> Iterator[Declared]:
    """A declaration itself, those that a module holds, or those of all a package's modules."""
    if isinstance(source, Declared):
        yield source
        return
    yield from (value for value in vars(source).values() if isinstance(value, Declared))
    for module in pkgutil.iter_modules(getattr(source, "__path__", [])):
        yield from _declared_in(import_module(f"{source.__name__}.{module.name}"))


def _by_name(items: Iterable[Named]) -> dict[str, Named]:
    named: dict[str, Named] = {}
    for item in items:
        if named.setdefault(item.name, item) != item:
            raise UnavailableError(f"{item.name!r} is declared twice as a {type(item).__name__}; rename one")
    return named


def averaged(results: list[Result]) -> dict[str, float | None]:
    """Each figure over a setting's contexts, as it is declared; None if any context lacks it."""
    known, means = catalogue(), dict[str, float | None]()
    for name in dict.fromkeys(name for result in results for name in result.figures):
        values = [result.figures.get(name) for result in results]
        means[name] = None if None in values else AVERAGES[known.figure(name).averaged](values)
    for figure in known.figures.values():
        if figure.error and all(map(means.get, figure.error)):
            errors, freedoms = ([result.figures[name] or 0.0 for result in results] for name in figure.error)
            means.update(zip(figure.error, pooled(errors, freedoms), strict=True))
        if figure.quotient and set(figure.quotient) <= means.keys():
            top, bottom = (means[name] for name in figure.quotient)
            means[figure.name] = top / bottom if top is not None and bottom else None
    return means
