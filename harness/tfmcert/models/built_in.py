"""What the adapters of the supported packages share: two tasks, options, and the bare public estimator."""

import copy
import importlib
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import torch

from tfmcert.errors import InputError, unknown
from tfmcert.geometry.manifold import Array
from tfmcert.models.adapter import Adapter, Architecture, Config, Forecast, Task

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}


class BuiltInAdapter(Adapter):
    """An instance stands for one task and one set of options; `configured` gives the others."""

    class_prefix: str
    """The package exports its estimators as this name followed by Regressor or Classifier."""
    reserved: tuple[str, ...] = ()
    """The arguments that the weights and the device decide."""
    dtype_options: tuple[str, ...] = ()
    member_settings: Config = MappingProxyType({})
    """What makes an estimator one differentiable member, whatever the options say."""
    ensemble_only: tuple[str, ...] = ()
    """Options that the member goes without, since its network would no longer get all the labels in one call."""

    def __init__(self) -> None:
        self._choose("regression")

    def _choose(self, task: Task) -> None:
        self.task = task
        self.role = "regressor" if task == "regression" else "classifier"
        self.options: dict[str, Any] = {}
        self.networks: dict[Any, torch.nn.Module] = {}
        self.architecture = self.make_architecture()

    def configured(self, task: Task, options: Config) -> Self:
        adapter = copy.copy(self)
        adapter._choose(task)
        if options:  # checking them imports the package, which takes seconds
            adapter.options = adapter.checked(options)
        return adapter

    @abstractmethod
    def make_architecture(self) -> Architecture:
        """The architecture for `self.task`."""

    @abstractmethod
    def network(self, estimator: Any) -> torch.nn.Module:
        """The module behind a fitted estimator."""

    def arguments(self, checkpoint: Path, device: str) -> dict[str, Any]:
        """The fewest constructor arguments that name these weights and this device."""
        return {}

    def adjustments(self, checkpoint: Path, device: str, *, default: bool) -> dict[str, str]:
        """Where the default ensemble, or else the member, departs from the package's behaviour, and why."""
        return {}

    def keep_weights_loaded(self, estimator: Any) -> None:
        """Stop one of the package's estimators from reading its checkpoint again in every fit."""

    def seed_predictions(self, estimator: Any) -> None:
        """Seed whatever one of the package's bare estimators draws outside its `random_state`."""

    def forecast(self, estimator: Any, X: Array, y: Array) -> Forecast | None:
        """A fitted regressor's distribution for the rows `X` whose true labels are `y`, if the package offers one."""
        return None

    @property
    def estimator_class(self) -> Any:
        return getattr(importlib.import_module(self.package), self.class_prefix + self.role.capitalize())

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

    def parameters_of(self, function: Callable[..., Any]) -> list[str]:
        return [name for name in inspect.signature(function).parameters if name not in ("self", *self.reserved)]

    def option_names(self) -> list[str]:
        return [*self.parameters_of(self.estimator_class), *self.predict_option_names()]

    def predict_option_names(self) -> list[str]:
        """The options that the package takes when it predicts, and not in its constructor."""
        return []

    def checked(self, options: Config) -> dict[str, Any]:
        """Options as a grid holds them, turned into the values that the package takes."""
        known, values = self.option_names(), _with_none(options)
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

    def split(self, options: Config) -> tuple[dict[str, Any], dict[str, Any]]:
        """The constructor's options, and those of `predict`."""
        later = self.predict_option_names()
        return {k: v for k, v in options.items() if k not in later}, {k: v for k, v in options.items() if k in later}

    @property
    def member_options(self) -> dict[str, Any]:
        kept = {name: value for name, value in self.options.items() if name not in self.ensemble_only}
        return kept | dict(self.member_settings)


def merged(options: Config, more: Config) -> dict[str, Any]:
    """`options` updated with `more`, nested tables key by key."""
    result = dict(options)
    for name, value in more.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_tables else value
    return result


def literal(value: Any) -> str:
    """Python source for an option's value. A torch dtype already prints as its own name."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {literal(item)}" for key, item in value.items()) + "}"
    return f"float('{value}')" if isinstance(value, float) and repr(value).endswith(("inf", "nan")) else repr(value)


def load_once(estimator: Any, loader: str, loaded: str) -> None:
    """From now on the method `loader` is skipped while the attribute `loaded`, which it sets, is still there.

    A partial of a bound method survives copying and pickling, and then belongs to the copy.
    """
    if hasattr(estimator, loader) and loader not in vars(estimator):
        setattr(estimator, loader, partial(_load_if_missing, getattr(estimator, loader), loaded, []))


def _load_if_missing(loader: Any, loaded: str, results: list[Any]) -> Any:
    if not (results and hasattr(loader.__self__, loaded)):
        results[:] = [loader()]
    return results[0]


def _with_none(value: Any) -> Any:
    """TOML has no null, so the string "None" stands for it."""
    if isinstance(value, Mapping):
        return {key: _with_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_none(item) for item in value]
    return None if isinstance(value, str) and value == "None" else value
