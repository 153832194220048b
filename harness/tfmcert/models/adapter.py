"""What a model has to provide. Everything else, the checks included, is shared.

An `Adapter` builds a package's estimator and captures the call of its network as a `Replay`. An `Architecture` makes
that network from nothing. An added model needs only `load` and `replay`; the supported packages use the rest.
"""

import copy
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from tfmcert.errors import AssumptionError, InputError, UnavailableError, unknown
from tfmcert.estimator import Task
from tfmcert.geometry.manifold import Array, Scaling
from tfmcert.models.calls import KeptWeights, Patch

Size = Literal["released", "shallow", "miniature"]
Config = Mapping[str, Any]
ROLES: dict[Task, str] = {"regression": "regressor", "classification": "classifier"}
DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
LEVELS = np.arange(1, 100, 2) / 100
"""The midpoints of 50 equal slices of probability, so that a mean over them approximates an integral."""


@dataclass(frozen=True)
class Forecast:
    """A regressor's predictive distribution, in the labels' own units and with one row per query."""

    quantiles: Array
    """Shape (queries, len(LEVELS))."""
    log_density: Array
    """At each query's true label."""
    points: dict[str, Array]
    """The mean, the median and, where the package offers it, the mode."""


@dataclass(frozen=True)
class Replay:
    """One captured call of a package's network, ready to be repeated with other labels."""

    predict: Callable[[torch.Tensor], torch.Tensor]
    """Standardized labels (n,) to standardized predictions (queries,)."""
    labels: torch.Tensor
    """The labels that the package gave the network, shape (n,)."""
    package_prediction: NDArray[Any]
    """What the package's own `predict` returned in that call, in the units of the `y` it was fitted on."""
    logits: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Where `predict` ends in a nonlinear head: the labels to what enters it, shape (queries, bins)."""
    head: Callable[[torch.Tensor], torch.Tensor] | None = None
    """And those logits to the predictions. Only the `readout-head` measurement needs the two."""


class Architecture(ABC):
    """How to make a model's network from nothing. Random copies and miniatures need it."""

    sizes: Mapping[Size, Config]
    """`shallow` has the released widths and one block per stage."""
    checkpoint_name: str
    """The file or folder name under which the package's loader recognises the model."""
    constants: tuple[str, ...] = ()
    """Name endings of parameters that are fixed by the design, which a random copy keeps."""
    gains: tuple[str, ...] = ()
    """Name endings of normalization gains that have no reset method."""
    serves_both_tasks = False
    """Whether one checkpoint, and so one miniature, holds the regressor and the classifier."""
    released_bytes: int = 0
    """The float32 weights at released size, where they are large enough to be refused before they are fetched."""

    @abstractmethod
    def build(self, size: Size) -> torch.nn.Module:
        """The package's network at this size, freshly initialized."""

    @abstractmethod
    def save(self, network: torch.nn.Module, size: Size, path: Path) -> None:
        """Write `network` in the format of the package's own loader."""


