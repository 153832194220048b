"""Certify a label map, add the analyses that its setting asks for, and put it all in stored form."""

from dataclasses import asdict, dataclass, fields, replace
from math import isfinite
from typing import Any

import torch

from tfmcert.certification.certify import Certification
from tfmcert.certification.figures import Figures
from tfmcert.certification.fingerprint import fingerprint
from tfmcert.certification.pictures import pictures
from tfmcert.data.contexts import Context
from tfmcert.derivatives.memory import explaining_exhaustion
from tfmcert.derivatives.products import to_numpy
from tfmcert.geometry.manifold import Array
from tfmcert.measurements.accuracy import accuracy
from tfmcert.measurements.entropy import match_entropy
from tfmcert.models.model import Model
from tfmcert.progress import Progress, part, silent
from tfmcert.runs.analyses import ANALYSES, Case, prefixed
from tfmcert.runs.records import Operators, Result
from tfmcert.runs.settings import Setting


@dataclass(frozen=True)
class Request:
    """How to do the work. None of it changes a result."""

    memory: int | None = None
    progress: Progress = silent
    with_fingerprint: bool = True


def measure_model(
    model: Model, reference: Model | None, setting: Setting, context: Context, request: Request
) -> tuple[Result, Array | None]:
    """`reference` is the model whose attention entropy this one's is matched to."""
    g = model.label_map(context.X, context.y, context.X_query)
    if reference is None:
        result, hessians = measure_map(Case(g, g.labels, setting, context), request)
        about = {"inference": dict(model.adapter.inference) or None}
        with explaining_exhaustion():
            return with_figures(result, asdict(accuracy(model, context)) | about), hessians
    # The gains belong to these queries, so there is no held-out accuracy.
    scaled, match = match_entropy(g, g.labels, reference.label_map(context.X, context.y, context.X_query))
    result, hessians = measure_map(Case(scaled, g.labels, setting), request)
    return with_figures(result, prefixed("entropy", match)), hessians


def measure_map(case: Case, request: Request) -> tuple[Result, Array | None]:
    """The result, and the exact Hessians if there are any."""
    g, y, wanted = case.g, case.y, case.setting.wanted
    analyses = [analysis for name, analysis in ANALYSES.items() if name in wanted]
    stages = (replace(case, memory=request.memory, progress=part(request.progress, index, 1 + len(analyses)))
              for index in range(1 + len(analyses)))  # fmt: skip
    found = next(stages).certify(g, attention="attention" in wanted, sources="sources" in wanted)
    precision = str(y.dtype).removeprefix("torch.")
    if found.verdict == "undecided":
        return Result(verdict=found.verdict, reason=found.reason, precision=precision), None
    result = Result(
        verdict=found.verdict,
        reason=found.reason,
        engine=found.engine or found.method,
        precision=precision,
        figures=_measured(found),
        fingerprint=Operators(**asdict(fingerprint(g, y, found.hessians))) if request.with_fingerprint else None,
        details=_details(found, y),
    )
    figures: dict[str, Any] = {"products": found.products}
    if found.attention:
        figures |= prefixed("attention", found.attention)
    with explaining_exhaustion():
        for analysis, stage in zip(analyses, stages, strict=True):
            figures |= analysis(stage)
    return with_figures(result, figures), found.hessians


def _measured(figures: Figures) -> dict[str, float | None]:
    """Without the estimates that a sketch which stopped early did not make."""
    values = {field.name: getattr(figures, field.name) for field in fields(Figures)}
    return {name: value for name, value in values.items() if isfinite(value)}


def _details(found: Certification, y: torch.Tensor) -> dict[str, Any]:
    details: dict[str, Any] = {"queries": [_measured(query) for query in found.queries]}
    if found.sources is not None:
        details["sources"] = [asdict(source) for source in found.sources]
    if found.hessians is not None:
        details["pictures"] = [asdict(picture) for picture in pictures(found.hessians[0], to_numpy(y))]
    return details


def with_figures(result: Result, measured: dict[str, Any]) -> Result:
    """Numbers join the figures and anything larger the details. None was not measured."""
    details = {name: value for name, value in measured.items() if isinstance(value, list | dict)}
    numbers = {name: value for name, value in measured.items() if value is not None and name not in details}
    figures = {name: float(value) if isfinite(value) else None for name, value in numbers.items()}
    return result.model_copy(update={"figures": result.figures | figures, "details": result.details | details})
