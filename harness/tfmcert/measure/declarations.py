"""How methods, measurements and kinds of subject are declared, with all else that a declaration needs.

A declaration's functions see a setting as its `Choices`, since a `Setting` is itself checked against the declarations.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfmcert.measure.checks import Check
from tfmcert.measure.options import Choices
from tfmcert.measure.record import Result
from tfmcert.measure.vocabulary import (
    DERIVATIVES,
    METHODS,
    TASKS,
    Declared,
    Figure,
    MethodName,
    Option,
    Plot,
    Sheet,
    Task,
    Values,
    prefixed,
)

if TYPE_CHECKING:  # They bring torch, which `--help` should not wait for.
    from tfmcert.measure.case import Case, Subject

__all__ = [
    "DERIVATIVES",
    "METHODS",
    "TASKS",
    "Declared",
    "Figure",
    "Measurement",
    "Method",
    "MethodName",
    "Option",
    "Plot",
    "Sheet",
    "SubjectKind",
    "Task",
    "Values",
    "prefixed",
]


@dataclass(frozen=True, kw_only=True)
class Method(Declared):
    """A way to reach a verdict."""

    run: Callable[["Case"], Result]


@dataclass(frozen=True, kw_only=True)
class Measurement(Declared):
    """Something to measure beside the verdict. A grid lists it under `measurements`, or bounds one of its figures."""

    run: Callable[["Case"], Values]
    methods: tuple[MethodName, ...] = METHODS
    """The methods that it can accompany."""
    automatic: tuple[MethodName, ...] = ()
    """With these methods it is taken without being asked for."""
    readings: tuple[str, ...] = ()
    """Those of its values that baselines keep, in `Result.readings`."""
    judge: Callable[[Result, Choices], Iterable[Check]] | None = None
    """Checks of one context's result on its own."""
    compare: Callable[[Result, Result, Choices], Iterable[Check]] | None = None
    """Checks of the baseline's result against the run's, in that order. Both hold the `readings`."""
    panels: Callable[[list[Result]], Iterable[Sheet | Plot]] | None = None
    """What the report shows of a setting's results, beside the figures."""
    conflict: Callable[[Choices], str | None] = lambda setting: None
    """Why a setting's other options rule it out, if they do."""


@dataclass(frozen=True, kw_only=True)
class SubjectKind(Declared):
    """What a setting's `model` can name."""

    claims: Callable[[Choices], bool]
    """It decides from the setting's text, since reading a grid imports nothing that the grid names."""
    load: Callable[[Choices], "Subject"]
    methods: tuple[MethodName, ...] = METHODS
    names: tuple[str, ...] = ()
    """Model names that it brings of its own."""
    ignores: tuple[str, ...] = ()
    """Options that mean nothing to it."""