class Adapter(ABC):
    """Connects one model name to its package. Register an instance under the `tfmcert.models` entry point."""

    package: str
    """The distribution that runs the model."""
    versions: str = ""
    """The releases of it that can, as a requirement specifier."""
    scaling: Scaling = "standard"
    """How the package scales labels for its network. With `min-max`, a `Replay` works on that scale, from 0 to 1."""
    ddof: int = 0
    """The package divides by the standard deviation with this many degrees of freedom removed."""
    label_dtype: type[np.floating[Any]] = np.float64
    """The precision in which the package standardizes raw labels."""
    scale_epsilon: float = 0.0
    """What the package adds to the standard deviation."""
    inference: Mapping[str, str] = MappingProxyType({})
    """The package's options that decide how the differentiated member predicts, for the record."""
    architecture: Architecture | None = None

    # What the recommended grid and the workflow need to know.
    pinned_options: Config = MappingProxyType({})
    """The options, as a grid holds them, that keep the package from computing in half precision on a CPU."""
    gpu_options: Config = MappingProxyType({})
    """Those that do so on a GPU, and that change nothing on a CPU."""
    has_distribution = False
    has_presets = False
    """Whether its checkpoints carry their own preprocessing."""
    gated_members: int | None = None
    """The size of ensemble to refit, where the default one costs too much."""
    token_variable: str | None = None

    # An adapter that knows its package's constructor can check options, and write the source of a call.
    class_prefix = ""
    """The package exports its estimators as this name followed by Regressor or Classifier."""
    architectures: Mapping[Task, Architecture] = MappingProxyType({})
    """One for each task that the package serves."""
    reserved: tuple[str, ...] = ()
    """The arguments that the weights and the device decide."""
    dtype_options: tuple[str, ...] = ()
    member_settings: Config = MappingProxyType({})
    """What makes an estimator one differentiable member, whatever the options say."""
    ensemble_only: tuple[str, ...] = ()
    """Options that the member goes without, since its network would no longer get all the labels in one call."""
    task: Task = "regression"
    checked_options: Config = MappingProxyType({})

    @abstractmethod
    def load(self, checkpoint: Path, device: str) -> Any:
        """The package's estimator: one ensemble member, float32, not yet fitted."""

    @abstractmethod
    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        """Fit, predict once, and capture the network call. Fitting again must not alter the result."""

    def load_default(self, checkpoint: Path, device: str) -> Any:
        """The estimator as users deploy it, ensemble and all. The black-box method needs it."""
        raise UnavailableError("the black-box method needs `load_default`, which this model's adapter does not define")

    @property
    def has_default(self) -> bool:
        return type(self).load_default is not Adapter.load_default

    def download(self) -> Path:
        """The pretrained checkpoint that the package itself would choose, fetched unless it is cached."""
        raise UnavailableError("this model has no pretrained download; give the path of a checkpoint")

    def configured(self, task: Task, options: Config) -> "Adapter":
        """This adapter for one task, and for the estimator options that a user chose.

        An added model's serves regression, and hands the options to its estimators' `set_params`.
        """
        if task != "regression" and task not in self.architectures:
            raise InputError(f"the adapter of {self.package} has no classifier")
        if not (self.class_prefix or options):
            return self
        adapter: Any = copy.copy(self)
        if self.class_prefix:
            adapter.task, adapter.architecture = task, self.architectures[task]
            # Checking imports the package, which takes seconds.
            adapter.checked_options = adapter.check_options(options) if options else {}
        else:
            adapter.load = lambda *arguments: _with_options(self.load(*arguments), options)
            adapter.load_default = lambda *arguments: _with_options(self.load_default(*arguments), options)
        return adapter

    def network_of(self, estimator: Any) -> torch.nn.Module | None:
        """The module behind a fitted estimator, if the adapter knows where it is."""
        return None

    def device_of(self, estimator: Any) -> str:
        """Where one of the package's unfitted estimators will compute."""
        return str(getattr(estimator, "device", "cpu"))

    def forecast(self, estimator: Any, X: Array, y: Array) -> Forecast | None:
        """A fitted regressor's distribution for the rows `X` whose true labels are `y`, if the package offers one."""
        return None

    def departures(self, checkpoint: Path, device: str, *, default: bool) -> dict[str, str]:
        """Where the default ensemble, or else the member, departs from the package's behaviour, and why."""
        switched_off = self._unchosen_gpu_options(device) if default else {}
        return dict.fromkeys(switched_off, "switched off on a GPU, to stay in float32")

    def seed_predictions(self, estimator: Any) -> None:  # noqa: B027
        """Seed whatever one of the package's bare estimators draws outside its `random_state`."""

    @staticmethod
    def loader_patches(kept: KeptWeights) -> list[Patch]:
        """What sends the package's reading of a checkpoint through `kept.load`."""
        return []

    @property
    def estimator_class(self) -> Any:
        return getattr(importlib.import_module(self.package), self.class_prefix + ROLES[self.task].capitalize())

    def arguments(self, checkpoint: Path, device: str) -> dict[str, Any]:
        """The fewest constructor arguments that name these weights and this device."""
        return {}

    def construct(self, checkpoint: Path, device: str, options: Config) -> Any:
        """The package's own estimator. `options` have been checked, and are all the constructor's."""
        return self.estimator_class(**self.arguments(checkpoint, device) | copy.deepcopy(dict(options)))

    def source(self, checkpoint: Path, device: str, options: Config) -> str:
        """Python that defines `make(**options)`, which does what `construct` does without tfmcert."""
        name, arguments = self.estimator_class.__name__, self.arguments(checkpoint, device) | dict(options)
        imports = "import torch\n" * any(isinstance(value, torch.dtype) for value in arguments.values())
        return (
            f"{imports}from {self.package} import {name}\n\n\n"
            f"def make(**options):\n    return {name}(**{literal(arguments)} | options)\n"
        )

    def option_names(self) -> list[str]:
        return [*inspect.signature(self.estimator_class).parameters, *self.predict_option_names()]

    def predict_option_names(self) -> list[str]:
        """The options that the package takes when it predicts, and not in its constructor."""
        return []

    def check_options(self, options: Config) -> dict[str, Any]:
        """Options as a grid holds them, turned into the values that the package takes."""
        known, values = [name for name in self.option_names() if name not in self.reserved], _with_none(options)
        for name, value in options.items():
            if name in self.reserved:
                raise InputError(f"the estimator option {name!r} is tfmcert's to set; choose the weights or the device")
            if name not in known:
                raise unknown(f"option of {self.estimator_class.__name__}", name, known)
            if name in self.dtype_options and isinstance(value, str) and value not in ("auto", "autocast", "None"):
                if value not in DTYPES:
                    raise unknown(name, value, DTYPES)
                values[name] = DTYPES[value]
        return values

    def split_options(self, options: Config) -> tuple[dict[str, Any], dict[str, Any]]:
        """The constructor's options, and those of `predict`."""
        later = self.predict_option_names()
        return {k: v for k, v in options.items() if k not in later}, {k: v for k, v in options.items() if k in later}

    @property
    def member_options(self) -> dict[str, Any]:
        kept = {name: value for name, value in self.checked_options.items() if name not in self.ensemble_only}
        return kept | dict(self.member_settings)

    def ensemble_options(self, device: str) -> dict[str, Any]:
        return {**self.checked_options, **self._unchosen_gpu_options(device)}

    def _unchosen_gpu_options(self, device: str) -> dict[str, Any]:
        unchosen = {name: value for name, value in self.gpu_options.items() if name not in self.checked_options}
        return {} if device == "cpu" else unchosen


