"""A model with its weights, and the forms in which it can be tested."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch

from tfmcert.errors import AssumptionError, InputError, TfmcertError, TfmcertWarning, UnavailableError, summary, unknown
from tfmcert.models import registry
from tfmcert.models.adapter import Config, Task
from tfmcert.models.built_in import BuiltInAdapter, literal, merged
from tfmcert.models.calls import package_call, usable_device
from tfmcert.models.capture import LabelMap, capture, replay_of
from tfmcert.models.weights import resolve

__all__ = ["LabelMap", "Model", "label_map", "only_network", "package_call", "replay_of"]


class Model:
    """One model with one set of weights, loaded once for any number of contexts.

    `options` are the estimator's own, as a grid holds them: a dtype goes by its name, and None as "None".
    """

    def __init__(
        self,
        name: str,
        weights: str | Path = "pretrained",
        device: str = "cpu",
        task: Task = "regression",
        options: Config | None = None,
    ) -> None:
        if task not in get_args(Task):
            raise unknown("task", task, get_args(Task))
        self.name, self.task, self.options = registry.canonical(name), task, dict(options or {})
        self.package_version = registry.package_version(name)
        self.adapter = registry.adapter_for(name).configured(task, self.options)
        self.device = usable_device(device)
        self.checkpoint = resolve(self.name, weights, task)
        self._built_in = self.adapter if isinstance(self.adapter, BuiltInAdapter) else None
        self._adjustments: dict[bool, Mapping[str, str]] = {}

    @property
    def release(self) -> str:
        return f"{self.adapter.package} {self.package_version}"

    def label_map(self, X: Any, y: Any, X_query: Any) -> LabelMap:
        """Fit the package on the context, capture its network call, and check the capture."""
        if self.task != "regression":
            raise InputError("class labels are discrete, so a classifier has no derivatives; use --method black-box")
        return capture(self, self._member, X, y, X_query)

    @cached_property
    def _member(self) -> Any:
        # Each fit may load a network of its own, so that a later context leaves an earlier map alone.
        with self._loading():
            return self.adapter.load(self.checkpoint.path, self.device)

    def estimator(self, *, default: bool) -> Any:
        """A new estimator for many fits on arrays: the default ensemble, or the member that is differentiated."""
        with self._loading():
            estimator = (self.adapter.load_default if default else self.adapter.load)(self.checkpoint.path, self.device)
        if self._built_in:
            self._built_in.keep_weights_loaded(estimator)
            self._keep_checkpoint_for(estimator)
        return estimator

    def public_estimator(self, **options: Any) -> Any:
        """The package's own estimator as a user would build it, unfitted. `options` update the model's."""
        if not (adapter := self._built_in):
            configured = self.adapter.configured(self.task, options) if options else self.adapter
            with self._loading(options):
                return configured.load_default(self.checkpoint.path, self.device)
        arguments = self._constructor_options(adapter, options)
        with self._loading(options):
            estimator = adapter.construct(self.checkpoint.path, self.device, arguments)
        self._keep_checkpoint_for(estimator)
        return estimator

    def _keep_checkpoint_for(self, estimator: Any) -> None:
        """A random copy's file must outlive this model, or a package that misses it in `fit` starts a download."""
        weakref.finalize(estimator, id, self.checkpoint)

    def public_source(self, **options: Any) -> str:
        """Python that defines `make(**options)`, to build `public_estimator(**options)` in a script of its own.

        It needs tfmcert only for an added model, whose constructor only its adapter knows.
        """
        path, note = self.checkpoint.path, ""
        if self.checkpoint.is_temporary:
            note = f"# These weights ({self.checkpoint.description}) lasted for one run; give the path of yours.\n"
        if adapter := self._built_in:
            return note + adapter.source(path, self.device, self._constructor_options(adapter, options))
        values = self.name, str(path), self.device, self.task, merged(self.options, options)
        arguments = ", ".join(map(literal, values))
        return (
            f"{note}from tfmcert.models.model import Model\n\n\n"
            f"def make(**options):\n    return Model({arguments}).public_estimator(**options)\n"
        )

    def _constructor_options(self, adapter: BuiltInAdapter, options: Config) -> dict[str, Any]:
        building, predicting = adapter.split(adapter.checked(options))
        if predicting:
            raise InputError(f"{adapter.package} takes {', '.join(predicting)} in predict, not in its constructor")
        return merged(adapter.split(adapter.options)[0], building)

    @property
    def predict_options(self) -> dict[str, Any]:
        """Those of the model's options that the caller of `public_estimator` has to pass to its `predict`."""
        return self._built_in.split(self._built_in.options)[1] if self._built_in else {}

    @property
    def ensemble_only_options(self) -> list[str]:
        """The options that the differentiated member ignores."""
        if not (adapter := self._built_in):
            return []
        return [name for name, value in adapter.options.items() if (name, value) not in adapter.member_options.items()]

    def adjustments_of(self, *, default: bool) -> Mapping[str, str]:
        """What tfmcert changes, in the default ensemble or else in the member, from the package's own behaviour."""
        if self._built_in and default not in self._adjustments:
            with self._loading():
                self._adjustments[default] = self._built_in.adjustments(
                    self.checkpoint.path, self.device, default=default
                )
        return self._adjustments.get(default, {})

    @property
    def adjustments(self) -> Mapping[str, str]:
        """Those of the member and of the default ensemble together."""
        return {**self.adjustments_of(default=False), **self.adjustments_of(default=True)}

    def network(self, estimator: Any) -> torch.nn.Module | None:
        """The module behind a fitted estimator. For an added model it is the only one that the estimator holds."""
        if self._built_in:
            return self._built_in.network(estimator)
        return only_network(estimator)

    @contextmanager
    def _loading(self, options: Config | None = None) -> Iterator[None]:
        try:
            with package_call():
                yield
        except (UnavailableError, TfmcertWarning):
            raise
        except ImportError as error:
            raise UnavailableError(f"{self.release} does not import ({summary(error)}); reinstall it") from error
        except Exception as error:
            cause = error if isinstance(error, TfmcertError) else summary(error)
            given = " with these options" if self.options or options else ""
            kind = InputError if self.checkpoint.kind == "file" or given else AssumptionError
            raise kind(f"{self.release} cannot load {self.checkpoint.path} as {self.name}{given}: {cause}") from error


def only_network(estimator: Any) -> torch.nn.Module | None:
    """None if it holds several, since a change in one would then be laid to the code around another."""
    if isinstance(estimator, torch.nn.Module):
        return estimator
    held = {value for value in getattr(estimator, "__dict__", {}).values() if isinstance(value, torch.nn.Module)}
    outermost = [one for one in held if not any(one in other.modules() for other in held - {one})]
    # A loss or an activation beside the network has no weights.
    networks = [one for one in outermost if one.state_dict()] or outermost
    return networks[0] if len(networks) == 1 else None


def label_map(
    model: str, X: Any, y: Any, X_query: Any, weights: str | Path = "pretrained", device: str = "cpu"
) -> LabelMap:
    """The function from standardized labels to `model`'s predictions for `X_query`, given the context `X`.

    `X` and `X_query` are arrays or data frames, and `y` is in its raw units. Evaluate the map at `.labels`.
    """
    return Model(model, weights, device).label_map(X, y, X_query)
