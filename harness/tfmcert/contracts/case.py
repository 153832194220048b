"""What a contract is made of, and what comes of checking one.

A case is a set of choices: traits of the table, its form, the estimator's options, and relations. Whatever it leaves
open is plain. Each choice is declared once, and says what it cannot meet; the plan crosses it with all the others.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

from tfmcert.estimator import Task

Status = Literal["holds", "refused", "broken", "known", "skipped", "undecided"]
Table = tuple[Any, Any, Any]
"""A context's features X and labels y, and the queries Q. Features are an array, unless a column is not of floats."""
Pair = tuple[Any, Any]
"""What was found, and what it must equal."""
Case = frozenset[str]
"""The keys of its choices."""
Stage = Literal["trait", "option", "route", "form", "edit", "start", "before", "after", "ask", "inspect", "own"]
"""When a choice acts. Traits and options decide the expected answers, and no later stage may change those."""

FLOOR = 1e-4
"""No smaller gap counts, in the labels' standard deviations or in probability. A float32 network rounds near 1e-6."""
PLAIN = "tables/plain"
"""The case with no choice: one fit and one prediction. Where it crashes, no other is tried."""
PAIRS, SEARCH = "pairs", "search"
"""The families of the plan's rows and of drawn cases."""
RELATIONS: tuple[Stage, ...] = ("edit", "start", "before", "after", "ask", "inspect", "own")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Variant:
    """One way to use an estimator."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of its constructor."""
    call: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of its `predict`."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Its package's global settings, by `module:attribute`."""
    as_given: tuple[str, ...] = ()
    """The profile's steady options that it leaves as the caller, or the package's default, has them."""
    build: Callable[[Mapping[str, Any]], tuple[type, dict[str, Any]]] | None = None
    """From the estimator's arguments to the class and arguments of a relative, such as one that fine-tunes."""
    table: tuple[str, ...] = ()
    """The traits without which it has no effect."""
    size: Mapping[str, int] = field(default_factory=dict)
    """Its table's `rows`, `columns` and `classes`."""
    floor: float = FLOOR
    """Raise it for a route that is approximate by design."""
    coarse: bool = False
    """It may compute in 16 bits."""
    hashes: bool = False
    """The features are hashed, so that one rounding in them says nothing about the arithmetic's noise."""
    learns: bool = False
    """It must keep the estimator's skill."""
    crossed: bool = True
    cost: float = 1.0
    """Its time, as a multiple of the plain case's."""


