"""The estimator under test with all that is declared of it, from which one is made for any options."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any

import torch
from sklearn.base import clone

from tfmcert.contracts.case import Table, Variant
from tfmcert.contracts.profile import Profile
from tfmcert.contracts.recording import Recorder, Tape, shallow_arguments
from tfmcert.estimator import (
    Template,
    call_seed,
    constructor_defaults,
    merged,
    named_parameters,
    quantile_call,
    quantiles,
    with_options,
)

BUILD = "__build__"
"""In a table of options, the function that turns the other entries into a configuration object."""


@dataclass
class Specimen:
    template: Template
    profile: Profile
    source: str = ""
    """Python that defines `make(**options)`, for the scripts, where the estimator itself cannot be written out."""
    kept_weights: AbstractContextManager[Any] = field(default_factory=nullcontext)
    """What its package's adapter offers in the way of `Profile.keep_weights`."""
    arithmetic: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A faster way to its network's outputs, which may round otherwise."""
    is_untrained: bool = False
    device: str = "cpu"
    weight_bytes: int = 0
    own_table: Table | None = None
    """A sample of the user's table."""
    workers: int = 1
    """How many processes share the machine's memory."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """What one worker has found out, and its contracts share."""

    def __post_init__(self) -> None:
        self.example, self.task = self.template.example, self.template.task
        self.parameters = self.profile.arguments(self.example) if self.profile.arguments else self.template.parameters
        if self._is_class:  # It need not keep its arguments.
            defaults = constructor_defaults(type(self.example)) | getattr(self.template.factory, "keywords", {})
            self.parameters = defaults | self.parameters
        self.steady = self.template.repeatable | self._declared_steady()
        if not self.profile.arguments:
            self.template.unfitted()

    @contextmanager
    def weights_kept(self) -> Iterator[None]:
        with self.kept_weights, self.profile.keep_weights(self.example), self.arithmetic():
            yield

    def _declared_steady(self) -> dict[str, Any]:
        """The profile's options, where the caller chose nothing."""
        steady, defaults = {}, constructor_defaults(type(self.example))
        for name, value in self.profile.steady.options.items():
            chosen = self.parameters.get(name)
            if isinstance(value, Mapping) and isinstance(chosen, Mapping):
                steady[name] = {**value, **chosen}
            elif name in self.parameters and repr(chosen) == repr(defaults.get(name)):
                steady[name] = value
        return steady

    def options(self, variants: Iterable[Variant]) -> dict[str, Any]:
        """What the variants, and the steady options that they leave in place, set."""
        variants = list(variants)
        as_given = {name for variant in variants for name in variant.as_given} - self.template.repeatable.keys()
        steady = {name: value for name, value in self.steady.items() if name not in as_given}
        chosen = reduce(merged, (variant.options for variant in variants), steady)
        tables = {name: value for name, value in self.parameters.items() if name in chosen and isinstance(value, dict)}
        return {name: _built(value) for name, value in merged(tables, chosen).items()}

    def call(self, variants: Iterable[Variant], method: Any) -> dict[str, Any]:
        """The arguments for one of its methods. One that only `predict` takes goes to no other."""
        variants = list(variants)
        as_given = {name for variant in variants for name in variant.as_given}
        steady = {name: value for name, value in self.profile.steady.call.items() if name not in as_given}
        chosen = reduce(merged, (variant.call for variant in variants), call_seed(method) | steady)
        others = named_parameters(getattr(self.example, "predict", None)).keys() - named_parameters(method).keys()
        return {name: value for name, value in chosen.items() if name not in others}

    def make(self, variants: Iterable[Variant], tape: Tape) -> Any:
        variants = list(variants)
        options, kind, factory = self.options(variants), type(self.example), self.template.factory
        if build := next((variant.build for variant in variants if variant.build), None):
            kind, arguments = build(self.parameters | options)
            return tape.call("model", kind, **arguments)
        if self.source and isinstance(tape, Recorder):
            tape.define(self.source)
            source = f"make({tape.arguments(**options)})"
            return tape.given("model", self.make(variants, Tape()), source)
        if self.profile.arguments:
            return tape.call("model", kind, **self.parameters | options)
        if self._is_class:
            direct = {name: options.pop(name) for name in list(options) if "__" not in name}
            model = tape.call("model", factory, **direct)
        elif factory and (model := tape.call("model", factory)) is not self.example:
            pass
        else:
            model = with_options(self.template.unfitted(), options)
            if self._is_rebuilt:  # What a constructor derives from its arguments must follow them.
                return tape.call("model", kind, **shallow_arguments(model))
            return tape.given("model", model)
        if options and hasattr(model, "set_params") and options.keys() <= self.parameters.keys():
            tape.write("{}.set_params(**{})", model, options)
        elif options:
            tape.write("vars({}).update({})", model, options)
        return with_options(model, options)

    @property
    def _is_class(self) -> bool:
        """Its arguments are plain values, so that no two estimators share one."""
        factory = self.template.factory
        if isinstance(factory, partial):
            shares = factory.args or any(hasattr(value, "fit") for value in factory.keywords.values())
            return isinstance(factory.func, type) and not shares
        return isinstance(factory, type)

    @cached_property
    def _is_rebuilt(self) -> bool:
        with suppress(Exception):
            model = self.template.unfitted()
            return repr(vars(type(model)(**shallow_arguments(model)))) == repr(vars(model))
        return False

    @cached_property
    def is_coarse(self) -> bool:
        """Whether an option, or a network that it holds, makes it compute in 16 bits."""
        values = [*self.parameters.values(), *getattr(self.example, "__dict__", {}).values()]
        weights = [each.dtype for value in values if isinstance(value, torch.nn.Module) for each in value.parameters()]
        return any(map(is_coarse, (*weights, *self.parameters.values())))

    @cached_property
    def quantiles(self) -> Any:
        offered = self.task == "regression" and quantile_call(self.example)
        return self.profile.quantiles or (quantiles if offered else None)

    def has(self, method: str) -> bool:
        return hasattr(self.example, method)

    def takes(self, argument: str) -> bool:
        """Whether its `predict` does."""
        return argument in named_parameters(getattr(self.example, "predict", None))


def weight_bytes(estimator: Any) -> int:
    """Those of the networks that it holds."""
    networks = [value for value in getattr(estimator, "__dict__", {}).values() if isinstance(value, torch.nn.Module)]
    return sum(weight.nbytes for network in networks for weight in network.parameters())


def is_coarse(value: Any) -> bool:
    return isinstance(value, str | torch.dtype) and str(value).endswith(("float16", "autocast", "fp16", "bf16", "half"))


def _built(value: Any) -> Any:
    if not isinstance(value, dict):
        return value if isinstance(value, torch.nn.Module) else clone(value, safe=False)
    fields = {name: _built(entry) for name, entry in value.items() if name != BUILD}
    return value[BUILD](**fields) if BUILD in value else fields
