"""Whatever a caller gives as an estimator: how it is copied, seeded and read, and whether it is a classifier."""

import copy
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Literal, get_args

import numpy as np
from sklearn import base

from tfmcert.errors import InputError, TfmcertError, summary, unknown

Task = Literal["regression", "classification"]
Quantiles = Callable[..., Any]
"""`quantiles(model, Q, levels)`, of shape (queries, levels)."""


class Template:
    """An estimator, its class or a function that makes one. The caller's own object is never fitted or changed."""

    def __init__(self, given: Any, task: Task | None = None) -> None:
        if task not in (None, *get_args(Task)):
            raise unknown("task", str(task), get_args(Task))
        self.factory = given if _is_factory(given) else None
        self.example = _made_by(given) if self.factory else given
        """It is only ever looked at."""
        if not (hasattr(self.example, "fit") and any(hasattr(self.example, name) for name in _OUTPUTS)):
            raise InputError(f"an estimator needs fit and predict, and {type(self.example).__name__} lacks them")
        self.task: Task = task or ("classification" if is_classifier(self.example) else "regression")
        if self.task == "regression" and is_classifier(self.example):
            raise InputError(f"{type(self.example).__name__} is a classifier; its task is classification")
        self.parameters = parameters(self.example)
        self.repeatable = repeatable_options(self.parameters)

    def fresh(self, **options: Any) -> Any:
        """A new, unfitted and seeded estimator."""
        return with_options(self.unfitted(), self.repeatable | options)

    def unfitted(self) -> Any:
        """A new estimator, exactly as it was given."""
        if self.factory and (made := _made_by(self.factory)) is not self.example:
            return made
        return base.clone(self.example) if self.is_cloned else private_copy(self.example)

    @cached_property
    def is_cloned(self) -> bool:
        """A clone drops what was fitted, but also what was set on the object by hand, which a copy keeps."""
        with suppress(Exception):  # A constructor that alters or hides its arguments cannot be cloned.
            given, made = vars(self.example), vars(base.clone(self.example))
            return any(name.endswith("_") for name in given.keys() - made.keys()) or repr(made) == repr(given)
        return False


_OUTPUTS = ("predict", "predict_proba", "transform")


def is_classifier(estimator: Any) -> bool:
    with suppress(AttributeError):  # Only scikit-learn's estimators have tags.
        if base.is_classifier(estimator):
            return True
    marked = isinstance(estimator, base.ClassifierMixin) or getattr(estimator, "_estimator_type", "") == "classifier"
    named = "Classifier" in type(estimator).__name__ and not isinstance(estimator, base.RegressorMixin)
    return marked or named or hasattr(estimator, "predict_proba")


def private_copy(given: Any) -> Any:
    """A deep copy of an estimator, or what a factory makes."""
    if _is_factory(given):
        with seeded():
            made = _made_by(given)
    else:
        try:
            made = copy.deepcopy(given)
        except Exception as error:
            cause = summary(error)
            raise InputError(f"the estimator cannot be copied ({cause}); pass a function that makes one") from error
    if not (hasattr(made, "fit") and any(hasattr(made, name) for name in _OUTPUTS)):
        raise InputError(f"an estimator needs fit and predict, and {type(made).__name__} lacks them")
    return made


def _is_factory(given: Any) -> bool:
    return isinstance(given, type) or (callable(given) and not hasattr(given, "fit"))


def _made_by(factory: Any) -> Any:
    try:
        return factory()
    except TfmcertError:
        raise
    except (Exception, SystemExit) as error:
        name = getattr(getattr(factory, "func", factory), "__name__", type(factory).__name__)
        required = any(each.default is each.empty for each in named_parameters(factory).values())
        advice = "; a factory must take no arguments" if required else ""
        raise InputError(f"{name}() failed ({summary(error)}){advice}") from error


