"""What a model has to provide. Everything else, the checks included, is shared."""

import copy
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

from tfmcert.errors import AssumptionError, InputError, UnavailableError
from tfmcert.geometry.manifold import Array, Scaling

# MERGED
# A regressor's predictive distribution, in one form for every package.

LEVELS = np.arange(1, 100, 2) / 100
"""The midpoints of 50 equal slices of probability, so that a mean over them approximates an integral."""


@dataclass(frozen=True)
class Forecast:
    """Everything is in the labels' own units, and has one row per query."""

    quantiles: Array
    """Shape (queries, len(LEVELS))."""
    log_density: Array
    """At each query's true label."""
    points: dict[str, Array]
    """The mean, the median and, where the package offers it, the mode."""


Size = Literal["released", "shallow", "miniature"]
Task = Literal["regression", "classification"]
Config = Mapping[str, Any]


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

    def configured(self, task: Task, options: Config) -> "Adapter":
        """This adapter for one task, and for the estimator options that a user chose.

        As it stands it serves regression, and hands the options to the estimators' `set_params`.
        """
        if task != "regression":
            raise InputError(f"the adapter of {self.package} has no classifier")
        if not options:
            return self
        adapter: Any = copy.copy(self)
        adapter.load = lambda *arguments: _with_options(self.load(*arguments), options)
        adapter.load_default = lambda *arguments: _with_options(self.load_default(*arguments), options)
        return adapter

    def download(self) -> Path:
        """The pretrained checkpoint, fetched unless it is cached."""
        raise UnavailableError("this model has no pretrained download; give the path of a checkpoint")

    @abstractmethod
    def load(self, checkpoint: Path, device: str) -> Any:
        """The package's estimator: one ensemble member, float32, not yet fitted."""

    def load_default(self, checkpoint: Path, device: str) -> Any:
        """The estimator as users deploy it, ensemble and all. The black-box method needs it."""
        raise UnavailableError("the black-box method needs `load_default`, which this model's adapter does not define")

    @abstractmethod
    def replay(self, estimator: Any, X: NDArray[Any], y: NDArray[Any], X_query: NDArray[Any]) -> Replay:
        """Fit, predict once, and capture the network call. Fitting again must not alter the result."""


def _with_options(estimator: Any, options: Config) -> Any:
    if not hasattr(estimator, "set_params"):
        raise InputError(f"{type(estimator).__name__} has no set_params, so it takes no estimator options")
    estimator.set_params(**options)
    return estimator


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
    # Packages predict in inference mode; a clone made outside it is an ordinary tensor.
    return value.clone() if isinstance(value, torch.Tensor) else value
