"""What it costs to fit the estimator and predict with it."""

import gc
import time

from tfmcert.measure.case import Case
from tfmcert.measure.declarations import TASKS, Figure, Measurement, Values
from tfmcert.provenance.machine import watching_memory

REPEATS = 5


def _time(case: Case) -> Values:
    fit, labels, X_held_out = case.refitter, case.context.labels, case.features[1]
    fitting, predicting = [], []
    gc.collect()
    with watching_memory() as memory:
        for repeat in range(REPEATS):
            started = time.perf_counter()
            fit.afresh(labels)
            fitted = time.perf_counter()
            fit.predict(X_held_out)
            fitting.append(fitted - started)
            predicting.append(time.perf_counter() - fitted)
            case.progress((repeat + 1) / REPEATS)
    # Whatever else the machine does can only add time, so the least is the steadiest figure.
    return {"fit_seconds": min(fitting), "predict_seconds": min(predicting), "peak_memory": memory.peak}


COST = Measurement(
    name="cost",
    meaning=f"The estimator's time, as the best of {REPEATS}, and the process's memory meanwhile.",
    tasks=TASKS,
    figures=(
        Figure("fit_seconds", "time to fit and predict the queries", "s"),
        Figure("predict_seconds", "time to predict the held-out rows", "s"),
        Figure("peak_memory", "peak memory while predicting", "MiB", averaged="highest"),
    ),
    run=_time,
)