def named_parameters(function: Any) -> dict[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):  # A compiled function has no signature.
        listed = inspect.signature(function).parameters.values()
        return {each.name: each for each in listed if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return {}


def constructors(kind: type) -> Iterator[type]:
    """The classes whose `__init__` receives its arguments. One that takes any keyword is taken to pass them on."""
    for owner in (each for each in kind.__mro__[:-1] if "__init__" in vars(each)):
        yield owner
        code = getattr(inspect.unwrap(vars(owner)["__init__"]), "__code__", None)
        if code is None or not code.co_flags & inspect.CO_VARKEYWORDS:
            return


def constructor_defaults(kind: type) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for owner in constructors(kind):
        named = list(named_parameters(vars(owner)["__init__"]).values())[1:]
        defaults = {each.name: each.default for each in named} | defaults
    return defaults


def scikit_learn_parameters(estimator: Any) -> dict[str, Any]:
    """Those that `set_params` takes, the nested ones too. An estimator without that interface has none."""
    with suppress(AttributeError, TypeError):
        return dict(estimator.get_params(deep=True)) if hasattr(estimator, "set_params") else {}
    return {}


def parameters(estimator: Any) -> dict[str, Any]:
    """Its scikit-learn parameters, and the arguments of its constructor that it keeps under the same name."""
    names = constructor_defaults(type(estimator))
    kept = {name: value for name, value in getattr(estimator, "__dict__", {}).items() if name in names}
    return kept | scikit_learn_parameters(estimator)


def repeatable_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Seeds where there are none, and no warm start, so that a fit depends on its table alone."""
    fixed: dict[str, Any] = {}
    for name, value in given.items():
        own_name = name.rpartition("__")[2]
        is_unseeded = value is None or type(value).__module__.startswith("numpy.random")
        if own_name in ("random_state", "seed") and is_unseeded:
            fixed[name] = 0
        elif own_name == "warm_start" and value is True:
            fixed[name] = False
    return fixed


def with_options(estimator: Any, options: Mapping[str, Any]) -> Any:
    """Change an unfitted estimator in place."""
    settable = scikit_learn_parameters(estimator) if options else {}
    for name in options.keys() - settable.keys():
        if name not in parameters(estimator):
            raise TypeError(f"{type(estimator).__name__} got an unexpected keyword argument {name!r}")
        setattr(estimator, name, options[name])
    if chosen := {name: value for name, value in options.items() if name in settable}:
        estimator.set_params(**chosen)
    return estimator


def merged(options: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """`options` updated with `more`, nested tables key by key."""
    result = dict(options)
    for name, value in more.items():
        both_tables = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both_tables else value
    return result


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            generator.manual_seed(seed)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and afterwards give the caller's state back."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            # Only devices in use are forked, since reading another's state would start it.
            stack.enter_context(torch.random.fork_rng(range(len(torch.cuda.default_generators))))
        seed_everything(seed)
        yield


def as_floats(output: Any) -> Any:
    if hasattr(output, "detach"):
        output = output.detach().cpu().double()
    return np.array(output.toarray() if hasattr(output, "toarray") else output, dtype=float)


def call_seed(method: Any) -> dict[str, int]:
    """Some estimators, such as TabDPT, draw their ensemble afresh in every call unless it has a seed."""
    return {"seed": 0} if "seed" in named_parameters(method) else {}


def predict(estimator: Any, X: Any) -> Any:
    """Shape (rows, 1), or for a classifier (rows, classes) with the classes in sorted order."""
    classifies = is_classifier(estimator)
    method = estimator.predict_proba if classifies else estimator.predict
    found = as_floats(method(X, **call_seed(method))).reshape(np.shape(X)[0], -1)
    classes = getattr(estimator, "classes_", None) if classifies else None
    return found if classes is None else found[:, np.argsort(classes)]


def quantile_call(estimator: Any) -> tuple[str, str, dict[str, Any]] | None:
    """The method that gives a regressor's quantiles, its argument for the levels, and what else it must be told."""
    method = "predict_quantiles" if hasattr(estimator, "predict_quantiles") else "predict"
    offered = named_parameters(getattr(estimator, method, None))
    keyword = next((name for name in ("quantiles", "alphas", "levels") if name in offered), None)
    return (method, keyword, {"output_type": "quantiles"} if "output_type" in offered else {}) if keyword else None


def quantiles(
    estimator: Any, X: Any, levels: Sequence[float], floats: Callable[[Any], Any] = as_floats, **call: Any
) -> Any:
    """Shape (rows, levels), whether the estimator gives a row for each query or for each level. It may have none."""
    if not (found := quantile_call(estimator)):
        return None
    method, keyword, more = found
    ask = partial(getattr(estimator, method), **{keyword: list(levels)}, **more, **call)
    output = floats(ask(X))
    # A square answer does not show which way it lies, and that to a single query does.
    sample = floats(ask(X[:1])) if len(X) == len(levels) > 1 else output
    is_by_level = len(sample.shape) > 1 and len(sample) == len(levels)
    return (output.T if is_by_level else output).reshape(len(X), len(levels))
