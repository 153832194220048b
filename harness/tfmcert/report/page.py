"""A run as one HTML page with no outside resources."""

import base64
from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.image import imsave

from tfmcert.gate.outcome import GateOutcome, SettingOutcome
from tfmcert.measure.catalogue import catalogue
from tfmcert.measure.declarations import Plot, Sheet
from tfmcert.measure.record import Record
from tfmcert.measure.setting import SettingRun
from tfmcert.report.brief import Brief
from tfmcert.report.history import History
from tfmcert.report.html import fill
from tfmcert.report.summary import Summary, comparison
from tfmcert.verdict import MEANING

CAPTIONS = {
    "H": ("Hessian H", "every label change"),
    "tangent": ("Tangent curvature", "changes that keep the labels standardized"),
    "T": ("T, of size A_T", "less the isotropic part"),
    "residual": ("Residual, of size X_sep", "less the one-label-at-a-time part"),
}
HEADLINES = ("x_sep_share", "effect", "nmse", "log_loss")
MAX_PANELS = 24
"""Plots are slow to draw, so only this many settings get their measurements' own, the failing ones first."""


def render(outcome: GateOutcome, brief: Brief, title: str, run: Sequence[SettingRun] = ()) -> str:
    """With the `run` behind the outcome, a series of checkpoints in it is drawn too."""
    ordered = sorted((s for s in outcome.settings if s.checks[0].key != "quality"), key=lambda s: not s.failures)
    sections = [_section(index, setting) for index, setting in enumerate(ordered)]
    verdicts = {section["summary"].verdict for section in sections}
    measured = {name for section in sections for name in section["summary"].figures}
    history = History.of({title: run})
    return fill(
        "run.html",
        title=title,
        brief=brief,
        sections=sections,
        columns=[catalogue().figure(name) for name in HEADLINES if name in measured],
        compared=any(section["baseline"] for section in sections),
        meanings={verdict: meaning for verdict, meaning in MEANING.items() if verdict in verdicts},
        history=history if len(history.points) > 1 else None,
    )


def _section(index: int, setting: SettingOutcome) -> dict[str, Any]:
    summary, baseline = Summary(setting.records), Summary(setting.baseline) if setting.baseline else None
    pictures = summary.results[0].details.get("pictures", []) if summary.results else []
    record = next((record for record in setting.records if record.inputs), None)
    return {
        "anchor": f"setting-{index}",
        "setting": setting,
        "exit_code": GateOutcome([setting]).exit_code,
        "summary": summary,
        "baseline": baseline,
        "checks": {check.key: check for check in setting.checks},
        "rows": comparison([baseline, summary] if baseline else [summary]) if summary.results else [],
        "record": record,
        "warnings": list(dict.fromkeys(warning for one in setting.records for warning in one.warnings)),
        "panels": list(_panels(record, summary)) if index < MAX_PANELS else [],
        "pictures": [
            {
                "caption": CAPTIONS[p["name"]],
                "norm": p["norm"],
                "side": len(p["cells"]),
                "png": _png(p["cells"]),
            }
            for p in pictures
        ],
        "layers": _by_layer(summary),
    }


def _panels(record: Record | None, summary: Summary) -> Iterator[Sheet | Plot]:
    taken = record.inputs.options.get("measurements", ()) if record and record.inputs else ()
    for measurement in catalogue().measurements.values():
        if measurement.name in taken and measurement.panels and summary.results and summary.verdict != "undecided":
            yield from measurement.panels(summary.results)


def _png(cells: list[list[int]]) -> str:
    image = BytesIO()
    imsave(image, np.array(cells), cmap="RdBu_r", vmin=-99, vmax=99, format="png")
    return base64.b64encode(image.getvalue()).decode()


def _by_layer(summary: Summary) -> list[dict[str, Any]]:
    """Each layer's total, its bar's width in percent, and its shares by kind."""
    layers: dict[str, dict[str, float]] = {}
    for source in summary.sources:
        layers.setdefault(source.layer, {})[source.kind] = source.share
    widest = max((abs(sum(kinds.values())) for kinds in layers.values()), default=0.0) or 1.0
    return [
        {
            "name": name,
            "total": sum(kinds.values()),
            "width": 100 * abs(sum(kinds.values())) / widest,
            "kinds": kinds,
        }
        for name, kinds in layers.items()
    ]
