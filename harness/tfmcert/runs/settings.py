"""What to measure and what to require of it. Grid files, records and baselines all speak in these terms."""

import difflib
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CONTEXTS, MAX_QUERIES, MAX_ROWS = 1000, 256, 20_000

CONTROLLED = "controlled-"
"""Begins the name of each small transformer that a run trains for itself."""

Measurement = Literal[
    "attention",
    "sources",
    "validation",
    "first-order",
    "probes",
    "forward-differences",
    "readout-head",
    "attention-patch",
    "surrogates",
    "replacement",
    "comparators",
    "local-model",
    "bumps",
]
NEEDS_METHOD: dict[Measurement, tuple[str, ...]] = {
    **dict.fromkeys(get_args(Measurement), ("exact", "sketch")),
    "attention": ("exact",),
    "sources": ("exact",),
    "bumps": ("black-box",),
}


WHOLE_GRID_KEYS = ("models", "datasets", "weights", "rows", "contexts", "queries", "seed", "method", "measurements")
KEYWORD_KEYS = ("method", "engine", "measurements", "verdict", "device")


def spelling(key: object) -> str:
    return str(key).lower().replace("-", "_")


def _keywords(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(_keywords, given))
    return given.strip().lower().replace("_", "-") if isinstance(given, str) else given


def as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _where_it_belongs(key: str) -> str:
    homes = (
        (WHOLE_GRID_KEYS, "above the first [table]"),
        (Thresholds.model_fields, "under [thresholds]"),
        (Drift.model_fields, "under [drift]"),
        ([spelling(name) for name in get_args(Measurement)], "in the list `measurements`"),
        (("target",), "in `datasets`, as { data = ..., target = ... }"),
        (("memory", "workers", "scheduler"), "on the command line"),
    )
    return next((f", but {key!r} itself goes {home}" for keys, home in homes if key in keys), "")


class Strict(BaseModel):
    """Refuses a key that it does not know, and names the nearest one that it does."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        spelled = {spelling(key): value for key, value in given.items()}
        if len(spelled) < len(given):
            raise ValueError("one key is given twice, in two spellings")
        for key in spelled.keys() - cls.model_fields.keys():
            (nearest,) = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0)
            raise ValueError(f"unknown key {key!r}; the nearest valid one is {nearest!r}{_where_it_belongs(key)}")
        return {key: _keywords(value) if key in KEYWORD_KEYS else value for key, value in spelled.items()}


class Thresholds(Strict):
    """Each applies to a setting's mean over its contexts."""

    verdict: Literal["joint", "nonlinear"] | None = None
    """`joint`: A_T and X_sep are nonzero in every context. `nonlinear`: at least A_T is."""
    min_a_t_share: float | None = Field(default=None, ge=0, le=1)
    min_x_sep_share: float | None = Field(default=None, ge=0, le=1)
    min_x_sep_lower: float | None = Field(default=None, ge=0)
    min_attention_drop: float | None = Field(default=None, le=1)
    """The fall of X_sep."""
    min_effect: float | None = Field(default=None, ge=0)
    max_nmse: float | None = Field(default=None, ge=0)
    max_nmse_over_ridge: float | None = Field(default=None, ge=0)
    validation: bool = False
    at_least: dict[str, float] = {}
    """Bounds on any other figure of a record, by its name."""
    at_most: dict[str, float] = {}


class Drift(Strict):
    """How far a run may lie from its baseline."""

    predictions: float = Field(default=1e-3, ge=0)
    """In standard deviations of the labels."""
    sensitivities: float = Field(default=2e-3, ge=0)
    """Relative, as is `curvature`."""
    curvature: float = Field(default=2e-3, ge=0)
    summary_only: bool = False
    """Compare the verdict, the shares and NMSE, and not the operators."""
    share: float = Field(default=0.1, ge=0)
    """Absolute, in either direction."""
    nmse: float = Field(default=0.1, ge=0)
    """Relative, and only for a rise."""
    against: str | None = None
    """The baseline's model to compare with, when it has another name."""


