"""The estimator under test, of which any number of unfitted ones can be made."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from sklearn.base import ClassifierMixin, clone, is_classifier

from tfmcert.contracts import readers
from tfmcert.contracts.contract import Task, Variant
from tfmcert.contracts.profile import Profile
from tfmcert.errors import InputError, TfmcertError, summary

SEEDS = ("random_state", "seed")


class Subject:
    """The caller's own object is never fitted or changed."""

    def __init__(self, given: Any, find_profile: Callable[[Any, Task], Profile], task: Task | None = None) -> None:
        self.factory = given if isinstance(given, type) or (callable(given) and not hasattr(given, "fit")) else None
        self.estimator = _made_by(self.factory) if self.factory else given
        if not (hasattr(self.estimator, "fit") and hasattr(self.estimator, "predict")):
            raise InputError(f"an estimator needs fit and predict, and {type(self.estimator).__name__} lacks them")
        self.task: Task = task or ("classification" if _classifies(self.estimator) else "regression")
        if self.task == "regression" and _classifies(self.estimator):
            raise InputError(f"{type(self.estimator).__name__} is a classifier; its task is classification")
        self.profile = find_profile(self.estimator, self.task)
        self.parameters = (
            self.profile.arguments(self.estimator) if self.profile.arguments else parameters(self.estimator)
        )
        self._settable = set(self.estimator.get_params()) if is_scikit_learn(self.estimator) else set()
        self.steady = self._steady_options()
        self._unfitted()

    def options(self, variant: Variant) -> dict[str, Any]:
        """What differs from the estimator as it was given."""
        steady = {name: value for name, value in self.steady.items() if name not in variant.as_given}
        wanted = _merged(_merged(self.parameters, steady), variant.options)
        named = {name: wanted[name] for name in (*steady, *variant.options)}
        return {name: value for name, value in named.items() if repr(value) != repr(self.parameters.get(name, ...))}

    def call(self, variant: Variant) -> dict[str, Any]:
        seeds = {"seed": 0} if "seed" in predict_parameters(self.estimator) else {}
        steady = {name: value for name, value in self.profile.steady.call.items() if name not in variant.as_given}
        return {**seeds, **steady, **variant.call}

    def make(self, variant: Variant) -> Any:
        options = copy.deepcopy(self.options(variant))
        if self.profile.arguments:
            return type(self.estimator)(**self.parameters | options)
        made = self._unfitted()
        if absent := options.keys() - self.parameters.keys():
            raise TypeError(f"{type(made).__name__} got an unexpected keyword argument {min(absent)!r}")
        for name in options.keys() - self._settable:
            setattr(made, name, options.pop(name))
        if options:
            made.set_params(**options)
        return made

    @cached_property
    def rounding(self) -> float:
        """The relative size of one rounding: float32's, unless an option or a network that it holds is coarser."""
        values = [*self.parameters.values(), *getattr(self.estimator, "__dict__", {}).values()]
        dtypes = [str(each.dtype) for value in values if hasattr(value, "named_buffers") for each in value.parameters()]
        named = [str(value) for value in self.parameters.values() if type(value).__name__ in ("str", "dtype")]
        return 2.0**-7 if any(name.endswith(("float16", "autocast")) for name in (*dtypes, *named)) else 2.0**-23

    @property
    def reader(self) -> Callable[..., Any]:
        if self.profile.reader:
            return self.profile.reader
        if self.task == "regression":
            return readers.predictions
        return readers.probabilities if hasattr(self.estimator, "predict_proba") else readers.predicted_classes

    @property
    def full_reader(self) -> Callable[..., Any]:
        """The main output, and beside it three quantiles where there are any."""
        quantiles = self.profile.quantiles
        return partial(readers.with_quantiles, quantiles=quantiles) if quantiles else self.reader

    @property
    def every_output(self) -> Callable[..., Any] | None:
        """The main output with the quantiles and the deviation, or with the classes. None if it has only the one."""
        if self.task == "classification":
            has_both = self.reader is not readers.predicted_classes
            return partial(readers.with_classes, reader=self.reader) if has_both else None
        if "return_std" in predict_parameters(self.estimator):
            return partial(readers.with_deviation, reader=self.full_reader)
        return self.full_reader if self.profile.quantiles else None

    def _steady_options(self) -> dict[str, Any]:
        """Seeds where there are none, no warm start, and the profile's options where the caller chose nothing."""
        steady: dict[str, Any] = {}
        defaults = constructor_defaults(type(self.estimator))
        for name, value in self.parameters.items():
            own_name = name.rpartition("__")[2]
            if own_name in SEEDS and (value is None or type(value).__module__.startswith("numpy.random")):
                steady[name] = 0
            elif own_name == "warm_start" and value is True:
                steady[name] = False
        for name, value in self.profile.steady.options.items():
            chosen = self.parameters.get(name)
            if isinstance(value, Mapping) and isinstance(chosen, Mapping):
                steady[name] = {**value, **chosen}
            elif name in self.parameters and repr(chosen) == repr(defaults.get(name)):
                steady[name] = value
        return steady

    @cached_property
    def _is_cloned(self) -> bool:
        """A clone drops what was fitted, but also what was set on the object by hand, which a copy keeps."""
        with suppress(Exception):  # A constructor that alters or hides its arguments cannot be cloned.
            given, made = vars(self.estimator), vars(clone(self.estimator))
            return any(name.endswith("_") for name in given.keys() - made.keys()) or repr(made) == repr(given)
        return False

    def _unfitted(self) -> Any:
        if self.profile.arguments:
            return self.estimator
        if self.factory and (made := _made_by(self.factory)) is not self.estimator:
            return made
        if self._is_cloned:
            return clone(self.estimator)
        try:
            return copy.deepcopy(self.estimator)
        except Exception as error:
            cause = summary(error)
            raise InputError(f"the estimator cannot be copied ({cause}); pass a function that makes one") from error


