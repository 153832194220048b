"""What it costs to fit the estimator and predict with it: counted, which repeats, and timed, which misses nothing."""

import gc
import time
import warnings
from collections.abc import Iterator
from math import log
from typing import Any

from tfmcert.cost.counts import MINOR, PHASES, Change, Counts, Quantity, changes
from tfmcert.cost.workloads import SIZES, count_workloads
from tfmcert.measure.case import Case
from tfmcert.measure.checks import Check
from tfmcert.measure.declarations import TASKS, Figure, Measurement, Sheet, Values
from tfmcert.measure.options import Choices
from tfmcert.measure.record import Result
from tfmcert.models.calls import package_call
from tfmcert.provenance.machine import watching_memory

REPEATS = 5
NOUNS: dict[Quantity, str] = {"flops": "operations", "peak": "peak tensor bytes"}


def _count(case: Case) -> Values:
    model = case.subject.model

    def make() -> Any:
        # A warning of the time that real fits take does not apply to counting.
        with warnings.catch_warnings(action="ignore"):
            return model.estimator(default=model.adapter.has_default) if model else case.subject.estimator()

    with package_call():
        counts = count_workloads(make, case.progress)
    # The other workloads come and go with the estimator's options, so they stay out of the figures.
    usual = [name for name in map(str, SIZES) if name in counts.flops]
    return {
        "counts": counts.model_dump(),
        "flops": sum(sum(phase) for name in usual for phase in counts.flops[name]) / 1e9 if usual else None,
        "peak_bytes": max((sum(phase) / 2**20 for name in usual for phase in counts.peak[name]), default=None),
    }


def _amount(quantity: Quantity, value: float) -> str:
    step, units = (1000, "FLOP kFLOP MFLOP GFLOP TFLOP") if quantity == "flops" else (1024, "B KiB MiB GiB TiB")
    power = sum(value >= 999.5 * step**power for power in range(4))
    return f"{value / step**power:.3g} {units.split()[power]}"


def _why_not(old: Counts, new: Counts) -> str | None:
    if old.flops and new.flops:
        return None
    who = "the new side" if old.flops else "the old side" if new.flops else "the estimator"
    error = next(iter((old if new.flops else new).raised.values()), None)
    return f"{who} ran no torch" + (f" before it raised {error}" if error else "")


def _compare(baseline: Result, result: Result, setting: Choices) -> Iterator[Check]:
    old, new = (Counts.model_validate(side.readings["counts"]) for side in (baseline, result))
    if lost := [name for name in new.raised if name in old.flops]:
        message = f"with {lost[0]}, it now raises {new.raised[lost[0]]}"
        yield Check("cost.workloads", "counted workloads", False, message)
    limit = setting.drift.cost_ratio
    for quantity, noun in NOUNS.items():
        key, name = f"cost.{quantity}_ratio", f"the ratio of {noun}"
        if not (found := list(changes(old, new, quantity))):
            yield Check(key, name, True, f"not counted: {_why_not(old, new) or f'there are no {noun} to compare'}")
            continue
        worst = max(found, key=lambda change: change.ratio)
        if worst.ratio <= limit:
            is_same = all(change.old == change.new for change in found)
            how = "the same" if is_same else f"at most {worst.ratio:.2f} times what they were"
            yield Check(key, name, True, f"the {noun} are {how} in all {len(found)} counts", worst.ratio, limit)
            continue
        over = f"{sum(change.ratio > limit for change in found)} of {len(found)} counts are over the limit of {limit:g}"
        # To accept the rise is to accept every count of both sides, each to about 1%.
        evidence = tuple(100 * log(max(side.total(), one.floor)) for one in found for side in (one.old, one.new))
        plainest = next(change for change in found if change.ratio >= 0.999 * worst.ratio)
        yield Check(key, name, False, f"{_rise(plainest, quantity)}, and {over}", worst.ratio, limit, evidence=evidence)


def _rise(change: Change, quantity: Quantity) -> str:
    module, rise = change.module
    then, now, added = (_amount(quantity, value) for value in (change.old.total(), change.new.total(), rise))
    place = f"in {module}" if module else "outside any module"
    basis = f" to {MINOR:.0%} of that workload" if change.old.total() < change.floor else ""
    return (
        f"the {NOUNS[quantity]} for {change.activity} rose from {then} to {now}, with {added} more {place}; "
        f"the ratio{basis} is {change.ratio:.3g}"
    )


def _panels(results: list[Result]) -> Iterator[Sheet]:
    counts = Counts.model_validate(results[0].readings.get("counts", {}))
    rows = [
        [name, *(_amount(quantity, sum(phase)) for quantity in NOUNS for phase in getattr(counts, quantity)[name])]
        for name in counts.flops
    ]
    if rows:
        header = ["workload", *(f"{noun}, {phase}" for noun in NOUNS.values() for phase in PHASES)]
        notes = [f"The weights take {_amount('peak', sum(counts.weights))} more."]
        notes += [f"With {name}, it raises {error}" for name, error in counts.raised.items()]
        yield Sheet("Counted cost", header, rows, caption=" ".join(notes))


COUNTS = Measurement(
    name="counts",
    meaning="The operations and peak tensor bytes of fitting and predicting, on tables of their own.",
    tasks=TASKS,
    figures=(
        Figure("flops", "counted operations", "GFLOP"),
        Figure("peak_bytes", "counted peak of tensors", "MiB", averaged="highest"),
    ),
    readings=("counts",),
    run=_count,
    compare=_compare,
    panels=_panels,
    conflict=lambda setting: "the counts have tables of their own; set contexts = 1" if setting.contexts > 1 else None,
)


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
