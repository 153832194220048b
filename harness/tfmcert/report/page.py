"""A run as one HTML page with no outside resources."""

import base64
from io import BytesIO
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.image import imsave

from tfmcert.gate.outcome import GateOutcome, SettingOutcome
from tfmcert.report.gate import conclusion
from tfmcert.report.summary import Summary, comparison
from tfmcert.report.text import figure, printable
from tfmcert.verdict import MEANING

CAPTIONS = {
    "H": ("Hessian H", "every label change"),
    "tangent": ("Tangent curvature", "changes that keep the labels standardized"),
    "T": ("T, of size A_T", "less the isotropic part"),
    "residual": ("Residual, of size X_sep", "less the one-label-at-a-time part"),
}


def render(outcome: GateOutcome, title: str) -> str:
    environment = Environment(
        loader=PackageLoader("tfmcert", "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    sections = {(s.model, s.dataset): _section(index, s) for index, s in enumerate(outcome.settings)}
    verdicts = {section["summary"].verdict for section in sections.values()}
    page = environment.get_template("page.html").render(
        title=title,
        passed=outcome.passed,
        conclusion=conclusion(outcome),
        models=list(dict.fromkeys(model for model, _ in sections)),
        datasets=list(dict.fromkeys(dataset for _, dataset in sections)),
        sections=sections,
        compared=[section for section in sections.values() if section["baseline"]],
        meanings={verdict: meaning for verdict, meaning in MEANING.items() if verdict in verdicts},
    )
    return printable(page)


def _section(index: int, setting: SettingOutcome) -> dict[str, Any]:
    summary, baseline = Summary(setting.records), Summary(setting.baseline) if setting.baseline else None
    pictures = summary.results[0].details.get("pictures", []) if summary.results else []
    return {
        "anchor": f"setting-{index}",
        "setting": setting,
        "summary": summary,
        "baseline": baseline,
        "size": "effect" if summary.engine == "black-box" else "x_sep_share",
        "drift": {check.key: check for check in setting.checks},
        "rows": comparison([baseline, summary] if baseline else [summary]),
        "inputs": next((record.inputs for record in setting.records if record.inputs), None),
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
