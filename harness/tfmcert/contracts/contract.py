"""What a contract is made of, and what comes of checking one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Task = Literal["regression", "classification"]
Status = Literal["holds", "refused", "broken", "known", "skipped"]
Data = tuple[Any, Any, Any]
"""A context's features X and labels y, and the queries Q."""
Pair = tuple[Any, Any]
"""What was found, and what it must equal."""

FLOOR = 1e-4
"""No smaller gap counts, in label deviations or in probability. A float32 network's own rounding is near 1e-6."""


@dataclass(frozen=True)
class Step:
    """A change to a table: `change(X, y, Q)` gives the new three."""

    name: str
    change: Callable[..., Data]
    needs: frozenset[str] = frozenset()
    """The kinds of input that it brings in, which an estimator may refuse. `refusals.py` lists them."""
    task: Task | None = None


def step(*needs: str, task: Task | None = None) -> Callable[[Callable[..., Data]], Step]:
    """Turn a function into a step of the same name."""
    return lambda change: Step(change.__name__.replace("_", "-"), change, frozenset(needs), task)


@dataclass(frozen=True)
class Variant:
    """One way to use an estimator."""

    options: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of its constructor."""
    call: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of its `predict`."""
    as_given: tuple[str, ...] = ()
    """The profile's steady options that it leaves as the caller, or the package's default, has them."""
    like: "Variant | None" = None
    """For a route, the variant that it must agree with. The default is the estimator as it was given."""
    floor: float = FLOOR
    """Raise it for a route that is approximate by design."""
    hashes: bool = False
    """The features are hashed, so that one rounding in them says nothing about the arithmetic's noise."""
    table: tuple[Step, ...] = ()
    """The table on which the variant has an effect, where the usual one will not do."""
    size: Mapping[str, int] = field(default_factory=dict)
    """Its `rows`, `columns` and `classes`."""


@dataclass(frozen=True)
class Contract:
    """A relation that must hold on one table, for one variant."""

    name: str
    relation: Callable[..., Pair]
    """Called as `relation(use, X, y, Q, **arguments)`. Its source becomes the reproducing script."""
    table: tuple[Step, ...] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    variant: Variant = field(default_factory=Variant)
    usual: Variant | None = None
    """The variant of `use.usual`, where it is not `variant` itself."""
    needs: frozenset[str] = frozenset()
    promise: str | None = None
    """Set if it binds only the estimators that promise this."""
    reader: Callable[..., Any] | None = None
    """Which output is compared, if not the predictions or the probabilities."""
    floor: float = FLOOR
    rounding: Literal["features", "all", "none"] = "features"
    """The inputs that are moved by one rounding to measure the tolerance."""
    is_skill: bool = False
    """Its sides are scores, such as R², and its floor is the loss that is allowed."""
    reloads: bool = False
    """It is about what happens when weights are loaded, so they are not kept from an earlier fit."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.table, *(value for value in self.arguments.values() if isinstance(value, Step)))

    @property
    def all_needs(self) -> frozenset[str]:
        many = {"classes"} if self.variant.size.get("classes", 0) > 10 else set()
        return self.needs.union(many, *(step.needs for step in self.steps))

    @property
    def is_large(self) -> bool:
        """A table that would take a released network many minutes on a CPU is checked only on request."""
        return self.name.startswith("large/")

    @property
    def statement(self) -> str:
        return (self.relation.__doc__ or "").partition("\n")[0]


def named(*parts: str | Step) -> str:
    """A contract's name, from its family, its property, and then its table and variant."""
    return "/".join(part if isinstance(part, str) else part.name for part in parts if part)


@dataclass(frozen=True)
class Outcome:
    """How an estimator fared on one contract."""

    name: str
    status: Status
    gap: float | None = None
    """The largest difference, in label deviations or in probability. None if no two numbers could be compared."""
    tolerance: float | None = None
    detail: str = ""
    crashed: bool = False
    """It is broken by an exception, and not by a wrong number."""
    script: str = field(default="", repr=False)
    """For a broken or known one, Python that reproduces it without tfmcert."""
    outputs: tuple[float, ...] = field(default=(), repr=False)
    """Its outputs in a few numbers, for a baseline."""
    leeway: float | None = field(default=None, repr=False)
    """How far rounding may move those numbers."""
