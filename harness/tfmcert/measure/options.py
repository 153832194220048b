"""The keys that every setting has, and what can be required of its results. The command line reads them too."""

import difflib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationInfo, model_validator

from tfmcert.measure.checks import Direction
from tfmcert.measure.vocabulary import MethodName, Option, T, Task

MAX_CONTEXTS, MAX_QUERIES, MAX_ROWS = 1000, 256, 20_000
KEYWORD_KEYS = ("method", "engine", "measurements", "verdict", "device", "task")
STORED = "stored"
"""The validation context of a setting that a run has stored, which may hold keys of measurements that are gone."""


def spelling(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _keywords(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(_keywords, given))
    return given.strip().lower().replace("_", "-") if isinstance(given, str) else given


def as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


class Strict(BaseModel):
    """Refuses a key that it does not know, and names the nearest one that it does."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def known_keys(cls) -> Collection[str]:
        return cls.model_fields

    @classmethod
    def homes(cls) -> dict[str, Collection[str]]:
        """The keys that go in each part of a grid, for a message about one that is in the wrong part."""
        return {
            "above the first [table]": ("models", "datasets", *Options.model_fields),
            "under [thresholds]": Thresholds.model_fields,
            "under [drift]": Drift.model_fields,
            "in `datasets`, as { data = ..., target = ... }": ("target",),
            "on the command line": ("memory", "workers", "scheduler"),
        }

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict) or info.context == STORED:
            return given
        spelled = {spelling(key): value for key, value in given.items()}
        if len(spelled) < len(given):
            raise ValueError("one key is given twice, in two spellings")
        for key in spelled.keys() - cls.known_keys():
            (nearest,) = difflib.get_close_matches(key, cls.known_keys(), n=1, cutoff=0)
            advice = next(
                (f", but {key!r} itself goes {home}" for home, keys in cls.homes().items() if key in keys), ""
            )
            raise ValueError(f"unknown key {key!r}; the nearest valid one is {nearest!r}{advice}")
        return {key: _keywords(value) if key in KEYWORD_KEYS else value for key, value in spelled.items()}


@dataclass(frozen=True)
class Bounds:
    """Marks a threshold as a limit on one figure."""

    figure: str
    direction: Direction


class Thresholds(Strict):
    """Each applies to a setting's average over its contexts."""

    verdict: Literal["joint", "nonlinear"] | None = None
    """`joint`: A_T and X_sep are nonzero in every context. `nonlinear`: at least A_T is."""
    min_a_t_share: Annotated[float | None, Bounds("a_t_share", "at least")] = Field(default=None, ge=0, le=1)
    min_x_sep_share: Annotated[float | None, Bounds("x_sep_share", "at least")] = Field(default=None, ge=0, le=1)
    min_x_sep_lower: Annotated[float | None, Bounds("x_sep_lower", "at least")] = Field(default=None, ge=0)
    min_attention_drop: Annotated[float | None, Bounds("attention_x_sep_drop", "at least")] = Field(default=None, le=1)
    min_effect: Annotated[float | None, Bounds("effect", "at least")] = Field(default=None, ge=0)
    max_nmse: Annotated[float | None, Bounds("nmse", "at most")] = Field(default=None, ge=0)
    max_nmse_over_ridge: Annotated[float | None, Bounds("nmse_over_ridge", "at most")] = Field(default=None, ge=0)
    validation: Annotated[bool, Bounds("validation_passed", "at least")] = False
    at_least: dict[str, float] = {}
    """Limits on any figure, by its name."""
    at_most: dict[str, float] = {}

    def limits(self) -> Iterator[tuple[str, Bounds, float]]:
        """Each with its key in the grid."""
        for key, field in type(self).model_fields.items():
            value = getattr(self, key)
            if value is not None and value is not False:
                yield from ((key, bounds, float(value)) for bounds in field.metadata if isinstance(bounds, Bounds))
        yield from ((f"at_least.{name}", Bounds(name, "at least"), limit) for name, limit in self.at_least.items())
        yield from ((f"at_most.{name}", Bounds(name, "at most"), limit) for name, limit in self.at_most.items())


class Drift(Strict):
    """How far a run may lie from its baseline."""

    predictions: float = Field(default=1e-3, ge=0)
    """In standard deviations of the labels, or for a classifier in probability."""
    sensitivities: float = Field(default=2e-3, ge=0)
    """Relative, as is `curvature`."""
    curvature: float = Field(default=2e-3, ge=0)
    summary_only: bool = False
    """Compare the verdict, the shares and the held-out error, and not the operators."""
    share: float = Field(default=0.1, ge=0)
    """Absolute, in either direction."""
    nmse: float = Field(default=0.1, ge=0)
    """Relative, and only for a rise."""
    cost_ratio: float = Field(default=1.1, ge=1)
    """The most that any counted cost may be, as a multiple of the baseline's."""
    against: str | None = None
    """The baseline's model to compare with, when it has another name."""


Signature = Annotated[str, Field(pattern=r"^[0-9a-f]{8}([A-Za-z0-9+/]{16})*$")]


class Accepted(Strict):
    """An `[[accept]]` table, as a failed comparison prints it. Each signature stands for one change."""

    reason: str = ""
    moved: Signature | None = None
    refused: Signature | None = None
    missing: Signature | None = None
    failing: Signature | None = None
    cost: Signature | None = None


@dataclass(frozen=True)
class ReadBy:
    """Marks an option that only some methods read."""

    methods: tuple[MethodName, ...]


def _option(default: Any, meaning: str, **limits: Any) -> Any:
    return Field(default=default, description=meaning, **limits)


class Options(Strict):
    """What decides a result, beside the model, the table and the options that measurements declare."""

    weights: str = _option(
        "pretrained",
        "pretrained, miniature, a path, or a random copy: random, random-unit-gain, random-shallow, random-miniature "
        "or untrained, each with an optional :SEED.",
    )
    task: Task | None = _option(None, "regression or classification; by default the first, or an estimator's own.")
    estimator: dict[str, JsonValue] = _option({}, "The estimator's own options, by name.")
    rows: int = _option(256, "Rows in a context.", ge=5, le=MAX_ROWS)
    contexts: int = _option(3, "How many contexts to draw.", ge=1, le=MAX_CONTEXTS)
    queries: int = _option(4, "Queries per context.", ge=1, le=MAX_QUERIES)
    held_out: int = _option(512, "The most held-out rows that are scored, at least 32.", ge=32, le=MAX_ROWS)
    seed: int = _option(0, "Decides the rows and the probes.", ge=0)
    method: MethodName = _option("exact", "exact, sketch or black-box; none takes measurements without a verdict.")
    measurements: Annotated[tuple[str, ...], BeforeValidator(as_list)] = _option((), "What else to measure.")
    engine: Annotated[Literal["auto", "one-pass", "columns"], ReadBy(("exact",))] = _option(
        "auto", "auto, one-pass or columns."
    )
    products: Annotated[int, ReadBy(("sketch",))] = _option(
        32, "The most Hessian products per query, at least 8.", ge=8
    )
    stop_above: Annotated[float | None, ReadBy(("sketch",))] = _option(
        None, "Stop once the proven X_sep clears this; 0 for just a verdict.", ge=0
    )
    budget: Annotated[int, ReadBy(("black-box",))] = _option(40, "Fits per context, at least 24.", ge=24, le=10_000)
    device: str = _option("cpu", "cpu, cuda or cuda:N.")
    save_hessians: Annotated[bool, ReadBy(("exact",))] = _option(False, "Keep the full Hessians beside the records.")


def methods_reading(option: str) -> tuple[MethodName, ...] | None:
    """None if every method does."""
    return next((mark.methods for mark in Options.model_fields[option].metadata if isinstance(mark, ReadBy)), None)


class Requirements(Options):
    """The common options, those that measurements declare, and what is required of the results."""

    model_config = ConfigDict(extra="allow")

    thresholds: Thresholds = Thresholds()
    drift: Drift = Drift()
    accept: Annotated[tuple[Accepted, ...], BeforeValidator(as_list)] = ()

    def __getitem__(self, option: Option[T]) -> T:
        return cast(T, (self.model_extra or {}).get(option.name, option.default))


class Choices(Requirements):
    """One model on one table, as plain data. A `Setting` is this, checked against the installed declarations."""

    model: str
    data: str
    """A table's name, or a file's path."""
    target: str | None = None
    label: str
    """What the table is called."""
    variant: str = ""
    copy_seed: int | None = None
    """Tells apart the random copies that one grid entry asks for."""
    swept: str = ""
    """Tells apart the values of a sweep over the estimator's options."""
    step: str = ""
    """Tells apart the checkpoints of a series."""

    @property
    def dataset(self) -> str:
        """What records and baselines are matched on, beside the model."""
        marks = [self.variant, self.swept, self.step, "" if self.copy_seed is None else f"copy {self.copy_seed}"]
        return f"{self.label} [{', '.join(filter(None, marks))}]" if any(marks) else self.label

    @property
    def name(self) -> str:
        return f"{self.model} on {self.dataset}"


def explain(error: Any) -> str:
    """The first complaint of a pydantic `ValidationError`, in one line."""
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"] if isinstance(part, int) or part.isidentifier())
    message = first["msg"].removeprefix("Value error, ")
    shown = "" if isinstance(first["input"], dict) else f" (got {first['input']!r:.60})"
    return f"{where}: {message}{shown}" if where else message
