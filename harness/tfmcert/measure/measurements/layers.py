"""Readings along the package's own prediction, by which the gate finds the first layer that moved.

A network's forward pass and its weights are each cut down to a few seeded numbers that keep distances.
"""

import base64
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, Literal
from unittest import mock

import numpy as np
import torch
from torch import nn

from tfmcert.black_box.refitting import Refitter
from tfmcert.data.synthetic import Stream
from tfmcert.errors import AssumptionError
from tfmcert.geometry.manifold import Array
from tfmcert.measure.case import Case, GivenRows
from tfmcert.measure.declarations import DERIVATIVES, TASKS, Measurement, Values
from tfmcert.models.calls import package_call
from tfmcert.models.model import only_network

# Stored baselines depend on these four.
PROJECTIONS, WIDTH, SEED, MISSING = 4, 1021, 20261226, 1.2345

Port = Literal["in", "out"]


@lru_cache(maxsize=4)
def _signs(count: int, axis: int) -> torch.Tensor:
    return torch.from_numpy(np.where(Stream(SEED, axis).uniform(count, PROJECTIONS) < 0.5, -1.0, 1.0))


class Reading:
    """The size, the norm and PROJECTIONS sums of a vector x that arrives in pieces, with s_k = Σ_i ±x_i.

    With x folded into rows of WIDTH, each sign is a row's times a column's. So E[(s_k - s'_k)²] = |x - x'|².
    """

    def __init__(self) -> None:
        self.size, self._squares, self.sums = 0, 0.0, np.zeros(PROJECTIONS)

    @property
    def norm(self) -> float:
        return float(np.sqrt(self._squares))

    def add(self, value: Any) -> "Reading":
        """Takes every real tensor in `value`, however it is nested."""
        if isinstance(value, Mapping):
            value = [value[key] for key in sorted(value, key=str)]
        if isinstance(value, list | tuple):
            for item in value:
                self.add(item)
        elif (
            isinstance(value, torch.Tensor)
            and not (value.is_complex() or value.is_quantized)
            and value.layout == torch.strided
        ):
            flat = value.detach().reshape(-1).to("cpu", torch.float64).nan_to_num(MISSING, 2 * MISSING, -2 * MISSING)
            first, lead = divmod(self.size, WIDTH)
            folded = nn.functional.pad(flat, (lead, -(lead + len(flat)) % WIDTH)).reshape(-1, WIDTH)
            end = first + len(folded)
            rows = _signs(1 << max(end.bit_length(), 12), 0)[first:end]
            self.sums += ((folded @ _signs(WIDTH, 1)) * rows).sum(0).numpy()
            self.size, self._squares = self.size + len(flat), self._squares + float(flat @ flat)
        return self

    def stored(self) -> list[float]:
        return [self.size, *(float(f"{value:.7g}") for value in (self.norm, *self.sums))]


def distance(old: list[float], new: list[float]) -> float:
    """An estimate of |x - x'| over the larger norm, from two stored readings of one size."""
    change: Array = np.subtract(new[2:], old[2:])
    return max(float(np.sqrt(np.mean(change**2))), abs(new[1] - old[1])) / (max(old[1], new[1]) or 1.0)


def _is_stack(module: nn.Module) -> bool:
    """A list of modules, or a sequence of like ones that have parts of their own."""
    children = list(module.children())
    alike = len(set(map(type, children))) == 1 and any(True for _ in children[0].children())
    return isinstance(module, nn.ModuleList | nn.ModuleDict) or (isinstance(module, nn.Sequential) and alike)


def _watched(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module, bool]]:
    """Blocks, the modules that hold stacks of them, and those modules' other parts. The flag marks a holder."""
    yield name, module, True
    for own_name, child in module.named_children():
        path = f"{name}.{own_name}".lstrip(".")
        if any(map(_is_stack, child.modules())) and (not _is_stack(module) or not _has_own_forward(child)):
            yield from _watched(child, path)
        else:
            yield path, child, False


def _has_own_forward(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


class Trace:
    """What enters and leaves each watched module, in order of execution.

    An outermost module is read over all its calls, so every ensemble member counts. The others are read at their first
    call, since a module that is used again would carry a later block's change back to its own place.
    """

    def __init__(self) -> None:
        self.readings: dict[tuple[str, Port], Reading] = {}
        self._open: list[bool] = []

    def enter(self, name: str, is_holder: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._read(name, "in", (args, kwargs))
        self._open.append(is_holder)

    def leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._open.pop()
        self._read(name, "out", output)

    def _read(self, name: str, port: Port, value: Any) -> None:
        if all(self._open) and (not self._open or (name, port) not in self.readings):
            self.readings.setdefault((name, port), Reading()).add(value)

    def around(self, name: str, is_holder: bool, module: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.enter(name, is_holder, module, args, kwargs)
        output = None
        try:
            output = method(*args, **kwargs)
        finally:
            self.leave(name, module, args, output)
        return output


@contextmanager
def tracing(network: nn.Module) -> Iterator[Trace]:
    trace, hooked = Trace(), set[int]()
    with ExitStack() as hooks:
        for name, module, is_holder in _watched(network):
            if id(module) in hooked:
                continue
            hooked.add(id(module))
            enter, leave = partial(trace.enter, name, is_holder), partial(trace.leave, name)
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            # Hooks miss a block that is entered by another method, such as `forward_cross`.
            for entry, _ in inspect.getmembers(type(module), inspect.isfunction):
                if entry.startswith("forward_"):
                    watched = partial(trace.around, name, is_holder, module, getattr(module, entry))
                    hooks.enter_context(mock.patch.object(module, entry, watched))
        yield trace


PREDICTIONS = "predictions"


def _read(case: Case) -> Values:
    model = case.subject.model
    if isinstance(case.rows, GivenRows) or case.index or (case.setting.method in DERIVATIVES and not model):
        return {}
    X, X_query = case.features[0], case.features[1][: case.setting.queries]
    fit = Refitter(lambda: model._member, X, X_query) if model and case.setting.method in DERIVATIVES else case.refitter
    # These readings only explain a failure, so a model that cannot give them loses nothing else.
    with suppress(AssumptionError), package_call():
        if not (model or only_network(fit.estimator)):
            return {}
        estimator = fit.fitted_on(case.context.labels)
        if (network := model.network(estimator) if model else only_network(estimator)) is None:
            return {}
        with tracing(network) as trace:
            predictions = fit.predict(X_query)
        if case.subject.task == "regression":
            predictions = (predictions - case.context.y.mean()) / case.context.y.std()
        points = {f"{port} {name}".strip(): reading.stored() for (name, port), reading in trace.readings.items()}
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
