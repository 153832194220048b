"""How figures, options, measurements and kinds of subject are declared. Everything else reads these declarations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, get_args

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Drawing

    from tfmcert.measure.case import Case
    from tfmcert.measure.checks import Check
    from tfmcert.measure.record import Result
    from tfmcert.measure.setting import Setting
    from tfmcert.measure.subjects.protocol import Subject


# MERGED
# What a measurement or an experiment can put on a page.


@dataclass(frozen=True)
class Sheet:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1
    """How many of the first columns hold text."""
    caption: str = ""


@dataclass(frozen=True)
class Plot:
    title: str
    figure: "Drawing"
    caption: str = ""


T = TypeVar("T")
MethodName = Literal["exact", "sketch", "black-box", "none"]
Task = Literal["regression", "classification"]
Values = Mapping[str, Any]
"""Numbers, each a declared figure; lists, tables and text, which become a record's details; None if not measured."""

METHODS: tuple[MethodName, ...] = get_args(MethodName)
TASKS: tuple[Task, ...] = get_args(Task)
DERIVATIVES: tuple[MethodName, ...] = ("exact", "sketch")


@dataclass(frozen=True)
class Figure:
    """One number of a record, which thresholds can bound and reports can show."""

    name: str
    label: str
    unit: str = ""
    averaged: Literal["mean", "error", "freedom", "sum", "lowest", "highest"] = "mean"
    """Over a setting's contexts. A standard `error` and its degrees of `freedom` are pooled."""
    shown: bool = True
    """Whether tables have a row for it. JSON always does."""
    interval: tuple[str, str] | None = None
    """The figures that hold its 95% interval."""
    error: tuple[str, str] | None = None
    """Or, for a share, the figures that hold its standard error and the degrees of freedom of that."""
    bound_on: str | None = None
    """The figure that it is a proven bound on."""
    quotient: tuple[str, str] | None = None
    """If it is not measured itself, the two figures whose averages it divides."""


@dataclass(frozen=True)
class Option(Generic[T]):
    """A grid key that belongs to a measurement or a kind of subject. Read it with `setting[OPTION]`."""

    name: str
    annotation: Any
    """Its type, with any limits, as pydantic takes it. Values must be plain JSON."""
    default: T
    meaning: str
    path: Literal["weights", "file"] | None = None
    """Whether it names further weights, or a file. Both are relative to the grid, and recorded by their content."""


@dataclass(frozen=True, kw_only=True)
class Declared:
    name: str
    meaning: str
    figures: tuple[Figure, ...] = ()
    options: tuple[Option[Any], ...] = ()
    tasks: tuple[Task, ...] = ("regression",)


@dataclass(frozen=True, kw_only=True)
class Method(Declared):
    """A way to reach a verdict."""

    run: Callable[["Case"], "Result"]


@dataclass(frozen=True, kw_only=True)
class Measurement(Declared):
    """Something to measure beside the verdict. A grid lists it under `measurements`, or bounds one of its figures."""

    run: Callable[["Case"], Values]
    methods: tuple[MethodName, ...] = METHODS
    """Those that it can accompany."""
    automatic: tuple[MethodName, ...] = ()
    """With these methods it is taken without being asked for."""
    readings: tuple[str, ...] = ()
    """Those of its values that baselines keep, in `Result.readings`."""
    judge: Callable[["Result", "Setting"], Iterable["Check"]] | None = None
    """Checks of one context's result on its own."""
    compare: Callable[["Result", "Result", "Setting"], Iterable["Check"]] | None = None
    """Checks of the baseline's result against the run's, in that order. Both hold the `readings`."""
    panels: Callable[[list["Result"]], Iterable["Sheet | Plot"]] | None = None
    """What the report shows of a setting's results, beside the figures."""
    conflict: Callable[["Setting"], str | None] = lambda setting: None
    """Why a setting's other options rule it out, if they do."""


@dataclass(frozen=True, kw_only=True)
class SubjectKind(Declared):
    """What a setting's `model` can name."""

    claims: Callable[["Setting"], bool]
    """It decides from the setting's text, since reading a grid imports nothing that the grid names."""
    load: Callable[["Setting"], "Subject"]
    methods: tuple[MethodName, ...] = METHODS
    names: tuple[str, ...] = ()
    """Model names that it brings of its own."""
    ignores: tuple[str, ...] = ()
    """Options that mean nothing to it."""


def prefixed(prefix: str, measured: Any) -> Values:
    """A dataclass's fields as figures that share a prefix."""
    return {f"{prefix}_{name}": value for name, value in asdict(measured).items()}
