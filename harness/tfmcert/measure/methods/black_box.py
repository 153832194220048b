"""The exact tests from predictions alone."""

from dataclasses import asdict

import numpy as np

from tfmcert.black_box.search import black_box_fingerprint, certify_refitter
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import TASKS, Figure, Method
from tfmcert.measure.methods.derivatives import FLOOR
from tfmcert.measure.record import Operators, Result
from tfmcert.provenance.machine import watching_precision

SIZE = "label deviations, or probability"


def _certify(case: Case) -> Result:
    fit, labels = case.refitter, case.rows.labels
    with watching_precision() as precision:
        found = certify_refitter(fit, labels, case.setting.budget, case.setting.seed, case.progress)
    result = Result(verdict=found.verdict, reason=found.reason, precision=precision.name)
    if found.verdict == "undecided":
        return result
    operators = Operators(**asdict(black_box_fingerprint(fit, np.asarray(labels)))) if case.for_gate else None
    values = {
        "effect": found.effect,
        "effect_low": found.effect_interval[0],
        "effect_high": found.effect_interval[1],
        "floor": found.floor,
        "nonlinear_effect": found.nonlinear_effect,
        "fits": fit.fits,
        "witness": found.witness and asdict(found.witness) | {"labels": found.witness.labels.tolist()},
    }
    return result.model_copy(update={"engine": "black-box", "fingerprint": operators}).adding(values, BLACK_BOX)


BLACK_BOX = Method(
    name="black-box",
    meaning="A verdict from refitting the estimator as users deploy it.",
    tasks=TASKS,
    figures=(
        Figure("effect", "joint effect", SIZE, interval=("effect_low", "effect_high")),
        Figure("effect_low", "lower end of the joint effect's interval", SIZE, shown=False),
        Figure("effect_high", "upper end of the joint effect's interval", SIZE, shown=False),
        Figure("nonlinear_effect", "nonlinear effect", SIZE),
        FLOOR,
        Figure("fits", "fits per context"),
    ),
    run=_certify,
)
