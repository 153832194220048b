"""Whether the interaction pays: the risk over that of the best one-label-at-a-time map, on each family of tasks."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from tfmcert.errors import unknown
from tfmcert.gain.trial import MAX_TASKS, MIN_TASKS, TASKS, Predictor, family_named, refitting, replaying, try_predictor
from tfmcert.measure.case import Case
from tfmcert.measure.checks import Check
from tfmcert.measure.declarations import Figure, Measurement, Option, Sheet, Values
from tfmcert.measure.options import Choices, as_list
from tfmcert.measure.record import Result
from tfmcert.progress import part
from tfmcert_controls.families import FAMILIES, ROWS, Family


def _known(names: list[str]) -> list[str]:
    for name in (name for name in names if name not in FAMILIES):
        raise unknown("family", name, FAMILIES)
    return list(dict.fromkeys(names))


CHOSEN: Option[list[str]] = Option(
    "gain_families",
    Annotated[list[str], BeforeValidator(as_list), Field(min_length=1), AfterValidator(_known)],
    list(FAMILIES),
    "The families of tasks to try.",
)
COUNT: Option[int] = Option(
    "gain_tasks", Annotated[int, Field(ge=MIN_TASKS, le=MAX_TASKS)], TASKS, "Tasks per family and context."
)
FEATURES: Option[str] = Option(
    "gain_features", Literal["synthetic", "table"], "synthetic", "Where the tasks' features come from."
)


def _prefix(family: str) -> str:
    return f"gain_{family.replace('-', '_')}"


def _gain(case: Case) -> Values:
    setting, values, gains = case.setting, dict[str, Any](), []
    X = np.vstack(case.features) if setting[FEATURES] == "table" else None
    families = {name: family_named(name, X) for name in setting[CHOSEN]}
    predict = _predictor(case, next(iter(families.values())))  # All the families have the same features.
    seed = setting.seed + (case.index << 32)
    for index, (name, family) in enumerate(families.items()):
        gain = try_predictor(predict, family, seed, setting[COUNT], part(case.progress, index, len(families)))
        found = zip(("ratio", "low", "high", "needed"), (gain.ratio, *gain.ratio_interval, gain.needed), strict=True)
        values |= {f"{_prefix(name)}_{figure}": value for figure, value in found}
        gains.append({"family": name, "features": setting[FEATURES], **asdict(gain)})
    return values | {"gains": gains}


def _predictor(case: Case, family: Family) -> Predictor:
    """The network that the certificates are of, where there is one; with the black box, the estimator as deployed."""
    model = case.subject.model
    if model is None or case.setting.method == "black-box":
        return refitting(case.subject.estimator, family)
    g = model.label_map(family.features[:ROWS], family.features[:ROWS, 0], family.features[ROWS:])
    return replaying(g, g.labels)


def _conflict(setting: Choices) -> str | None:
    for key, bounds, _ in setting.thresholds.limits():
        for name in FAMILIES.keys() - setting[CHOSEN]:
            if bounds.figure.startswith(_prefix(name)):
                return f"{key} needs {name} among the gain_families"
    return None


def _compare(baseline: Result, result: Result, setting: Choices) -> Iterator[Check]:
    """Retrained weights drift by design, so only a ratio whose whole interval has risen past the old one fails."""
    before = {(gain["family"], gain["features"]): gain["ratio_interval"][1] for gain in baseline.readings["gains"]}
    for gain in result.readings["gains"]:
        if (limit := before.get((gain["family"], gain["features"]))) is not None:
            name, low = f"risk on {gain['family']}", gain["ratio_interval"][0]
            message = f"the {name} is at least {low:.3g} of the separable map's; the baseline's is at most {limit:.3g}"
            yield Check(f"gain.{gain['family']}", name, low <= limit, message, low, limit)


def sheet(result: Result) -> Sheet:
    rows = [
        [
            gain["family"],
            "needed" if gain["needed"] else "not shown",
            "{:.2f} ({:.2f} to {:.2f})".format(gain["ratio"], *gain["ratio_interval"]),
            f"{gain['fixed_ratio']:.2f}",
            f"{gain['bayes_ratio']:.2f}",
        ]
        for gain in result.readings["gains"]
    ]
    return Sheet(
        "Risk over that of the best one-label-at-a-time map",
        ["family", "interaction", "model (99.9% interval)", "best fixed weights", "Bayes"],
        rows,
        names=2,
        caption="Where it is needed, no map that takes one label at a time predicts as well. "
        "Elsewhere nothing is shown either way.",
    )


def _figures(family: str) -> Iterator[Figure]:
    prefix = _prefix(family)
    yield Figure(f"{prefix}_ratio", f"risk on {family} over the best separable map's")
    yield Figure(f"{prefix}_low", "the lower end of its 99.9% interval", averaged="lowest", shown=False)
    yield Figure(f"{prefix}_high", "the upper end of its 99.9% interval", averaged="highest", shown=False)
    yield Figure(f"{prefix}_needed", f"1 if interaction is needed on {family}", averaged="lowest", shown=False)


GAIN = Measurement(
    name="gain",
    meaning="The risk over that of the best one-label-at-a-time map, on families of tasks. Each context is one trial.",
    options=(CHOSEN, COUNT, FEATURES),
    figures=tuple(figure for family in FAMILIES for figure in _figures(family)),
    readings=("gains",),
    run=_gain,
    compare=_compare,
    conflict=_conflict,
    panels=lambda results: [sheet(result) for result in results if "gains" in result.readings],
)
