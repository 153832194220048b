"""The conditions under which a model's package is called: seeded, on a usable device, and with its weights kept."""

import operator
import pickle
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import partial
from io import BytesIO, StringIO
from pathlib import Path
from typing import Any, Self
from unittest import mock

import numpy as np
import torch

from tfmcert.derivatives.evaluation import strict_arithmetic
from tfmcert.errors import InputError, UnavailableError, summary
from tfmcert.estimator import seeded


@contextmanager
def package_call() -> Iterator[None]:
    """Seeded, in strict float32, and with nothing printed among our own output."""
    with seeded(), strict_arithmetic(), redirect_stdout(StringIO()):
        yield


def usable_device(device: str) -> str:
    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from None
    if parsed.type == "mps":
        raise UnavailableError("device mps is not supported, because it has no float64; use --device cpu")
    try:
        torch.zeros(1, device=parsed).item()
    except Exception as error:  # Each backend has its own way of being absent.
        raise UnavailableError(f"device {device} is not available ({summary(error)}); use --device cpu") from error
    return str(parsed)


Patch = tuple[Any, str, Callable[..., Any]]
"""A module or class, the name of a function in it, and what runs in its place. That is given the real one first."""
MAX_KEPT = 4


class KeptWeights:
    """Inside `with`, a package's estimators get copies of a network that is already loaded. It can be entered again.

    An estimator cannot tell: it gets a network of its own, whose tensors are copied when they are first written to.
    So whatever a fit leaves in a network is seen, or not seen, just as it would be after a real load.
    """

    def __init__(self, *patches_of: Callable[["KeptWeights"], Iterable[Patch]]) -> None:
        self._patches_of = patches_of
        self._kept: dict[Hashable, Callable[[], Any] | None] = {}
        self._entered: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for patches in () if self._entered else self._patches_of:
                for patch in patches(self):
                    stack.enter_context(replaced(*patch))
            self._entered.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptWeights, self._patches_of

    def around_fit(self, estimator: Any) -> None:
        """Enter this for each of the estimator's fits. A copy's partial calls the copy's own method."""
        estimator.fit = partial(self._within, estimator.fit)

    def _within(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self:
            return method(*arguments, **keywords)

    def load(self, key: Hashable, load: Callable[[], Any], *, shared: bool = False) -> Any:
        """A copy of what `load` first returned for this key, or with `shared` the very same object."""
        key = key, torch.get_default_dtype()  # A network is built in it.
        if key not in self._kept:
            self._kept[key] = partial(lambda loaded: loaded, load()) if shared else _copier(load)
            if len(self._kept) > MAX_KEPT:
                del self._kept[next(iter(self._kept))]
        return (self._kept[key] or load)()


def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Apply a `Patch`. A release that lacks the function is left as it is."""
    if (real := getattr(owner, name, None)) is None:
        return ExitStack()
    return mock.patch.object(owner, name, lambda *arguments, **keywords: replacement(real, *arguments, **keywords))


def stamp(path: str | Path | None) -> Hashable:
    """Differs between two checkpoints, and after one is written again."""
    if not path:
        return None
    found = ((file.resolve(), file.stat()) for file in files_of(Path(path)) if file.exists())
    return str(path), *((file, about.st_ino, about.st_size, about.st_ctime_ns) for file, about in found)


def files_of(checkpoint: Path) -> list[Path]:
    return sorted(file for file in checkpoint.rglob("*") if file.is_file()) if checkpoint.is_dir() else [checkpoint]


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that takes no memory until it or the original is written to."""
    # Memory that belongs to a file or to NumPy has no allocator, and torch crashes when it comes to copy it.
    values = torch._lazy_clone(tensor.detach()) if tensor.untyped_storage().resizable() else tensor.detach().clone()
    return torch.nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else values


def _copier(load: Callable[[], Any]) -> Callable[[], Any] | None:
    """What stands in for `load`, or None if two real loads show that a copy could be told from one.

    That is so if it leaves some weights random, seeds a global generator, or hands out one network twice.
    """
    loads, draws = [], []
    for seed in (0, 1):
        with seeded(seed):
            loads.append(load())
            draws.append((random.random(), np.random.random(), torch.rand(()).item()))
    try:
        first, second = map(_Snapshot, loads)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    if any(map(operator.eq, *draws)) or first.structure != second.structure:
        return None
    # What real loads have in common, such as a tensor from the package's own cache, the copies have in common too.
    common = set(first.tensors) & set(second.tensors)
    is_one_network = any(isinstance(tensor, torch.nn.Parameter) for tensor in common)
    is_repeatable = all(map(torch.equal, first.tensors, second.tensors))
    return partial(first.copy, common) if is_repeatable and not is_one_network else None


class _Snapshot:
    """A value pickled apart from its tensors. Unpickling a tree of modules is ten times as fast as `deepcopy`."""

    def __init__(self, value: Any) -> None:
        places: dict[torch.Tensor, int] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                return places.setdefault(part, len(places)) if isinstance(part, torch.Tensor) else None

        Pickler(stream := BytesIO()).dump(value)
        self.structure, self.tensors = stream.getvalue(), list(places)

    def copy(self, common: set[torch.Tensor]) -> Any:
        unpickler = _Unpickler(BytesIO(self.structure))
        unpickler.tensors = [tensor if tensor in common else lazy_copy(tensor) for tensor in self.tensors]
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def persistent_load(self, place: int) -> torch.Tensor:
        return self.tensors[place]