def _with_options(estimator: Any, options: Config) -> Any:
    if not hasattr(estimator, "set_params"):
        raise InputError(f"{type(estimator).__name__} has no set_params, so it takes no estimator options")
    estimator.set_params(**options)
    return estimator


def _with_none(value: Any) -> Any:
    """TOML has no null, so the string "None" stands for it."""
    if isinstance(value, Mapping):
        return {key: _with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_none(item) for item in value]
    return None if isinstance(value, str) and value == "None" else value


def literal(value: Any) -> str:
    """Python source for an option's value. A torch dtype already prints as its own name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {literal(item)}" for key, item in value.items()) + "}"
    return f"float('{value}')" if isinstance(value, float) and repr(value).endswith(("inf", "nan")) else repr(value)


@dataclass
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@contextmanager
def capture_call(module: torch.nn.Module) -> Iterator[Call]:
    """The arguments of the one call that `module` receives inside the block, filled in on leaving it."""
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    hook = module.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    call = Call()
    try:
        yield call
    finally:
        hook.remove()
    if len(calls) != 1:
        raise AssumptionError(f"one prediction called {type(module).__name__} {len(calls)} times, not once")
    args, kwargs = calls[0]
    call.args = tuple(map(_usable_by_autograd, args))
    call.kwargs = {name: _usable_by_autograd(value) for name, value in kwargs.items()}


def _usable_by_autograd(value: Any) -> Any:
    # Packages predict in inference mode. A clone made outside it is an ordinary tensor.
    return value.clone() if isinstance(value, torch.Tensor) else value
