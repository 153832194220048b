"""What declarations are made of: figures, options and panels. It imports nothing else of the package."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, get_args

if TYPE_CHECKING:
    from matplotlib.figure import Figure as Canvas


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
    """How it is combined over a setting's contexts. A standard `error` and its degrees of `freedom` are pooled."""
    shown: bool = True
    """Whether tables have a row for it. JSON always does."""
    interval: tuple[str, str] | None = None
    """The figures that hold its 95% interval."""
    error: tuple[str, str] | None = None
    """For a share, the figures that hold its standard error and the degrees of freedom of that."""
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
    figure: "Canvas"
    caption: str = ""


def prefixed(prefix: str, measured: Any) -> Values:
    """A dataclass's fields as figures that share a prefix."""
    return {f"{prefix}_{name}": value for name, value in asdict(measured).items()}
