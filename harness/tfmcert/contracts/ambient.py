"""The process's global state: seeded for each contract, and put back afterwards."""

import logging
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from typing import Any

import numpy as np
import pandas as pd
import sklearn

Settings = dict[str, tuple[Any, Callable[[Any], Any]]]
"""By name, each value with the function that sets it."""


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextmanager
def isolated() -> Iterator[None]:
    """Whatever the estimator prints, warns of or sets inside the block stays there."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        stack.enter_context(redirect_stdout(StringIO()))
        stack.enter_context(warnings.catch_warnings(record=True, action="default"))
        stack.callback(put_back, settings())
        seed_everything(0)
        yield


def settings() -> Settings:
    root = logging.getLogger()
    found: Settings = {
        "the environment": (dict(os.environ), set_environment),
        "the root logger's level": (root.level, root.setLevel),
        "NumPy's errors": (np.geterr(), lambda errors: np.seterr(**errors)),
        "NumPy's printing": (np.get_printoptions(), lambda options: np.set_printoptions(**options)),
        "scikit-learn's settings": (sklearn.get_config(), lambda config: sklearn.set_config(**config)),
    }
    with warnings.catch_warnings(action="ignore"):  # Reading a deprecated option warns.
        found["pandas' options"] = pandas_options(pd.options), set_pandas_options
    if torch := sys.modules.get("torch"):
        for getter, setter in (
            ("get_num_threads", "set_num_threads"),
            ("get_default_dtype", "set_default_dtype"),
            ("is_grad_enabled", "set_grad_enabled"),
            ("get_float32_matmul_precision", "set_float32_matmul_precision"),
            ("are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
        ):
            found[f"torch.{getter}"] = getattr(torch, getter)(), getattr(torch, setter)
    return found


def put_back(before: Settings) -> list[str]:
    """Restore the settings that have changed, and name them. Setting one of torch's needlessly takes seconds."""
    now, changed = settings(), []
    for name, (old, restore) in before.items():
        if (new := now[name][0]) != old:
            restore(old)
            keys = sorted(key for key in old | new if old.get(key) != new.get(key)) if isinstance(old, dict) else []
            changed.append(f"{name} ({', '.join(keys)})" if keys else name)
    return changed


def set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


def pandas_options(group: Any, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in dir(group):
        value = getattr(group, name)
        found |= pandas_options(value, f"{prefix}{name}.") if type(value) is type(group) else {prefix + name: value}
    return found


def set_pandas_options(options: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for name, value in options.items():
            if pd.get_option(name) != value:
                pd.set_option(name, value)