class Options(Strict):
    """Everything but the model and the table that decides a measurement's result."""

    weights: str = "pretrained"
    rows: int = Field(default=256, ge=5, le=MAX_ROWS)
    queries: int = Field(default=4, ge=1, le=MAX_QUERIES)
    seed: int = Field(default=0, ge=0)
    method: Literal["exact", "sketch", "black-box"] = "exact"
    engine: Literal["auto", "one-pass", "columns"] = "auto"
    products: int = Field(default=32, ge=8)
    stop_above: float | None = Field(default=None, ge=0)
    budget: int = Field(default=40, ge=24, le=10_000)
    """Fits of a black-box estimator in all, with those for its accuracy and its fingerprint."""
    measurements: Annotated[tuple[Measurement, ...], BeforeValidator(as_list)] = ()
    probes: int = Field(default=64, ge=4, le=4096)
    draws: int = Field(default=300, ge=12, le=100_000)
    """Label vectors for a surrogate or a local model, those held out included."""
    steps: int = Field(default=4000, ge=1, le=1_000_000)
    """Of a controlled model's training."""
    match_entropy: str | None = None
    """Other weights of the same size, whose attention entropy the model's scores are scaled to."""
    device: str = "cpu"
    save_hessians: bool = False


class Setting(Options):
    """One model on one table."""

    model: str
    data: str
    """A table's name, or a file's path."""
    target: str | None = None
    label: str
    """What the table is called."""
    variant: str = ""
    copy_seed: int | None = None
    """Tells apart the random copies that one grid entry asks for."""
    contexts: int = Field(default=3, ge=1, le=MAX_CONTEXTS)
    thresholds: Thresholds = Thresholds()
    drift: Drift = Drift()

    @property
    def dataset(self) -> str:
        """What records and baselines are matched on, beside the model."""
        marks = [self.variant, "" if self.copy_seed is None else f"copy {self.copy_seed}"]
        return f"{self.label} [{', '.join(filter(None, marks))}]" if any(marks) else self.label

    @property
    def name(self) -> str:
        return f"{self.model} on {self.dataset}"

    @property
    def all_weights(self) -> list[str]:
        return [self.weights, *filter(None, [self.match_entropy])]

    @property
    def wanted(self) -> frozenset[Measurement]:
        """The measurements that were asked for, and those that the thresholds need."""
        implied: dict[Measurement, bool] = {
            "attention": self.thresholds.min_attention_drop is not None,
            "validation": self.thresholds.validation,
        }
        return frozenset(self.measurements) | {name for name, needed in implied.items() if needed}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for measurement in sorted(self.wanted):
            if self.method not in NEEDS_METHOD[measurement]:
                raise ValueError(f"{measurement} needs the method {' or '.join(NEEDS_METHOD[measurement])}")
        if "sources" in self.wanted and self.engine == "columns":
            raise ValueError("sources needs the one-pass engine")
        black_box = self.method == "black-box"
        for name in ("min_a_t_share", "min_x_sep_share", "min_x_sep_lower") if black_box else ("min_effect",):
            if getattr(self.thresholds, name) is not None:
                raise ValueError(f"the method {self.method} does not measure what {name} bounds")
        if self.stop_above is not None and self.method != "sketch":
            raise ValueError("only a sketch can stop early")
        if self.save_hessians and self.method != "exact":
            raise ValueError("only the exact method has Hessians to save")
        if black_box and (self.match_entropy or self.model.startswith(CONTROLLED)):
            raise ValueError("controlled models and match_entropy need the method exact or sketch")
        if ":" in self.model and not black_box:
            raise ValueError(f"{self.model} is not an adapted model, so it needs the method black-box")
        return self


def explain(error: Any) -> str:
    """The first complaint of a pydantic `ValidationError`, in one line."""
    first = error.errors()[0]
    where = ".".join(str(part) for part in first["loc"] if isinstance(part, int) or part.isidentifier())
    message = first["msg"].removeprefix("Value error, ")
    shown = "" if isinstance(first["input"], dict) else f" (got {first['input']!r:.60})"
    return f"{where}: {message}{shown}" if where else message