def packages_of(estimator: Any) -> set[str]:
    """The top-level packages of its class and of those from which it inherits."""
    return {kind.__module__.partition(".")[0] for kind in type(estimator).__mro__}


def is_scikit_learn(estimator: Any) -> bool:
    with suppress(AttributeError, TypeError):
        return isinstance(estimator.get_params(deep=True), dict) and hasattr(estimator, "set_params")
    return False


def parameters(estimator: Any) -> dict[str, Any]:
    """Its scikit-learn parameters, or else the arguments of its constructor that it keeps under the same name."""
    names = constructor_defaults(type(estimator))
    kept = {name: value for name, value in getattr(estimator, "__dict__", {}).items() if name in names}
    return kept | (estimator.get_params(deep=True) if is_scikit_learn(estimator) else {})


def constructor_defaults(kind: type) -> dict[str, Any]:
    """By name. A constructor that takes any keyword is taken to pass them on to its base class."""
    defaults: dict[str, Any] = {}
    for constructor in (vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)):
        listed = list(inspect.signature(constructor).parameters.values())[1:]
        named = [each for each in listed if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        defaults = {each.name: each.default for each in named} | defaults
        if all(each.kind is not each.VAR_KEYWORD for each in listed):
            break
    return defaults


def predict_parameters(estimator: Any, method: str = "predict") -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):  # A compiled method has no signature.
        return inspect.signature(getattr(estimator, method)).parameters
    return {}


def _merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is itself a table of settings keeps those that the second does not name."""
    both = {name for name, value in second.items() if isinstance(value, dict) and isinstance(first.get(name), dict)}
    return {**first, **second, **{name: first[name] | second[name] for name in both}}


def _classifies(estimator: Any) -> bool:
    with suppress(AttributeError):  # Only scikit-learn's estimators have tags.
        if is_classifier(estimator):
            return True
    marked = isinstance(estimator, ClassifierMixin) or getattr(estimator, "_estimator_type", None) == "classifier"
    return marked or hasattr(estimator, "predict_proba") or "Classifier" in type(estimator).__name__


def _made_by(factory: Callable[[], Any]) -> Any:
    try:
        return factory()
    except TfmcertError:
        raise
    except Exception as error:
        raise InputError(f"the estimator could not be made without arguments ({summary(error)})") from error
