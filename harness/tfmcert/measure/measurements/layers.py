"""Readings along the package's own prediction, by which the gate finds the first layer that moved."""

import base64
import hashlib
from contextlib import suppress

import numpy as np
import torch

from tfmcert.black_box.refitting import Refitter
from tfmcert.errors import AssumptionError
from tfmcert.measure.case import Case
from tfmcert.measure.declarations import DERIVATIVES, TASKS, Measurement, Values
from tfmcert.measure.subjects.given import GivenRows
from tfmcert.measure.tracing import Reading, tracing
from tfmcert.models.calls import package_call
from tfmcert.models.model import only_network

PREDICTIONS = "predictions"


def _read(case: Case) -> Values:
    model = case.subject.model
    if isinstance(case.rows, GivenRows) or case.index or (case.setting.method in DERIVATIVES and not model):
        return {}
    X, X_query = case.features[0], case.features[1][: case.setting.queries]
    is_member = model and case.setting.method in DERIVATIVES
    fit = Refitter(lambda: model._member, X, X_query) if model and is_member else case.refitter
    # These readings only explain a failure, so a model that cannot give them loses nothing else.
    with suppress(AssumptionError), package_call():
        if not (model or only_network(fit.estimator)):
            return {}
        fit.afresh(case.context.labels)
        if (network := model.network(fit.estimator) if model else only_network(fit.estimator)) is None:
            return {}
        with tracing(network) as trace:
            predictions = fit.predict(X_query)
        if case.subject.task == "regression":
            predictions = (predictions - case.context.y.mean()) / case.context.y.std()
        points = {f"{side} {name}".strip(): reading.stored() for (name, side), reading in trace.readings.items()}
        points[PREDICTIONS] = Reading().add(torch.from_numpy(predictions)).stored()
        return {"layers": _without_repeats(points), **_weights(network)} if trace.readings else {}
    return {}


def _without_repeats(points: dict[str, list[float]]) -> dict[str, list[float]]:
    """Most modules take what the last one gave, and an empty list says so."""
    before = [[], *points.values()]
    return {name: [] if now == then else now for (name, now), then in zip(points.items(), before, strict=False)}


def _weights(network: torch.nn.Module) -> Values:
    """A baseline keeps only the sums, packed. The run that is compared with it has the names and norms."""
    readings = {name: Reading().add(tensor) for name, tensor in sorted(network.state_dict().items())}
    layout = hashlib.sha256(repr([(name, reading.size) for name, reading in readings.items()]).encode())
    sums = np.array([reading.sums for reading in readings.values()], dtype="<f4")
    return {
        "tensors": {"layout": layout.hexdigest()[:12], "sums": base64.b64encode(sums.tobytes()).decode()},
        "tensor_norms": {name: float(f"{reading.norm:.4g}") for name, reading in readings.items()},
    }


LAYERS = Measurement(
    name="layers",
    meaning="Seeded readings of what enters and leaves each block, and of each weight tensor, in the first context.",
    methods=(*DERIVATIVES, "black-box"),
    automatic=(*DERIVATIVES, "black-box"),
    tasks=TASKS,
    readings=("layers", "tensors"),
    run=_read,
)