@dataclass(frozen=True, eq=False)
class Choice:
    """One trait, form, option or relation."""

    family: str
    name: str
    stage: Stage
    act: Any = None
    """A trait's or an edit's `act(X, y, Q)`, a form's `act(part)`, or another relation's `act(trial)`."""
    undo: Callable[[Any], Any] | None = None
    """Turns the answers that it has changed in a known way into the expected ones."""
    parts: str = ""
    """Which of X, y and Q a form is for."""
    variant: Variant = field(default_factory=Variant)
    statement: str = ""
    instead_of: str = ""
    """For a value that was found for an argument, `argument=default`."""
    slots: tuple[str, ...] = ()
    """What it decides. Two choices with a slot in common never meet."""
    needs: tuple[str, ...] = ()
    """The kinds of input that it brings in, which an estimator may refuse. `refusals.py` lists them."""
    tags: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    """It never meets a choice that has one of these as its name, stage, slot, need or tag."""
    takes: tuple[str, ...] | None = None
    """If given, it pays heed only to choices that are marked so, though others may share its case."""
    implies: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    task: Task | None = None
    promise: str | None = None
    """Set if it binds only the estimators that promise this."""
    floor: float = FLOOR
    plan: Literal["pairs", "alone", "each", "search"] = "pairs"
    """It is tried alone and in all pairs; only alone; only with each choice that it takes; or only by a search."""
    cost: float = 1.0
    """The factor by which a trait, option or route slows every fit. For any other choice, the fits that it adds."""
    most_rows: int | None = None
    """It is so slow, or leaves so little to compute, that the plan gives it only a few rows."""
    dominates: bool = False
    """It would hide a fault of two other choices, as a wide tolerance does, so its rows cover only its own pairs."""
    general: bool = False
    """Alone, its name ends in `/plain`. The name without that stands for its cases with every trait."""

    @cached_property
    def key(self) -> str:
        return f"{self.family}/{self.name}"

    @cached_property
    def marks(self) -> frozenset[str]:
        return frozenset({self.name, self.stage, *self.slots, *self.needs, *self.tags})

    @cached_property
    def slowdown(self) -> float:
        return self.cost if self.stage in ("trait", "option", "route") else 1.0

    @cached_property
    def fits(self) -> float:
        return 0.0 if self.stage in ("trait", "option", "route") else self.cost

    @cached_property
    def words(self) -> list[str]:
        return [word for name in (self.name, *self.aliases) for word in name.split("/")]

    def clashes(self, other: "Choice") -> bool:
        shares_a_slot = not set(self.slots).isdisjoint(other.slots)
        excluded = other.marks.intersection(self.excludes) or self.marks.intersection(other.excludes)
        return self is not other and (shares_a_slot or bool(excluded))

    def heeds(self, other: "Choice") -> bool:
        return self.takes is None or not other.marks.isdisjoint(self.takes)


class Declaring(Protocol):
    def __call__(self, *needs: str, name: str = "", **fields: Any) -> Callable[[Function], Function]: ...


def declaring(into: list[Choice], family: str, stage: Stage, **shared: Any) -> Declaring:
    """A decorator that declares a function as a choice. It has the function's name, and its docstring's first line."""

    def decorator(*needs: str, name: str = "", **fields: Any) -> Callable[[Function], Function]:
        def declare(act: Function) -> Function:
            function = getattr(act, "func", act)
            about = {"needs": needs, "statement": (function.__doc__ or "").partition("\n")[0], **shared, **fields}
            into.append(Choice(family, name or function.__name__.replace("_", "-"), stage, act, **about))
            return act

        return declare

    return decorator


@dataclass(frozen=True)
class Outcome:
    """How an estimator fared on one contract."""

    name: str
    status: Status
    gap: float | None = None
    """The largest difference, in standard deviations or in probability. None if no two numbers could be compared."""
    tolerance: float | None = None
    detail: str = ""
    crashed: bool = False
    """It is broken by an exception or by the end of its process, and not by a wrong number."""
    script: str = field(default="", repr=False)
    """For a broken one, a recording of the calls that show its cause, as a Python program."""
    statement: str = field(default="", repr=False)
    finding: str = field(default="", repr=False)
    """The name of the smallest case that fails, or is refused, for the same cause."""
    kind: str = field(default="", repr=False)
    """How it fails: `gap`, `not finite`, `skill`, an exception's class, and so on."""
    size: float | None = field(default=None, repr=False)
    """How much it fails: a gap, or a count."""
    place: str = field(default="", repr=False)
    """Where it crashed."""
    case: Case = field(default=frozenset(), repr=False)
    inputs: str = field(default="", repr=False)
    """A digest of the case. Two runs' outputs can be compared where it is the same."""
    outputs: tuple[float, ...] = field(default=(), repr=False)
    """Its outputs in a few numbers, for a baseline."""
    leeway: float | None = field(default=None, repr=False)
    """How far rounding may move those numbers."""
    instead_of: str = field(default="", repr=False)
    """For one value of an argument, `argument=default`. Under another default, other values are tried."""
    is_a_cause_only: bool = field(default=False, repr=False)
    """It was not planned, and is listed only while something fails because of it."""
    as_format_2: bool = field(default=False, repr=False)
    """Its table, options and outputs are those that a baseline of format 2 holds under its name."""
