"""How much of a prediction rests on a few of the context's labels."""

import numpy as np

from tfmcert.derivatives.products import Derivatives, to_numpy
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, Figure, Measurement, Option, Values

TOP: Option[int] = Option("top_rows", int, 5, "How many of the most influential rows to count.")


def _measure(case: Case) -> Values:
    influence = np.sort(to_numpy(Derivatives(case.g, case.y).gradients) ** 2, axis=1)  # (queries, rows)
    return {"top_influence": np.mean(influence[:, -case.setting[TOP] :].sum(1) / influence.sum(1))}


SPREAD = Measurement(
    name="spread",
    meaning="The part of the squared sensitivity that lies on a few rows.",
    methods=DERIVATIVES,
    options=(TOP,),
    figures=(Figure("top_influence", "influence of the top rows"),),
    run=_measure,
)
