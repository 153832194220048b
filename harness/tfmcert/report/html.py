"""What the pages share. Each is one file, with no script and no outside resource."""

import base64
from io import BytesIO
from math import log10
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from tfmcert.gate.first_layer import AFTER, BEFORE, MOVED, UNALIGNED
from tfmcert.gate.outcome import SettingOutcome
from tfmcert.report.text import count, figure, printable

# MERGED
# What to do about a setting that failed.

BY_PLACE = {
    BEFORE: "Look at the preprocessing and at how ensemble members are drawn.",
    AFTER: "Look at the readout: how the network's output is decoded, averaged and scaled back.",
}
BY_KIND = {
    "complete": "Mend the cause that is named, and run the grid again; the finished contexts are kept.",
    "baseline": "Measure both sides with one grid, or write a new baseline with tfmcert gate --update-baseline.",
    "thresholds": "If the model is meant to score so, change the threshold in the grid.",
    "contracts": "Run a failure's script, which needs no tfmcert. If that is meant, list it as known in the grid.",
}


def next_steps(setting: SettingOutcome) -> list[str]:
    kinds = dict.fromkeys(check.key.partition(".")[0] for check in setting.failures)
    place = setting.location.place if setting.location else None
    steps = [BY_PLACE[place]] if place in BY_PLACE else []
    if place and place not in (*BY_PLACE, UNALIGNED):
        steps.append(f"Look at what changed in the code and the weights of {place}.")
    steps += [BY_KIND[kind] for kind in kinds if kind in BY_KIND]
    if setting.baseline and kinds.keys() - {"complete", "baseline"}:
        if "code" in setting.differences.moved:
            steps.append(f"Find the commit with tfmcert bisect {setting.model} --repo DIR --good REF --bad REF.")
        if {"platform", "processor", "precision"} & setting.differences.moved:
            steps.append("The two sides ran on different machines or precisions; tfmcert compare runs both on one.")
        if "adjustments" in setting.differences.moved:
            steps.append("tfmcert now sets the model up otherwise; make the baseline again from the good release.")
        steps.append("If the change is meant, it is the new baseline; tfmcert gate --update-baseline stores one.")
    return steps or [BY_KIND["thresholds"]]


def fill(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("tfmcert.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "counted": count, "embedded": _embedded, "log_width": _log_width}
    environment.globals |= {"next_steps": next_steps, "MOVED": MOVED}
    return printable(environment.get_template(template).render(**values))


def _embedded(plot: Figure) -> str:
    """As an image, so that nothing in it can be read as the page's markup."""
    plot.savefig(image := BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _log_width(drift: float) -> int:
    """In percent, for a scale from 1e-7 to 1."""
    return round(min(100, max(0, 100 + 100 * log10(drift) / 7))) if drift > 0 else 0
