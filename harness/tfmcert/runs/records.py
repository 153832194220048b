"""What a run stores. docs/formats.md describes format 1."""

import hashlib
import json
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tfmcert.runs.settings import Setting
from tfmcert.verdict import Verdict

FORMAT = 1


class Stored(BaseModel):
    """Keys added later within a format are ignored by this reader."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Document(Stored):
    format: int = FORMAT


class Weights(Stored):
    kind: str
    """`pretrained`, `miniature`, `random`, `file`, `trained` in the run itself, or `none` for an estimator."""
    description: str
    sha256: str | None = None
    revision: str | None = None


class Inputs(Stored):
    """Everything that a result depends on. A record is reused only if all of it is unchanged."""

    weights: Weights
    packages: dict[str, str]
    platform: str
    context_digest: str
    options: dict[str, Any]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()


class Operators(Stored):
    """A fingerprint: one row per query."""

    predictions: list[list[float | None]]
    sensitivities: list[list[float | None]]
    curvature: list[list[float | None]]


class Result(Stored):
    verdict: Verdict
    reason: str
    engine: str | None = None
    precision: str | None = None
    figures: dict[str, float | None] = {}
    """Means over the queries, by name. Null stands for NaN; what was not measured is absent."""
    fingerprint: Operators | None = None
    details: dict[str, Any] = {}
    """`queries`, `sources`, `pictures` and `witness`, where they were measured."""


class Record(Document):
    """One context of one setting."""

    kind: Literal["record"] = "record"
    model: str
    dataset: str
    context: int
    inputs: Inputs | None = None
    result: Result | None = None
    error: str | None = None
    warnings: list[str] = []
    seconds: float = 0.0
    threads: int | None = None


class Manifest(Document):
    """The last run into a folder. It lists every unit, so that one which never finished is missed."""

    kind: Literal["run"] = "run"
    settings: list[Setting]
    finished: dict[str, str] = {}
    """Record file names, each with the digest of its inputs. Any other record in the folder is stale."""


class Baseline(Document):
    kind: Literal["baseline"] = "baseline"
    records: list[Record]


def mean_figures(results: list[Result]) -> dict[str, float | None]:
    """Each figure's mean over contexts; None if any context lacks it. Standard errors add in quadrature."""
    means: dict[str, float | None] = {}
    for name in dict.fromkeys(name for result in results for name in result.figures):
        values = [value for result in results if (value := result.figures.get(name)) is not None]
        if len(values) < len(results):
            means[name] = None
        elif name.endswith("_share_error"):
            means[name] = (fmean(value**2 for value in values) / len(values)) ** 0.5
        else:
            means[name] = fmean(values)
    return means
