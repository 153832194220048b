"""The worker's global state, which is put back after each contract, and what an option may do outside the process."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import sklearn
import torch

from tfmcert.derivatives.tf32 import set_tf32_switches, tf32_switches
from tfmcert.estimator import seed_everything

Settings = dict[str, dict[str, Any]]


def settings() -> Settings:
    backends = {"": torch.backends, "cuda.matmul.": torch.backends.cuda.matmul, "cudnn.": torch.backends.cudnn}
    with warnings.catch_warnings(action="ignore"):  # Reading a deprecated option warns.
        options = pandas_options(pd.options)
    return {
        "the working folder": {"path": str(Path.cwd())},
        "the environment": dict(os.environ),
        "the root logger": {"level": logging.getLogger().level},
        "NumPy's errors": dict(np.geterr()),
        "NumPy's printing": dict(np.get_printoptions()),
        "scikit-learn's settings": sklearn.get_config(),
        "pandas' options": options,
        "torch's settings": {
            "set_num_threads": torch.get_num_threads(),
            "set_default_dtype": torch.get_default_dtype(),
            "set_grad_enabled": torch.is_grad_enabled(),
            "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        },
        "torch's backends": {f"{name}fp32_precision": each.fp32_precision for name, each in backends.items()},  # type: ignore[attr-defined]
        "the warnings": {"filters": list(warnings.filters)},
    }


def pandas_options(group: Any, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in dir(group):
        value = getattr(group, name)
        found |= pandas_options(value, f"{prefix}{name}.") if type(value) is type(group) else {prefix + name: value}
    return found


def changed_since(before: Settings) -> list[tuple[str, str]]:
    now = settings()
    return [
        (group, key) for group, old in before.items() for key in old | now[group] if old.get(key) != now[group].get(key)
    ]


SETTERS: dict[str, Callable[[str, Any], Any]] = {
    "the working folder": lambda _, path: os.chdir(path),
    "the environment": lambda key, value: os.environ.pop(key) if value is None else os.environ.update({key: value}),
    "the root logger": lambda _, level: logging.getLogger().setLevel(level),
    "NumPy's errors": lambda key, value: np.seterr(**{key: value}),
    "NumPy's printing": lambda key, value: np.set_printoptions(**{key: value}),
    "scikit-learn's settings": lambda key, value: sklearn.set_config(**{key: value}),
    "pandas' options": pd.set_option,
    "torch's settings": lambda setter, value: getattr(torch, setter)(value),
}


@contextmanager
def isolated(under: Settings | None = None) -> Iterator[Settings]:
    """Whatever the estimator sets inside the block is put back. Its jobs run on threads, which start at once."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="warn", under="ignore"):
        before, switches = settings(), tf32_switches()
        seed_everything(0)
        try:
            if under:
                _restore(under)
            with joblib.parallel_config(backend="threading"):
                yield before
        finally:
            set_tf32_switches(switches)
            _restore(before)


def _restore(before: Settings) -> None:
    for group, key in changed_since(before):
        if group in SETTERS:
            SETTERS[group](key, before[group].get(key))


class Fence:
    """Keeps an option that nobody declared from the network, and from writing outside the temporary folder.

    What the estimator does without such an option it may do with one. Only calls through Python are seen.
    """

    def __init__(self) -> None:
        self.allowed: set[str] = set()
        self.is_up = False
        self.stopped = ""
        self._scratch = tempfile.gettempdir()
        sys.addaudithook(self._audit)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _WATCHED or not (act := _act(event, arguments, self._scratch)):
            return
        if not self.is_up:
            self.allowed.add(act)
        elif act not in self.allowed:
            self.stopped = act
            raise PermissionError(f"it {act}")


_WATCHED = frozenset({"open", "os.mkdir", "os.remove", "os.rename", "socket.connect", "socket.getaddrinfo"})


def _act(event: str, arguments: tuple[Any, ...], scratch: str) -> str:
    if event.startswith("socket"):
        return "" if event == "socket.connect" and isinstance(arguments[1], str) else "uses the network"
    target = arguments[event == "os.rename"]
    only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
    is_in_an_open_folder = event == "os.remove" and arguments[1] != -1
    if isinstance(target, int) or only_reads or is_in_an_open_folder:
        return ""
    path = Path(os.fsdecode(target)).absolute()
    is_scratch = any(path.is_relative_to(folder) for folder in (scratch, "/dev"))
    is_harmless = is_scratch or "__pycache__" in path.parts or (event == "os.mkdir" and path.is_dir())
    return "" if is_harmless else f"writes in {path.parent}"
