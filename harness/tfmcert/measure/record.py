"""What measuring one context gives. docs/reference.md describes how it is stored."""

import hashlib
import json
from math import isfinite
from numbers import Real
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tfmcert.errors import TfmcertError
from tfmcert.measure.vocabulary import Declared, Values
from tfmcert.verdict import Verdict

FORMAT = 2


class Stored(BaseModel):
    """Keys added later within a format are ignored by this reader."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Document(Stored):
    format: int = FORMAT


class Weights(Stored):
    kind: str
    """`pretrained`, `miniature`, `random`, `file`, `trained` in the run itself, or `none` where none is known."""
    description: str
    sha256: str | None = None
    revision: str | None = None


class Inputs(Stored):
    """Everything that a result depends on. The keys with defaults came with format 2."""

    weights: Weights
    packages: dict[str, str]
    platform: str
    context_digest: str
    """It covers the features and labels of a table's context, but only the labels' order of a test's own data."""
    options: dict[str, Any]
    features_digest: str | None = None
    dependencies: dict[str, str] = {}
    processor: str | None = None
    kernels: str | None = None
    """The code that the numerical libraries chose for the processor. Older records lack it."""
    adjustments: dict[str, str] = {}
    """What tfmcert changed from the package's own behaviour, and why."""
    unknown: list[str] = ["code", "dependencies", "processor"]
    """What could not be established. A record with anything here is never reused."""

    @property
    def digest(self) -> str:
        """It covers only the keys that are stored, so that an earlier format's digests still hold."""
        stored = self.model_dump(include=self.model_fields_set)
        return hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()


class Operators(Stored):
    """A fingerprint: one row per query."""

    predictions: list[list[float | None]]
    sensitivities: list[list[float | None]]
    curvature: list[list[float | None]]


class Result(Stored):
    verdict: Verdict | None = None
    """None if the method is `none`."""
    reason: str = "no verdict was asked for"
    engine: str | None = None
    precision: str | None = None
    """The coarsest floating type that the network ran in, where one was seen to run."""
    figures: dict[str, float | None] = {}
    """Means over the queries, by name. Null stands for NaN; what was not measured is absent."""
    fingerprint: Operators | None = None
    readings: dict[str, Any] = {}
    """What else is compared with a baseline, and so is kept in one."""
    details: dict[str, Any] = {}
    """Whatever else was measured and is not one number."""
    hessians: Any = Field(default=None, exclude=True, repr=False)
    """The full Hessians, if `save_hessians` is set. They are stored in a file of their own."""

    def adding(self, values: Values, declared: Declared, kept: tuple[str, ...] = ()) -> "Result":
        """Numbers join the figures, what is `kept` the readings, and the rest the details."""
        figures, readings, details = dict(self.figures), dict(self.readings), dict(self.details)
        for name, value in values.items():
            if value is None:
                continue
            if name in kept or not isinstance(value, Real | np.bool_):
                (readings if name in kept else details)[name] = value
            elif any(figure.name == name for figure in declared.figures):
                figures[name] = float(value) if isfinite(value) else None
            else:
                raise TfmcertError(f"{declared.name} gave the figure {name!r}, which it does not declare")
        return self.model_copy(update={"figures": figures, "readings": readings, "details": details})


class Record(Document):
    """One context of one setting."""

    kind: Literal["record"] = "record"
    model: str
    dataset: str
    context: int
    made: str | None = None
    """When, in UTC."""
    inputs: Inputs | None = None
    result: Result | None = None
    error: str | None = None
    warnings: list[str] = []
    seconds: float = 0.0
    peak_memory: int | None = None
    """The whole process's peak during the measurement, in MiB."""
    threads: int | None = None

    @property
    def identity(self) -> str:
        return self.inputs.digest if self.inputs else "failed"
